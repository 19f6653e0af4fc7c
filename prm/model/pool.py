"""Memory in numbered slots, which go back to their pool when nothing holds them."""

import threading
from collections import deque

import numpy as np
import torch
from torch import Tensor

# A CPU's memory costs nothing until it is written, so its tensors start large.
FIRST_CPU_BYTES = 2**26


class Pool:
    """A slot is one row of each of several tensors, such as a token's keys and values in every layer.

    Each tensor grows as it is needed: quickly up to `expected` bytes, and a little at a time past that.
    """

    def __init__(self, expected: int) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.free: deque[np.ndarray] = deque()
        self.slot_bytes = 0
        self._expected, self._slots = expected, 0
        self._lock = threading.Lock()

    def take(self, count: int) -> "Slots":
        parts = []
        with self._lock:
            while count and self.free:
                parts.append((part := self.free.pop())[:count])
                if len(part) > count:
                    self.free.append(part[count:])
                count -= len(parts[-1])
            parts.append(np.arange(self._slots, self._slots + count, dtype=np.int32))
            self._slots += count
        return Slots(self, np.concatenate(parts))

    def write(self, number: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Returns the tensor. It stays good to read, even once another thread has put in a larger one."""
        with self._lock:
            old = self.tensors.get(number)
            if old is None:
                self.slot_bytes += rows[0].nbytes
            if old is None or len(old) < self._slots:
                new = self._larger(rows)
                if old is not None:
                    new[: len(old)] = old
                self.tensors[number] = new  # only now, since readers take no lock
            return self.tensors[number].index_copy_(0, slots, rows)

    def _larger(self, like: Tensor) -> Tensor:
        row, on_cpu = like[0].nbytes, like.device.type == "cpu"
        ample = min(max(4 * self._slots * row, FIRST_CPU_BYTES * on_cpu), self._expected)
        size = max(self._slots * 5 // 4, ample // row)
        if not on_cpu:
            return like.new_empty(size, *like.shape[1:])
        # numpy asks for huge pages, which are far quicker to touch for the first time.
        return torch.from_numpy(np.empty(size * row, np.uint8)).view(like.dtype).view(size, *like.shape[1:])


class Slots:
    __slots__ = ("numbers", "pool")

    def __init__(self, pool: Pool, numbers: np.ndarray) -> None:
        self.pool, self.numbers = pool, numbers

    def __del__(self) -> None:
        self.pool.free.append(self.numbers)  # without the lock, which this thread may hold
