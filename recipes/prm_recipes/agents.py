"""`prm run` for an agent: the same stages, with runs in an environment as the samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prm.runtime.progress import progress
from prm.samples import Solver
from prm.scorers.base import StepScorer
from prm.scoring import chunked
from prm.searching.run import run_search
from prm.searching.searcher import Searcher
from prm.settings import derive_seed
from prm.solvers import open_solver
from prm_recipes.pipeline import Groups, Pipeline


class AgentPipeline(Pipeline):
    def _searched(self, solver: Solver, scorer: StepScorer, contents: dict[str, Any]) -> dict[str, Any]:
        recipe, found = self.recipe, {}
        for way, method in (("actions", "best_of_n"), ("common_actions", "majority")):
            config = recipe.search.but(method=method, n=recipe.evaluate.n, curve=False, compare=())
            searcher, seed = (
                Searcher(solver.policy, scorer, config, recipe.sampling),
                derive_seed(recipe.seed, "search"),
            )
            found[way] = run_search(self.problems.test, searcher, solver.verifier, seed).summary.accuracy
        return found

    @contextmanager
    def _held_out(self, policy: str | Path) -> Iterator[tuple[Solver, Groups, Groups, dict[str, Any]]]:
        recipe, test, n = self.recipe, self.problems.test, self.recipe.evaluate.n
        with open_solver(policy, recipe.sampling, recipe.verification) as agent:
            found: dict[bool, Groups] = {False: [], True: []}
            with progress("Held-out runs", len(test) * (n + 1)) as bar:
                for count, greedy in ((n, False), (1, True)):
                    for numbers in self._chunks(count):
                        problems, seed = (
                            [test[i] for i in numbers],
                            derive_seed(recipe.seed, "evaluate", numbers[0]),
                        )
                        found[greedy] += agent.solve(problems, count, seed, greedy=greedy, done=bar.advance)
            yield agent, found[False], found[True], {}

    def _chunks(self, n: int) -> Iterator[list[int]]:
        """Of the test problems' numbers. Each run holds an environment while its chunk is played."""
        return chunked(range(len(self.problems.test)), max(1, self.recipe.sampling.fewest_at_once // n))
