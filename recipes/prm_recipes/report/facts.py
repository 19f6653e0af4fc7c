"""A summary's facts, a line each, for the terminal and the page."""

from collections.abc import Iterator
from typing import Any

from prm_recipes.report.labels import in_words, label, relabelled

# Counts of mishaps, which are worth a line only if there were any.
_IF_ANY = {
    "skipped_rows", "skipped", "unscored", "unlabelled", "remaining_problems", "traces_at_zero",
    "recovered_traces", "truncated_labels", "labels_after_error", "equal_pairs",
}  # fmt: skip
# An audit's page has a table of each.
_TABLES = {"spread", "first_conflicts"}


def field_facts(summary: dict[str, Any], indent: str = "") -> Iterator[tuple[str, str]]:
    """Any summary, field by field."""
    for field, value in summary.items():
        if value in (None, [], {}) or field in _TABLES or (field in _IF_ANY and not value):
            continue
        name = indent + label(field)
        if field in ("labelled_by", "loss_by_layer"):  # their keys are data
            yield name, "; ".join(f"{key}: {_written('', one)}" for key, one in value.items())
        elif isinstance(value, dict) and any(type(one) is not int for one in value.values()):
            yield name, ""
            yield from field_facts(value, f"{indent}  ")
        else:
            yield name, _written(field, value)


def _written(field: str, value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.1%}" if field.endswith(("_rate", "accuracy")) else f"{value:.4g}"
        case dict():
            return in_words(value)
        case list():
            return (" to " if field.endswith("_interval") else "; ").join(_written("", one) for one in value)
    return str(value)


def run_facts(summary: dict[str, Any]) -> dict[str, str]:
    evaluation, labels = summary["evaluate"], summary["label"]
    facts = {
        "Step labels": "{right_steps:,} right and {wrong_steps:,} wrong, in {traces:,} traces".format(
            **labels
        ),
        "Rollouts for the labels": in_words(labels["rollouts"]),
        label("f1"): _first_error(evaluation["first_error"], summary["train"]["threshold"]),
        "Held-out samples": in_words(evaluation["samples"]),
    }
    if play := summary.get("selfplay"):
        facts["  after self-play"] = in_words(play["samples"])
        facts |= selfplay_facts(play)
    return facts | time_fact(summary)


def selfplay_facts(play: dict[str, Any]) -> dict[str, str]:
    rounds = play["rounds"]
    swaps = sum(played["model_version"] is not None for played in rounds)
    facts = {
        "Self-play rounds": f"{len(rounds)}, with selfplay.advantage={play['advantage']}",
        "  PRM replaced": f"after {swaps} of them",
        "  samples": f"{play['policy_samples']:,}, with {play['policy_tokens']:,} tokens in all",
        "  tokens for new labels": f"{play['label_tokens']:,}",
    }
    if unused := sum(played["unused_samples"] for played in rounds):
        cut_off = sum(played["samples"]["cut_off"] for played in rounds)
        facts |= {"  samples not trained on": f"{unused:,}", "  samples cut off": f"{cut_off:,}"}
    for field in ("accuracy", "validation_accuracy"):
        if values := [f"{played[field]:.1%}" for played in rounds if played[field] is not None]:
            facts[f"  {label(field).lower()}"] = f"{', '.join(values)} (by round)"
    return facts | alarm_facts(play)


def alarm_facts(play: dict[str, Any], where: str = "") -> dict[str, str]:
    return {
        f"  gaming alarm {n}{where}": relabelled(one["message"]) for n, one in enumerate(play["alarms"], 1)
    }


def time_fact(summary: dict[str, Any]) -> dict[str, str]:
    seconds = summary["seconds"]
    return {"Time": f"{seconds:.0f} seconds" if seconds < 120 else f"{seconds / 60:.0f} minutes"}


def _first_error(metrics: dict[str, Any] | None, threshold: float) -> str:
    if metrics is None:
        return "not measured: the true first errors of these problems are unknown"
    if metrics["f1"] is None:
        return "not measured: it needs both flawed and clean traces"
    return (
        f"{metrics['f1']:.3f} at threshold {threshold:.2f}: right on {metrics['flawed_accuracy']:.1%} of "
        f"flawed traces and {metrics['clean_accuracy']:.1%} of clean"
    )
