"""A backbone and a head: one logit for each step."""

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
    def __init__(self, model: PreTrainedModel, head: HeadConfig) -> None:
        super().__init__()
        self.backbone = Backbone(model)
        self.head = head_class(head.kind)(head, model.get_output_embeddings().in_features)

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
        states, logprobs = self.backbone(plan, logprobs=self.head.needs_logprobs)
        sums = None if logprobs is None else logprobs.steps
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
