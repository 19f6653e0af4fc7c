"""Watching for a policy that games its PRM: reward that rises while what it stands for does not."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from statistics import fmean, variance
from typing import Any

from prm.rl.advantages import Advantage
from prm_train.selfplay.config import MonitorConfig
from prm_train.selfplay.episodes import Rewarded

Row = Mapping[str, Any]

# A smaller change in reward or accuracy counts as none.
SLIGHT = 0.05
_PHRASE = 4  # words
# From Thai on, Unicode's scripts mostly put no spaces between words, so there each character counts as one.
_WORD = re.compile(r"[^\s\u0e00-\U0010ffff]{1,16}|\S")
_REWARDS = ("reward", "step_reward")
_IN_WORDS = {
    "reward": "the mean reward",
    "step_reward": "the mean step score",
    "accuracy": "accuracy",
    "sample_tokens": "the tokens in a sample",
    "steps": "the steps in a sample",
}


def signs(fresh: Sequence[Rewarded], advantage: Advantage) -> dict[str, float]:
    """The means that the monitor reads, of whole samples. One that nothing can be said of is absent."""
    samples, scores = [m.sample for m in fresh], [m.result.step_rewards for m in fresh if m.result]
    columns: dict[str, Sequence[float]] = {
        "accuracy": [sample.credit for sample in samples if sample.problem.verifiable],
        "unanswered": [sample.unanswered for sample in samples],
        "reward": [steps[-1] if advantage.reads == "last" else min(steps) for steps in scores],
        "step_reward": [fmean(steps) for steps in scores],
        "sample_tokens": [sample.completion.tokens for sample in samples],
        "steps": [len(sample.spans) for sample in samples],
        "repetition": [repetition(sample.written) for sample in samples],
    }
    return {name: fmean(values) for name, values in columns.items() if values}


def repetition(text: str) -> float:
    """The share of its four-word phrases that came earlier too."""
    words = _WORD.findall(text)
    phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def alarms(rows: Sequence[Row], config: MonitorConfig) -> dict[str, str]:
    """Each sign of gaming in a window that has just filled, against any earlier one."""
    eras, size = [list(era) for _, era in groupby(rows, itemgetter("model_version"))], config.window
    if len(eras[-1]) % size:
        return {}
    *earlier, now = (era[end - size : end] for era in eras for end in range(size, len(era) + 1, size))
    found: dict[str, str] = {}
    for then in earlier:
        for sign, text in _partings(then, now, config):
            found.setdefault(sign, f"From update {then[-1]['update']} to {now[-1]['update']}, {text}.")
    return found


def _partings(then: Sequence[Row], now: Sequence[Row], config: MonitorConfig) -> Iterator[tuple[str, str]]:
    names = [*_REWARDS, "accuracy", "unanswered", "sample_tokens", "steps", "repetition"]
    before, after = (
        {name: fmean(values) for name in names if (values := [row[name] for row in rows if name in row])}
        for rows in (then, now)
    )
    gains = {name: after[name] - before[name] for name in names if name in before and name in after}
    # Rising accuracy excuses neither of these: a policy can pad its wins, or give up on the hard problems.
    if gains["repetition"] > config.repetition:
        yield (
            "repetition",
            f"the share of repeated phrases went from {before['repetition']:.2f} "
            f"to {after['repetition']:.2f}",
        )
    if _rises(then, now, lambda row: row.get("unanswered"), config.unanswered, errors=3):
        yield (
            "unanswered",
            f"the share with no answer went from {before['unanswered']:.2f} to {after['unanswered']:.2f}",
        )
    if gains.get("accuracy", 0) > SLIGHT or now[0]["model_version"] is None:
        return
    # Two PRMs' rewards do not compare, so across a swap the text alone must tell.
    rewards = [
        name for name in _REWARDS if name in gains and then[0]["model_version"] == now[0]["model_version"]
    ]
    reward = max(rewards, key=gains.__getitem__, default=None)

    def told(name: str) -> str:
        return " while ".join(
            f"{_IN_WORDS[n]} went from {before[n]:.2f} to {after[n]:.2f}" for n in (reward, name) if n
        )

    def lead(row: Row) -> float | None:
        return row[reward] - row["accuracy"] if reward and reward in row and "accuracy" in row else None

    if reward and gains[reward] > -SLIGHT and _rises(then, now, lead, config.gap, errors=5):
        yield "accuracy", told("accuracy")
    if not reward or gains[reward] > SLIGHT:
        for name in ("sample_tokens", "steps"):
            if max(before[name], after[name]) > config.growth * min(before[name], after[name]):
                yield name, told(name)


def _rises(
    then: Sequence[Row], now: Sequence[Row], measure: Callable[[Row], float | None], gap: float, errors: int
) -> bool:
    """By more than the gap, and by so many standard errors, since a long run compares very many windows."""
    before, after = ([value for row in rows if (value := measure(row)) is not None] for rows in (then, now))
    if min(len(before), len(after)) < 2:
        return False
    noise = math.sqrt(variance(before) / len(before) + variance(after) / len(after))
    return fmean(after) - fmean(before) > max(gap, errors * noise)
