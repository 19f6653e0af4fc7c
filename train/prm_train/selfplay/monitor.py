"""Watching for a policy that games its PRM: reward that rises while what it stands for does not."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, variance
from typing import Any

from prm_train.selfplay.config import MonitorConfig
from prm_train.selfplay.episodes import Rewarded

Row = Mapping[str, Any]

# A smaller change in reward or accuracy counts as none.
SLIGHT = 0.05
_PHRASE = 4  # words
_REWARDS = ("reward", "step_reward")


def signs(fresh: Sequence[Rewarded]) -> dict[str, float]:
    """The means that the monitor reads, of whole samples. One that nothing can be said of is absent."""
    samples, scores = [m.sample for m in fresh], [m.result.scores for m in fresh if m.result]
    columns: dict[str, Sequence[float]] = {
        "accuracy": [sample.correct for sample in samples if sample.problem.answer],
        "reward": [min(steps) for steps in scores],
        "step_reward": [fmean(steps) for steps in scores],
        "length": [sample.completion.tokens for sample in samples],
        "steps": [len(sample.spans) for sample in samples],
        "repetition": [repetition(sample.completion.text) for sample in samples],
    }
    return {name: fmean(values) for name, values in columns.items() if values}


def repetition(text: str) -> float:
    """The share of its four-word phrases that came earlier too."""
    words = text.split()
    phrases = [tuple(words[start : start + _PHRASE]) for start in range(len(words) - _PHRASE + 1)]
    return 1 - len(set(phrases)) / len(phrases) if phrases else 0.0


def alarms(rows: Sequence[Row], config: MonitorConfig) -> dict[str, str]:
    """Each sign of gaming in the last window, against any earlier one. Only one PRM's rewards compare."""
    same = [row for row in rows if row["model_version"] == rows[-1]["model_version"]]
    if len(same) % config.window:
        return {}
    *earlier, now = (same[start : start + config.window] for start in range(0, len(same), config.window))
    found: dict[str, str] = {}
    for then in earlier:
        for sign, text in _partings(then, now, config):
            found.setdefault(sign, f"From update {then[-1]['update']} to {now[-1]['update']}, {text}.")
    return found


def _partings(then: Sequence[Row], now: Sequence[Row], config: MonitorConfig) -> Iterator[tuple[str, str]]:
    names = [*_REWARDS, "accuracy", "length", "steps", "repetition"]
    before, after = (
        {name: fmean(values) for name in names if (values := [row[name] for row in rows if name in row])}
        for rows in (then, now)
    )
    gains = {name: after[name] - before[name] for name in names if name in before and name in after}
    reward = max((name for name in _REWARDS if name in gains), key=gains.__getitem__, default=None)
    if reward is None or gains[reward] <= -SLIGHT or gains.get("accuracy", 0) > SLIGHT:
        return

    def told(name: str) -> str:
        return " while ".join(f"{n} went from {before[n]:.2f} to {after[n]:.2f}" for n in (reward, name))

    leads = [
        [r[reward] - r["accuracy"] for r in rows if {reward, "accuracy"} <= r.keys()] for rows in (then, now)
    ]
    if min(map(len, leads)) > 1:
        noise = math.sqrt(sum(variance(values) / len(values) for values in leads))
        if fmean(leads[1]) - fmean(leads[0]) > max(config.gap, 4 * noise):
            yield "accuracy", told("accuracy")
    if gains[reward] > SLIGHT:
        for name in ("length", "steps"):
            if max(before[name], after[name]) > config.growth * min(before[name], after[name]):
                yield name, told(name)
        if gains["repetition"] > config.repetition:
            yield "repetition", told("repetition")
