"""A device's fast paths against the plain ones, forward and backward, on small inputs of awkward sizes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from prm_kernels.attention import attention_path, tree_attention
from prm_kernels.attention.paged import SlotTable, paged_attention
from prm_kernels.ops import step_logprobs, step_scores
from prm_kernels.ops.dispatch import Backend, choose_backend
from prm_kernels.tree import TreePlan

# Of the relative error in any one output or gradient.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
HEAD_SIZE = 128


def comparisons(device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], float]]:
    """For each fast path that such tensors take, a function that measures its relative error."""
    found: dict[str, Callable[[torch.device, torch.dtype], float]] = {}
    if choose_backend("auto", device) == "triton":
        found |= {"step_scores": _scores, "step_logprobs": _logprobs, "paged_attention": _paged}
    if attention_path(device, dtype, HEAD_SIZE) != "sdpa":
        found |= {"attention": _attention}
    return {name: partial(measure, device, dtype) for name, measure in found.items()}


def _scores(device: torch.device, dtype: torch.dtype) -> float:
    positions, offsets = (torch.tensor(v, device=device) for v in ([3, 8, 3, 5, 0], [0, 2, 5]))
    targets = torch.linspace(0, 1, 5, device=device)

    def run(backend: Backend, hidden: Tensor, weight: Tensor, bias: Tensor, gain: Tensor) -> Sequence[Tensor]:
        result = step_scores(
            hidden, positions, offsets, weight / 16, bias, norm_weight=gain, targets=targets, backend=backend
        )
        return [output for output in result if output is not None]

    shapes = (9, 200), (200,), (1,), (200,)
    return _error(partial(run, "triton"), partial(run, "torch"), shapes, device, dtype)


def _logprobs(device: torch.device, dtype: torch.dtype) -> float:
    tokens, offsets = torch.arange(150, device=device), torch.tensor([0, 70, 150], device=device)

    def run(backend: Backend, hidden: Tensor, weight: Tensor) -> Sequence[Tensor]:
        return step_logprobs(hidden, weight, tokens % 90, tokens * 2, offsets, scale=0.1, backend=backend)

    return _error(partial(run, "triton"), partial(run, "torch"), [(90, 200), (301, 200)], device, dtype)


def _attention(device: torch.device, dtype: torch.dtype) -> float:
    plan = TreePlan([[(1,) * 150, (2,) * 70], [(1,) * 150, (3,) * 9], [(4,) * 33]], device)

    def run(precision: torch.dtype, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return [tree_attention(query.to(precision), key.to(precision), value.to(precision), plan).float()]

    shapes = [(len(plan), heads, HEAD_SIZE) for heads in (6, 2, 2)]
    return _error(partial(run, dtype), partial(run, torch.float32), shapes, device, dtype)  # fp32 takes SDPA


def _paged(device: torch.device, dtype: torch.dtype) -> float:
    """Reading runs of tokens, and then decoding one for each."""
    generator, keys, errors = torch.Generator().manual_seed(0), torch.tensor([150, 220, 33]), []
    slots = torch.randperm(int(keys.sum()), generator=generator).int()
    memory = torch.randn(len(slots), 2, 2, HEAD_SIZE, generator=generator).to(device, dtype)
    for queries in torch.tensor([[150, 70, 9], [1, 1, 1]]):
        query = torch.randn(int(queries.sum()), 6, HEAD_SIZE, generator=generator).to(device, dtype)
        table = SlotTable(slots, queries, keys)
        plain = paged_attention(query.float(), memory.float(), table, backend="torch")
        errors.append((paged_attention(query, memory, table, backend="triton") - plain).norm() / plain.norm())
    return torch.stack(errors).max().item()


@torch.enable_grad()
def _error(
    fast: Callable[..., Sequence[Tensor]], plain: Callable[..., Sequence[Tensor]],
    shapes: Sequence[tuple[int, ...]], device: torch.device, dtype: torch.dtype,
) -> float:  # fmt: skip
    results = []
    for function in (fast, plain):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        leaves = [draw(shape).to(device, dtype).requires_grad_() for shape in shapes]
        outputs = function(*leaves)
        upstream = [draw(output.shape).to(output) for output in outputs]
        gradients = torch.autograd.grad(outputs, leaves, upstream)
        results.append([tensor.detach().float() for tensor in (*outputs, *gradients)])
    errors = [(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(*results, strict=True)]
    return torch.stack(errors).max().item()  # unlike Python's, this maximum keeps a NaN
