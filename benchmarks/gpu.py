"""Checks, then times, scoring, decoding and the kernels on a GPU, with a random model like Qwen2.5-1.5B.

It needs only torch, triton and transformers: nothing is installed or downloaded. `--rehearse` runs the same
code on the CPU with tiny sizes and Triton's interpreter; its figures mean nothing.
"""

# ruff: noqa: E402
import argparse
import copy
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

if "--rehearse" in sys.argv:
    os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
sys.path[1:1] = [str(Path(__file__).parents[1] / folder) for folder in ("", "kernels")]

import peers
import torch
from timing import header, medians, row, seconds
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen2Config

from prm.model.backbone import Backbone
from prm.model.cache import PagedCache, last_states
from prm.policies.decoding import PagedDecoder, PlainDecoder, choose
from prm_kernels import SlotTable, TreePlan, paged_attention, step_logprobs, step_scores, tree_attention

FULL = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
}
TINY = FULL | {"vocab_size": 300, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2}


class Bench:
    def __init__(self, rehearse: bool) -> None:
        self.device = torch.device("cpu" if rehearse else "cuda")
        self.config = Qwen2Config(**TINY if rehearse else FULL, tie_word_embeddings=True)
        self.step_tokens = 2 if rehearse else 32
        self.traces = 2 if rehearse else 32
        self.rounds = 1 if rehearse else 9
        self.new_tokens = 2 if rehearse else 32
        with self.device:
            self.plain = AutoModelForCausalLM.from_config(
                self.config, dtype=torch.bfloat16, attn_implementation="sdpa"
            ).eval()
        self.cache = PagedCache(Backbone(copy.deepcopy(self.plain)))
        assert self.cache.backbone.uses_tree
        self.weight = torch.randn(self.config.hidden_size, device=self.device) * self.config.hidden_size**-0.5
        self.compile = partial(torch.compile, fullgraph=True, backend="aot_eager" if rehearse else "inductor")

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, device=self.device) * scale).bfloat16().requires_grad_()

    def scores(self) -> None:
        width, steps = self.config.hidden_size, 8 * self.traces
        leaves = [self.leaf(steps * self.step_tokens, width), self.leaf(width, scale=width**-0.5)]
        leaves += [self.leaf(1), self.leaf(width)]
        positions = torch.arange(1, steps + 1, device=self.device) * self.step_tokens - 1
        offsets = torch.arange(0, steps + 1, 8, device=self.device)
        owners = torch.arange(steps, device=self.device) // 8
        targets = torch.rand(steps, device=self.device)

        def ours(hidden: Tensor, weight: Tensor, bias: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
            options = {"norm_weight": gain, "targets": targets, "backend": "triton", "check_values": False}
            result = step_scores(hidden, positions, offsets, weight, bias, **options)
            return result.loss, result.scores, result.rewards

        def eager(hidden: Tensor, weight: Tensor, bias: Tensor, gain: Tensor) -> tuple[Tensor, ...]:
            rows = hidden[positions].float()
            rows = rows * torch.rsqrt(rows.square().mean(1, keepdim=True) + 1e-6) * gain
            logits = (rows * weight).sum(1) + bias
            loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
            scores = logits.sigmoid()
            return loss, scores, scores.new_ones(self.traces).scatter_reduce(0, owners, scores, "amin")

        self._kernel("`step_scores`", ours, eager, leaves)

    def logprobs(self) -> None:
        width, vocabulary, tokens = (
            self.config.hidden_size,
            self.config.vocab_size,
            8 * self.traces * self.step_tokens,
        )
        leaves = [self.leaf(tokens, width), self.leaf(vocabulary, width, scale=width**-0.5)]
        positions, targets = (
            torch.arange(tokens, device=self.device),
            torch.randint(vocabulary, (tokens,), device=self.device),
        )
        offsets = torch.arange(0, tokens + 1, self.step_tokens, device=self.device)

        def ours(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
            result = step_logprobs(
                hidden, weight, positions, targets, offsets, backend="triton", check_values=False
            )
            return result.steps.sum(), result.tokens

        def eager(hidden: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
            chosen = (
                (hidden @ weight.T).log_softmax(-1, dtype=torch.float32).gather(1, targets[:, None])[:, 0]
            )
            return chosen.sum(), chosen

        self._kernel("`step_logprobs`", ours, eager, leaves)

    def check_attention(self) -> None:
        """The half-precision path, forward and backward, against SDPA in fp32."""
        plan = TreePlan(self._candidates(), self.device)
        leaves = [self.leaf(len(plan), heads, 128) for heads in (12, 2, 2)]
        slope = torch.randn(len(plan), 12, 128, device=self.device)
        results = []
        for dtype in (torch.bfloat16, torch.float32):
            output = tree_attention(*(leaf.to(dtype) for leaf in leaves), plan)
            results.append([output, *torch.autograd.grad((output * slope).sum(), leaves)])
        for actual, wanted in zip(*results, strict=True):
            assert (actual.float() - wanted.float()).norm() < 0.02 * wanted.float().norm()

    def paged_attention(self) -> None:
        for name, queries in (("reading 128 tokens", 4 * self.step_tokens), ("decoding", 1)):
            rows, keys = 2 * self.traces, 32 * self.step_tokens
            memory, query = (
                self.leaf(rows * keys, 2, 2, 128).detach(),
                self.leaf(rows * queries, 12, 128).detach(),
            )
            table = SlotTable(
                torch.randperm(rows * keys).int(), torch.full((rows,), queries), torch.full((rows,), keys)
            )
            rivals = {
                way: partial(paged_attention, query, memory, table, backend=way)
                for way in ("triton", "torch")
            }
            torch.testing.assert_close(*(work() for work in rivals.values()), atol=0.02, rtol=0.02)
            self._time(f"`paged_attention`, {name}", rivals, "torch")

    def best_of_16(self) -> None:
        traces = [trace for _ in range(self.traces // 4 + 1) for trace in self._candidates()]

        def ours() -> list[list[float]]:
            scores = self._score(traces)
            self.cache.clear()  # now, so that the next run's peak counts what the cache holds
            return scores

        rivals = {"ours": ours, "padded SDPA": partial(peers.score, self.plain, self.weight, traces, 16)}
        torch.testing.assert_close(*(work() for work in rivals.values()), atol=0.05, rtol=0)
        padded = sum(
            16 * max(sum(map(len, t)) for t in traces[i : i + 16]) for i in range(0, len(traces), 16)
        )
        self._time(
            f"Best of 16 ({padded / len(TreePlan(traces)):.2f} times the tokens when padded)",
            rivals,
            "padded SDPA",
        )

    def one_more_step(self) -> None:
        traces = self._candidates()
        self._score(traces)

        def longer() -> list:
            return [[*trace, self._segment(2, 2)] for trace in traces]

        ways = {
            "ours": self._score,
            "padded SDPA": partial(peers.score, self.plain, self.weight, batch_size=16),
        }
        same = longer()
        torch.testing.assert_close(*(way(same) for way in ways.values()), atol=0.05, rtol=0)
        self._time(
            "One more step on 16 traces",
            {k: lambda way=way: way(longer()) for k, way in ways.items()},
            "padded SDPA",
        )

    @torch.inference_mode()
    def decoding(self) -> None:
        prefixes = [
            tuple(trace[:2]) for trace in self._candidates()[: self.traces // 4 + 1] for _ in range(8)
        ]
        rows = list(range(len(prefixes)))

        def sample(make: Callable, forced: list[int] | None = None) -> Tensor:
            self.cache.clear()
            (decoder := make()).add(prefixes)
            for _ in range(self.new_tokens):
                tokens, _ = choose(decoder.logits, torch.rand(len(rows)).tolist(), [False] * len(rows))
                decoder.advance(rows, forced or tokens)
            return decoder.logits

        ways = {"ours": partial(PagedDecoder, self.cache), "transformers": partial(PlainDecoder, self.plain)}
        actual, wanted = (sample(make, rows) for make in ways.values())
        assert (actual - wanted).norm() < 0.1 * wanted.norm()
        name = f"{self.new_tokens} tokens for each of {len(rows)} rollouts"
        self._time(name, {label: partial(sample, make) for label, make in ways.items()}, "transformers")

    def _score(self, traces: list) -> list[list[float]]:
        readings = sorted(
            (one for batch in self.cache.read(traces, 4096) for one in batch), key=lambda r: r.number
        )
        hidden = last_states([pages[-1] for one in readings for pages in one.segments[1:]])
        scores = iter((hidden.float() @ self.weight).sigmoid().tolist())
        return [[next(scores) for _ in trace[1:]] for trace in traces]

    def _segment(self, low: int, high: int) -> tuple[int, ...]:
        length = int(torch.randint(low * self.step_tokens // 2, high * self.step_tokens // 2 + 1, ()))
        return tuple(torch.randint(self.config.vocab_size, (length,)).tolist())

    def _candidates(self) -> list:
        """A prompt of 256 tokens, and 16 answers of 4 to 12 steps of 16 to 64 tokens, all different."""
        prompt = self._segment(16, 16)
        return [
            [prompt, *(self._segment(1, 4) for _ in range(int(torch.randint(4, 13, ()))))] for _ in range(16)
        ]

    def _kernel(self, name: str, ours: Callable, eager: Callable, leaves: list[Tensor]) -> None:
        def both_ways(function: Callable) -> tuple[Tensor, ...]:
            outputs = function(*leaves)
            return *(output.detach() for output in outputs), *torch.autograd.grad(outputs[0], leaves)

        functions = {
            "ours": ours,
            "ours, compiled": self.compile(ours),
            "eager": eager,
            "eager, compiled": self.compile(eager),
        }
        expected = both_ways(eager)
        for label, function in functions.items():
            for actual, wanted in zip(both_ways(function), expected, strict=True):
                error = (actual.float() - wanted.float()).norm() / wanted.float().norm()
                assert error < 0.02, f"{name}, {label}: a relative error of {error:.3g}"
        del expected, actual, wanted
        self._time(f"{name} with backward", {k: partial(both_ways, f) for k, f in functions.items()}, "eager")
        self._time(
            f"{name}, forward",
            {k: torch.no_grad()(partial(f, *leaves)) for k, f in functions.items()},
            "eager",
        )

    def _time(self, name: str, rivals: dict[str, Callable[[], object]], peer: str) -> None:
        peaks = {label: self._peak(work) for label, work in rivals.items()}
        times = medians(
            {label: partial(seconds, work) for label, work in rivals.items()}, self.rounds, quiet=True
        )
        for label, taken in times.items():
            row(name, label, f"{1000 * taken:.3f}", f"{times[peer] / taken:.2f}", peaks[label])

    def _peak(self, work: Callable[[], object]) -> str:
        work()  # compiles and tunes
        if self.device.type != "cuda":
            return ""
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("There is no GPU here. --rehearse tries the script on the CPU.")
    print(
        "A rehearsal on the CPU" if args.rehearse else torch.cuda.get_device_name(),
        "with torch",
        torch.__version__,
    )
    torch.manual_seed(0)
    start = time.monotonic()
    bench = Bench(args.rehearse)
    header("Work, in bf16", "By", "Milliseconds", "Speed against the peer", "Peak MiB")
    # The last two compile with inductor, which takes longest.
    for part in (
        bench.paged_attention,
        bench.best_of_16,
        bench.one_more_step,
        bench.decoding,
        bench.check_attention,
        bench.scores,
        bench.logprobs,
    ):
        part()
    print(f"\nIt took {time.monotonic() - start:.0f} seconds.")


if __name__ == "__main__":
    main()
