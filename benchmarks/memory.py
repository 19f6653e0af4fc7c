"""Time and peak memory of single pieces of work, each in a fresh process. It needs Linux."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import workloads
from timing import header, row, seconds
from transformers import LlamaConfig, LlamaForCausalLM

from prm import Scorer
from prm.model.backbone import Backbone
from prm.model.cache import PagedCache
from prm_kernels import TreePlan, step_logprobs

Work = Callable[[], object]


def measure(prepare: Callable[..., Work], *args: object) -> tuple[float, float]:
    """Seconds, and the MiB by which the work raised the resident memory at its peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, *args).result()


def _measure(prepare: Callable[..., Work], *args: object) -> tuple[float, float]:
    def status(name: str) -> float:
        return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    work = prepare(*args)
    ctypes.CDLL(None).malloc_trim(0)  # or the work could hide in memory that its preparation freed
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status("VmRSS")
    return seconds(work), status("VmHWM") - before


def _logprobs(fused: bool) -> Work:
    tokens, vocabulary, width = 8192, 151_936, 576
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, requires_grad=True)
    weight = (torch.randn(vocabulary, width) / width**0.5).requires_grad_()
    targets, positions = torch.randint(vocabulary, (tokens,)), torch.arange(tokens)
    if fused:
        offsets = torch.arange(0, tokens + 1, 32)
        return lambda: step_logprobs(hidden, weight, positions, targets, offsets).steps.sum().backward()
    return lambda: (hidden @ weight.T).log_softmax(-1).gather(1, targets[:, None]).sum().backward()


def logprobs() -> None:
    (our_time, ours), (their_time, theirs) = measure(_logprobs, True), measure(_logprobs, False)
    header(
        "8k tokens, 152k vocabulary, with backward", "`step_logprobs`", "Logits, then log-softmax", "Share"
    )
    row("Peak MiB", f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.3f}")
    row("Seconds", f"{our_time:.1f}", f"{their_time:.1f}", f"{our_time / their_time:.2f}")


def _tree(shape: str, scale: int) -> list:
    def segment(length: int) -> tuple[int, ...]:
        return tuple(torch.randint(256, (length,)).tolist())

    torch.manual_seed(0)
    if shape == "candidates":
        prompt = segment(1024 * scale)
        return [[prompt, *(segment(32) for _ in range(4))] for _ in range(16 * scale)]
    return [[segment(192 * scale), *(segment(64) for _ in range(125 * scale))]]


def _large_tree(shape: str, scale: int, training: bool) -> Work:
    size = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    backbone = Backbone(LlamaForCausalLM(LlamaConfig(vocab_size=256, max_position_embeddings=2**15, **size)))

    def work(traces: list) -> None:
        if training:
            states, _ = backbone(TreePlan(traces))
            states.hidden[states.ends].sum().backward()
        else:
            list(PagedCache(backbone).read(traces, budget=2**16))

    work([[(1,) * 99, (2,)], [(1,) * 99, (3,)]])
    traces = _tree(shape, scale)
    return lambda: work(traces)


def large_trees() -> None:
    header("Tiny model, one tree", "Tokens", "Scoring: MiB", "Seconds", "Training: MiB", "Seconds")
    for shape in ("candidates", "one trace"):
        for scale in (1, 4):
            traces = _tree(shape, scale)
            name = f"{scale}k prompt, {len(traces)} candidates"
            name = name if shape == "candidates" else f"One trace of {len(traces[0]) - 1} steps"
            results = [measure(_large_tree, shape, scale, training) for training in (False, True)]
            row(name, len(TreePlan(traces)), *(cell for s, m in results for cell in (f"{m:.0f}", f"{s:.1f}")))


def _many(model: Path, data: Path, count: int) -> Work:
    scorer = Scorer.load(model, device="cpu")
    items = workloads.unrelated(data, count)
    scorer.score([{"prompt": "warm", "steps": ["up"]}])
    return lambda: scorer.score(items)


def many_traces(model: Path, data: Path) -> None:
    header("Unrelated traces", "Tokens", "Seconds", "Tokens a second", "Peak MiB")
    scorer = Scorer.load(model, device="cpu")
    for count in (16, 160):
        tokens = sum(scorer.encode(item).tokens for item in workloads.unrelated(data, count))
        taken, peak = measure(_many, model, data, count)
        row(count, tokens, f"{taken:.1f}", f"{tokens / taken:.0f}", f"{peak:.0f}")
