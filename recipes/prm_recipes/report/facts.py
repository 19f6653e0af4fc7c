"""The facts of a run and of self-play, a line each, for the terminal and the page."""

from typing import Any


def run_facts(summary: dict[str, Any]) -> dict[str, str]:
    evaluation, labels = summary["evaluate"], summary["label"]
    best = evaluation["best_of_n"]
    facts = {
        "Labels": "{traces} traces: {right_steps} right steps, {wrong_steps} wrong".format(**labels),
        "Rollouts": in_words(labels["rollouts"]),
        "Held-out samples": in_words(evaluation["samples"]),
        "First-error F1": _first_error(evaluation["first_error"], summary["train"]["threshold"]),
    }
    if play := summary.get("selfplay"):
        gain = 100 * (play["one_sample"] - best["one_sample"])
        facts |= selfplay_facts(play)
        facts["  one sample"] = f"{best['one_sample']:.1%} -> {play['one_sample']:.1%} ({gain:+.1f} points)"
        facts["  no answer"] = (
            f"{_unanswered(evaluation['samples']):.1%} -> {_unanswered(play['samples']):.1%}"
        )
        facts["  greedy"] = f"{best['greedy']:.1%} -> {play['greedy']:.1%}"
    facts["Time"] = f"{summary['seconds']:.0f} s"
    return facts


def selfplay_facts(play: dict[str, Any]) -> dict[str, str]:
    rounds = play["rounds"]
    swaps = sum(played["model_version"] is not None for played in rounds)
    facts = {
        "Self-play": f"{len(rounds)} rounds of {play['advantage']} rewards, {swaps} PRM swaps",
        "  spent": f"{play['policy_samples']:,} samples of {play['policy_tokens']:,} tokens, "
        f"and {play['label_tokens']:,} tokens on labels",
    }
    if unused := sum(played["unused_samples"] for played in rounds):
        cut_off = sum(played["samples"]["cut_off"] for played in rounds)
        facts["  left out"] = f"{unused:,} samples; {cut_off:,} of all were cut off"
    for name, key in (("in training", "accuracy"), ("held out", "validation_accuracy")):
        if values := [f"{played[key]:.1%}" for played in rounds if played[key] is not None]:
            facts[f"  right, {name}"] = f"{', '.join(values)} by round"
    return facts | {f"  alarm {number}": alarm["message"] for number, alarm in enumerate(play["alarms"], 1)}


def _first_error(metrics: dict[str, Any] | None, threshold: float) -> str:
    if metrics is None:
        return "not measured: the true first errors of these problems are unknown"
    if metrics["f1"] is None:
        return "not measured: it needs both flawed and clean traces"
    return (
        f"{metrics['f1']:.3f} (flawed {metrics['flawed_accuracy']:.1%}, "
        f"clean {metrics['clean_accuracy']:.1%}, threshold {threshold:.2f})"
    )


def _unanswered(samples: dict[str, int]) -> float:
    return (samples["undecided"] + samples["cut_off"]) / sum(samples.values())


def in_words(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items())
