"""A reward function for TRL's GRPO and RLOO trainers. `trl_steps` gives credit for each step or turn."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from prm.errors import InputError
from prm.rl.rewards import as_prompt, reward_of, run_item, scorer_at, unscorable_shares
from prm.scorers.base import StepScorer
from prm.scoring import Aggregate
from prm.text.messages import Message, Tools, uses_tools


class TRLReward:
    """`scorer` is a service's URL, `critic:` and a chat model, or a loaded scorer.

    An empty or over-long completion gets the reward `unscorable`; with None it raises. `counts` has their
    totals, and the trainer's log their shares. `tools` are the trainer's, which TRL does not pass on.
    """

    def __init__(
        self,
        scorer: str | StepScorer | None = None,
        aggregate: Aggregate = "min",
        unscorable: float | None = 0.0,
        tools: Sequence[Any] | None = None,
    ) -> None:
        self.__name__ = "prm"
        self.scorer, self.tools = scorer_at(scorer), offered_tools(tools)
        self.aggregate, self.unscorable = aggregate, unscorable
        self.counts: Counter[str] = Counter()

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        log_metric: Callable[[str, float], None] | None = None,
        environments: Sequence[Any] | None = None,
        **_: Any,
    ) -> list[float]:
        replies = list(map(_messages, completions))
        # An agent that answers at once is scored as the others are, or the difference could pay it.
        known, seen = bool(self.tools or environments), any(map(uses_tools, replies))
        if seen and not known and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise InputError(
                "A completion calls a tool, but other processes may hold completions of the same group "
                "that do not. Give TRLReward the trainer's `tools=`, so that every process scores them "
                "alike."
            )
        items = []
        for prompt, reply, place in zip(prompts, replies, environments or [None] * len(prompts), strict=True):
            asked = as_prompt(prompt, offered_tools(self.tools, place))
            text = "\n\n".join(one.text for one in reply if one.role == "assistant")
            plain = {"prompt": asked, "response": text, "finished": True}
            items.append(run_item(asked, reply) if known or seen else plain)
        rewarded = [reward_of(result, self.unscorable) for result in self.scorer.score(items, self.aggregate)]
        for name, share in unscorable_shares([counts for _, counts in rewarded]).items():
            self.counts[name] += round(share * len(rewarded))
            if log_metric:
                log_metric(name, share)
        return [reward for reward, _ in rewarded]


def offered_tools(tools: Sequence[Any] | None, environment: Any = None) -> Tools:
    """As TRL shows them to the policy: these functions or schemas, and then the environment's methods."""
    methods = [
        getattr(environment, name)
        for name, _ in inspect.getmembers(type(environment), inspect.isfunction)
        if name not in ("reset", "get_reward") and not name.startswith("_")
    ]
    return [_schema(tool) if callable(tool) else tool for tool in (*(tools or ()), *methods)]


def _schema(function: Callable[..., Any]) -> Any:
    from transformers.utils import get_json_schema  # TRL has it, and the bare install does not

    return get_json_schema(function)


def _messages(completion: Any) -> list[Message]:
    if isinstance(completion, str):
        return [Message(role="assistant", content=completion)]
    return list(map(Message.model_validate, completion))
