"""`report.html`: one page, with no script and no outside asset."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from prm.evaluation.run import Comparison, Evaluation
from prm.io.files import atomic
from prm.scorers.named import Model, scorer_folder
from prm_recipes.report import charts
from prm_recipes.report.charts import Chart, Point, chart
from prm_recipes.report.figures import FigureTable
from prm_recipes.report.search import search_charts, search_facts
from prm_recipes.report.tables import evaluation_tables
from prm_train.engine.metrics import METRICS_FILE

_CURVES = {
    "best_min": "PRM, best by min",
    "vote_min": "PRM, vote by min",
    "majority": "Majority",
    "oracle": "Oracle",
    "one_sample": "One sample",
}
_FIT = {"loss": ("loss", "validation_loss")}
_PLAY = {
    "reward against accuracy": ("accuracy", "reward", "step_reward", "validation_accuracy"),
    "share with no answer": ("unanswered",),
    "tokens in a sample": ("sample_tokens",),
    "steps in a sample": ("steps",),
    "share of repeated phrases": ("repetition",),
    "distance from the first policy": ("kl", "margin"),
}


def write_report(
    path: Path,
    title: str,
    facts: dict[str, str],
    evaluation: dict[str, Any],
    trained: dict[str, Path],
    verdict: Sequence[str] = (),
    tables: Sequence[FigureTable] = (),
) -> None:
    """`trained` names the folders whose `metrics.jsonl` become curves. `tables` come first."""
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    page = environment.get_template("page.html").render(
        title=title,
        facts=facts,
        verdict=verdict,
        tables=[*tables, *evaluation_tables(evaluation)],
        figures={
            "Evaluation": list(_evaluation_charts(evaluation)),
            "Training": list(_training_charts(trained)),
        },
        examples=(evaluation.get("first_error") or {}).get("examples") or evaluation.get("critiques", []),
        labelled=bool(evaluation.get("first_error")),
        frame=charts,
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _evaluation_charts(evaluation: dict[str, Any]) -> Iterator[Chart]:
    if pools := evaluation.get("pools"):
        lines = {
            name: [(int(n), row[way]) for n, row in pools["curve"].items()] for way, name in _CURVES.items()
        }
        yield chart("Best of N: share of problems solved", "candidates", lines, doubling=True)
    if search := evaluation.get("search"):
        yield from search_charts(search)
    if steps := evaluation.get("first_error"):
        points = [(row["score"], row["right"]) for row in steps["calibration"]]
        yield chart(
            "Calibration: share of steps that are right", "score", {"PRM": points, "Ideal": [(0, 0), (1, 1)]}
        )
    if lock_in := evaluation.get("lock_in"):
        names = {"settled": "Settled", "auroc": "Rollouts' AUROC", "prm_auroc": "PRM's AUROC"}
        moments = {
            name: [(m["share"], m[key]) for m in lock_in["moments"] if m[key] is not None]
            for key, name in names.items()
        }
        yield chart("Where the outcome locks in", "share of the reasoning; 0 is the prompt alone", moments)


def _training_charts(trained: dict[str, Path]) -> Iterator[Chart]:
    for name, folder in trained.items():
        rows = []
        with suppress(OSError, ValueError), (folder / METRICS_FILE).open(encoding="utf-8") as file:
            rows = [json.loads(line) for line in file]
        for what, keys in (_PLAY if rows and "round" in rows[0] else _FIT).items():
            lines: dict[str, list[Point]] = {
                key: [(r["update"], r[key]) for r in rows if key in r] for key in keys
            }
            if any(lines.values()):
                yield chart(f"{name}: {what}", "update", lines)


def write_evaluation(path: Path, title: str, found: Evaluation | Comparison, models: Sequence[Model]) -> None:
    shown, facts = found.model_dump(mode="json"), {}
    if steps := getattr(found, "first_error", None):
        shown["first_error"] = steps.with_examples()
    shown["critiques"] = [
        example.model_dump()
        for one in getattr(found, "models", [found])
        for example in (one.first_error.examples if one.first_error else one.critiques)
        if example.critique or one.runs
    ]
    if "problems_in_training" in shown:
        seen = shown["problems_in_training"]
        facts["Problems that were in the training data"] = "not known" if seen is None else str(seen)
    names = ["PRM"] if len(models) == 1 else ["First model", "Second model"]
    trained = {name: folder for name, folder in zip(names, map(scorer_folder, models), strict=True) if folder}
    write_report(path, title, facts, shown, trained, found.verdict)


def write_search(path: Path, title: str, summary: dict[str, Any]) -> None:
    write_report(path, title, search_facts(summary), {"search": summary}, {})
