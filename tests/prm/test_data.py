import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import InputError, Item, PRMError
from prm.io.files import atomic, require_new, write_records
from prm.io.readers import Reader
from prm.records import Trace
from prm.tasks import arithmetic

seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


@pytest.fixture
def rows(tmp_path):
    def write(*values):
        path = tmp_path / "rows.jsonl"
        path.write_text("".join(json.dumps(value) + "\n" for value in values))
        return path

    return write


def test_generated_problems_are_distinct_seeded_and_right():
    problems = arithmetic.generate(500, seed=1)
    assert problems == arithmetic.generate(500, seed=1) != arithmetic.generate(500, seed=2)
    assert len({problem.prompt for problem in problems}) == 500
    for problem in problems:
        assert re.fullmatch(r"[1-9]( [+-] [1-9]){3,5}", problem.prompt)
        assert int(problem.answer) == sum(map(int, re.findall(r"-?\d", problem.prompt.replace(" ", ""))))
        assert max(map(int, re.findall(r"\d+", problem.solution))) <= 19


@pytest.mark.parametrize(
    ("steps", "error"),
    [
        (["7 + 5 = 12", "12 - 3 = 9", "#### 9"], None),
        (["7 + 5 = 13", "13 - 3 = 9", "#### 9"], 0),
        (["7 + 5 = 12", "12 - 4 = 8", "#### 8"], 1),
        (["7 + 5 = 12", "#### 12"], 1),
        (["7 + 5 = 12", "12 - 3 = 9", "#### 9", "#### 9"], 3),
    ],
)
def test_step_checker(steps, error):
    assert arithmetic.first_error("7 + 5 - 3", steps) == error


def test_real_gsm8k(shared_data):
    problems = list(Reader(shared_data / "gsm8k" / "train.jsonl").problems())
    assert len(problems) == 7473
    assert problems[0].answer == "72"
    assert all(re.fullmatch(r"-?[\d,]+", p.answer) and "<<" not in p.solution for p in problems)


def test_a_hub_name_goes_to_datasets_and_a_mistyped_file_does_not(monkeypatch):
    import datasets

    def unreachable(name, config, split):
        raise ConnectionError(f"asked for {name}, {config}, {split}")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(InputError, match="asked for openai/gsm8k, main, train"):
        list(Reader("openai/gsm8k:main:train").problems())
    with pytest.raises(InputError, match="No such file"):
        list(Reader("nowhere/train.jsonl").problems())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", ["{0}\r\n\r\n{0}", "[\n{0},\n{0}\n]\n"])
def test_files_as_people_save_them(tmp_path, encoding, layout):
    path = tmp_path / "rows.json"
    path.write_bytes(layout.format('{"Question": "π\u2028?", "answer": 1e-7}').encode(encoding))
    assert [(p.prompt, p.answer) for p in list(Reader(path).problems())] == [("π\u2028?", "0.0000001")] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"', "not valid JSON"),
        ('{"prompt": "a"}', "no `answer`"),
        ('{"prompt": " ", "answer": "1"}', "prompt: is blank"),
        ('{"prompt": "a", "answer": NaN}', "not a finite number"),
        ('{"prompt": "\\ud800", "answer": "1"}', "surrogate"),
        ("7", "expected a JSON object"),
        pytest.param("[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_bad_row_is_named(tmp_path, line, cause):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"prompt": "a", "answer": "1"}\n\n' + line)
    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}"):
        list(Reader(path).problems())


@pytest.mark.parametrize("labels", [[True, False], [1, 0], [1.0, 0.0], ["+", "-"]])
def test_label_spellings_agree(rows, labels):
    (trace,) = list(Reader(rows({"prompt": "p", "completions": ["a", "b"], "labels": labels})).traces())
    assert (trace.labels, trace.values, trace.first_error) == ([True, False], None, 1)


def test_a_soft_label_keeps_its_value(rows):
    (trace,) = list(Reader(rows({"prompt": "p", "completions": ["a", "b"], "labels": [0.75, None]})).traces())
    assert (trace.values, trace.first_error) == ([0.75, None], "unknown")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [True]}, "2 steps but 1 labels"),
        ({"labels": [1, -1]}, "-1"),
        ({"format_version": 2}, "newer"),
    ],
)
def test_bad_traces_are_refused(rows, change, cause):
    with pytest.raises(InputError, match=cause):
        list(Reader(rows({"prompt": "p", "completions": ["a", "b"], "labels": [1, 1], **change})).traces())


@seeded
@given(st.lists(st.tuples(st.text(), st.sampled_from([True, False, None])), min_size=1, max_size=4))
def test_traces_survive_a_round_trip(tmp_path_factory, steps):
    path = tmp_path_factory.getbasetemp() / "round-trip.jsonl"
    trace = Trace(prompt="p", completions=[text for text, _ in steps], labels=[label for _, label in steps])
    write_records(path, [trace])
    assert list(Reader(path).traces()) == [trace]


def test_items_take_steps_or_a_response(rows):
    items = list(
        map(
            Item.of,
            Reader(rows({"prompt": "p", "completions": ["a"]}, {"problem": "p", "response": ""})).solutions(),
        )
    )
    assert [(item.steps, item.response) for item in items] == [(["a"], None), (None, "")]


def test_a_failed_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "out") as draft:
        draft.mkdir()
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


def test_outputs_are_checked_before_the_work(tmp_path):
    require_new(tmp_path, folder=True)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="already exists"):
        require_new(tmp_path, folder=True)
    with pytest.raises(InputError, match="Cannot write"):
        require_new(tmp_path / "file" / "below", folder=False)


def test_finished_work_follows_a_link_and_outlasts_a_failed_rename(tmp_path):
    def write(path):
        with atomic(path) as draft:
            draft.mkdir()
            (draft / "weights").write_text("{}")

    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    with pytest.raises(PRMError, match="kept at"):
        write(tmp_path / "link")
    assert [path.read_text() for path in tmp_path.glob("*real*/weights")] == ["{}"] * 2


def test_another_tool_s_columns_are_not_taken_for_ours(rows):
    (trace,) = list(
        Reader(rows({"prompt": "p", "completions": ["a"], "labels": [1], "split": "train"})).traces()
    )
    assert trace.split == "auto"
