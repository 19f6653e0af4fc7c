"""A device's fast paths against the plain ones, forward and backward, on small inputs of awkward sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from prm_kernels.attention import tree_attention, varlen
from prm_kernels.attention.paged import SlotTable, paged_attention
from prm_kernels.ops import step_logprobs, step_scores
from prm_kernels.ops.dispatch import Backend, triton_suits
from prm_kernels.tree import TreePlan

# Of the relative error in any one output or gradient.
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
HEAD_SIZE = 128


def comparisons(device: torch.device, dtype: torch.dtype) -> dict[str, Callable[[], float]]:
    """For each path that such tensors could take, a function that measures its relative error."""
    names = ["step_scores", "step_logprobs", "paged_attention"] if triton_suits(device) else []
    names += [*varlen.candidates(device, dtype, HEAD_SIZE), "sdpa"]
    return {name: partial(measure, name, device, dtype) for name in names}


def measure(name: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> float:
    ops: dict[str, Callable[..., float]] = {
        "step_scores": _scores, "step_logprobs": _logprobs, "paged_attention": _paged
    }  # fmt: skip
    return ops.get(name, partial(_attention, name))(device, dtype, *sizes)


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


def _attention(path: str, device: torch.device, dtype: torch.dtype, dim: int = HEAD_SIZE) -> float:
    """With and without a window, against one dense mask in fp32."""
    plan = TreePlan([[(1,) * 150, (2,) * 70], [(1,) * 150, (3,) * 9], [(4,) * 33]], device)
    related = torch.zeros(len(plan), len(plan), dtype=torch.bool, device=device)
    for tokens in (plan.index(plan.tokens(nodes)) for nodes in plan.paths):
        related[tokens[:, None], tokens] = True
    back, windows = plan.position_ids[:, None] - plan.position_ids, (plan.longest, 40)

    def fast(query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        return [tree_attention(query, key, value, plan, window=size, path=path).float() for size in windows]

    def dense(*states: Tensor) -> Sequence[Tensor]:
        q, k, v = (one.float().repeat_interleave(6 // one.shape[1], 1).transpose(0, 1) for one in states)
        scores, masks = q @ k.mT * dim**-0.5, (related & (back >= 0) & (back < size) for size in windows)
        return [(scores.where(mask, -torch.inf).softmax(2) @ v).transpose(0, 1) for mask in masks]

    return _error(fast, dense, [(len(plan), heads, dim) for heads in (6, 2, 2)], device, dtype)


def _paged(
    device: torch.device,
    dtype: torch.dtype,
    dim: int = HEAD_SIZE,
    heads: int = 6,
    kv_heads: int = 2,
    sink: bool = True,
) -> float:
    """Reading runs of tokens, and then decoding one for each."""
    generator, keys, errors = torch.Generator().manual_seed(0), torch.tensor([150, 220, 33]), []
    slots = torch.randperm(int(keys.sum()), generator=generator).int()
    memory = torch.randn(len(slots), 2, kv_heads, dim, generator=generator).to(device, dtype)
    sinks = torch.randn(heads, generator=generator).to(device, dtype) if sink else None
    for queries, window in product(torch.tensor([[150, 70, 9], [1, 1, 1]]), (None, 48)):
        query = torch.randn(int(queries.sum()), heads, dim, generator=generator).to(device, dtype)
        attend = partial(paged_attention, table=SlotTable(slots, queries, keys), window=window, sinks=sinks)
        plain = attend(query.float(), memory.float(), backend="torch")
        errors.append((attend(query, memory, backend="triton") - plain).norm() / plain.norm())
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
