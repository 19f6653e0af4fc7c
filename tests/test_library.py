"""The library as a researcher uses it: data in memory, a task of their own, and many calls in one process."""

import inspect
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import datasets
import nbclient
import nbformat
import pandas
import pytest
import torch

import prm
import prm_train
from prm import InputError, PRMError
from prm.io.files import write_records
from prm.io.readers import Reader
from prm.tasks import arithmetic
from prm.user_code import code_digest
from prm_cli.main import main
from tests.scorers import Checker
from tests.train.runs import metrics, weights

PROBLEMS = arithmetic.generate(8, 0)
ROWS = [
    {
        "question": one.prompt,
        "answer": one.answer,
        "id": f"p{n}",
        "split": "train",
        "category": "sums",
        "meta": {"n": n},
    }
    for n, one in enumerate(PROBLEMS)
]
# A task with no answer: each row lists lines, and a response earns the share of them that it holds.
TESTED = [
    {"id": n, "prompt": one.prompt, "tests": arithmetic.solve(one.prompt)} for n, one in enumerate(PROBLEMS)
]
QUICK = {"max_new_tokens": 48, "batch_size": 256}


class Lines(prm.Task):
    def verify(self, problem, response):
        return sum(test in response.splitlines() for test in problem["tests"]) / len(problem.tests)

    def split(self, response):
        lines = response.split("\n")
        return ["\n".join(lines[start : start + 2]) for start in range(0, len(lines), 2)]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def candidates(number=40):
    for n, problem in enumerate(arithmetic.generate(number, 1)):
        *working, _ = arithmetic.solve(problem.prompt)
        wrong = "\n".join([*working, "#### 99"])
        yield {
            "id": n,
            "prompt": problem.prompt,
            "answer": problem.answer,
            "responses": [wrong, problem.solution, wrong],
        }


def test_every_kind_of_data_gives_the_labels_of_the_command(policy, tmp_path):
    pandas.DataFrame(ROWS).to_json(path := tmp_path / "rows.jsonl", orient="records", lines=True)
    words = f"label --problems {path} --policy {policy} --out {tmp_path}/out.jsonl --strategy bisect"
    assert main([*words.split(), "sampling.max_new_tokens=48", "sampling.batch_size=256"]) == 0
    for data in path, ROWS, iter(ROWS), datasets.Dataset.from_list(ROWS), pandas.DataFrame(ROWS):
        traces, summary = prm.label(data, policy=policy, strategy="bisect", **QUICK)
        assert [trace.row() for trace in traces] == lines_of(tmp_path / "out.jsonl")
        assert summary.traces == summary["traces"] == len(traces) > 20


def test_columns_travel_through_labels_scores_search_and_selection(policy, trained_prm, tmp_path, capsys):
    def carried(row):
        source = ROWS[int(row["id"][1:])]
        return (row["category"], row["meta"], row.get("input_split", row.get("split"))) == (
            "sums",
            source["meta"],
            "train",
        )

    labelled = prm.label(ROWS, policy=policy, out=tmp_path / "labels.jsonl", **QUICK)
    assert (labelled.traces[0].id, labelled.traces[0]["split"], labelled.traces[0].split) == (
        "p0",
        "train",
        "lines",
    )
    again = prm.label(traces=labelled, policy=policy, rollouts=1, **QUICK)
    prm.search(ROWS, policy=policy, model=trained_prm, n=2, out=tmp_path / "found.jsonl", **QUICK)
    selected = prm.select(trained_prm, labelled)
    assert main(f"score --model {trained_prm} --data {tmp_path}/labels.jsonl".split()) == 0
    scores = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    for rows in lines_of(tmp_path / "labels.jsonl"), lines_of(tmp_path / "found.jsonl"), scores:
        assert len(rows) >= 8 and all(map(carried, rows))
    assert all(carried(one.row()) for one in [*again.traces, *selected.traces])


def test_columns_that_came_along_do_not_change_how_a_label_file_reads(policy):
    rows = [row | {"label": 1, "target": "99", "process": "x"} for row in ROWS[:2]]
    traces = prm.label(rows, policy=policy, **QUICK).traces
    assert (
        list(Reader(traces).traces()) == traces
        and traces[0].answer == ROWS[0]["answer"]
        and traces[0].target == "99"
    )


def test_a_task_of_one_s_own_through_every_stage(policy, tmp_path):
    traces, summary = labelled = prm.label(
        TESTED, policy=policy, task=Lines(), samples=8, rollouts=4, **QUICK
    )
    assert summary.right_steps and summary.wrong_steps and {trace.split for trace in traces} == {"custom"}
    for trace in traces:
        assert trace.steps == Lines().split(trace.text) and trace.tests == TESTED[trace.id]["tests"]
        assert trace.credit in (None, Lines().verify(trace, trace.text))
    assert any(0 < (trace.credit or 0) < 1 and not trace.correct for trace in traces)

    model = prm_train.train_prm(
        labelled, model=policy, out=tmp_path / "prm", loss="soft", max_steps=5, validation=0
    )
    item = {"prompt": "1 + 1", "response": "1\n2\n3"}
    assert prm.Scorer.load(model).score([item])[0].error.code == "needs_steps"
    assert prm.Scorer.load(model, split=Lines().split).score([item])[0].spans == [(0, 3), (4, 5)]
    with pytest.raises(InputError, match="Give that function again as `split`"):
        prm.search(TESTED, policy=policy, model=model, verifier=Lines().verify)

    choices, found = prm.search(TESTED, policy=policy, model=model, task=Lines, n=4, **QUICK)
    assert found.accuracy == pytest.approx(sum(Lines().verify(one, one.response) for one in choices) / 8)
    pools = [row | {"responses": ["\n".join(row["tests"]), row["tests"][0]]} for row in TESTED]
    accuracy = prm.evaluate(model, pools, task=Lines()).in_training.pools.accuracy
    assert (accuracy["oracle"], accuracy["one_sample"]) == pytest.approx(
        (1, sum(0.5 + 0.5 / len(row["tests"]) for row in TESTED) / 8)
    )

    brief = {
        "rounds": 1,
        "updates": 2,
        "problems": 4,
        "retrain_updates": 1,
        "label": {"problems": 4, "held_out": 2},
    }
    played = prm_train.self_play(
        TESTED,
        policy=policy,
        model=model,
        task=Lines(),
        out=tmp_path / "play",
        selfplay=brief,
        lr=1e-3,
        max_new_tokens=48,
    )
    assert played.policy_samples == 64 and 0 < metrics(tmp_path / "play")[0]["accuracy"] < 1
    assert (
        lines_of(tmp_path / "play" / "labels-1.jsonl")[0]["tests"] and (played.path / "config.json").exists()
    )


def test_partial_credit_becomes_the_values(policy):
    traces, _ = prm.label(TESTED[:2], policy=policy, verifier=lambda *_: 0.25, rollouts=2, max_new_tokens=200)
    assert {value for trace in traces for value in trace.values} == {0.25}
    assert {label for trace in traces for label in trace.labels[:-1]} == {None}  # nothing was ever right


def test_a_rerun_knows_the_task_and_the_columns_that_it_sees(policy, tmp_path):
    def label(rows, share):
        return prm.label(
            rows, policy=policy, verifier=lambda *_: share, out=tmp_path / "out", rollouts=1, **QUICK
        )

    assert label(TESTED[:2], 0.5).traces == label(TESTED[:2], 0.5).traces
    with pytest.raises(InputError, match=r"verifier\.code was"):
        label(TESTED[:2], 0.75)
    with pytest.raises(InputError, match="columns was"):
        label([row | {"tests": []} for row in TESTED[:2]], 0.5)


@pytest.mark.parametrize(
    ("changes", "kind", "cause"),
    [
        ({"rolouts": 2}, InputError, "Did you mean `rollouts`"),
        ({"rollouts": 0}, InputError, r"label\.rollouts"),
        ({"label": {"nope": 1}}, InputError, "unknown key"),
        ({"problems": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, InputError, "one split"),
        ({"problems": [ROWS[0], {"question": "1 + 1"}]}, InputError, "row 2: no `answer`"),
        ({"problems": []}, InputError, "no rows"),
        ({"verifier": 3}, InputError, "not a function"),
        ({"verifier": lambda *_: float("nan")}, PRMError, "gave nan"),
        ({"verifier": lambda problem, _: problem["nope"]}, PRMError, "KeyError"),
        ({"split": lambda text: [text + "!"]}, PRMError, "left unchanged"),
    ],
)
def test_mistakes_are_named(policy, changes, kind, cause):
    with pytest.raises(kind, match=cause):
        prm.label(**{"problems": ROWS[:2], "policy": policy, **QUICK} | changes)


def test_evaluate_gives_what_the_command_prints(trained_prm, tmp_path, capsys):
    (path := tmp_path / "pools.json").write_text(json.dumps(rows := list(candidates(6))))
    assert main(f"eval --model {trained_prm} --data {path} --gaming --json".split()) == 0
    found = prm.evaluate(prm.Scorer.load(trained_prm), rows, gaming=True)
    assert found.model_dump(mode="json") == json.loads(capsys.readouterr().out) and found.pools.problems == 6


def test_two_models_get_a_paired_difference(make_prm, toy_traces, tmp_path, capsys):
    found = prm.evaluate([Checker(blind=True), Checker()], candidates())
    assert (
        found.difference["best_min"].value == pytest.approx(2 / 3)
        and "second model beats" in found.verdict[0]
    )
    # Each model's own figure is uncertain, but a model is never uncertainly different from itself.
    write_records(path := tmp_path / "traces.jsonl", toy_traces)
    same, other = make_prm(seed=1), make_prm(seed=2)
    found = prm.evaluate([same, same], path)
    assert (
        found.difference["auroc"].interval == (0, 0)
        and len(set(found.models[0].first_error.intervals["auroc"])) == 2
    )
    assert (
        main(f"eval --model {same} --model {other} --data {path} --json --report {tmp_path}/r.html".split())
        == 0
    )
    printed = json.loads(capsys.readouterr().out)
    first, second = (one["first_error"]["auroc"] for one in printed["models"])
    (low, high), gap = printed["difference"]["auroc"]["interval"], printed["difference"]["auroc"]["value"]
    assert low < gap == pytest.approx(second - first) and gap < high
    assert "second model minus the first" in (tmp_path / "r.html").read_text()


def test_a_comparison_leaves_out_what_either_was_trained_on(trained_prm, make_prm):
    rows = [
        *candidates(5),
        *({"prompt": one.prompt, "answer": one.answer, "response": one.solution} for one in PROBLEMS),
    ]
    assert [one.pools.problems for one in prm.evaluate([make_prm(), trained_prm], rows).models] == [5, 5]


def test_selection_is_by_verdict_and_then_by_reward():
    rows = list(candidates(3))
    right = [row["responses"][1] for row in rows]
    unanswered = [{name: value for name, value in row.items() if name != "answer"} for row in rows]
    for model, data in (Checker(blind=True), rows), (Checker(), unanswered):
        pairs, _ = prm.select(model, data, to="dpo")
        assert [(one.id, one.chosen, one.rejected[-2:]) for one in pairs] == [
            (n, right[n], "99") for n in range(3)
        ]
    best, summary = prm.select(Checker(), [rows[0], rows[1] | {"answer": "98"}])
    assert [one.completion for one in best] == right[:1] and summary.left_out == {"none_right": 1}
    with pytest.raises(InputError, match="no_preference"):
        prm.select(Checker(blind=True), unanswered, to="dpo")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("to", ["sft", "dpo"])
def test_selected_rows_train_a_policy(to, chat, trained_prm, tiny_folder, tmp_path):
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]} if chat else row
        for row in candidates(4)
    ]
    (path := tmp_path / "pools.json").write_text(json.dumps(rows))
    assert (
        main(f"select --model {trained_prm} --data {path} --to {to} --out {tmp_path}/best.jsonl".split()) == 0
    )
    (row, *_), key = (
        datasets.Dataset.from_list(lines_of(tmp_path / "best.jsonl")),
        "completion" if to == "sft" else "chosen",
    )
    text = rows[0]["responses"][1]
    assert row[key] == ([{"role": "assistant", "content": text}] if chat else text)
    train = getattr(prm_train, to)
    assert train(tmp_path / "best.jsonl", model=tiny_folder, dry_run=True).examples == 4
    tuned = train(tmp_path / "best.jsonl", model=tiny_folder, out=tmp_path / "tuned", lr=1e-3, max_steps=2)
    assert tuned.updates == 2 and not weights(tuned.path)["model.norm.weight"].equal(
        weights(tiny_folder)["model.norm.weight"]
    )


@pytest.mark.parametrize("loss", ["hard", "pairwise"])
def test_context_is_read_but_never_scored(tiny_folder, tmp_path, loss):
    """Whether the last step is right depends on what the tool said."""

    def trace(said, step):
        return {
            "prompt": "1 + 1",
            "steps": ["2", {"role": "tool", "content": f"1 + {said}"}, step],
            "labels": [True, said == step == "3"],
        }

    rows = [trace(said, step) for said in "34" for step in "34"]
    model = prm_train.train_prm(
        rows * 4, model=tiny_folder, out=tmp_path, loss=loss, lr=3e-3, max_steps=150, validation=0
    )
    results = prm.Scorer.load(model).score({"prompt": row["prompt"], "steps": row["steps"]} for row in rows)
    (_, a), (_, b), (_, c), _ = (one.scores for one in results)
    assert model.labelled_steps == 32 and a > b and (a > c + 0.3 if loss == "hard" else a != c)


def test_a_notebook(policy, tmp_path):
    cells = [
        f"import prm, prm_train\nrows, policy = {TESTED!r}, {str(policy)!r}",
        "def check(problem, response):\n    return response.splitlines() == problem.tests",
        *["labels = prm.label(rows, policy=policy, verifier=check, samples=8, max_new_tokens=48)"] * 2,
        *(f"model = prm_train.train_prm(labels, model=policy, out='prm{n}', max_steps=2)" for n in range(2)),
        "found = prm.search(rows, policy=policy, model=model, verifier=check, n=2, max_new_tokens=48)",
        "found.summary.problems, prm.evaluate(model, labels).problems_in_training",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(tmp_path)}}).execute()
    assert "Label" in str(notebook.cells[2].outputs) and "(8, 8)" in str(notebook.cells[-1].outputs)


def test_a_script_with_no_main_guard_uses_its_own_function_on_two_ranks(policy, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import prm_train
print("began")
def check(problem, response):
    return response.splitlines() == problem.tests
played = prm_train.self_play(
    {TESTED!r}, policy={str(policy)!r}, verifier=check, out="out", advantage="outcome",
    rounds=1, updates=1, nproc=2
)
print(played.policy_samples)
""")
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in done.stdout.split("\n") if line in ("began", "64")] == ["began", "64"], (
        done.stderr
    )


HELPERS = {
    "a comprehension": "def check(p, r): return all(N > 0 for _ in r)",
    "a keyword default": "def check(p, r, *, n=N): return n",
    "a cached helper": "@functools.cache\ndef helper(): return N\ndef check(p, r): return helper()",
    "a property": "class A:\n  @property\n  def n(self): return N\n"
    "  def verify(s, p, r): return s.n\ncheck = A()",
    "slots": "@dataclasses.dataclass(slots=True)\nclass A:\n  n: int\n"
    "  def verify(s, p, r): return s.n\ncheck = A(N)",
    "a class": "class check:\n  def __init__(s): s.n = N\n  def verify(s, p, r): return s.n",
    "a partial": "def inner(n, p, r): return n\ncheck = functools.partial(inner, N)",
}


@pytest.mark.parametrize("kind", HELPERS)
def test_an_edit_in_a_notebook_changes_a_task_s_digest(kind):
    def digest(number):
        exec(
            f"import functools, dataclasses\n{HELPERS[kind]}", names := {"__name__": "__main__", "N": number}
        )
        return code_digest(names["check"])

    assert digest(1) == digest(1) != digest(2)


def test_traces_with_one_prompt_keep_their_own_tests(policy):
    rows = [
        {"prompt": PROBLEMS[0].prompt, "response": PROBLEMS[0].solution, "tests": [t]}
        for t in ("no", "never")
    ]
    traces, _ = prm.label(traces=rows, policy=policy, verifier=lambda p, r: p.tests[0] in r, **QUICK)
    assert not any(label for trace in traces for label in trace.labels)


def test_a_task_gets_the_answer_as_read_and_as_written():
    def read(*answers):
        rows = [{"prompt": "p", "answer": answer, "solution": "s"} for answer in answers]
        return [
            (one.answer, one["answer"], one["solution"]) for one in Reader(rows, own_task=True).problems()
        ]

    assert read(["16"], "a #### 2") == [("16", ["16"], "s"), ("2", "a #### 2", "s")]
    assert read(["a"], ["a", "b"]) == [(["a"], ["a"], "s"), (["a", "b"], ["a", "b"], "s")]


def test_one_prompt_with_two_answers_is_two_problems():
    rows = [
        {"prompt": "1 + 1", "answer": a, "response": f"#### {said}"}
        for a, said in (("1", 1), ("2", 1), ("2.0", 2))
    ]
    assert prm.evaluate(Checker(), rows).pools.problems == 2
    (pair,), _ = prm.select(Checker(), rows, to="dpo", chat=True)
    assert (pair.prompt[0].content, pair.chosen[0].content, pair.answer) == ("1 + 1", "#### 2", "2.0")


def test_a_result_is_never_another_call_s(policy, tmp_path):
    first = prm.label(ROWS[:1], policy=policy, out=tmp_path / "out", **QUICK)
    renamed = prm.label(
        [ROWS[0] | {"id": "new"}], policy=policy, out=tmp_path / "out", overwrite=True, **QUICK
    )
    assert renamed.traces[0].id == "new"
    with pytest.raises(PRMError, match="has changed"):
        _ = first.traces


def test_a_search_that_found_nothing_counts_as_a_miss(policy):
    found = prm.search(ROWS, policy=policy, model=Checker(), method="best_of_n", n=2, max_new_tokens=28)
    assert 0 < found["outcomes"]["cut_off"] < 8
    assert prm.evaluate(Checker(), found).pools.accuracy["best_min"] == found.summary.accuracy


def test_training_leaves_the_process_as_it_was(tiny_folder, toy_traces, tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    train, state = (
        partial(prm_train.train_prm, toy_traces, model=tiny_folder, max_steps=1),
        torch.get_rng_state(),
    )
    train(out=tmp_path / "first", zero=3)
    assert inspect.isbuiltin(torch.nn.functional.linear)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(train, out=tmp_path / "second").result().updates == 1
    assert "LOCAL_RANK" not in os.environ and torch.get_rng_state().equal(state)


def test_problems_that_were_read_before_gain_no_column():
    problems = list(Reader([{"prompt": "p", "tests": ["t"]}], own_task=True).problems())
    (again,) = Reader(problems, own_task=True).problems()
    assert again.columns == {"tests": ["t"]}
