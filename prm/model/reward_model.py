"""A backbone and a head: one logit for each step."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from prm.model.backbone import Backbone
from prm.model.config import HeadConfig
from prm.model.heads import head_class
from prm.model.heads.probe import ProbeHead
from prm.model.states import Logprobs, States
from prm_kernels import StepScores, TreePlan
from prm_kernels.ops.layout import segment_sums
from prm_kernels.ops.scores import Aggregate


class RewardModel(nn.Module):
    """An implicit PRM may have a reference: `reference` if given, or else the model without its adapter."""

    def __init__(
        self, model: PreTrainedModel, head: HeadConfig, reference: PreTrainedModel | None = None
    ) -> None:
        super().__init__()
        self.backbone = Backbone(model)
        self.head = head_class(head.kind)(head, model.get_output_embeddings().in_features)
        self.reference = None if reference is None else Backbone(reference.requires_grad_(False))

    @property
    def backbones(self) -> list[Backbone]:
        return [self.backbone, self.reference] if self.reference else [self.backbone]

    @contextmanager
    def as_reference(self) -> Iterator[Backbone]:
        if self.reference:
            yield self.reference
            return
        from prm.model.lora import adapter_off  # peft takes seconds to import

        with adapter_off(self.backbone.model):
            yield self.backbone

    @torch.no_grad()
    def reference_logprobs(self, plan: TreePlan) -> Tensor:
        """[steps]."""
        with self.as_reference() as backbone:
            sums: Tensor = backbone(plan, logprobs=True)[1].steps
        return sums

    @property
    def probe(self) -> ProbeHead | None:
        return self.head if isinstance(self.head, ProbeHead) else None

    def forward(
        self,
        plan: TreePlan,
        aggregate: Aggregate = "min",
        temperature: float = 1.0,
        targets: Tensor | None = None,
        loss_weights: Tensor | None = None,
    ) -> tuple[StepScores, Logprobs | None]:
        """Scores for `plan.step_nodes()`, and their log-probabilities if the head reads them."""
        if self.probe:
            return self.head(self.probed(plan), None, aggregate, temperature, targets, loss_weights), None
        reference = self.reference_logprobs(plan) if self.head.config.reference else 0
        states, logprobs = self.backbone(plan, logprobs=self.head.needs_logprobs)
        sums = None if logprobs is None else logprobs.steps - reference
        return self.head(states, sums, aggregate, temperature, targets, loss_weights), logprobs

    def probed(self, plan: TreePlan) -> States:
        """A probe's sums for each step, without the cache."""
        assert self.probe
        with self.backbone.tapping(self.probe.layers) as taps:
            (hidden, ends, lengths), logprobs = self.backbone.row_by_row(plan)
        assert logprobs
        sizes = [size for steps in lengths for size in steps]
        rows = plan.index(
            [end - back for end, n in zip(ends.tolist(), sizes, strict=True) for back in range(n)[::-1]]
        )
        ids = plan.input_ids[plan.index(plan.tokens(plan.step_nodes()))]
        states = [torch.cat(parts)[rows] for parts in taps]
        terms = self.probe.terms(self.backbone, ids, logprobs.tokens, hidden[rows - 1], states)
        return States(segment_sums(terms, plan.offsets(sizes)), plan.index(range(len(sizes))), lengths)
