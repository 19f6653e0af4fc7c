"""Prefix trees, their attention, and the fused scoring kernels. Needs only torch."""

from prm_kernels.attention import attention_path, tree_attention
from prm_kernels.attention.paged import SlotTable, paged_attention
from prm_kernels.ops import StepLogprobs, StepScores, step_logprobs, step_scores
from prm_kernels.tree import Context, Segments, TreePlan, pack, step_places

__all__ = [
    "Context",
    "Segments",
    "SlotTable",
    "StepLogprobs",
    "StepScores",
    "TreePlan",
    "attention_path",
    "pack",
    "paged_attention",
    "step_logprobs",
    "step_places",
    "step_scores",
    "tree_attention",
]
