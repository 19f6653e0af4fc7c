"""Training beside TRL, int8, shared cores and memory, with SmolLM2-135M. Run it on an otherwise idle CPU."""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, redirect_stdout
from functools import partial
from pathlib import Path

import memory
import peers
import torch
import workloads
from timing import header, medians, row, seconds

from prm import Scorer
from prm.model.backbone import Backbone
from prm.model.checkpoint import Checkpoint
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm_recipes.tiny import tiny_policy
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine
from prm_train.objectives.base import Example
from prm_train.objectives.sft import SFTObjective
from prm_train.objectives.steps import StepExample, StepObjective


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.data, self.folder = args, args.data, folder
        workloads.save_model(folder)
        self.scorer = Scorer.load(folder)

    def training(self) -> None:
        examples = [
            StepExample(self.scorer.encode(item).content, [float(right)] * len(item.steps), right)
            for item, right in workloads.training(self.data)
        ]
        examples = [StepExample([(1, 2), (3,)], [1.0], True)] * 8 + examples  # one update to warm up
        rows = []
        for example in examples:
            labels = [-100] * len(example.segments[0])
            for segment in example.segments[1:]:
                labels += [-100] * (len(segment) - 1) + [int(example.correct)]
            rows.append({"input_ids": peers.flat(example.segments).tolist(), "labels": labels})

        def ours() -> float:
            objective = StepObjective(Checkpoint.load(self.folder).model, lm_loss_weight=0)
            with redirect_stdout(sys.stderr), closing(Engine(objective, EngineConfig(), updates=5)) as engine:
                taken = [seconds(partial(engine.update, examples[i : i + 8])) for i in range(0, len(rows), 8)]
            return sum(taken[1:])

        def trl() -> float:
            command = [sys.executable, Path(__file__).with_name("trl_peer.py"), workloads.MODEL]
            environment = self.args.environment | {
                "PYTHONPATH": str(self.args.trl),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            done = subprocess.run(
                command, input=json.dumps(rows), env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            result = json.loads(done.stdout)
            # Its head has two rows where ours has one.
            assert (
                result["weights"]
                == sum(p.numel() for p in Checkpoint.load(self.folder).model.parameters()) + 577
            )
            assert result["version"] == "1.13.0"
            return result["seconds"]

        times = medians({"ours": ours, "TRL": trl}, self.args.rounds)
        header("Training, our seconds", "TRL 1.13.0's", "Ratio")
        row(f"{times['ours']:.1f}", f"{times['TRL']:.1f}", f"{times['TRL'] / times['ours']:.2f}")

    def precisions(self) -> None:
        items, scores = workloads.unrelated(self.data), {}
        scorers = {name: Scorer.load(self.folder, precision=name) for name in ("fp32", "bf16", "int8")}

        def work(name: str) -> None:
            scorers[name].forget()
            scores[name] = torch.tensor(
                [s for result in scorers[name].score(items).require() for s in result.scores]
            )

        times = medians({name: partial(seconds, partial(work, name)) for name in scorers}, self.args.rounds)
        header(
            "Precision",
            "Seconds",
            "Speed against fp32",
            "Scores' deviation",
            "Mean move",
            "Largest move",
            "Correlation",
        )
        for name, own in scores.items():
            moved, correlation = (
                (own - scores["fp32"]).abs(),
                torch.stack([own, scores["fp32"]]).corrcoef()[0, 1],
            )
            figures = (f"{value:.4f}" for value in (own.std(), moved.mean(), moved.max(), correlation))
            row(name, f"{times[name]:.1f}", f"{times['fp32'] / times[name]:.2f}", *figures)

    def shared_cores(self) -> None:
        """Beside busy loops. Small operators suffer most, so the quickstart's policy is timed too."""
        items, (model, tokenizer) = workloads.unrelated(self.data, 4), tiny_policy(seed=0)
        policy = LocalPolicy(copy.deepcopy(model), tokenizer, SamplingConfig(max_new_tokens=48))
        requests = [Request(f"{n} + 1", n=8, seed=n) for n in range(64)]
        examples = [Example([(n % 20, n // 20), (1, 2, 3) * 12]) for n in range(64)]
        objective, threads = SFTObjective(Backbone(model)), torch.get_num_threads()
        with redirect_stdout(sys.stderr), closing(Engine(objective, EngineConfig(), updates=10**6)) as engine:
            works = {
                "Scoring, 135M": lambda: (self.scorer.forget(), self.scorer.score(items)),
                "Sampling, tiny": lambda: policy.generate(requests),
                "Training, tiny": lambda: [engine.update(examples) for _ in range(5)],
            }
            times = {}
            for loops in (0, threads // 2, threads, 3 * threads):
                with ExitStack() as stack:
                    for _ in range(loops):
                        loop = stack.enter_context(
                            subprocess.Popen([sys.executable, "-c", "while True: pass"])
                        )
                        stack.callback(loop.kill)
                    times[loops] = medians(
                        {k: partial(seconds, w) for k, w in works.items()}, self.args.rounds
                    )
        header("Busy loops", "Slower by a fair share", *works)
        for loops, taken in times.items():
            row(
                loops,
                f"{1 + loops / threads:.1f}",
                *(f"{taken[name] / times[0][name]:.1f}" for name in works),
            )


PARTS: dict[str, Callable[[Bench], None]] = {
    "training": Bench.training,
    "precisions": Bench.precisions,
    "shared_cores": Bench.shared_cores,
    "logprobs": lambda _: memory.logprobs(),
    "large_trees": lambda _: memory.large_trees(),
    "many_traces": lambda bench: memory.many_traces(bench.folder, bench.data),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/speed.md")
    parser.add_argument("--trl", type=Path, required=True, help="a folder with TRL 1.13.0 installed in it")
    parser.add_argument("--only", nargs="+", choices=list(PARTS), default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not (args.data / "gsm8k").is_dir():
        parser.error(f"{args.data} does not hold the benchmark's data. docs/speed.md lists the files.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    args.environment = dict(os.environ)  # DeepSpeed adds its rank's variables, which TRL must not see
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        for name, run in PARTS.items():
            if name in args.only:
                run(bench)


if __name__ == "__main__":
    main()
