"""Telling a forward pass that is stuck from one that is only long."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from torch import nn

T = TypeVar("T")


class Heartbeat:
    """It beats at the end of each of a model's layers. One thread runs the work."""

    def __init__(self) -> None:
        self._last, self._working = 0.0, False

    def watch(self, model: "nn.Module") -> None:
        from torch import nn

        for layers in model.modules():
            for layer in layers if isinstance(layers, nn.ModuleList) else []:
                layer.register_forward_hook(self._beat)

    def run(self, work: Callable[..., T], *arguments: object) -> T:
        self._last, self._working = time.monotonic(), True
        try:
            return work(*arguments)
        finally:
            self._working = False

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._last if self._working else 0.0

    def _beat(self, *_: object) -> None:
        self._last = time.monotonic()
