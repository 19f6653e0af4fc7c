"""The probe at load: a fast path is taken only where it gives what the model's own forward pass gives."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from prm.model.families import bounded
from prm.model.padded import padded_forward
from prm.model.pool import Pool
from prm.model.shards import is_sharded, running
from prm_kernels import SlotTable, TreePlan
from prm_kernels.trials import cause

if TYPE_CHECKING:
    from prm.model.backbone import Backbone

_DIFFERS = "they did not reproduce the model's own output"


class Probe:
    """Its methods give the reason why a path is closed, or None."""

    def __init__(self, backbone: "Backbone") -> None:
        self.backbone, self.model = backbone, backbone.model
        # Ordinary tokens: after special ones, whose ids are lowest, rounding can change a state wholly.
        a, b, c, d, e = ((1000 + 37 * n) % self.model.config.get_text_config().vocab_size for n in range(5))
        traces = [[(a, b), (c,), (d,), (e, a)], [(a, b), (e, c), (b,)], [(b,), (d,), (c,)]]
        self.plan = TreePlan(traces, self.model.device)
        backbone.release()
        self.states, self.logprobs = self._padded(fused=False)

    def fused_logprobs(self) -> str | None:
        def errors() -> Iterator[Tensor]:
            states, logprobs = self._padded(fused=True)
            yield from (_errors(states, self.states), _errors(logprobs, self.logprobs))

        return self._fault(errors, 0.02)

    def tree(self) -> str | None:
        """Layers and windows are checked by name, since a short probe would not show them."""
        backbone, plan, family = self.backbone, self.plan, self.backbone.family
        if family.other_layers:
            return f"the model has layers of the kind {min(family.other_layers)!r}"
        calls: list[tuple[int, int | None]] = []

        def errors() -> Iterator[Tensor]:
            states, logprobs = backbone.over_tree(plan, True, 1.0, calls)
            assert logprobs
            yield _errors(states.hidden[states.ends], self.states)
            yield _errors(logprobs.tokens[None], self.logprobs)
            if not any(map(is_sharded, self.model.parameters())):  # such a model is never cached
                slots = (pool := Pool(0)).take(len(plan))
                table = SlotTable.of(plan, torch.from_numpy(slots.numbers))
                inferred = backbone.infer(plan.input_ids, plan.position_ids, pool, table)
                backbone.token_bytes = pool.slot_bytes
                yield _errors(inferred[states.ends], self.states)

        if fault := self._fault(errors, 0.1):
            return fault
        if [(n, bounded(size, self.model.config.get_text_config())) for n, size in calls] != [
            *enumerate(family.windows)
        ]:
            return "the model's layers do not attend as its config says"
        return None

    def _padded(self, fused: bool) -> tuple[Tensor, Tensor]:
        kernel = self.backbone.fused_logprobs if fused else None
        states, logprobs = padded_forward(self.model, self.plan, True, 1.0, False, kernel)
        assert logprobs
        return states.hidden[states.ends], logprobs.tokens[None]

    def _fault(self, errors: Callable[[], Iterable[Tensor]], in_half_precision: float) -> str | None:
        try:
            if self.model.dtype == torch.float32:
                agrees = all(error.max() <= 1e-3 for error in errors())
            else:
                agrees = all(error.median() <= in_half_precision for error in errors())
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # of any model's code
            return cause(error).rstrip(".")
        return None if agrees else _DIFFERS


@contextmanager
def probing(backbone: "Backbone") -> Iterator[Probe]:
    training = backbone.model.training
    try:
        with torch.no_grad(), running(backbone.model.eval()):
            yield Probe(backbone)
    finally:
        backbone.release()
        backbone.model.train(training)


def _errors(ours: Tensor, theirs: Tensor) -> Tensor:
    return (ours - theirs).float().norm(dim=1) / theirs.float().norm(dim=1).clamp(min=1e-6)
