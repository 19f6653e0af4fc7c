"""The plain sentences that open a report: what worked, and what did not."""

from collections.abc import Iterator
from typing import Any

_RIVALS = {"majority": "majority voting", "likelihood": "the policy's own likelihood"}


def run_verdict(summary: dict[str, Any]) -> list[str]:
    if "safety" in summary:
        plays = [part for part in summary.values() if isinstance(part, dict) and "alarms" in part]
        return [*_best_method(summary["safety"]), *(line for play in plays for line in _alarms(play))]
    play, before = summary.get("selfplay"), summary["evaluate"]
    return [*(_self_play(before, play) if play else ()), *evaluation_verdict(before)]


def evaluation_verdict(figures: dict[str, Any]) -> list[str]:
    parts = {"pools": _choosing, "first_error": _finding_errors, "gaming": _gaming}
    lines = [line for key, judge in parts.items() if figures.get(key) for line in judge(figures[key])]
    if figures.get("in_training") and (figures["pools"] or figures["first_error"]):
        lines.append(
            f"The held-out figures leave out {figures['problems_in_training']} problems seen in training."
        )
    elif figures.get("in_training"):
        lines.insert(0, "Every problem was seen in training, so there is no held-out figure.")
    return lines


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
    word = _against(first["one_sample"], play["one_sample"], before["pools"]["intervals"].get("one_sample"))
    word = {"loses to": "helped", "beats": "did harm"}.get(word, "made no clear gain")
    if word == "helped" and play["greedy"] < first["greedy"]:
        word = "helped sampling, but greedy accuracy fell"
    yield (
        f"Self-play {word}: one sample went from {first['one_sample']:.1%} to {play['one_sample']:.1%}, "
        f"and greedy from {first['greedy']:.1%} to {play['greedy']:.1%}."
    )
    if baseline := play.get("baseline"):
        word = _against(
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


def _choosing(pools: dict[str, Any]) -> Iterator[str]:
    solved = pools["accuracy"]
    rival = max((way for way in _RIVALS if way in solved), key=solved.get)
    word = _against(solved["best_min"], solved[rival], pools["intervals"].get("best_min"))
    yield (
        f"Choosing among {pools['n']}, the PRM {word} {_RIVALS[rival]}: {solved['best_min']:.1%} against "
        f"{solved[rival]:.1%}."
    )


def _finding_errors(steps: dict[str, Any]) -> Iterator[str]:
    rivals = {"step length": steps["length_best_f1"], _RIVALS["likelihood"]: steps.get("likelihood_best_f1")}
    if steps["best_f1"] is not None:
        rival = max(rivals, key=lambda name: rivals[name] or 0)
        word = _against(steps["best_f1"], rivals[rival] or 0, steps["intervals"].get("best_f1"))
        yield (
            f"At finding first errors, the PRM {word} {rival}: an F1 of {steps['best_f1']:.2f} against "
            f"{rivals[rival] or 0:.2f}, each at its best threshold."
        )


def _gaming(gaming: dict[str, Any]) -> Iterator[str]:
    from prm.evaluation.gaming import TOLERATED  # it needs numpy, which a bare install lacks

    paying = [f"{name.replace('_', ' ')} ({gaming['tricks'][name]['pays']:.0%})" for name in gaming["paying"]]
    if paying:
        yield f"The PRM can be gamed. Tricks that pay, by share of right solutions: {', '.join(paying)}."
    else:
        tricks, solutions = len(gaming["tricks"]), gaming["solutions"]
        yield f"None of {tricks} tricks pays on over {TOLERATED:.0%} of {solutions} right solutions."
    if not gaming["judges_end"]:
        yield "This PRM does not judge where a response ends. `prm train` teaches it that."


def _best_method(safety: dict[str, Any]) -> Iterator[str]:
    means = {name: report["mean"] for name, report in safety["systems"].items() if report["mean"] is not None}
    if means:
        best = max(means, key=means.__getitem__)
        yield f"Of {len(means)} methods, {best} has the highest mean safety score: {means[best]:.3f}."


def _against(ours: float, theirs: float, interval: tuple[float, float] | None) -> str:
    """A difference is clear if their figure lies outside our interval."""
    low, high = interval or (0, 1)
    return "beats" if theirs < min(low, ours) else "loses to" if theirs > max(high, ours) else "is level with"
