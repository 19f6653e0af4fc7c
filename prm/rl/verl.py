"""A `compute_score` for verl: one number for a response. `verl_steps` gives one for each step."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from prm.errors import InputError
from prm.rl.rewards import as_prompt, require_one_turn, reward_of, scorer_at, service_url
from prm.scoring import Aggregate

_PROMPT_KEYS = ("question", "problem", "prompt", "raw_prompt")
_scorer = cache(scorer_at)


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    aggregate: Aggregate = "min",
    unscorable: float | None = 0.0,
    prompt_key: str | None = None,
    **_: Any,
) -> dict[str, float]:
    """verl passes no prompt, so the data set's `extra_info` must hold it."""
    keys, info = [prompt_key] if prompt_key else _PROMPT_KEYS, extra_info or {}
    prompt = next((info[key] for key in keys if info.get(key) is not None), None)
    if prompt is None:
        raise InputError(
            f"A row of {data_source} has no {' or '.join(keys)} in its extra_info, and a PRM needs the "
            "problem. Add it there, or use the reward manager in prm.rl.verl_steps, which sees the prompt."
        )
    require_one_turn(info.get("num_turns"))
    item = {"prompt": as_prompt(prompt), "response": solution_str, "finished": True}
    reward, counts = reward_of(_scorer(service_url(url)).score([item], aggregate)[0], unscorable)
    return {"score": reward, **counts}
