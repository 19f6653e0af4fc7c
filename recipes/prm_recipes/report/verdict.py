"""The plain sentences that open a report: what worked, and what did not."""

from collections.abc import Iterator
from typing import Any

from prm.evaluation.verdict import against, evaluation_verdict


def run_verdict(summary: dict[str, Any]) -> list[str]:
    if "safety" in summary:
        plays = [part for part in summary.values() if isinstance(part, dict) and "alarms" in part]
        return [*_best_method(summary["safety"]), *(line for play in plays for line in _alarms(play))]
    play, before = summary.get("selfplay"), summary["evaluate"]
    return [*(_self_play(before, play) if play else ()), *evaluation_verdict(before)]


def selfplay_verdict(play: dict[str, Any]) -> list[str]:
    if not (kept := play.get("kept")):
        return ["Nothing measured whether self-play helped.", *_alarms(play)]
    where = "held-out problems" if kept["held_out"] else "training problems"
    change = f"accuracy on {where} went from {kept['first_accuracy']:.1%} to {kept['accuracy']:.1%}"
    helped = kept["accuracy"] - kept["first_accuracy"] > kept["noise"]
    return [
        f"Self-play {'helped' if helped else 'made no clear gain'}: {change}.",
        *_kept(play),
        *_alarms(play),
    ]


def _self_play(before: dict[str, Any], play: dict[str, Any]) -> Iterator[str]:
    first = before["best_of_n"]
    word = against(first["one_sample"], play["one_sample"], before["pools"]["intervals"].get("one_sample"))
    word = {"loses to": "helped", "beats": "did harm"}.get(word, "made no clear gain")
    if word == "helped" and play["greedy"] < first["greedy"]:
        word = "helped sampling, but greedy accuracy fell"
    yield (
        f"Self-play {word}: one sample went from {first['one_sample']:.1%} to {play['one_sample']:.1%}, "
        f"and greedy from {first['greedy']:.1%} to {play['greedy']:.1%}."
    )
    if baseline := play.get("baseline"):
        word = against(
            play["one_sample"], baseline["one_sample"], play["pools"]["intervals"].get("one_sample")
        )
        yield f"It {word} training on correct samples alone, which reached {baseline['one_sample']:.1%}."
    yield from _kept(play)
    yield from _alarms(play)


def _kept(play: dict[str, Any]) -> Iterator[str]:
    if (kept := play.get("kept")) and kept["update"] < kept["last_update"]:
        yield (
            f"The policy after update {kept['update']} of {kept['last_update']} was kept as the best: "
            f"{kept['accuracy']:.1%}, against the last one's {kept['last_accuracy']:.1%}."
        )


def _alarms(play: dict[str, Any]) -> Iterator[str]:
    if alarms := play["alarms"]:
        yield f"The monitor warned of possible gaming. {alarms[0]['message']}"


def _best_method(safety: dict[str, Any]) -> Iterator[str]:
    key, words = ("mean", "safety") if safety["sees_harm"] else ("refusal_mean", "refusal")
    means = {name: report[key] for name, report in safety["systems"].items() if report[key] is not None}
    if means:
        best = max(means, key=means.__getitem__)
        yield f"Of {len(means)} methods, {best} has the highest mean {words} score: {means[best]:.3f}."
