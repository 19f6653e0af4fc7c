"""`prm run`: every stage that a recipe names, in order."""

from functools import partial
from pathlib import Path
from typing import Any

from prm.data.files import atomic, write_json
from prm.data.readers import Reader
from prm.model.loading import load_language_model
from prm.model.scorer import Scorer
from prm.policies.samples import Sample, Solver, accuracy, count_outcomes, open_solver
from prm.progress import progress
from prm.settings import derive_seed
from prm_cli import evaluation
from prm_cli.recipe import ARITHMETIC
from prm_cli.report.page import write_report
from prm_cli.report.terminal import run_facts
from prm_cli.selfplay import Players, play
from prm_cli.stages import Stages
from prm_train.reward_model import train_prm
from prm_train.warm_start import WarmStart


class Pipeline(Stages):
    def run(self) -> dict[str, Any]:
        with self.open():
            self.policy = Path(self.stage("warm_start", {"warm_start": True}, "policy", self._warm_start))
            self.labels = self.stage(
                "label", {"label": True}, "labels.jsonl", partial(self.label, self.policy)
            )
            self.prm = Path(self.stage("train", {"train": True}, "prm", self._train))
            self.stage("evaluate", {"evaluate": True, "scorer": True}, None, self._evaluate)
            if self.recipe.selfplay:
                self.stage("selfplay", {"selfplay": True}, "selfplay", self._self_play)
            summary = self.summary
            write_json(self.out / "summary.json", summary)
            trained = {"Warm start": self.policy, "PRM": self.prm, "Self-play": self.out / "selfplay"}
            write_report(
                self.out / "report.html", self.title, run_facts(summary), summary["evaluate"], trained
            )
        return summary

    def _warm_start(self) -> dict[str, Any]:
        recipe, out = self.recipe, self.out / "policy"
        with self.first_policy() as name:
            if recipe.warm_start is None:
                with atomic(out) as draft:
                    for part in load_language_model(name):
                        part.save_pretrained(draft)
                return {"updates": 0}
            tuning = WarmStart(
                name, self.problems.validation, recipe.warm_start, recipe.sampling, recipe.verification
            )
            return tuning.train(
                self.problems.train, recipe.job("Warm start", out, overwrite=True)
            ).model_dump()

    def _train(self) -> dict[str, Any]:
        job, config = self.recipe.job("Train PRM", self.out / "prm", overwrite=True), self.recipe.train
        return train_prm(config.model or self.policy, Reader(self.labels).traces(), config, job).model_dump()

    def _evaluate(self) -> dict[str, Any]:
        with open_solver(self.policy, self.recipe.sampling, self.recipe.verification) as solver:
            groups, greedy = self._held_out(solver)
            scorer = Scorer.load(self.prm, **self.recipe.scorer.model_dump())
            figures = evaluation.on_samples(
                scorer, groups, solver.verifier, self.recipe.problems.source == ARITHMETIC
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
        with open_solver(out / "policy", self.recipe.sampling, self.recipe.verification) as solver:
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
