"""`prm run`: every stage that a recipe names, in order."""

import random
from functools import partial
from pathlib import Path
from typing import Any

from prm.data.files import atomic
from prm.model.loading import load_language_model
from prm.model.scorer import Scorer
from prm.policies.samples import Sample, Solver, accuracy, count_outcomes, open_solver
from prm.progress import progress
from prm.search.methods import Searcher
from prm.search.run import search
from prm.settings import derive_seed
from prm.tasks import task_of
from prm_cli import evaluation
from prm_cli.recipe import ARITHMETIC
from prm_cli.report.terminal import run_facts
from prm_cli.selfplay import Players, play
from prm_cli.stages import Stages
from prm_train.selfplay.config import SelfPlayConfig


class Pipeline(Stages):
    def run(self) -> dict[str, Any]:
        with self.open():
            examples = self.recipe.problems.examples
            policy = self.stage(
                "warm_start", {"warm_start": True}, "policy", self._warm_start, examples=examples
            )
            prm = self.train("train", "prm", policy, self.label(policy), self.recipe.train)
            keys = {"evaluate": {"n"}, "scorer": True, "search": {"width", "aggregate"}}
            self.stage("evaluate", keys, None, partial(self._evaluate, policy, prm))
            if config := self.recipe.selfplay:
                played = self.play("selfplay", policy, prm, config)
                work = partial(self._evaluate_played, policy, played, prm, config)
                self.stage("evaluate_selfplay", {"evaluate": {"baseline"}}, None, work)
                self.summary["selfplay"] = self.summary.pop("evaluate_selfplay") | self.summary["selfplay"]
            return self.finish(run_facts(self.summary), self.summary["evaluate"])

    def _warm_start(self) -> dict[str, Any]:
        with self.first_policy() as name:
            if self.recipe.warm_start:
                rng = random.Random(derive_seed(self.recipe.seed, "examples"))
                examples = (
                    task_of(problem).example(problem, number, rng)
                    for number in range(self.recipe.problems.examples)
                    for problem in self.problems.train
                )
                return self.fine_tune(name, examples, self.recipe.warm_start, "policy")
            with atomic(self.out / "policy") as draft:
                for part in load_language_model(name):
                    part.save_pretrained(draft)
            return {"updates": 0}

    def _evaluate(self, policy: str, prm: str) -> dict[str, Any]:
        recipe = self.recipe
        with open_solver(policy, recipe.sampling, recipe.verification) as solver:
            groups, greedy = self._held_out(solver)
            scorer = Scorer.load(prm, **recipe.scorer.model_dump())
            figures = evaluation.on_samples(scorer, groups, solver, recipe.problems.source == ARITHMETIC)
            config = recipe.search.model_copy(
                update={"method": "beam", "n": recipe.evaluate.n, "curve": False}
            )
            searcher = Searcher(solver.policy, scorer, config, recipe.sampling)
            beam = search(self.problems.test, searcher, solver.verifier, derive_seed(recipe.seed, "search"))
        solved = figures["pools"]["accuracy"]
        headline = {way: solved[way] for way in ("one_sample", "majority", "oracle")} | {
            "n": recipe.evaluate.n,
            "greedy": accuracy(greedy),
            "likelihood": solved.get("likelihood", 0.0),  # absent if no sample ended
            "prm": solved[f"best_{recipe.search.aggregate}"],
            "beam": beam.accuracy,
        }
        samples = count_outcomes(sample.outcome for group in groups for sample in group)
        return {"samples": samples, "best_of_n": headline} | figures

    def _evaluate_played(self, first: str, played: str, prm: str, config: SelfPlayConfig) -> dict[str, Any]:
        """With the PRM that was in service at the end."""
        swapped = [n for n, one in enumerate(self.summary["selfplay"]["rounds"], 1) if one["model_version"]]
        figures = self._evaluate(
            played, str(Path(played).with_name(f"prm-{swapped[-1]}")) if swapped else prm
        )
        figures |= {way: figures["best_of_n"][way] for way in ("one_sample", "greedy")}
        if self.recipe.evaluate.baseline and config.advantage != "rft":
            figures["baseline"] = self._baseline(first, config)
        return figures

    def _baseline(self, policy: str, config: SelfPlayConfig) -> dict[str, Any]:
        """The same samples and updates, but on the correct samples alone, and with no PRM."""
        players = Players(policy, None, self.problems.train, self.problems.validation)
        recipe = self.recipe.model_copy(update={"selfplay": config.baseline("rft")})
        summary = play(players, recipe, self.job("Self-play", "baseline"))
        with open_solver(self.out / "baseline" / "policy", recipe.sampling, recipe.verification) as solver:
            groups, greedy = self._held_out(solver)
        return {
            "one_sample": accuracy(groups),
            "greedy": accuracy(greedy),
            "policy_tokens": summary["policy_tokens"],
        }

    def _held_out(self, solver: Solver) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """N samples, and the greedy one, for each test problem."""
        test, n, seed = self.problems.test, self.recipe.evaluate.n, derive_seed(self.recipe.seed, "evaluate")
        with progress("Held-out samples", len(test) * (n + 1)) as bar:
            solve = partial(solver.solve, test, seed=seed, done=bar.advance)
            return solve(n), solve(1, greedy=True)
