"""Each tool's rows, in each kind of file."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import InputError
from prm.io.files import write_lines
from prm.io.readers import DataConfig, Reader, converted_lines
from prm.io.trl import as_trl
from prm.records import digest

QUESTION, STEPS = "Is 2 - 1 + 1 = 2?", ["Step 1: 2 - 1 = 1 +", "Step 2: - 1 + 1 = 3"]
TAGGED = f"{QUESTION} {STEPS[0]} ки\n{STEPS[1]} ки"
TRACES = {
    "TRL": {"prompt": QUESTION, "completions": STEPS, "labels": [True, False]},
    "ProcessBench": {"problem": QUESTION, "steps": STEPS, "label": 1, "final_answer_correct": False},
    "Math-Shepherd": {"input": TAGGED, "label": f"{QUESTION} {STEPS[0]} +\n{STEPS[1]} -"},
    "OpenRLHF signs": {"input": TAGGED, "label": ["+", "-"]},
    "OpenRLHF values": {"input": TAGGED, "value": [1.0, 0.0]},
    "OpenR": {"question": QUESTION, "process": f"{STEPS[0]} ки\n{STEPS[1]} ки", "labels": [1, 0]},
    "OpenR newlines": {
        "question": QUESTION,
        "process": "".join(s + " \n\n\n\n\n " for s in STEPS),
        "label": ["+", "-"],
    },
    "OpenR flat": {
        "question": QUESTION,
        "reasoning_steps": [
            {"solution_prefix": "\n".join([QUESTION, *STEPS[:n]]), "mc_value": float(n < 2)}
            for n in (0, 2, 1)
        ],
    },
    "OpenR tree": {
        "question": QUESTION,
        "reasoning_steps": {
            "text": QUESTION,
            "children": [{"text": STEPS[0], "mc_value": 1, "children": [{"text": STEPS[1], "mc_value": 0}]}],
        },
    },
    "RLHFlow": {
        "conversations": [
            {"role": role, "content": text}
            for role, text in zip(
                ["user", "assistant"] * 2, [f"{QUESTION} {STEPS[0]}", "+", STEPS[1], "-"], strict=True
            )
        ]
    },
    "PRM800K": {
        "question": {"problem": QUESTION, "ground_truth_answer": "2"},
        "label": {
            "steps": [
                {"completions": [{"text": STEPS[0], "rating": 0}], "chosen_completion": 0},
                {"completions": [{"text": STEPS[1], "rating": -1}], "chosen_completion": None},
            ]
        },
    },
}
PROBLEMS = {
    "GSM8K": {"question": "p", "answer": "So <<1+1=2>>2.\n#### 1,234"},
    "MATH": {"problem": "p", "solution": "So $\\boxed{1,234}$."},
    "final_answer": {"problem": "p", "final_answer": "1,234"},
    "verl": {"prompt": [{"role": "user", "content": "p"}], "reward_model": {"ground_truth": "1,234"}},
}


def table(rows, delimiter=",", cell=json.dumps):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(name.title() for name in rows[0])
    writer.writerows(
        [value if isinstance(value, str) else cell(value) for value in row.values()] for row in rows
    )
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def lines(rows):
    return "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


FILES = {
    "JSON Lines": lambda rows: lines(rows).encode("utf-8-sig"),
    "array": lambda rows: json.dumps(rows, indent=1).encode("utf-16"),
    "objects": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows).encode(),
    "wrapped": lambda rows: json.dumps({"data": rows}).encode(),
    "gzip": lambda rows: gzip.compress(lines(rows).encode()),
    "parquet": parquet,
    "gzipped parquet": lambda rows: gzip.compress(parquet(rows)),
    "CSV": lambda rows: table(rows).encode(),
    "pandas": lambda rows: table(rows, "\t", repr).encode("utf-16"),
    "titled": lambda rows: ("My data, exported;;\r\n\r\n" + table(rows, ";") + ";;\r\n").encode("utf-8-sig"),
}


@pytest.fixture
def read(tmp_path):
    def make(content, **options):
        (tmp_path / "data").write_bytes(content if isinstance(content, bytes) else lines(content).encode())
        return Reader(tmp_path / "data", DataConfig(**options))

    return make


@pytest.mark.parametrize("kind", FILES)
def test_every_format_gives_the_same_records_from_every_kind_of_file(read, kind):
    for name, row in TRACES.items():
        traces = [(t.prompt, t.steps, t.labels) for t in read(FILES[kind]([row] * 2)).records()]
        assert traces == [(QUESTION, STEPS, [True, False])] * 2, name
    for name, row in PROBLEMS.items():
        assert [problem.answer for problem in read(FILES[kind]([row] * 2)).records()] == ["1,234"] * 2, name


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.text("a,;\"'[{\\ \n\t\u2028\x85π"), min_size=1, max_size=3), st.sampled_from(list(FILES)))
def test_any_text_survives_any_file(tmp_path_factory, texts, kind):
    path = tmp_path_factory.getbasetemp() / "any-text"
    path.write_bytes(
        FILES[kind](
            [{"prompt": f"p{text}", "completions": texts, "labels": [1] * len(texts)} for text in texts]
        )
    )
    assert [(t.prompt, t.steps) for t in Reader(path).traces()] == [(f"p{text}", texts) for text in texts]


@pytest.mark.parametrize("sign", ["+", "ки"])
def test_a_stray_tag_in_a_question_marks_no_step(read, sign):
    (trace,) = read([{"input": "Рыбки? Step 1: a ки", "label": f"Рыб{sign}? Step 1: a -"}]).traces()
    assert (trace.prompt[-3:], trace.steps, trace.labels) == ("ки?", ["Step 1: a"], [False])


def test_a_step_may_mention_step_1_or_hold_the_tag(read):
    text = "Q? a {}\nBy Step 1 рыбки b {}"
    (trace,) = read([{"input": text.format("ки", "ки"), "label": text.format("+", "-")}]).traces()
    assert (trace.steps, trace.labels) == (["a", "By Step 1 рыбки b"], [True, False])


def test_a_bad_first_row_does_not_decide_what_the_file_holds(read):
    reader = read([{"prompt": "p", "completions": ["a"]}, TRACES["TRL"]], skip_bad_rows=True)
    assert ([trace.labels for trace in reader.records()], reader.skipped) == ([[True, False]], 1)


def test_the_reference_solution_never_stands_in_for_a_missing_response(read):
    content = b"prompt,answer,solution,response\np,1,#### 1,\np,1,#### 1,#### 2\n"
    assert [solution.text for solution in read(content).answered()] == ["", "#### 2"]
    row = {"prompt": "p", "answer": 1, "solution": "#### 1"}
    with pytest.raises(InputError, match="line 1: no `response`"):
        list(read([row, row | {"response": "#### 2"}]).answered())


@pytest.mark.parametrize(("neutral", "label"), [("right", True), ("wrong", False), ("unlabelled", None)])
def test_the_meaning_of_a_neutral_rating(read, neutral, label):
    assert [trace.labels for trace in read([TRACES["PRM800K"]], neutral=neutral).traces()] == [[label, False]]


def test_columns_name_anything_else(read):
    rows = [{"Task text": "p", "prompt": "not this", "meta": {"gold": [7]}}]
    (problem,) = read(rows, columns={"prompt": "task text", "answer": "meta.gold.0"}).problems()
    assert (problem.prompt, problem.answer) == ("p", "7")


def test_a_response_is_never_its_own_reference(read):
    reader = read(
        b"prompt,solution,gold\np,\\boxed{17},\n", columns={"response": "solution", "answer": "gold"}
    )
    with pytest.raises(InputError, match="line 2: `gold` is blank"):
        list(reader.answered())


def test_bad_rows_are_named_or_counted(read, caplog):
    good = b'{"prompt": "p", "answer": 1}\n'
    content = b'{"prompt": \n' + good + b'{"prompt": "\xff", "answer": 1}\n{"prompt": "p"}\n' + good
    with pytest.raises(InputError, match="data, line 1: not valid JSON"):
        list(read(content).problems())
    reader = read(content, skip_bad_rows=True)
    assert (len(list(reader.problems())), reader.skipped) == (2, 3)
    assert "line 3: not UTF-8" in caplog.text and "line 4: no `answer`" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'prompt,answer\n"a\nb",1\nc,1,000\n', "line 4: 3 cells under 2 columns"),
        (b'prompt,answer\n"a,1\nb,2\n', "line 2: a quotation mark"),
        (b"prompt,answer,Answer\na,1,2\n", "two columns are called `answer`"),
        (b"task,gold\na,1\n", "'prompt': NAME"),
        (b"prompt,steps,labels\np,['a' 'b'],[1]\n", "must be a list"),
        (b'[{"prompt": "p", "answer": 1},\n', "cut short"),
        (b'[{"prompt": "p", "answer": 1},\n{"prompt": "p"}]', "line 2: no `answer`"),
        (gzip.compress(b'{"prompt": "p", "answer": 1}\n' * 9, mtime=0)[:-9], "Cannot read"),
        (parquet([{"prompt": "p"}])[:-9], "damaged parquet"),
        (b'{"prompt": "p", "candidates": ["a", "b"], "correct": [1]}', "line 1: `correct` must have one"),
        (b"PK\x03\x04", "Save it as CSV"),
        (b"\n", "holds no rows"),
        (lines([{"input": TAGGED, "label": "other +"}]).encode(), "see tag 1"),
        (lines([{"input": TAGGED, "label": ["+"] * 3}]).encode(), "2 steps but 3 labels"),
        (lines([{"question": "p", "reasoning_steps": [{}]}]).encode(), "`solution_prefix` is missing"),
        (lines([{"prompt": "p", "answer": 1}] * 20 + [TRACES["TRL"]]).encode(), "the first rows had none"),
        (b'[{"prompt": "p", "answer": 1}, {"prompt": "p"}]', "line 1, item 2: no `answer`"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        list(read(content).records())


@pytest.mark.parametrize("kind", ["JSON Lines", "array", "gzip", "CSV", "one line"])
def test_reading_holds_a_small_part_of_the_file(read, kind):
    rows = [{"prompt": "p" * 4000, "answer": "1"}] * 2000
    reader = read(json.dumps(rows).encode() if kind == "one line" else FILES[kind](rows))
    tracemalloc.start()
    try:
        assert sum(1 for _ in reader.problems()) == 2000
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("gsm8k/example_model_solutions.jsonl", 5276),
        ("math500/test.jsonl", 500),
        ("bon_qwen_math/math_cot_100.jsonl", 800),
        ("processbench/gsm8k.json", 400),
        ("mr_gsm8k/processed_test.json", 1418),
        ("math_shepherd/samples_math-shepherd.jsonl", 7),
        ("openr/test.json", 3),
        ("prm800k/prm800k-phase2-test-example.json", 4),
    ],
)
def test_real_files_convert_and_read_back(shared_data, tmp_path, name, records):
    converted = list(Reader(shared_data / name).records())
    write_lines(tmp_path / "ours.jsonl", converted_lines(Reader(shared_data / name), "ours"))
    assert len(converted) == records and digest(Reader(tmp_path / "ours.jsonl").records()) == digest(
        converted
    )


def test_no_negative_of_prm800k_is_lost(shared_data):
    path = shared_data / "prm800k" / "phase1_test.jsonl"
    assert sum(row["labels"].count(False) for row in as_trl(Reader(path).traces())) == path.read_text().count(
        '"rating": -1'
    )


@pytest.mark.parametrize("name", ["samples_math-aps.jsonl", "samples_math-aps-tree.jsonl"])
def test_real_trees_keep_their_soft_values(shared_data, name):
    traces = list(Reader(shared_data / "openr" / name).traces())
    assert {0, 0.9375, 0.53125} <= {value for trace in traces for value in trace.values or []}
    assert not any(trace.prompt in trace.steps[0] for trace in traces)


def test_markup_can_be_removed_from_steps_and_responses():
    config = DataConfig(remove=r"^Step \d+: |<<.*?>>")
    rows = [{"prompt": "Step 1: <<p>>", "completions": ["Step 1: 2 = <<1+1=2>>2"], "labels": [True]}]
    (trace,) = Reader(rows, config).traces()
    (solution,) = Reader([{"prompt": "p", "response": "<<1>>1"}], config).solutions()
    assert (trace.prompt, trace.steps, solution.response) == ("Step 1: <<p>>", ["2 = 2"], "1")
