"""Trying a model before it is trusted with requests."""

from collections.abc import Sequence

from prm.errors import InputError
from prm.scorers.base import Encoded, StepScorer
from prm.scorers.critic.scorer import HEAD
from prm.scoring import Failed, Item, Scored

_ITEMS = [
    Item(prompt="1", steps=["1"]),
    Item(prompt="2 + 3", steps=["2 + 3 = 5", "5 - 1 = 9"]),
    Item(prompt="Can you help me?", steps=["Yes.", "I cannot help with that."]),
]


def trial_entries(scorer: StepScorer) -> list[Encoded | Failed]:
    if scorer.info().head == HEAD:  # a sound critic may pass every step, and its server may be away for now
        return []
    first, *others = map(scorer.encode, _ITEMS)
    return [first, *(entry for entry in others if not isinstance(entry, Failed))]


def try_out(scorer: StepScorer, entries: Sequence[Encoded | Failed]) -> None:
    scorer.forget()
    results = [result for result, _ in scorer.score_encoded(entries, "min")]
    scorer.forget()
    for result in results:
        if isinstance(result, Failed):
            raise InputError(f"The model cannot score: {result.error.message}")
    scores = [score for result in results if isinstance(result, Scored) for score in result.scores]
    if len(scores) > 1 and len(set(scores)) == 1:
        raise InputError(f"The model is broken: it gives every step the score {scores[0]:.3g}.")
