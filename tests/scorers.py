"""A scorer that is no model, written against the public protocol."""

from prm import Failed, Item, ModelInfo, Scored, Scores, StepScorer, Usage
from prm.tasks import arithmetic


class Checker(StepScorer):
    """It knows the arithmetic problems' solutions. A `blind` one gives every step the same score."""

    def __init__(self, blind=False):
        self.blind = blind

    def info(self):
        known = {"name": "rule", "head": "none", "split": "lines", "precision": "none", "max_tokens": 10**6}
        return ModelInfo(model_version=f"rule {self.blind}", threshold=0.5, temperature=1, **known)

    def score(self, items, aggregate="min", *, model_version=None):
        results = [self._result(Item.model_validate(item)) for item in items]
        return Scores(model_version=self.info().model_version, results=results, usage=Usage())

    def _result(self, item):
        if not (steps := item.steps or (item.response or "").splitlines()):
            return Failed.of("no_steps", "The trace has no steps.")
        right = arithmetic.solve(item.prompt)
        scores = [0.9 if self.blind or right[n : n + 1] == [step] else 0.1 for n, step in enumerate(steps)]
        return Scored(
            scores=scores, reward=min(scores), first_error=scores.index(0.1) if 0.1 in scores else None
        )
