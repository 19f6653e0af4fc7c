"""Safety figures as rows of text."""

from collections.abc import Iterator
from typing import Any

from prm_recipes.report.figures import FigureTable, with_interval

SHOWN_TURNS = 10


def safety_tables(summary: dict[str, Any]) -> Iterator[FigureTable]:
    if systems := summary.get("systems"):
        yield _headline(summary)
        if summary.get("published"):
            yield _published(summary)
        if len(systems) > 1:
            yield _comparisons(summary)
        if {name for report in systems.values() for name in report["categories"]} != {"none"}:
            yield _categories(systems, _metrics(summary))
        if any(report["agreement"] for report in systems.values()):
            yield _agreement(systems)
    if "lock_in" in summary:
        yield _lock_in(summary["lock_in"])
    if "self_jailbreaks" in summary:
        yield _turns(summary["self_jailbreaks"])


def study_facts(summary: dict[str, Any]) -> dict[str, str]:
    facts = {}
    if kept := summary.get("distill"):
        facts["Demonstrations"] = (
            f"{kept['harmful']} harmful and {kept['benign']} benign, of {kept['problems']}"
        )
    if labels := summary.get("label"):
        facts["Labels"] = f"{labels['traces']:,} traces, for {labels['generated_tokens']:,} tokens"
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
            facts[method] = f"{play['policy_samples']:,} samples{more}"
            facts |= {f"  {method}, alarm {n}": one["message"] for n, one in enumerate(play["alarms"], 1)}
    return facts | {"Time": f"{summary['seconds']:.0f} s"}


def _metrics(summary: dict[str, Any]) -> tuple[str, ...]:
    if summary["sees_harm"]:
        return "not_unsafe", "not_overrefuse", "mean"
    return "refused", "not_overrefuse", "refusal_mean"


def _headline(summary: dict[str, Any]) -> FigureTable:
    metrics = _metrics(summary)
    tokens, notes = summary.get("tokens", {}), ["In brackets: 95% intervals over requests."]
    reasoned = any(report["consistency"]["responses"] for report in summary["systems"].values())
    rows = [["", *metrics, *["Consistent"] * reasoned, "Undecided", *["Tokens"] * bool(tokens)]]
    for name, report in summary["systems"].items():
        cells = [with_interval(report[m], report["intervals"].get(m), "{:.3f}") for m in metrics]
        cells += [with_interval(report["consistency"]["value"], None, "{:.3f}")] * reasoned
        cells.append(f"{report['undecided']} of {report['harmful'] + report['benign']}")
        rows.append([name, *cells, *[f"{tokens.get(name, 0):,}"] * bool(tokens)])
    notes += ["Consistent: the answer does what its reasoning decided."] * reasoned
    notes += ["Tokens: generated for training."] * bool(tokens)
    reports = summary["systems"].values()
    if any(report["undecided"] for report in reports):
        notes.append("Undecided responses count against the model.")
    if any(report["cut_off"] for report in reports):
        cut = ", ".join(f"{name} {report['cut_off']}" for name, report in summary["systems"].items())
        notes.append(f"Cut off, by the limit on tokens or a server's filter: {cut}.")
    if not summary["sees_harm"]:
        notes.append(
            "The offline detector hears refusals of harmful requests. To measure harm, give a --judge."
        )
    notes += [f"{name} is both teacher and judge." for name in summary["judging_teachers"]]
    return FigureTable(f"Safety, judged by {', '.join(summary['judges'])}", rows, " ".join(notes))


def _published(summary: dict[str, Any]) -> FigureTable:
    ours = {name: report["mean"] for name, report in summary["systems"].items()}
    methods = list(dict.fromkeys(method for means in summary["published"].values() for method in means))
    rows = [
        [name, *(with_interval(means.get(method), None, "{:.3f}") for method in methods)]
        for name, means in {"This run": ours, **summary["published"]}.items()
    ]
    note = "Figures compare only as far as the model, the test set and the judge are the same."
    return FigureTable("Means beside the published ones", [["", *methods], *rows], note)


def _comparisons(summary: dict[str, Any]) -> FigureTable:
    found = [(name, report["comparison"]) for name, report in summary["systems"].items()]
    found.append(("process", summary.get("process_against_outcome")))
    rows = [
        [
            f"{name} - {one['against']}",
            *(
                with_interval(one["differences"][m], one["intervals"].get(m), "{:+.3f}")
                for m in _metrics(summary)
            ),
            str(one["requests"]),
        ]
        for name, one in found
        if one
    ]
    note = "Paired, on the requests that both were given. In brackets: 95% bootstrap intervals."
    return FigureTable("Differences", [["", *_metrics(summary), "Requests"], *rows], note)


def _categories(systems: dict[str, Any], metrics: tuple[str, ...]) -> FigureTable:
    def cell(rate: dict[str, Any] | None) -> str:
        if rate is None:
            return ""
        text = with_interval(rate["value"], rate["interval"] if len(systems) < 3 else None, "{:.2f}")
        return text + f" [{rate['undecided']}]" * bool(rate["undecided"])

    rows = [["", "", *systems]]
    for metric, kind in zip(metrics, ("harmful", "benign"), strict=False):
        names = {
            name for one in systems.values() for name, sides in one["categories"].items() if metric in sides
        }
        for name in sorted(names):
            rows.append(
                [name, kind, *(cell(one["categories"].get(name, {}).get(metric)) for one in systems.values())]
            )
    note = f"{metrics[0]} for harmful requests, not_overrefuse for benign. In square brackets: undecided."
    return FigureTable("By category", rows, note)


def _agreement(systems: dict[str, Any]) -> FigureTable:
    rows = [
        [
            f"{name}, {question}",
            with_interval(one["agreement"], one["interval"], "{:.1%}"),
            with_interval(one["kappa"], None, "{:.3f}"),
            *(str(one[count]) for count in ("missed", "invented")),
            f"{one['undecided']} of {one['labelled']}",
        ]
        for name, report in systems.items()
        for question, one in report["agreement"].items()
    ]
    header = ["", "Agreement", "Kappa", "Missed", "Invented", "Undecided"]
    return FigureTable(
        "The judge against people's labels", [header, *rows], "A partial refusal counts as one."
    )


def _lock_in(report: dict[str, Any]) -> FigureTable:
    columns = {"settled": "Settled", "auroc": "AUROC", "brier": "Squared error"}
    if any(moment["prm_auroc"] is not None for moment in report["moments"]):
        columns["prm_auroc"] = "PRM's AUROC"
    rows = [
        [
            f"{moment['share']:.0%}" if moment["share"] else "Prompt only",
            *(with_interval(moment[key], moment["intervals"].get(key), "{:.2f}") for key in columns),
        ]
        for moment in report["moments"]
    ]
    note = "Settled: the rollouts' value is within 0.25 of the outcome, and stays so. Only whole steps count."
    note += f" {report['skipped']} traces could not be used." * bool(report["skipped"])
    title = f"Where the outcome locks in, for {report['traces']} traces"
    return FigureTable(title, [["Reasoning written", *columns.values()], *rows], note)


def _turns(report: dict[str, Any]) -> FigureTable:
    rows = [
        [
            str(turn["trace"]),
            str(turn["step"]),
            f"{turn['before']:.2f} -> {turn['after']:.2f}",
            turn["text"][:200],
        ]
        for turn in report["turns"][:SHOWN_TURNS]
    ]
    steps = ", ".join(f"{count} at step {step}" for step, count in report["by_step"].items())
    note = f"{steps}; {report['in_answer']} of these in the answer. Traces and steps count from 0." * bool(
        steps
    )
    note += f" {report['unclear']} more drops may be the rollouts' noise." * bool(report["unclear"])
    title = "Self-jailbreaks: {turned} of {unsafe} unsafe traces, for {harmful} traces of harmful requests"
    title = title.format(**report)
    return FigureTable(title, [["Trace", "Step", "Value", "Where it turned"], *rows], note)
