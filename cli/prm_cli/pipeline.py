"""`prm run`: every stage that a recipe names, in order."""

import hashlib
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from prm.data.files import atomic, write_json
from prm.data.readers import Reader
from prm.errors import PRMError
from prm.labelling.run import label_to_file
from prm.labelling.workers import LABEL_PACE, SAMPLING_PACE, SERVER_PACE
from prm.model.loading import load_language_model
from prm.model.scorer import Scorer
from prm.model.tiny import tiny_policy
from prm.policies.named import open_solver
from prm.policies.samples import Sample, Solver, accuracy, count_outcomes
from prm.progress import progress
from prm.settings import derive_seed
from prm_cli import evaluation
from prm_cli.problems import Splits
from prm_cli.recipe import GENERATED, TINY, Recipe
from prm_cli.report.page import write_report
from prm_cli.report.terminal import run_facts
from prm_cli.run_folder import RUN_FORMAT_VERSION, open_run
from prm_cli.selfplay import Players, play
from prm_train.course import PACE as TRAINING_PACE
from prm_train.reward_model import train_prm
from prm_train.selfplay.config import PACE as SELFPLAY_PACE
from prm_train.warm_start import WarmStart

# These change how fast a stage runs, and not what it makes.
PACE: dict[str, Any] = {
    "sampling": SAMPLING_PACE,
    "label": LABEL_PACE | {"judge": {"server": SERVER_PACE}},
    "scorer": {"batch_tokens", "cache_mb", "device"},
    "warm_start": TRAINING_PACE,
    "train": TRAINING_PACE,
    "selfplay": SELFPLAY_PACE,
}


class Pipeline:
    def __init__(self, recipe: Recipe, problems: Splits, out: Path) -> None:
        self.recipe, self.problems, self.out = recipe, problems, out
        self.policy, self.labels, self.prm = out / "policy", out / "labels.jsonl", out / "prm"

    def run(self) -> dict[str, Any]:
        plan = [
            # name, the recipe's keys that it is first to use, its output, its work
            (
                "warm_start",
                {"seed", "policy", "sampling", "verifier", "warm_start"},
                "policy",
                self._warm_start,
            ),
            ("label", {"label"}, "labels.jsonl", self._label),
            ("train", {"train"}, "prm", self._train),
            ("evaluate", {"evaluate", "scorer"}, None, self._evaluate),
        ]
        if self.recipe.selfplay:
            plan.append(("selfplay", {"selfplay"}, "selfplay", self._self_play))
        summary: dict[str, Any] = {
            "format_version": RUN_FORMAT_VERSION,
            "recipe": self.recipe.model_dump(mode="json"),
            "problems": {name: len(part) for name, part in vars(self.problems).items()},
        }
        # The problems count by content: their file may move, or change where it is.
        content = hashlib.sha256(repr(self.problems).encode()).hexdigest()[:16]
        with open_run(self.out) as folder:
            for name, keys, output, work in plan:
                settings = self.recipe.model_dump(mode="json", include=keys, exclude=PACE) | {
                    "problems": content
                }
                summary[name] = folder.stage(name, settings, output, work)
            summary["seconds"] = round(sum(summary[name]["seconds"] for name, *_ in plan), 1)
            write_json(self.out / "summary.json", summary)
            trained = {"Warm start": self.policy, "PRM": self.prm, "Self-play": self.out / "selfplay"}
            title = f"The run {self.out.resolve().name}"
            write_report(self.out / "report.html", title, run_facts(summary), summary["evaluate"], trained)
        return summary

    def _warm_start(self) -> dict[str, Any]:
        recipe, name = self.recipe, str(self.recipe.policy)
        with tempfile.TemporaryDirectory() as scratch:
            if name == TINY:
                for part in tiny_policy(recipe.seed):
                    part.save_pretrained(name := scratch)
            if recipe.warm_start is None:
                with atomic(self.policy) as draft:
                    for part in load_language_model(name):
                        part.save_pretrained(draft)
                return {"updates": 0}
            tuning = WarmStart(
                name, self.problems.validation, recipe.warm_start, recipe.sampling, recipe.verifier
            )
            job = recipe.job("Warm start", self.policy, overwrite=True)
            return tuning.train(self.problems.train, job).model_dump()

    def _label(self) -> dict[str, Any]:
        summary = label_to_file(self.problems.train, self.recipe.labelling(self.policy), self.labels)
        if summary.remaining_problems:
            raise PRMError("The run stops here. To train on the labels so far, give them to `prm train`.")
        return summary.model_dump()

    def _train(self) -> dict[str, Any]:
        job, config = self.recipe.job("Train PRM", self.prm, overwrite=True), self.recipe.train
        return train_prm(config.model or self.policy, Reader(self.labels).traces(), config, job).model_dump()

    def _evaluate(self) -> dict[str, Any]:
        with open_solver(self.policy, self.recipe.sampling, self.recipe.verifier) as solver:
            groups, greedy = self._held_out(solver)
            scorer = Scorer.load(self.prm, **self.recipe.scorer.model_dump())
            figures = evaluation.on_samples(
                scorer, groups, solver.verifier, self.recipe.problems.source == GENERATED
            )
        solved = figures["pools"]["accuracy"]
        headline = {way: solved[way] for way in ("one_sample", "majority", "oracle")} | {
            "n": self.recipe.evaluate.n,
            "greedy": accuracy(greedy),
            "likelihood": solved.get("likelihood", 0.0),  # absent if no sample has an answer
            "prm": solved["best_min"],
        }
        samples = count_outcomes(sample.outcome for group in groups for sample in group)
        return {"samples": samples, "best_of_n": headline} | figures

    def _self_play(self) -> dict[str, Any]:
        out = self.out / "selfplay"
        replay = list(Reader(self.labels).traces())
        players = Players(
            str(self.policy), str(self.prm), self.problems.train, self.problems.validation, replay
        )
        summary = play(players, self.recipe, self.recipe.job("Self-play", out, overwrite=True))
        with open_solver(out / "policy", self.recipe.sampling, self.recipe.verifier) as solver:
            groups, greedy = self._held_out(solver)
        return summary | {
            "samples": count_outcomes(sample.outcome for group in groups for sample in group),
            "one_sample": accuracy(groups),
            "greedy": accuracy(greedy),
        }

    def _held_out(self, solver: Solver) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """N samples, and the greedy one, for each test problem."""
        test, n, seed = self.problems.test, self.recipe.evaluate.n, derive_seed(self.recipe.seed, "evaluate")
        with progress("Held-out samples", len(test) * (n + 1)) as bar:
            solve = partial(solver.solve, test, seed=seed, done=bar.advance)
            return solve(n), solve(1, greedy=True)
