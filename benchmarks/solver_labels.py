"""True step labels for the Game of 24, from the solver. No PRM could be better, or cheaper."""

import prm
from prm.tasks.game24 import solver
from prm.tasks.game24.verifier import puzzle_numbers, verify


def first_error(puzzle: prm.Problem, steps: list[str]) -> int | None:
    """In a wrong solution, the first move that is miscalculated, or after which whole numbers cannot win."""
    if verify(puzzle, "\n".join(steps)) == "correct":
        return None
    state = tuple(puzzle_numbers(puzzle))
    for number, step in enumerate(steps[:3]):
        if not (move := next((one for one in solver.winning_moves(state) if str(one) == step), None)):
            return number
        state = move.left
    return len(steps) - 1


class SolverLabels(prm.StepScorer):
    def info(self) -> prm.ModelInfo:
        known = {"name": "solver", "head": "none", "split": "lines", "precision": "none", "judges_end": True}
        return prm.ModelInfo(model_version="solver", threshold=0.5, temperature=1, max_tokens=10**6, **known)

    def score(self, items, aggregate="min", *, model_version=None) -> prm.Scores:
        return prm.Scores(model_version="solver", results=list(map(self._result, items)), usage=prm.Usage())

    def _result(self, item: prm.Item) -> prm.Scored | prm.Failed:
        if not (steps := item.steps):
            return prm.Failed.of("no_steps", "The trace has no steps.")
        error = first_error(prm.Problem(prompt=item.prompt, answer="24"), steps)
        scores = [float(error is None or number < error) for number in range(len(steps))]
        return prm.Scored(scores=scores, reward=min(scores), first_error=error)
