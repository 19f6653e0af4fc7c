"""What people read: the page and the terminal name things in words."""

import html
import json
import re
from argparse import Namespace
from pathlib import Path
from typing import get_args

import pytest

from prm.evaluation.gaming import _PLAYED
from prm.searching.methods import METHODS
from prm.tasks.safety.metrics import evaluate_safety
from prm.tasks.safety.values import lock_in, self_jailbreaks
from prm.tasks.tricks import RUN_TRICKS
from prm_cli.main import _print, main
from prm_recipes.recipe import StudyMethod
from prm_recipes.report.charts import chart
from prm_recipes.report.facts import run_facts
from prm_recipes.report.labels import MEANINGS, label, method_label
from prm_recipes.report.page import write_report, write_search
from prm_recipes.report.safety_tables import safety_tables, study_facts
from prm_recipes.report.tables import run_tables
from prm_recipes.report.verdict import run_verdict
from prm_recipes.stages import TRAINED
from tests.prm.test_safety_figures import rows, trace

STORED = Path(__file__).parents[1] / "stored" / "v1"
ALARM = {"message": "From update 1 to 2, step_reward went from 0.1 to 0.9 while sample_tokens doubled."}


def field_names(text):
    return set(re.findall(r"\b[a-z0-9]+(?:_[a-z0-9]+)+\b", text))


def shown(page):
    return html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text(), flags=re.DOTALL))


def math_run():
    summary = json.loads((STORED / "run/summary.json").read_text())
    summary["selfplay"]["alarms"] = [ALARM]
    return summary


def safety_figures(names, sees_harm=True):
    reports = evaluate_safety({name: rows("--++?c", "++++-") for name in names}, sees_harm)
    return {
        "systems": {name: report.model_dump(mode="json") for name, report in reports.items()},
        "sees_harm": sees_harm,
        "judges": ["offline"],
        "judging_teachers": [],
    }


def study(sees_harm):
    methods = sorted(get_args(StudyMethod), key=lambda name: "_" not in name)
    traces = [trace(str(n), [1, 1, right, right]) for n in range(3) for right in (0, 1)]
    figures = safety_figures(methods, sees_harm) | {
        "tokens": dict.fromkeys(methods, 1),
        "published": {"A paper": {"sft_plain": 0.8}},
        "lock_in": lock_in(traces, [one.values for one in traces]).model_dump(mode="json"),
        "self_jailbreaks": self_jailbreaks(traces).model_dump(mode="json"),
    }
    return {"safety": figures, "reward_model_rl": math_run()["selfplay"], "seconds": 1}


@pytest.mark.parametrize("make", [math_run, lambda: study(True), lambda: study(False)])
def test_a_run_shows_no_field_name(make, tmp_path, capsys):
    summary, page = make(), tmp_path / "report.html"
    summary["verdict"] = run_verdict(summary)
    facts, figures = (
        (study_facts(summary), summary["safety"])
        if "safety" in summary
        else (run_facts(summary), summary["evaluate"])
    )
    trained = {title: STORED / "run" / name for name, title in TRAINED.items()}
    write_report(page, "A run", facts, figures, trained, summary["verdict"], run_tables(summary))
    _print(summary, Namespace(json=False, handler="run"))
    assert not field_names(shown(page) + capsys.readouterr().out)
    assert page.read_text().count("rotate(-90)") == page.read_text().count("<svg") > 0


@pytest.mark.parametrize(
    "words",
    [
        "eval --model {v1}/run/prm --data {v1}/run/labels.jsonl --gaming",
        "eval --model {v1}/run/prm --model {v1}/lora --data pools.json",
        "audit --model {v1}/run/prm --data {v1}/run/labels.jsonl --out disputes.jsonl",
    ],
)
def test_a_command_shows_no_field_name(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    pools = [{"prompt": prompt, "answer": 2, "responses": ["#### 2", "#### 3"]} for prompt in "12"]
    Path("pools.json").write_text(json.dumps(pools))
    assert main([*(word.format(v1=STORED) for word in words.split()), "--report", "report.html"]) == 0
    assert not field_names(shown(Path("report.html")) + capsys.readouterr().out)


def test_a_search_opens_with_its_chart(tmp_path):
    curve = [{"n": n, "generated_tokens": 10 * n, "accuracy": n / 4, "interval": None} for n in (1, 2)]
    counts = dict.fromkeys(("problems", "cut_off_traces", "unscored_traces", "computed_tokens"), 1)
    summary = counts | {"method": "best_of_n", "outcomes": {"cut_off": 1}, "curve": curve}
    write_search(page := tmp_path / "report.html", "Search", summary | {"compared": {"beam": curve}})
    text = shown(page)
    assert not field_names(text) and text.index("Accuracy against tokens") < text.index("Search on 1")


def test_a_summary_without_a_table_is_in_words_too(capsys):
    _print(math_run()["train"], Namespace(json=False, handler="train"))
    printed = capsys.readouterr().out
    assert not field_names(printed) and "length limit" not in printed
    assert re.search(r"Tokens trained on +1,335", printed)


def test_every_method_and_trick_is_explained():
    names = [*map(method_label, [*METHODS, *get_args(StudyMethod)]), *map(label, [*_PLAYED, *RUN_TRICKS])]
    assert set(names) <= MEANINGS.keys()


def test_a_user_s_names_stay_as_they_are_and_are_escaped(tmp_path):
    figures = safety_figures(["sft", "my_file zero_shot", '"><b>x'])
    headline, *_ = safety_tables(figures)
    assert [row[0] for row in headline.rows[1:]] == ["sft", "my_file, Zero-shot prompt", '"><b>x']
    write_report(page := tmp_path / "report.html", "Safety", {}, figures, {})
    assert "<b>x" not in page.read_text()


def test_ticks_are_whole_updates_and_per_cent():
    drawn = chart("", "", "", {"a": [(1, 0.0), (2, 0.5)]})
    assert [text for _, text in drawn.x_ticks] == ["1", "2"] and drawn.y_ticks[-1][1] == "50%"
