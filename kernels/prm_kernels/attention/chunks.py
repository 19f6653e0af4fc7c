"""A chunk: runs whose keys are gathered together. Bounding it keeps memory linear in the tree's tokens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from torch import Tensor

MAX_CHUNK_KEYS = 16_384

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    queries: Tensor | slice
    keys: Tensor
    # From the gathered queries, keys and values, and `scale`, to one row for each query.
    attend: Callable[..., Tensor]


class Layout(NamedTuple):
    chunks: list[Chunk]
    slots: Tensor | None  # each flat token's row among the chunks' outputs, unless they are in order


def bounded(items: Iterable[T], keys: Callable[[T], int], tree_keys: int) -> Iterator[list[T]]:
    """Consecutive items, as many as fit in a chunk. A large tree gets large chunks, and so few of them."""
    group: list[T] = []
    total = 0
    for item in items:
        if group and total + keys(item) > max(MAX_CHUNK_KEYS, tree_keys):
            yield group
            group, total = [], 0
        group.append(item)
        total += keys(item)
    yield group
