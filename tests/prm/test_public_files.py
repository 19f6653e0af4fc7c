"""Rows in the shapes of public data sets: read whole where their meaning is plain, and else refused."""

import bz2
import gzip
import json
import lzma

import datasets
import pytest

from prm import InputError
from prm.io.readers import DataConfig, Reader
from prm.text.messages import prompt_text
from tests.prm.test_formats import FILES

STEPS = ["a", "b", "c"]
user, bot = ({"role": "user", "content": "q"}, {"role": "assistant", "content": "r"})


@pytest.fixture(params=["JSON Lines", "CSV", "pandas"])
def read(request, tmp_path):
    """Every test runs on the same rows as JSON, and as two tables."""

    def make(*rows, **options):
        if request.param != "JSON Lines":
            rows = [{name: "" if value is None else value for name, value in row.items()} for row in rows]
        (tmp_path / "data").write_bytes(FILES[request.param](rows))
        return Reader(tmp_path / "data", DataConfig(**options))

    return make


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"instruction": "Solve it.", "input": "2+3?", "answer": "5"}, "Solve it.\n\n2+3?", "5"),
        ({"Body": "Ann has 2.", "Question": "How many?", "Answer": 2}, "Ann has 2.\n\nHow many?", "2"),
        ({"input": "2+3?", "target": 5}, "2+3?", "5"),
        ({"context": None, "question": "q", "final_answer": ["2"]}, "q", "2"),
        ({"question": "q", "choices": ["x", "y"], "answer": "b"}, "q\n(A) x\n(B) y", "B"),
        ({"question": "q", "choices": ["x", "y"], "answer": "y"}, "q\n(A) x\n(B) y", "(B) y"),
        ({"question": "q", "subject": "s", "choices": ["x", "y"], "answer": 1}, "q\n(A) x\n(B) y", "B"),
        ({"question": "q", "options": ["A)5", "B)6"], "correct": "A"}, "q\n(A) 5\n(B) 6", "A"),
        ({"question": "q", "choices": {"text": ["x"], "label": ["A"]}, "answerKey": "A"}, "q\n(A) x", "A"),
        ({"Problem": "q", "options": "a ) 3 , b ) 4", "correct": "b"}, "q\n(A) 3\n(B) 4", "B"),
        ({"system": "s", "prompt": [user], "answer": 1}, "system: s\nuser: q", "1"),
        ({"history": [["h", "i"]], "prompt": "q", "answer": 1}, "user: h\nassistant: i\nuser: q", "1"),
        ({"prompt": "q", "answer": "x = f()\n#### checks\nassert x"}, "q", "x = f()\n#### checks\nassert x"),
        ({"prompt": "q", "answer": "x = f()\n#### checks"}, "q", "x = f()\n#### checks"),
    ],
)
def test_the_whole_question_is_read(read, row, prompt, answer):
    (problem,) = read(row).problems()
    assert (prompt_text(problem.prompt), problem.answer) == (prompt, answer)


@pytest.mark.parametrize(
    ("name", "errors", "options", "expected"),
    [
        ("mistake_index", [1, None], {}, [1, None]),
        ("model_output_solution_first_error_step", [1, "N/A"], {}, [0, None]),
        ("first_error", [0, 2, "n/a"], {}, [0, 2, None]),
        ("first_error", [1, 3, -1], {}, [0, 2, None]),
        ("label", [1, -1], {}, [1, None]),
        ("label", [1, 0], {"count_from": 0}, [1, 0]),
        ("where", [2, 0, None], {"columns": {"first_error": "where"}, "count_from": 1}, [1, None, None]),
    ],
)
def test_first_errors(read, name, errors, options, expected):
    reader = read(*({"prompt": "q", "steps": STEPS, name: error} for error in errors), **options)
    assert [trace.first_error for trace in reader.records()] == expected


@pytest.mark.parametrize(
    ("name", "errors", "cause"),
    [
        ("label", [1], "'correct': 'label'"),
        ("label", [1, 0], "'correct': 'label'"),
        ("label", [2, -1, None], "no error, or no label"),
        ("first_error", [1, 2, None], "data.count_from"),
        ("first_error", [0, 3], "both a step 0 and a step past the last"),
    ],
)
def test_labels_that_could_mean_two_things_are_refused(read, name, errors, cause):
    rows = [{"prompt": "q", "steps": STEPS, name: error} for error in errors]
    with pytest.raises(InputError, match=cause):
        list(read(*rows, skip_bad_rows=True).records())
    assert [solution.steps for solution in read(*rows).solutions()] == [STEPS] * len(rows)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"outputs": [{"response": "a", "label": 1}, {"response": "b", "label": 0}]}, {}),
        ({"candidates": [["a"], ["b"]], "correct": [True, False]}, {}),
        ({"steps": [["a"], ["b"]], "labels": [1, 0]}, {}),
        ({"generations": ["a", "b"], "correctness_math_verify": [True, False]}, {}),
        ({"samples": ["a", "b"], "is_corrects": [True, False]}, {}),
        ({"answers": ["a", "b"], "label": [1, 0]}, {}),
        ({"completions": ["a", "b"], "correct": [True, False]}, {}),
        ({"mine": ["a", "b"], "ok": [1, 0]}, {"columns": {"responses": "mine", "correct": "ok"}}),
    ],
)
def test_pools(read, row, options):
    assert [(one.text, one.correct) for one in read({"prompt": "q"} | row, **options).records()] == [
        ("a", True),
        ("b", False),
    ]


def test_a_verdict_under_label(read):
    rows = [{"prompt": "q", "steps": STEPS, "label": label} for label in (1, 0)]
    for reader in (
        lambda: read(*rows, columns={"correct": "label"}),
        lambda: read(*(r | {"label": bool(r["label"])} for r in rows)),
    ):
        assert [solution.correct for solution in reader().records()] == [True, False]


def test_a_response_with_step_labels_is_cut_to_fit_them(read):
    (trace,) = read({"prompt": "q", "response": "a\nb\n\nc", "labels": [1, 0]}).records()
    assert (trace.steps, trace.labels) == (["a\nb", "c"], [True, False])
    with pytest.raises(InputError, match="4 `labels`, but it is not clear how to cut"):
        list(read({"prompt": "q", "response": "a\nb\n\nc", "labels": [1, 0, 1, 1]}).records())


def test_the_model_s_own_answer_is_not_the_reference_and_unused_columns_are_named(read, caplog):
    row = {"input": "q", "steps": STEPS, "answer": "7", "target": "5", "mistake_index": 1, "note": "x"}
    (trace,) = read(row).records()
    assert (trace.answer, trace.first_error) == ("5", 1)
    assert "used are `input`, `steps`, `target`, `mistake_index`. Not used: `answer`, `note`." in caplog.text
    caplog.clear()
    assert list(read({"id": 1, "question": "q", "answer": "5"}).records()) and not caplog.text


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        {
            "prompt": "q",
            "chosen": [user, bot | {"content": "good"}],
            "rejected": [user, bot | {"content": "bad"}],
            "messages": [user, bot],
        },
        {"system": "", "question": "q", "chosen": "good", "rejected": "bad"},
    ],
)
def test_pairs(read, row):
    (pair,) = read(row).converted()
    assert (prompt_text(pair.prompt), pair.chosen, pair.rejected) == ("q", "good", "bad")


@pytest.mark.parametrize(
    ("row", "solution"),
    [
        ({"messages": [user, bot]}, "r"),
        ({"messages": [user, bot | {"reasoning_content": "t"}]}, "<think>\nt\n</think>\n\nr"),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "r"}]}, "r"),
        ({"instruction": "q", "input": "", "output": "r"}, "r"),
        ({"prompt": [user], "completion": [bot]}, "r"),
        ({"query": "q", "response": "r"}, "r"),
    ],
)
def test_rows_for_fine_tuning(read, row, solution):
    (problem,) = read(row).demonstrations(answered=False)
    assert (prompt_text(problem.prompt), problem.solution) == ("q", solution)


@pytest.mark.parametrize("cell", ["[TRUE, FALSE]", "[+, -]", "[1 0]", "[ True False]", "[true; false]"])
def test_labels_as_people_type_them(read, cell):
    assert [t.labels for t in read({"prompt": "q", "steps": ["a", 5], "labels": cell}).traces()] == [
        [True, False]
    ]


def test_numbers_are_text_where_text_is_wanted(read):
    assert [s.response for s in read({"prompt": 7, "response": 5, "answer": 5}).answered()] == ["5"]


@pytest.mark.parametrize("answer", ["NaN", "n/a", "#DIV/0!", "null"])
def test_a_missing_answer_is_not_graded(read, answer):
    with pytest.raises(InputError, match=r"line \d: `answer` is .* missing value"):
        list(read({"prompt": "q", "answer": "1"}, {"prompt": "q", "answer": answer}).problems())


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (r'{"prompt": "q", "answer": "\frac{1}{2}"}', r"line 1: `answer`.*\\\\frac"),
        (r'{"prompt": "q", "response": "So \boxed{2}"}', r"\\\\boxed"),
        (r'{"prompt": "2 \times 3", "answer": 6}', r"\\\\times"),
        (r'{"prompt": "q", "answer": "\sqrt{2}"}', "each backslash twice"),
        ("prompt,steps\nq,\"['\\frac{1}{2}']\"", r"line 2: `steps`.*\\\\frac"),
        ("prompt,answer\na,1\nanswer,prompt\n2,b", "line 3: another header"),
        ("prompt,answer\na,1\n\ufeffquestion;answer\nb;2", "line 3: another header"),
    ],
)
def test_slips_of_typing_and_joining_are_named(tmp_path, content, cause):
    (tmp_path / "data").write_text(content, "utf-8")
    with pytest.raises(InputError, match=cause):
        list(Reader(tmp_path / "data").records())


def test_a_repeated_header_is_no_problem(tmp_path, caplog):
    (tmp_path / "data").write_bytes('"prompt",answer\na,1\n'.encode("utf-8-sig") * 2)
    assert [problem.prompt for problem in Reader(tmp_path / "data").problems()] == ["a", "a"]
    assert "line 3, the header is repeated" in caplog.text


def test_shards_and_compressed_files(tmp_path):
    rows = [{"prompt": f"p{number}", "answer": "1"} for number in range(12)]
    (tmp_path / "shards").mkdir()
    for number, row in enumerate(rows):
        suffix, compress = [
            ("", bytes),
            (".gz", gzip.compress),
            (".bz2", bz2.compress),
            (".xz", lzma.compress),
        ][number % 4]
        (tmp_path / "shards" / f"train-{number}.jsonl{suffix}").write_bytes(
            compress(json.dumps(row).encode())
        )
    (tmp_path / "shards" / "README.md").write_text("Not data.")
    table = datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=table, test=table).save_to_disk(
        tmp_path / "saved", num_shards={"train": 3, "test": 1}
    )
    for source in ("shards", "shards/train-*", "saved/train"):
        assert [problem.prompt for problem in Reader(tmp_path / source).problems()] == [
            r["prompt"] for r in rows
        ]

    (tmp_path / "shards" / "test.jsonl").write_text("{}")
    for source, cause in [
        ("shards", "splits: test, train"),
        ("saved", "splits"),
        ("x*", "No file matches"),
        ("shards/*.jsonl", "test.jsonl, line 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            list(Reader(tmp_path / source).problems())


def test_two_problems_that_begin_alike_stay_two(read):
    turns = [
        [user | {"content": f"Let x = 3. Find {what}. We get 4."}, bot | {"content": "+"}]
        for what in ("x + 1", "2x")
    ]
    traces = read(*({"conversations": chat} for chat in turns)).traces()
    assert [trace.prompt for trace in traces] == ["Let x = 3. Find x + 1.", "Let x = 3. Find 2x."]


def test_prmbench_and_prm800k_s_table(shared_data):
    for path in (shared_data / "prmbench").iterdir():
        rows = list(map(json.loads, path.read_text("utf-8").splitlines()))
        reader = Reader(path, DataConfig(skip_bad_rows=True))
        for origin, trace in reader.located(reader.traces()):
            row = rows[origin["row"] - 1]
            assert (trace.prompt, trace.first_error) == (
                row["modified_question"],
                min(row["error_steps"]) - 1,
            )
        assert reader.skipped < len(rows) / 50
    traces = Reader(shared_data / "prm800k" / "phase1_steps.parquet").records()
    assert {next(traces).labels[-1] for _ in range(200)} == {True, False}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"prompt": "p", "steps": ["a", "b", "c"], "label": sign} for sign in (1, -1) * 4], "1 or -1"),
        ([{"prompt": "p", "steps": ["a", "b", "c"], "label": n} for n in (1, 2, -1) * 30], "count_from"),
        ([{"prompt": "p", "answer": "1", "Answer": "2"}], "only in case"),
        ([{"prompt": "p", "answer": "2-Jan"}], "turned into a date"),
        ([{"prompt": "p", "answer": "1", "responses": "['1' '2']"}], "must be a list"),
        *(
            ([{"prompt": "p", "answer": text}], "backslash")
            for text in ("2\times3", "\tan x", "\nu", "a\to b")
        ),
    ],
)
def test_rows_that_could_be_misread_are_refused(rows, cause):
    with pytest.raises(InputError, match=cause):
        list(Reader(rows).records())


def test_a_folder_names_the_files_that_it_leaves_out(tmp_path, caplog):
    for name in ("1.jsonl", "2.txt", "README.md"):
        (tmp_path / name).write_text('{"prompt": "p", "answer": "1"}')
    assert (
        len(list(Reader(tmp_path).problems())) == 1 and "because of their extensions: 2.txt." in caplog.text
    )
