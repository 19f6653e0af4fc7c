"""Earlier labelled traces, for retraining. They stay on the disk, and a round reads those it draws."""

import random
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from prm.io.files import write_records
from prm.records import Digest, Trace


@dataclass(frozen=True)
class Replay:
    path: Path | None = None  # JSON Lines
    digest: str = str(Digest())
    splits: frozenset[str] = frozenset()  # the rules that cut their steps

    def draw(self, count: int, rng: random.Random, later: Sequence[Path]) -> list[Trace]:
        """At most `count`, of these and of those in the `later` files."""

        def lines() -> Iterator[bytes]:
            for path in chain(filter(None, [self.path]), later):
                with path.open("rb") as file:
                    yield from file

        total = sum(1 for _ in lines())
        drawn = dict.fromkeys(rng.sample(range(total), min(total, count)), b"")
        drawn.update((number, line) for number, line in enumerate(lines()) if number in drawn)
        return list(map(Trace.model_validate_json, drawn.values()))


@contextmanager
def open_replay(traces: Iterable[Trace]) -> Iterator[Replay]:
    """A copy, since the source may be a pipe, or change during the run."""
    digest, splits = Digest(), set[str]()

    def noted() -> Iterator[Trace]:
        for trace in digest.passing(traces):
            splits.add(trace.split)
            yield trace

    with tempfile.TemporaryDirectory() as folder:
        write_records(path := Path(folder, "replay.jsonl"), noted())
        yield Replay(path, str(digest), frozenset(splits))
