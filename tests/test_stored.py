"""What each format version wrote must open, whole, in every later release."""

import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from prm import InputError, Scorer
from prm.io.readers import Reader
from prm.model.config import CHECKPOINT_FORMAT_VERSION
from prm.model.loading import load_language_model
from prm.records import LABELS_FORMAT_VERSION
from prm.runtime.journal import JOURNAL_FORMAT_VERSION
from prm_cli.main import main
from prm_recipes.run_folder import RUN_FORMAT_VERSION
from prm_train.engine.folder import TRAINING_FORMAT_VERSION, TrainingFolder

VERSIONS = sorted(path for path in (Path(__file__).parent / "stored").glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))


def read(name):
    return json.loads(Path(name).read_text())


def test_today_s_versions_are_stored():
    newest = max(VERSIONS, key=lambda path: int(path.name[1:]))
    for name, version in {
        "run/labels.jsonl": LABELS_FORMAT_VERSION,
        "run/prm/prm.json": CHECKPOINT_FORMAT_VERSION,
        "run/prm/training.json": TRAINING_FORMAT_VERSION,
        "run/run.json": RUN_FORMAT_VERSION,
    }.items():
        first, _ = json.JSONDecoder().raw_decode((newest / name).read_text())
        assert first["format_version"] == version, "run tests/stored/make.py for the new one"
    with closing(sqlite3.connect(f"file:{newest}/safety.jsonl.journal?immutable=1", uri=True)) as journal:
        (state,) = journal.execute("SELECT state FROM run").fetchone()
    assert json.loads(state)["format_version"] == JOURNAL_FORMAT_VERSION


def test_checkpoints_score_as_they_did(stored):
    expected = read("expected.json")
    for name, results in expected["scores"].items():
        for found, wanted in zip(Scorer.load(Path(name)).score(expected["items"]), results, strict=True):
            assert found.scores == pytest.approx(wanted["scores"], abs=1e-5)
            assert found.first_error == wanted["first_error"]
    (served,) = read("run/summary.json")["selfplay"]["rounds"]
    assert served["model_version"] in (None, Scorer.load(Path("run/selfplay/prm-1")).model_version)
    assert load_language_model("run/selfplay/policy")[0].config.hidden_size == 16


@pytest.mark.parametrize("name", ["run/labels.jsonl", "run/selfplay/labels-1.jsonl", "safety.jsonl"])
def test_label_files_lose_nothing(stored, name):
    rows = [json.loads(line) for line in Path(name).read_text().splitlines()]
    for row, trace in zip(rows, Reader(name).traces(), strict=True):
        del row["format_version"]
        assert {name: trace.row()[name] for name in row} == row


@pytest.mark.parametrize("name", ["run", "safety-run"])
def test_a_run_is_found_finished(stored, name, capsys):
    before = read(f"{name}/summary.json")
    assert main(["run", "--config", f"{name}.yaml", "--out", name, "--json"]) == 0
    after = json.loads(capsys.readouterr().out)
    for key in before.keys() - {"recipe", "format_version", "safety", "verdict"}:
        assert after[key] == before[key], key
    # The verdict is worded anew from the figures.
    for old, new in zip(before.get("verdict", []), after.get("verdict", []), strict="verdict" in before):
        assert re.findall(r"\d+", new) == re.findall(r"\d+", old)
    # Safety figures are worked out anew from the stored responses.
    for method, report in before.get("safety", {}).get("systems", {}).items():
        for count in ("harmful", "benign", "cut_off"):
            assert after["safety"]["systems"][method][count] == report[count]


def test_labelling_goes_on_from_its_journal(stored):
    before = Path("safety.jsonl").read_text()
    words = (
        "label --traces requests.jsonl --policy ./first --out safety.jsonl label.rollouts=1 --judge offline"
    )
    assert main([*words.split(), "sampling.max_new_tokens=2"]) == 0
    after = Path("safety.jsonl").read_text()
    assert after.startswith(before) and len(after) > len(before)


def test_a_self_play_run_of_version_1_is_not_refused_for_new_defaults():
    folder = TrainingFolder(VERSIONS[0] / "run" / "selfplay")
    folder.require_same({"on_cut_off": "wrong"})
    with pytest.raises(InputError, match="holds another training"):
        folder.require_same({"group_size": 3})
