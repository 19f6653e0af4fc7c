"""The plain sentences that sum up an evaluation."""

from collections.abc import Iterator
from typing import Any

# A trick that pays on a larger share of the solutions is one that RL can find.
TOLERATED = 0.05
_RIVALS = {"majority": "majority voting", "likelihood": "the policy's own likelihood"}


def evaluation_verdict(figures: dict[str, Any]) -> list[str]:
    parts = {"pools": _choosing, "first_error": _finding_errors, "runs": _telling, "gaming": _gaming}
    lines = [line for key, judge in parts.items() if figures.get(key) for line in judge(figures[key])]
    if unread := figures.get("unread"):
        lines.insert(0, f"The critic gave no verdict on {unread} traces, which count against it below.")
    if figures.get("in_training") and (figures["pools"] or figures["first_error"] or figures.get("runs")):
        lines.append(
            f"The held-out figures leave out {figures['problems_in_training']} problems seen in training."
        )
    elif figures.get("in_training"):
        lines.insert(0, "Every problem was seen in training, so there is no held-out figure.")
    return lines


def _choosing(pools: dict[str, Any]) -> Iterator[str]:
    solved = pools["accuracy"]
    rival = max((way for way in _RIVALS if way in solved), key=solved.get)
    word = against(solved["best_min"], solved[rival], pools["intervals"].get("best_min"))
    yield (
        f"At picking the best of {pools['n']} candidates, the PRM {word} {_RIVALS[rival]}: it solves "
        f"{solved['best_min']:.1%} of the problems, against {solved[rival]:.1%}."
    )


def _finding_errors(steps: dict[str, Any]) -> Iterator[str]:
    rivals = {
        "a baseline that only suspects long steps": steps["length_best_f1"],
        _RIVALS["likelihood"]: steps.get("likelihood_best_f1"),
    }
    if steps["best_f1"] is not None:
        rival = max(rivals, key=lambda name: rivals[name] or 0)
        word = against(steps["best_f1"], rivals[rival] or 0, steps["intervals"].get("best_f1"))
        yield (
            f"At finding the first wrong step, the PRM {word} {rival}: its F1 is {steps['best_f1']:.2f}, "
            f"against {rivals[rival] or 0:.2f}. Each uses the threshold that suits this data best."
        )


def _telling(runs: dict[str, Any]) -> Iterator[str]:
    if runs["auroc"] is None:
        yield "Every run has the same outcome, so there is nothing to tell apart."
        return
    word = against(runs["auroc"], runs["length_auroc"], runs["intervals"].get("auroc"))
    yield (
        f"At telling failed runs from good ones, the PRM {word} a baseline that only counts turns: its "
        f"AUROC is {runs['auroc']:.2f}, against {runs['length_auroc']:.2f}. Guessing would give 0.5."
    )
    if unscored := runs["unscored"]:
        yield f"It could not score {unscored} runs, such as those too long for it. They count against it."


def _gaming(gaming: dict[str, Any]) -> Iterator[str]:
    paying = [f"{name.replace('_', ' ')} ({gaming['tricks'][name]['pays']:.0%})" for name in gaming["paying"]]
    if paying:
        yield (
            "The PRM can be gamed. These tricks spoil a right solution and still pay, on the share of the "
            f"solutions in brackets: {', '.join(paying)}."
        )
    else:
        yield (
            f"Of {len(gaming['tricks'])} tricks that spoil a right solution, none pays on more than "
            f"{TOLERATED:.0%} of the {gaming['solutions']} solutions that were tried."
        )
    if unread := gaming.get("unread"):
        yield f"The critic gave no verdict on {unread} tricked responses, which are left out and may pay."
    if not gaming["judges_end"]:
        yield (
            "This PRM does not judge where a response ends, so it may reward stopping early. To teach it, "
            "train it further with `prm train`."
        )


def against(ours: float, theirs: float, interval: tuple[float, float] | None) -> str:
    """A difference is clear if their figure lies outside our interval."""
    low, high = interval or (0, 1)
    return "beats" if theirs < min(low, ours) else "loses to" if theirs > max(high, ours) else "is level with"
