"""One reward for a response, as RL trainers take it, and the rule for one that cannot be scored."""

import os
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter, ValidationError

from prm.errors import InputError, PRMError, describe
from prm.scorers.base import StepScorer
from prm.scorers.client import Client
from prm.scoring import Failed, Scored
from prm.settings import is_critic
from prm.text.messages import Message, Prompt, with_tools

URL_VARIABLE = "PRM_URL"
# What a policy can cause, by the name that it is counted under. Any other failure is raised.
UNSCORABLE = {"no_steps": "prm_empty", "too_long": "prm_too_long", "invalid_text": "prm_invalid_text"}
_PROMPT = TypeAdapter[Prompt](Prompt)


def reward_of(result: Scored | Failed, unscorable: float | None) -> tuple[float, dict[str, float]]:
    """The reward, and a 0 or 1 for each way of being unscorable. With None for `unscorable`, those raise."""
    if isinstance(result, Scored):
        return result.reward, dict.fromkeys(UNSCORABLE.values(), 0.0)
    if unscorable is None or result.error.code not in UNSCORABLE:
        raise PRMError(f"A response could not be scored: {result.error.message}")
    return unscorable, {name: float(code == result.error.code) for code, name in UNSCORABLE.items()}


def require_one_turn(turns: Any) -> None:
    """verl counts the prompt and each later turn. It does not tell a reward which tokens a tool wrote."""
    if (turns or 0) > 2:
        raise InputError(
            f"A response has {turns - 1} turns, so a tool's output would be scored as the policy's. "
            "This reward is for single-turn responses; prm.rl.verl_steps scores an agent's turns."
        )


def service_url(url: str | None) -> str:
    if not (url := url or os.environ.get(URL_VARIABLE)):
        raise InputError(f"Name the scoring service: give `url`, or set {URL_VARIABLE}.")
    return url


def scorer_at(url: str | StepScorer | None) -> StepScorer:
    """A client of the service, or a critic. A scorer that is already loaded stays as it is."""
    if not (url is None or isinstance(url, str)):
        return url
    if not is_critic(url := service_url(url)):
        return Client(url)
    from prm.scorers.critic.scorer import Critic

    return Critic(url)


def as_prompt(prompt: Any, tools: Any = None) -> Prompt:
    """A trainer's prompt, which is text or messages in any kind of sequence, with its tools."""
    try:
        return _PROMPT.validate_python(with_tools(prompt if isinstance(prompt, str) else list(prompt), tools))
    except ValidationError as error:
        raise InputError(f"A prompt cannot be read: {describe(error)}") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"A prompt cannot be read: {error}") from None


def run_item(prompt: Prompt, messages: list[Message]) -> dict[str, Any]:
    """A finished run. If the agent neither says nor calls anything, it is empty."""
    acts = any(one.content.strip() or one.tool_calls for one in messages if one.role == "assistant")
    return {"prompt": prompt, "steps": messages if acts else [], "finished": True}


def unscorable_shares(counts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """For a trainer's log: the share of the responses that were unscorable in each way."""
    return {name: fmean(one[name] for one in counts) for name in UNSCORABLE.values() if counts}
