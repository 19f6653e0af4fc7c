"""Examples on disk, in a memory-mapped Arrow file. Only an index of them is held in memory."""

import mmap
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Self

import numpy as np
import pyarrow as pa

from prm.settings import derive_seed
from prm.text.messages import Prompt, plain_prompt
from prm_kernels import Context
from prm_train.objectives.base import E, Example

KEYS = 2**63
_BLOCK = 64  # examples
_COLUMNS = {
    "segments": pa.list_(pa.list_(pa.int32())),
    "targets": pa.list_(pa.float64()),
    "correct": pa.bool_(),
    "ends": pa.bool_(),
    "trick": pa.bool_(),
    "first_error": pa.int32(),
    "wrong_from": pa.int32(),
}


def problem_number(prompt: Prompt) -> int:
    """Evenly spread below `KEYS`, and decided by the text alone, so a range of them is a lasting split."""
    return derive_seed(0, "validation", plain_prompt(prompt))


class Index:
    """The examples of each problem. Problems are numbered as they first appear."""

    def __init__(self, keys: np.ndarray, tokens: np.ndarray, counts: np.ndarray, wanted: range) -> None:
        numbers = np.flatnonzero((keys >= wanted.start) & (keys <= wanted.stop - 1))
        self._numbers = numbers[np.argsort(keys[numbers], kind="stable")]
        self._tokens, self._counts = tokens, counts
        starts = np.flatnonzero(np.diff(keys[self._numbers], prepend=-1))
        order = np.argsort(self._numbers[starts])
        self._starts, self._stops = starts[order], np.append(starts[1:], len(numbers))[order]
        self.problems, self.examples = len(starts), int(counts[numbers].sum())
        self.tokens, self.longest = int(tokens[numbers].sum()), int(tokens[numbers].max(initial=0))

    def problem(self, number: int, part: slice = slice(None)) -> tuple[list[int], list[int], list[bool]]:
        """Its examples' numbers, their tokens, and which of them take a place in a batch."""
        numbers = self._numbers[self._starts[number] : self._stops[number]][part]
        return numbers.tolist(), self._tokens[numbers].tolist(), self._counts[numbers].tolist()


@dataclass(frozen=True)
class Store(Generic[E]):
    """The examples whose `problem_number` is in `keys`. It is sent to a rank as little more than a path."""

    path: Path
    kind: type[E]
    keys: range = range(KEYS)

    @classmethod
    def write(cls, path: Path, kind: type[E], examples: Iterable[tuple[int, E]]) -> Self:
        """Each example comes with its `problem_number`."""
        schema = pa.schema(
            {field.name: _COLUMNS[field.name] for field in fields(kind)} | {"context": pa.list_(pa.int32())}
        )
        index, remaining = array("q"), iter(examples)
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_file(file, schema) as writer:
            while block := list(islice(remaining, _BLOCK)):
                writer.write_batch(
                    pa.RecordBatch.from_pylist([_as_row(example) for _, example in block], schema)
                )
                for key, example in block:
                    tokens = sum(len(segment) for trace in example.traces for segment in trace)
                    index.extend((key, tokens, example.counts))
        path.with_suffix(".index").write_bytes(index)
        return cls(path, kind)

    @cached_property
    def index(self) -> Index:
        return Index(*self._columns(), self.keys)

    def split(self, share: float, most: int) -> tuple[Self, Self]:
        """The problems to train on, and a share of them with at most `most` examples to hold out."""
        keys, _, counts = self._columns()
        keys = np.sort(keys[counts])
        limit = min(int(share * KEYS), int(keys[most]) if most < len(keys) else KEYS)
        limit = 0 if keys[-1] < limit else limit  # training comes first
        return replace(self, keys=range(limit, KEYS)), replace(self, keys=range(limit))

    def problems(self) -> Iterator[list[E]]:
        with self.open() as take:
            yield from (take(self.index.problem(number)[0]) for number in range(self.index.problems))

    @contextmanager
    def open(self) -> Iterator[Callable[[Sequence[int]], list[E]]]:
        with self.path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        reader = pa.ipc.open_file(pa.py_buffer(pages))

        def take(numbers: Sequence[int]) -> list[E]:
            rows = [reader.get_batch(n // _BLOCK).slice(n % _BLOCK, 1).to_pylist()[0] for n in numbers]
            pages.madvise(mmap.MADV_DONTNEED)  # or every page ever read would count as ours
            for row in rows:
                for place in row.pop("context"):
                    row["segments"][place] = Context(row["segments"][place])
            return [self.kind(**row) for row in rows]

        yield take

    def _columns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        keys, tokens, counts = np.fromfile(self.path.with_suffix(".index"), np.int64).reshape(-1, 3).T
        return keys, tokens.astype(np.int32), counts.astype(bool)

    def __reduce__(self) -> tuple[type[Self], tuple[Path, type[E], range]]:
        return type(self), (self.path, self.kind, self.keys)


def _as_row(example: Example) -> dict[str, Any]:
    return vars(example) | {
        "context": [i for i, one in enumerate(example.segments) if isinstance(one, Context)]
    }
