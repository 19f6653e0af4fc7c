"""`prm run`: every stage that a recipe names, in order."""

from functools import partial
from typing import Any

from prm.data.files import atomic
from prm.model.loading import load_language_model
from prm.model.scorer import Scorer
from prm.policies.samples import Sample, Solver, accuracy, count_outcomes, open_solver
from prm.progress import progress
from prm.settings import derive_seed
from prm_cli import evaluation
from prm_cli.recipe import ARITHMETIC
from prm_cli.report.terminal import run_facts
from prm_cli.stages import Stages


class Pipeline(Stages):
    def run(self) -> dict[str, Any]:
        with self.open():
            policy = self.stage("warm_start", {"warm_start": True}, "policy", self._warm_start)
            prm = self.train("train", "prm", policy, self.label(policy), self.recipe.train)
            self.stage(
                "evaluate", {"evaluate": True, "scorer": True}, None, partial(self._evaluate, policy, prm)
            )
            if self.recipe.selfplay:
                played = self.play("selfplay", policy, prm, self.recipe.selfplay)
                self.stage("evaluate_selfplay", {}, None, partial(self._evaluate_played, played))
                self.summary["selfplay"] = self.summary.pop("evaluate_selfplay") | self.summary["selfplay"]
            return self.finish(run_facts(self.summary), self.summary["evaluate"])

    def _warm_start(self) -> dict[str, Any]:
        with self.first_policy() as name:
            if self.recipe.warm_start:
                return self.fine_tune(name, self.problems.train, self.recipe.warm_start, "policy")
            with atomic(self.out / "policy") as draft:
                for part in load_language_model(name):
                    part.save_pretrained(draft)
            return {"updates": 0}

    def _evaluate(self, policy: str, prm: str) -> dict[str, Any]:
        with open_solver(policy, self.recipe.sampling, self.recipe.verification) as solver:
            groups, greedy = self._held_out(solver)
            scorer = Scorer.load(prm, **self.recipe.scorer.model_dump())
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

    def _evaluate_played(self, policy: str) -> dict[str, Any]:
        with open_solver(policy, self.recipe.sampling, self.recipe.verification) as solver:
            groups, greedy = self._held_out(solver)
        return {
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
