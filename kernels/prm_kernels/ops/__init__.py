"""The two fused heads. Each has an entry point, a PyTorch twin and a Triton implementation."""

from prm_kernels.ops.logprobs import StepLogprobs, step_logprobs
from prm_kernels.ops.scores import StepScores, step_scores

__all__ = ["StepLogprobs", "StepScores", "step_logprobs", "step_scores"]
