"""Scoring beside vLLM, and sampling beside vLLM and llama.cpp, on an otherwise idle CPU.

Both peers are optional. docs/speed.md says how to install them.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from pathlib import Path

import llama_cpp
import torch
import workloads
from timing import header, medians, row, seconds

from prm import Item, Scorer
from prm.model.config import ImportConfig
from prm.model.export import export
from prm.model.loading import load_language_model
from prm.model.precision import DTYPES
from prm.model.products import PackedLinear
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_kernels.hardware import cpu, has_bf16

LONG_CHARACTERS = 19_500  # a little under the model's 8,192 tokens
ROLLOUTS = {"n": 8, "temperature": 0.7, "max_tokens": 128}
# Each: its calls, whether vLLM gives only the last score, and the rule that cuts a response.
SCORING: dict[str, Callable[[Path], tuple[list[list[Item]], bool, str]]] = {
    "best_of_16": lambda data: ([workloads.best_of_16(data)], False, "auto"),
    "best_of_8_math": lambda data: ([workloads.best_of_8(data, 3)], False, "auto"),
    "unrelated": lambda data: ([workloads.unrelated(data)], False, "auto"),
    "steps_every": lambda data: (workloads.step_by_step(data), False, "auto"),
    "steps_last": lambda data: (workloads.step_by_step(data), True, "auto"),
    "gsm8k_steps_every": lambda data: (workloads.step_by_step(data, math=False), False, "auto"),
    "gsm8k_steps_last": lambda data: (workloads.step_by_step(data, math=False), True, "auto"),
    "long_last": lambda data: (workloads.polls(data, LONG_CHARACTERS), True, "paragraphs"),
    "long_16_steps_last": lambda data: (workloads.polls(data, LONG_CHARACTERS), True, "paragraphs:16"),
}


@contextmanager
def vllm(
    python: Path, folder: Path, runner: str, precision: str
) -> Iterator[Callable[..., tuple[float, list]]]:
    dtype = str(DTYPES[precision]).removeprefix("torch.")
    command = [python, Path(__file__).with_name("vllm_worker.py"), folder, runner, dtype]
    environment = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    with (log := folder / "vllm.log").open("w") as output:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": output}
        with subprocess.Popen(command, env=environment, text=True, **pipes) as worker:

            def ask(calls: list, **settings: object) -> tuple[float, list]:
                print(json.dumps({"calls": calls, "settings": settings}), file=worker.stdin, flush=True)
                reply = worker.stdout.readline()
                assert reply, log.read_text()[-4000:]
                return json.loads(reply)

            yield ask


@torch.inference_mode()
def best_matrix_speed(precision: str) -> float:
    """FLOPs a second of one of the model's products, by the best route and batch, with warm weights."""
    layer, speeds = torch.nn.Linear(576, 1536, bias=False, dtype=DTYPES[precision]), []
    for product in (layer, PackedLinear(layer.weight, None)):
        for rows in (256, 1024):
            states = torch.randn(rows, 576).to(layer.weight)
            taken = sorted(seconds(partial(product, states)) for _ in range(41))[20]
            speeds.append(2 * rows * layer.weight.numel() / taken)
    return max(speeds)


def flops(scorer: Scorer, calls: list[list[Item]]) -> int:
    """Of the products and attention that the distinct prefixes of these calls need."""
    config, seen, total = scorer.model.backbone.model.config, set(), 0
    width, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
    weights = width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    for trace in (scorer.encode(item).content for items in calls for item in items):
        for count, stop in enumerate(accumulate(map(len, trace)), 1):
            if (prefix := tuple(trace[:count])) not in seen:
                seen.add(prefix)
                total += sum(2 * weights + 4 * width * (at + 1) for at in range(stop - len(prefix[-1]), stop))
    return total * config.num_hidden_layers


def race(name: str, scorer: Scorer, peer: Callable | None, args: argparse.Namespace, precision: str) -> None:
    """Ours starts from text and vLLM from token ids, each with an empty cache. Their scores must agree."""
    calls, last_only, scorer.split = SCORING[name](args.data)
    traces = [
        [
            {
                "ids": [t for one in trace for t in one],
                "ends": [n - 1 for n in accumulate(map(len, trace))][1:],
            }
            for trace in (scorer.encode(item).content for item in items)
        ]
        for items in calls
    ]
    replies, best = [], []

    def ours() -> float:
        replies.clear()
        scorer.forget()
        best.append(best_matrix_speed(precision))
        return seconds(lambda: replies.extend(map(scorer.score, calls)))

    def theirs() -> float:
        taken, scores = peer(traces, last_only=last_only)
        wanted = [
            one.scores[-1:] if last_only else one.scores for reply in replies for one in reply.require()
        ]
        torch.testing.assert_close(scores, wanted, atol=1e-4 if precision == "fp32" else 0.05, rtol=0)
        return taken

    times = medians({"ours": ours} | ({"vLLM": theirs} if peer else {}), args.rounds)
    tokens, computed = (
        sum(getattr(r.usage, kind) for r in replies) for kind in ("tokens", "computed_tokens")
    )
    against = [f"{times['vLLM']:.1f}", f"{times['vLLM'] / times['ours']:.2f}"] if peer else ["", ""]
    share = f"{flops(scorer, calls) / times['ours'] / max(best):.0%} of {max(best) / 1e9:.0f}"
    row(name, precision, tokens, computed, f"{times['ours']:.1f}", *against, share)


def scoring(args: argparse.Namespace, names: list[str], precision: str, folder: Path) -> None:
    workloads.save_model(folder / "prm")
    export(folder / "prm", folder / "export", ImportConfig(), precision)
    scorer = Scorer.load(folder / "prm", precision=precision)
    scorer.score(workloads.unrelated(args.data, 4))
    with ExitStack() as stack:
        peer = args.vllm and stack.enter_context(vllm(args.vllm, folder / "export", "pooling", precision))
        if peer:
            peer([[{"ids": list(range(n, 200)), "ends": [0]} for n in range(4)]], last_only=False)
        header(
            "Work", "Precision", "Tokens", "We compute", "Our seconds", "vLLM's", "Ratio", "Share of GFLOP/s"
        )
        for name in names:
            race(name, scorer, peer, args, precision)


def sampling(args: argparse.Namespace, precision: str, folder: Path) -> None:
    """Each draws its own samples from one distribution, so they are compared by the token."""
    config = SamplingConfig(
        precision=precision, temperature=ROLLOUTS["temperature"], max_new_tokens=ROLLOUTS["max_tokens"]
    )
    policy = LocalPolicy.load(workloads.MODEL, config)
    requests = [
        Request(*start, ROLLOUTS["n"], seed) for seed, start in enumerate(workloads.rolled_out(args.data))
    ]
    prefixes = [policy.codec.input_ids(request.prompt, request.prefix) for request in requests]

    def per_1000(work: Callable[[], list[int]]) -> float:
        counts = []
        return 1000 * seconds(lambda: counts.extend(work())) / sum(counts)

    def ours() -> list[int]:
        policy.forget()
        return [completion.tokens for group in policy.generate(requests) for completion in group]

    rivals = {"ours": ours}
    with ExitStack() as stack:
        if args.vllm:
            for part in load_language_model(workloads.MODEL, DTYPES[precision]):
                part.save_pretrained(folder / "policy")
            peer = stack.enter_context(vllm(args.vllm, folder / "policy", "generate", precision))
            peer([prefixes[:2]], **ROLLOUTS | {"max_tokens": 2})
            rivals["vLLM"] = lambda: peer([prefixes], **ROLLOUTS)[1]
        if args.llama_server:
            options = f"-t {torch.get_num_threads()} {args.llama_options}"
            http = stack.enter_context(
                llama_cpp.serving(args.llama_server, workloads.MODEL, folder, DTYPES[precision], options)
            )
            body = {"n_cmpl": ROLLOUTS["n"], "n_predict": ROLLOUTS["max_tokens"], "samplers": ["temperature"]}

            def complete(ids: list[int]) -> list[int]:
                reply = http.post(
                    "/completion", json=body | {"prompt": ids, "temperature": config.temperature}
                )
                return [one["tokens_predicted"] for one in reply.raise_for_status().json()]

            clients = stack.enter_context(ThreadPoolExecutor(len(prefixes)))
            rivals["llama.cpp"] = lambda: [n for counts in clients.map(complete, prefixes) for n in counts]
        times = medians({name: partial(per_1000, work) for name, work in rivals.items()}, args.rounds)
    header("Sampler", "Precision", "Tokens a second", "Its time over ours")
    for name, taken in times.items():
        row(name, precision, f"{1000 / taken:.0f}", f"{taken / times['ours']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/speed.md")
    parser.add_argument("--vllm", type=Path, help="the Python of an environment with vLLM's CPU build")
    parser.add_argument("--llama-server", type=Path)
    parser.add_argument("--llama-options", default="-np 32 -c 8192 --kv-unified --cache-ram 0")
    parser.add_argument("--only", nargs="+", choices=[*SCORING, "rollouts"], default=[*SCORING, "rollouts"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(cpu()["cpu_name"], torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), "threads")
    for precision in ["fp32", "bf16"][: 1 + has_bf16(torch.device("cpu"))]:
        with tempfile.TemporaryDirectory() as folder:
            if names := [name for name in args.only if name in SCORING]:
                scoring(args, names, precision, Path(folder))
            if "rollouts" in args.only:
                sampling(args, precision, Path(folder))


if __name__ == "__main__":
    main()
