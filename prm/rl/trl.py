"""A reward function for TRL's GRPO and RLOO trainers."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from prm.rl.rewards import UNSCORABLE, as_prompt, reward_of, scorer_at
from prm.scorers.base import StepScorer
from prm.scoring import Aggregate
from prm.text.messages import Message


class TRLReward:
    """`scorer` is a service's URL, `critic:` and a chat model, or a loaded scorer.

    An empty or over-long completion gets the reward `unscorable`; with None it raises. `counts` has their
    totals, and the trainer's log their shares.
    """

    def __init__(
        self,
        scorer: str | StepScorer | None = None,
        aggregate: Aggregate = "min",
        unscorable: float | None = 0.0,
    ) -> None:
        self.__name__ = "prm"
        self.scorer = scorer_at(scorer) if scorer is None or isinstance(scorer, str) else scorer
        self.aggregate, self.unscorable = aggregate, unscorable
        self.counts: Counter[str] = Counter()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float]:
        pairs = zip(prompts, completions, strict=True)
        items = [
            {"prompt": as_prompt(prompt), "response": _text(completion), "finished": True}
            for prompt, completion in pairs
        ]
        rewarded = [reward_of(result, self.unscorable) for result in self.scorer.score(items, self.aggregate)]
        for name in UNSCORABLE.values():
            flags = [counts[name] for _, counts in rewarded]
            self.counts[name] += int(sum(flags))
            if log_metric and flags:
                log_metric(name, fmean(flags))
        return [reward for reward, _ in rewarded]


def _text(completion: Any) -> str:
    """Of a conversation, what the policy wrote. TRL may have parsed its thinking out of the content."""
    if isinstance(completion, str):
        return completion
    return "\n\n".join(Message.model_validate(one).text for one in completion if one["role"] == "assistant")
