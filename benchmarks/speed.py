"""Ours and a peer in turn, on the CPU, with SmolLM2-135M in fp32. Run it on an otherwise idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path

import memory
import numpy as np
import peers
import torch
import workloads
from timing import header, medians, row, seconds

from prm import Item, Scorer
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec
from prm.model.encoder import text_ids
from prm.model.loading import load_language_model
from prm.model.reward_model import RewardModel
from prm.policies.base import Request, SamplingConfig
from prm.policies.local import LocalPolicy, choose
from prm.text.steps import join_steps
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine
from prm_train.objectives.steps import StepExample, StepObjective

AT_ITS_BEST = {"one at a time": (1, False), "sorted by length": (8, True)}


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.data, self.folder = args, args.data, folder
        model, self.tokenizer = load_language_model(workloads.MODEL)
        reward_model = RewardModel(model, HeadConfig())
        torch.manual_seed(0)
        self.weight = reward_model.head.weight.detach().normal_(std=0.02)
        Checkpoint(reward_model, self.tokenizer, ModelSpec()).save(folder)
        self.scorer = Scorer.load(folder)
        self.plain = load_language_model(workloads.MODEL)[0].eval()
        self._race([workloads.unrelated(self.data, 2)], {"warming up": (1, False)}, rounds=1)

    def best_of_8(self) -> None:
        items = workloads.best_of_8(self.data, self.args.problems)
        # One call, so that sorting by length has every trace to choose from.
        times = self._race([items], {"padded batches of 8": (8, False), **AT_ITS_BEST})
        self._report("Best of 8", times, ["padded batches of 8"])
        self._report("Best of 8", times, list(AT_ITS_BEST))

    def growing(self) -> None:
        items = workloads.growing(self.data)
        calls = [
            [Item(prompt=item.prompt, steps=item.steps[:count]) for item in items if len(item.steps) >= count]
            for count in range(1, max(len(item.steps) for item in items) + 1)
        ]
        times = self._race(calls, {"rescoring each prefix": (1, False)})
        self._report("One more step at a time", times, ["rescoring each prefix"])

    def unrelated(self) -> None:
        times = self._race([workloads.unrelated(self.data)], AT_ITS_BEST)
        self._report("Unrelated traces", times, list(AT_ITS_BEST))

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
            assert result["weights"] == sum(p.numel() for p in self.scorer.model.parameters()) + 577
            assert result["version"] == "1.13.0"
            return result["seconds"]

        self._report("Training", medians({"ours": ours, "TRL 1.13.0": trl}, self.args.rounds), ["TRL 1.13.0"])

    def rollouts(self) -> None:
        config = SamplingConfig(temperature=1.0, max_new_tokens=48)
        policy = LocalPolicy(load_language_model(workloads.MODEL)[0], self.tokenizer, config)
        end = [self.tokenizer.eos_token_id]
        traces = [
            [
                Request(item.prompt, join_steps(item.steps[:i], "lines"), 8, seed=i)
                for i in range(1, len(item.steps))
            ]
            for item in workloads.rolled_out(self.data)
        ]
        sampled = {}

        def ours() -> None:
            policy.cache.clear()
            groups = [group for requests in traces for group in policy.generate(requests)]
            sampled["ours"] = [completion.token_ids for group in groups for completion in group]

        def theirs(calls: list[list[Request]]) -> None:
            sampled["theirs"] = []
            for requests in calls:
                ids = [
                    policy.codec.prompt_ids(r.prompt) + text_ids(self.tokenizer, r.prefix) for r in requests
                ]
                draws = [np.random.default_rng(r.seed).random((8, 48), np.float32) for r in requests]
                prefixes = [torch.tensor(prefix) for prefix in ids for _ in range(8)]
                sampled["theirs"] += peers.generate(
                    self.plain, prefixes, torch.from_numpy(np.concatenate(draws)), end, choose
                )
            # A draw that falls on a boundary can go either way.
            same = sum(a == b for a, b in zip(*sampled.values(), strict=True))
            print(f"  {same} of {len(sampled['ours'])} rollouts are the same", file=sys.stderr)
            assert same >= 0.9 * len(sampled["ours"])

        ways = {
            "`generate`, a call a trace": traces,
            "`generate`, a call a prefix": [[r] for t in traces for r in t],
        }
        rivals = {"ours": ours} | {name: partial(theirs, calls) for name, calls in ways.items()}
        times = medians({name: partial(seconds, work) for name, work in rivals.items()}, self.args.rounds)
        self._report("8 rollouts of up to 48 tokens from each prefix", times, list(ways))

    def int8(self) -> None:
        items = workloads.unrelated(self.data)
        scorers, scores = {"int8": Scorer.load(self.folder, precision="int8"), "fp32": self.scorer}, {}

        def work(name: str) -> None:
            scorers[name].cache.clear()
            scores[name] = torch.tensor(
                [s for result in scorers[name].score(items).require() for s in result.scores]
            )

        times = medians({name: partial(seconds, partial(work, name)) for name in scorers}, self.args.rounds)
        moved = (scores["int8"] - scores["fp32"]).abs()
        header("int8 seconds", "fp32 seconds", "Ratio", "Scores' deviation", "Mean move", "Largest move")
        spread = [f"{value:.3f}" for value in (scores["fp32"].std(), moved.mean(), moved.max())]
        row(f"{times['int8']:.1f}", f"{times['fp32']:.1f}", f"{times['fp32'] / times['int8']:.2f}", *spread)

    def _race(
        self, calls: list[list[Item]], ways: dict[str, tuple[int, bool]], rounds: int = 0
    ) -> dict[str, float]:
        """Ours starts from text and an empty cache; the peers get token ids, and must give its scores."""
        encoded = [[self.scorer.encode(item).content for item in items] for items in calls]
        expected: list[float] = []

        def ours() -> None:
            self.scorer.cache.clear()
            expected[:] = [s for items in calls for r in self.scorer.score(items).require() for s in r.scores]

        def theirs(batch_size: int, by_length: bool) -> None:
            results = [
                peers.score(self.plain, self.weight, traces, batch_size, by_length) for traces in encoded
            ]
            scores = [score for result in results for steps in result for score in steps]
            torch.testing.assert_close(scores, expected, atol=1e-4, rtol=0)

        rivals = {"ours": ours} | {name: partial(theirs, *way) for name, way in ways.items()}
        return medians(
            {name: partial(seconds, work) for name, work in rivals.items()}, rounds or self.args.rounds
        )

    def _report(self, work: str, times: dict[str, float], peers: list[str]) -> None:
        best = min(peers, key=times.__getitem__)
        peer = best if len(peers) == 1 else f"at its best: {best}"
        row(work, peer, f"{times['ours']:.1f}", f"{times[best]:.1f}", f"{times[best] / times['ours']:.2f}")


RACES = ["best_of_8", "growing", "unrelated", "training", "rollouts"]
OTHERS: dict[str, Callable[[Bench], None]] = {
    "int8": Bench.int8,
    "logprobs": lambda _: memory.logprobs(),
    "large_trees": lambda _: memory.large_trees(),
    "many_traces": lambda bench: memory.many_traces(bench.folder, bench.data),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/speed.md")
    parser.add_argument("--trl", type=Path, required=True, help="a folder with TRL 1.13.0 installed in it")
    parser.add_argument("--only", nargs="+", choices=[*RACES, *OTHERS], default=[*RACES, *OTHERS])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--problems", type=int, default=6, help="for best of 8; the file has 100")
    args = parser.parse_args()
    if not (args.data / "gsm8k").is_dir():
        parser.error(f"{args.data} does not hold the benchmark's data. docs/speed.md lists the files.")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    args.environment = dict(os.environ)  # DeepSpeed adds its rank's variables, which TRL must not see
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        if races := [name for name in RACES if name in args.only]:
            header("Work", "Peer", "Our seconds", "Peer's seconds", "Ratio")
        for name in races:
            getattr(bench, name)()
        for name, run in OTHERS.items():
            if name in args.only:
                run(bench)


if __name__ == "__main__":
    main()
