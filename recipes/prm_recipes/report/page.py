"""`report.html`: one page, with no script and no outside asset."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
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
from prm_recipes.report.labels import MEANINGS, label, relabelled, training_label
from prm_recipes.report.search import search_facts
from prm_recipes.report.tables import evaluation_tables
from prm_train.engine.metrics import METRICS_FILE

# Each chart's caption, the title of its y axis, and its lines.
_Curves = list[tuple[str, str, tuple[str, ...]]]
_FIT: _Curves = [("loss", "Loss (lower is better)", ("loss", "validation_loss"))]
_PLAY: _Curves = [
    (
        "reward against accuracy",
        "Accuracy or score",
        ("accuracy", "reward", "step_reward", "validation_accuracy"),
    ),
    *(
        (caption, label(field), (field,))
        for caption, field in (
            ("share with no answer", "unanswered"),
            ("length in tokens", "sample_tokens"),
            ("length in steps", "steps"),
            ("repetition", "repetition"),
        )
    ),
    ("distance from the first policy", "Nats", ("kl", "margin")),
]
_SHARES = {"unanswered", "repetition"}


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
    examples = (evaluation.get("first_error") or {}).get("examples") or evaluation.get("critiques", [])
    unexplained = dict(MEANINGS)

    def new_terms(names: Iterable[str]) -> dict[str, str]:
        return {name: unexplained.pop(name) for name in names if name in unexplained}

    page = environment.get_template("page.html").render(
        title=title,
        facts=facts,
        verdict=list(map(relabelled, verdict)),
        tables=[*tables, *evaluation_tables(evaluation)],
        facts_first=not evaluation,
        curves=list(_training_charts(trained)),
        examples=[one for place, one in enumerate(examples) if one not in examples[:place]],
        labelled=bool(evaluation.get("first_error")),
        frame=charts,
        new_terms=new_terms,
        figure_and_interval=re.compile(r"(\S+) (\(\S+ to \S+\))").fullmatch,
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _training_charts(trained: dict[str, Path]) -> Iterator[Chart]:
    for name, folder in trained.items():
        rows = []
        with suppress(OSError, ValueError), (folder / METRICS_FILE).open(encoding="utf-8") as file:
            rows = [json.loads(line) for line in file]
        for caption, y_name, fields in _PLAY if rows and "round" in rows[0] else _FIT:
            lines: dict[str, list[Point]] = {
                label(field): [(row["update"], row[field]) for row in rows if field in row]
                for field in fields
            }
            if any(lines.values()):
                title = f"{training_label(name)}: {caption}"
                yield chart(
                    title, "Update", y_name, lines, y_scale="share" if fields[0] in _SHARES else "number"
                )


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
        facts["Problems here that the PRM was trained on"] = "not known" if seen is None else str(seen)
    names = ["PRM"] if len(models) == 1 else ["First model", "Second model"]
    trained = {name: folder for name, folder in zip(names, map(scorer_folder, models), strict=True) if folder}
    write_report(path, title, facts, shown, trained, found.verdict)


def write_search(path: Path, title: str, summary: dict[str, Any]) -> None:
    write_report(path, title, search_facts(summary), {"search": summary}, {})
