"""Scoring several requests in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prm.scoring import Aggregate, Failed, Scores

if TYPE_CHECKING:
    from prm.model.scorer import Encoded, Scorer

# Only the scorer knows which tokens are new, so it is handed several batches' worth to merge and divide.
ADMITTED_BATCHES = 8


@dataclass(frozen=True)
class Work:
    """One request. It holds on to the scorer that encoded it, so a swap cannot change its model midway."""

    scorer: "Scorer"
    entries: "Sequence[Encoded | Failed]"
    aggregate: Aggregate

    @property
    def size(self) -> int:
        """Capped, because Ray refuses anything above a batch's budget; the scorer divides such a request."""
        tokens = sum(entry.tokens for entry in self.entries if not isinstance(entry, Failed))
        return max(1, min(tokens, ADMITTED_BATCHES * self.scorer.config.batch_tokens))


def score_together(batch: Sequence[Work]) -> list[Scores]:
    """Requests for one model and aggregate become one set of trees, and so share their prefixes."""
    outcomes = {}
    for key in dict.fromkeys((work.scorer, work.aggregate) for work in batch):
        entries = [entry for work in batch if (work.scorer, work.aggregate) == key for entry in work.entries]
        outcomes[key] = iter(key[0].score_encoded(entries, key[1]))
    replies = []
    for work in batch:
        own = [next(outcomes[work.scorer, work.aggregate]) for _ in work.entries]
        replies.append(Scores.collect(work.scorer.version, own))
    return replies
