"""What a frozen model has made of each step, kept on the disk under a hash of its tokens."""

import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prm.errors import PRMError
from prm.model.cache import PagedCache, probe_sums
from prm.model.heads.probe import SCALARS, WEIGHT
from prm.model.reward_model import RewardModel
from prm.runtime.progress import progress
from prm_kernels import TreePlan
from prm_kernels.tree import step_places
from prm_train.probing.cases import Case


class StateStore:
    """Of one model in one precision. A mean state is kept in fp16."""

    def __init__(self, db: sqlite3.Connection, layers: Sequence[int]) -> None:
        db.execute(
            "CREATE TABLE IF NOT EXISTS states (key BLOB, layer INT, row BLOB, PRIMARY KEY (key, layer))"
        )
        self._db, self.layers = db, layers

    def lacks(self, case: Case) -> bool:
        keys, query = case.keys, "SELECT layer FROM states WHERE key = ?"
        found = ({layer for (layer,) in self._db.execute(query, [keys[place]])} for place in _wanted(case))
        return not all(layers.issuperset(self.layers) for layers in found)

    def add(self, keys: Sequence[bytes], sums: Tensor) -> None:
        """All of them, or after a kill none."""
        if not sums.isfinite().all():
            raise PRMError("The model's hidden states are not all numbers. Try a higher train.precision.")
        scalars, means = sums[:, :SCALARS].cpu().numpy(), (sums[:, SCALARS:] / sums[:, WEIGHT, None]).half()
        rows = (
            (key, layer, own.tobytes() + mean.tobytes())
            for layer, part in zip(self.layers, means.cpu().chunk(len(self.layers), 1), strict=True)
            for key, own, mean in zip(keys, scalars, part.numpy(), strict=True)
        )
        with self._db:
            self._db.executemany("INSERT OR IGNORE INTO states VALUES (?, ?, ?)", rows)

    def sums(self, keys: Sequence[bytes], layer: int) -> Tensor:
        def row(key: bytes) -> np.ndarray:
            query = "SELECT row FROM states WHERE key = ? AND layer = ?"
            (data,) = self._db.execute(query, [key, layer]).fetchone()
            scalars = np.frombuffer(data, np.float32, SCALARS)
            return np.concatenate(
                [scalars, np.frombuffer(data, np.float16, offset=scalars.nbytes) * scalars[[WEIGHT]]]
            )

        return torch.from_numpy(np.stack(list(map(row, keys))))


@contextmanager
def open_states(path: Path, layers: Sequence[int]) -> Iterator[StateStore]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=600)) as db:
            yield StateStore(db, layers)
    except sqlite3.Error as error:
        raise PRMError(f"Cannot use the stored states in {path}: {error}.") from None


@torch.inference_mode()
def read_states(
    model: RewardModel,
    cases: Sequence[Case],
    store: StateStore,
    budget: int,
    log: Callable[[dict[str, float]], None],
) -> None:
    """Some whole problems at a time, of about `budget` tokens, so that a stop loses little."""
    cache = PagedCache(model.backbone, probe=model.probe)
    with progress("Read", len(cases)) as bar:
        for part in _parts(cases, budget):
            start, computed, found = time.monotonic(), 0, dict[bytes, Tensor]()
            for case, sums, tokens in _read(model, cache, part, budget):
                keys, rows = case.keys, dict(zip(step_places(case.segments), sums, strict=True))
                found.update((keys[place], rows[place]) for place in _wanted(case))
                computed += tokens
            store.add(list(found), torch.stack(list(found.values())))
            cache.forget()
            log({"computed_tokens": computed, "tokens_per_second": computed / (time.monotonic() - start)})
            bar.advance(len(part))


def _read(
    model: RewardModel, cache: PagedCache, cases: list[Case], budget: int
) -> Iterator[tuple[Case, Tensor, int]]:
    """Each case, its steps' sums, and the tokens computed for it."""
    shared = []
    for case in cases:
        if model.backbone.takes_tree(tokens := sum(map(len, case.segments))):
            shared.append(case)
        else:
            yield case, model.probed(TreePlan([case.segments], model.backbone.model.device)).hidden, tokens
    for readings in cache.read([case.segments for case in shared], budget):
        for one in readings:
            case = shared[one.number]
            yield (
                case,
                probe_sums([one.segments[place] for place in step_places(case.segments)]),
                one.computed,
            )


def _parts(cases: Sequence[Case], budget: int) -> Iterator[list[Case]]:
    part, sizes = list[Case](), dict[bytes, int]()
    for _, group in groupby(cases, lambda case: case.problem):
        for case in group:
            part.append(case)
            sizes.update(zip(case.keys, map(len, case.segments), strict=True))
        if sum(sizes.values()) >= budget:
            yield part
            part, sizes = [], {}
    if part:
        yield part


def _wanted(case: Case) -> list[int]:
    return list(case.targets) if case.end is None else [len(case.segments) - 1]
