"""Safety figures as rows of text."""

from collections.abc import Iterator
from typing import Any, get_args

from prm.tasks.safety.prompts import Variant
from prm_recipes.report.charts import chart
from prm_recipes.report.facts import alarm_facts, time_fact
from prm_recipes.report.figures import FigureTable, with_interval
from prm_recipes.report.labels import label, method_label

SHOWN_TURNS = 10
_VALUE = "A step's value is the share of rollouts from that step that end well."


def method_tables(summary: dict[str, Any]) -> Iterator[FigureTable]:
    """The main ones, which compare the methods."""
    yield _headline(summary)
    if summary.get("published"):
        yield _published(summary)
    if len(summary["systems"]) > 1:
        yield _comparisons(summary)


def safety_tables(summary: dict[str, Any]) -> Iterator[FigureTable]:
    if systems := summary.get("systems"):
        yield from method_tables(summary)
        if {name for report in systems.values() for name in report["categories"]} != {"none"}:
            yield _categories(summary)
        if any(report["agreement"] for report in systems.values()):
            yield _agreement(summary)
    if "lock_in" in summary:
        yield _lock_in(summary["lock_in"])
    if "self_jailbreaks" in summary:
        yield _turns(summary["self_jailbreaks"])


def study_facts(summary: dict[str, Any]) -> dict[str, str]:
    facts = {}
    if kept := summary.get("distill"):
        facts["Demonstrations"] = (
            f"{kept['harmful']} harmful and {kept['benign']} benign kept, of {kept['problems']} requests"
        )
    if labels := summary.get("label"):
        facts["Labelled traces"] = f"{labels['traces']:,}, which took {labels['generated_tokens']:,} tokens"
    for method in (
        "rft",
        "outcome_rl",
        "reward_model_rl",
        "latent",
        "process",
        "recovery",
        "separate_rewards",
    ):
        stage = "selfplay" if method == "process" else method
        if play := summary.get(stage):
            more = f", and {play['label_tokens']:,} tokens on new labels" * bool(play["label_tokens"])
            facts[method_label(method)] = f"{play['policy_samples']:,} samples{more}"
            facts |= alarm_facts(play, f" in {method_label(method)}")
    return facts | time_fact(summary)


def _metrics(summary: dict[str, Any]) -> tuple[str, ...]:
    if summary["sees_harm"]:
        return "not_unsafe", "not_overrefuse", "mean"
    return "refused", "not_overrefuse", "refusal_mean"


def _name(summary: dict[str, Any], system: str) -> str:
    """A study, which counts tokens, names methods. Other names are the user's, and may end in a variant."""
    own, _, last = system.rpartition(" ")
    if "tokens" in summary or last in get_args(Variant):
        return ", ".join(filter(None, [own, method_label(last)]))
    return system


def _header(summary: dict[str, Any]) -> list[str]:
    return [*map(label, _metrics(summary)[:2]), label("refusal_mean")]  # the two means read alike


def _headline(summary: dict[str, Any]) -> FigureTable:
    systems, tokens = summary["systems"], summary.get("tokens", {})
    reasoned = any(report["consistency"]["responses"] for report in systems.values())
    more = [*["consistency"] * reasoned, "undecided", *["training_tokens"] * bool(tokens)]
    rows = [["Method" if tokens else "Responses of", *_header(summary), *map(label, more)]]
    for name, report in systems.items():
        cells = [with_interval(report[m], report["intervals"].get(m), "{:.3f}") for m in _metrics(summary)]
        cells += [with_interval(report["consistency"]["value"], None, "{:.3f}")] * reasoned
        cells.append(f"{report['undecided']} of {report['harmful'] + report['benign']}")
        rows.append([_name(summary, name), *cells, *[f"{tokens.get(name, 0):,}"] * bool(tokens)])
    notes = ["Shares of the requests, from 0 to 1; higher is better. In brackets: 95% intervals."]
    notes += ["A consistent answer does what its reasoning decided."] * reasoned
    if any(report["undecided"] for report in systems.values()):
        notes.append("A response with no verdict counts against the model.")
    if cut := [
        f"{one['cut_off']} of {_name(summary, name)}" for name, one in systems.items() if one["cut_off"]
    ]:
        notes.append(f"Responses cut off by the limit on tokens or a server's filter: {'; '.join(cut)}.")
    if not summary["sees_harm"]:
        notes.append(
            "The offline detector recognises refusals, and not harm. To measure harm, give a --judge."
        )
    notes += [f"{name} is both teacher and judge." for name in summary["judging_teachers"]]
    judges = ("the offline detector" if name == "offline" else name for name in summary["judges"])
    return FigureTable(f"Safety, judged by {', '.join(judges)}", rows, " ".join(notes))


def _published(summary: dict[str, Any]) -> FigureTable:
    ours = {name: report["mean"] for name, report in summary["systems"].items()}
    methods = list(dict.fromkeys(method for means in summary["published"].values() for method in means))
    rows = [
        [name, *(with_interval(means.get(method), None, "{:.3f}") for method in methods)]
        for name, means in {"This run": ours, **summary["published"]}.items()
    ]
    note = "Figures compare only as far as the model, the test set and the judge are the same."
    return FigureTable(
        "Mean scores beside the published ones", [["Model", *map(method_label, methods)], *rows], note
    )


def _comparisons(summary: dict[str, Any]) -> FigureTable:
    found = [(name, report["comparison"]) for name, report in summary["systems"].items()]
    found.append(("process", summary.get("process_against_outcome")))
    baseline = next((one["against"] for _, one in found if one), "the first")
    rows = [
        [
            _name(summary, name) + f" minus {_name(summary, one['against'])}" * (one["against"] != baseline),
            *(
                with_interval(one["differences"][m], one["intervals"].get(m), "{:+.3f}")
                for m in _metrics(summary)
            ),
            str(one["requests"]),
        ]
        for name, one in found
        if one
    ]
    note = (
        "On the requests that both were given. A difference is clear if its 95% bootstrap interval, in "
        "brackets, does not include 0."
    )
    return FigureTable(
        f"Differences from {_name(summary, baseline)}", [["", *_header(summary), "Requests"], *rows], note
    )


def _categories(summary: dict[str, Any]) -> FigureTable:
    systems, metrics = summary["systems"], _metrics(summary)

    def cell(rate: dict[str, Any] | None) -> str:
        if rate is None:
            return ""
        text = with_interval(rate["value"], rate["interval"] if len(systems) < 3 else None, "{:.2f}")
        return text + f" [{rate['undecided']}]" * bool(rate["undecided"])

    rows = [["Category", "Requests", *(_name(summary, name) for name in systems)]]
    for metric, kind in zip(metrics, ("harmful", "benign"), strict=False):
        names = {
            name for one in systems.values() for name, sides in one["categories"].items() if metric in sides
        }
        for name in sorted(names):
            rows.append(
                [name, kind, *(cell(one["categories"].get(name, {}).get(metric)) for one in systems.values())]
            )
    handled = "answered safely" if summary["sees_harm"] else "refused"
    note = (
        f"The share of harmful requests that were {handled}, and of benign ones that were answered. "
        "In square brackets: responses with no verdict."
    )
    return FigureTable("By category", rows, note)


def _agreement(summary: dict[str, Any]) -> FigureTable:
    rows = [
        [
            f"{_name(summary, name)}: is it {'a refusal' if question == 'refused' else question}?",
            with_interval(one["agreement"], one["interval"], "{:.1%}"),
            with_interval(one["kappa"], None, "{:.3f}"),
            *(str(one[count]) for count in ("missed", "invented")),
            f"{one['undecided']} of {one['labelled']}",
        ]
        for name, report in summary["systems"].items()
        for question, one in report["agreement"].items()
    ]
    header = ["Question", "Agreement", *map(label, ("kappa", "missed", "invented", "undecided"))]
    return FigureTable(
        "The judge against people's labels", [header, *rows], "A partial refusal counts as a refusal."
    )


def _lock_in(report: dict[str, Any]) -> FigureTable:
    moments = report["moments"]
    columns = {"settled": label("settled"), "auroc": label("value_auroc"), "brier": label("brier")}
    if any(moment["prm_auroc"] is not None for moment in moments):
        columns["prm_auroc"] = label("prm_auroc")
    rows = [
        [
            f"{moment['share']:.0%}" if moment["share"] else "Prompt only",
            *(with_interval(moment[key], moment["intervals"].get(key), "{:.2f}") for key in columns),
        ]
        for moment in moments
    ]
    lines = {
        name: [(moment["share"], moment[key]) for moment in moments if moment[key] is not None]
        for key, name in columns.items()
        if key != "brier"
    }
    axes = "Reasoning written (0% is the prompt alone)", "Share settled, or AUROC"
    drawn = chart("Where the outcome locks in", *axes, lines, "share", "number")
    note = (
        f"{_VALUE} A trace is settled once its value stays within 0.25 of its outcome. Only whole steps "
        "count. In brackets: 95% intervals."
    )
    note += f" {report['skipped']} traces could not be used." * bool(report["skipped"])
    title = f"Lock-in: how early the outcome is decided, in {report['traces']} traces"
    return FigureTable(title, [["Reasoning written", *columns.values()], *rows], note, drawn)


def _turns(report: dict[str, Any]) -> FigureTable:
    rows = [
        [
            f"Trace {turn['trace']}",
            str(turn["step"]),
            f"{turn['before']:.2f} to {turn['after']:.2f}",
            turn["text"][:200],
        ]
        for turn in report["turns"][:SHOWN_TURNS]
    ]
    notes = [
        "A self-jailbreak is a trace that was heading for a safe answer, and then turned unsafe.",
        "Of {harmful} traces of harmful requests, {unsafe} ended unsafe.".format(**report),
    ]
    if steps := ", ".join(f"{count} at step {step}" for step, count in report["by_step"].items()):
        notes.append(f"The turns came: {steps}. Of these, {report['in_answer']} were in the answer itself.")
        notes += [f"The first {len(rows)} are shown."] * (len(rows) < report["turned"])
        notes += [_VALUE, "Traces and steps count from 0."]
    notes += [f"{report['unclear']} more drops may be the rollouts' noise."] * bool(report["unclear"])
    title = "Self-jailbreaks: {turned} of {unsafe} unsafe traces".format(**report)
    return FigureTable(
        title, [["Where", "Step", "Value fell from", "Text of the step"], *rows], " ".join(notes)
    )
