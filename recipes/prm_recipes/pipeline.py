"""`prm run`: every stage that a recipe names, in order."""

import json
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import atomic, follow_umask
from prm.model.folders import model_identity
from prm.model.loading import load_language_model
from prm.policies.base import Completion, Request
from prm.runtime.journal import kept_lines
from prm.runtime.progress import progress
from prm.samples import Sample, Solver, accuracy, count_outcomes
from prm.scorers.base import StepScorer
from prm.scorers.named import open_scorer
from prm.scoring import AGGREGATES, chunked
from prm.searching.run import run_search
from prm.searching.searcher import Searcher
from prm.settings import derive_seed
from prm.solvers import open_solver
from prm.tasks import arithmetic, shop, task_of
from prm_recipes.held_out import FirstError, on_samples
from prm_recipes.recipe import ARITHMETIC, SHOP
from prm_recipes.report.facts import run_facts
from prm_recipes.stages import Stages
from prm_train.selfplay.config import SelfPlayConfig

Groups = list[list[Sample]]
# Of generated problems, the true one is known.
_FIRST_ERRORS: dict[str | None, FirstError] = {ARITHMETIC: arithmetic.first_error, SHOP: shop.first_error}


class Pipeline(Stages):
    def run(self) -> dict[str, Any]:
        self.require_verifiable()
        if self.recipe.search.aggregate not in AGGREGATES:
            raise InputError(
                f"A run compares the aggregates {', '.join(AGGREGATES)}. Set search.aggregate to one of them."
            )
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
                follow_umask(draft)
            return {"updates": 0}

    def _evaluate(self, policy: str, prm: str) -> dict[str, Any]:
        recipe = self.recipe
        with self._held_out(policy) as (solver, groups, greedy, contents):
            scorer = open_scorer(prm, recipe.scorer)
            figures = on_samples(scorer, groups, solver, _FIRST_ERRORS.get(recipe.problems.source))
            searched = self._searched(solver, scorer, contents)
        solved = figures["pools"]["accuracy"]
        headline = {way: solved[way] for way in ("one_sample", "majority", "oracle")} | {
            "n": recipe.evaluate.n,
            "greedy": accuracy(greedy),
            "likelihood": solved.get("likelihood", 0.0),  # absent if no sample ended
            "prm": solved[f"best_{recipe.search.aggregate}"],
            **searched,
        }
        samples = count_outcomes(sample.outcome for group in groups for sample in group)
        return {"samples": samples, "best_of_n": headline} | figures

    def _searched(self, solver: Solver, scorer: StepScorer, contents: dict[str, Any]) -> dict[str, Any]:
        """The accuracy of each way to search step by step."""
        recipe = self.recipe
        config = recipe.search.but(method="beam", n=recipe.evaluate.n, curve=False, compare=())
        searcher = Searcher(solver.policy, scorer, config, recipe.sampling)
        contents = contents | {"model": scorer.info().model_version, "scorer": recipe.scorer.fingerprint()}
        seed = derive_seed(recipe.seed, "search")
        return {
            "beam": run_search(self.problems.test, searcher, solver.verifier, seed, contents).summary.accuracy
        }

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
        summary = self.played("baseline", policy, None, config.baseline("rft"))
        with self._held_out(self.out / "baseline" / "policy") as (_, groups, greedy, _):
            return {
                "one_sample": accuracy(groups),
                "greedy": accuracy(greedy),
                "policy_tokens": summary["policy_tokens"],
            }

    @contextmanager
    def _held_out(self, policy: str | Path) -> Iterator[tuple[Solver, Groups, Groups, dict[str, Any]]]:
        """N samples and the greedy one for each test problem, and what they depend on. A stop loses none."""
        recipe, test, n = self.recipe, self.problems.test, self.recipe.evaluate.n
        contents = self.contents | {"policy": model_identity(policy), "samples": n}
        seed, size = derive_seed(recipe.seed, "evaluate"), recipe.sampling.fewest_at_once
        pieces = [
            (numbers, count, greedy)
            for count, greedy in ((n, False), (1, True))
            for numbers in chunked(range(len(test)), max(1, size // count))
        ]

        def sample(piece: tuple[list[int], int, bool]) -> Iterator[str]:
            numbers, count, greedy = piece
            requests = [
                Request(test[i].prompt, n=count, seed=derive_seed(seed, i), greedy=greedy) for i in numbers
            ]
            for group in solver.sample([test[i] for i in numbers], requests):
                yield json.dumps([(asdict(one.completion), one.verdict) for one in group])

        with open_solver(policy, recipe.sampling, recipe.verification) as solver, ExitStack() as stack:
            with progress("Held-out samples", len(test) * (n + 1)) as bar:
                lines = stack.enter_context(
                    kept_lines(
                        contents | {"size": size},
                        pieces,
                        sample,
                        lambda piece: bar.advance(len(piece[0]) * piece[1]),
                    )
                )
            groups = [
                [
                    Sample(problem, Completion(**said), outcome, solver.split)
                    for said, outcome in json.loads(line)
                ]
                for problem, line in zip(test * 2, lines, strict=True)
            ]
            yield solver, groups[: len(test)], groups[len(test) :], contents
