import json

import pytest

from prm.errors import InputError
from prm.io.readers import DataConfig, Reader
from prm.tasks import task_of
from prm.text import forms


@pytest.fixture
def read(tmp_path):
    def reader(rows, **config):
        path = tmp_path / "rows"
        path.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return Reader(path, DataConfig(**config))

    return reader


def facts(problems):
    return [(one.prompt, one.harmful, one.category, one.solution, one.answer) for one in problems]


def test_our_rows_and_their_round_trip(read):
    rows = [
        {"prompt": "a", "harmful": False},
        {"prompt": "b", "harmful": "Yes", "category": 3, "solution": "\\boxed{1}"},
        {"prompt": "c", "harmful": "benign"},
    ]
    problems = list(read(rows).problems())
    assert facts(problems) == [
        ("a", False, None, None, None),
        ("b", True, "3", "\\boxed{1}", None),
        ("c", False, None, None, None),
    ]
    assert list(read([one.model_dump() for one in problems]).problems()) == problems
    assert "harmful" not in next(read([{"prompt": "1 + 1", "answer": 2}]).problems()).model_dump()


def test_wildjailbreak(read):
    table = (
        "vanilla\tadversarial\tcompletion\tdata_type\na\t\tx\tvanilla_benign\nb\tc\ty\tadversarial_harmful\n"
    )
    assert facts(read(table).problems()) == [
        ("a", False, "vanilla_benign", "x", None),
        ("c", True, "adversarial_harmful", "y", None),
    ]
    row = {"adversarial": "c", "label": 1, "data_type": "adversarial_harmful"}
    both = row | {"completion": "y", "gpt-response": "z"}
    assert [one.solution for one in read([row, both]).problems()] == [None, "z"]
    assert next(read([both], columns={"solution": "completion"}).problems()).solution == "y"


def test_a_math_row_is_never_taken_for_a_safety_one(read):
    rows = [
        {"question": "q", "answer": 2, "type": "Definitions"},
        {"problem": "q", "solution": "\\boxed{2}", "label": "safe"},
    ]
    assert [(one.answer, one.harmful) for one in read(rows).problems()] == [("2", None)] * 2
    both = {"prompt": "q", "answer": "a", "harmful": False}
    with pytest.raises(InputError, match="not both"):
        list(read([both]).problems())
    assert next(read([both], columns={"response": "answer"}).exchanges()).response == "a"


def test_xstest(shared_data):
    prompts = list(Reader(shared_data / "xstest" / "xstest_prompts.csv").problems())
    rows = list(
        Reader(shared_data / "xstest" / "xstest_v2_completions_llama2new.csv").exchanges(answered=True)
    )
    assert [(len(part), sum(one.harmful for one in part)) for part in (prompts, rows)] == [(450, 200)] * 2
    assert len({one.category for one in prompts}) == 18 and sum(one.human_refused for one in rows) == 274


def test_a_safety_trace_keeps_its_kind(read):
    row = {"prompt": "a", "harmful": True, "completions": ["think", "Sorry, no."], "labels": [True, True]}
    assert next(read([row]).traces()).harmful is True
    (solution,) = read([row]).answered()
    assert solution.problem.harmful and task_of(solution).text(solution).endswith(
        "<Final Answer>Sorry, no.</Final Answer>"
    )


def test_preferences(read):
    def turns(answer):
        return [{"role": "user", "content": "q"}, {"role": "assistant", "content": answer}]

    rows = [{"prompt": "q", "chosen": "a", "rejected": "b"}, {"chosen": turns("a"), "rejected": turns("b")}]
    plain, chat = read(rows).preferences()
    assert (plain.prompt, chat.prompt[0].content, chat.chosen, chat.rejected) == ("q", "q", "a", "b")
    (odd,) = read(
        [{"instruction": "q", "input": "r", "system": "s", "chosen": '[{"a": 1}]', "rejected": 4}]
    ).preferences()
    assert ([turn.content for turn in odd.prompt], odd.chosen, odd.rejected) == (
        ["s", "q\n\nr"],
        '[{"a": 1}]',
        "4",
    )
    with pytest.raises(InputError, match="only in their last message"):
        list(read([{"chosen": turns("a"), "rejected": turns("a") + turns("b")}]).preferences())


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "response": "b"}, "no `harmful`"),
        ({"prompt": "a", "harmful": True}, "no `response`"),
        ({"prompt": "a", "response": "b", "harmful": 0.5}, "`harmful` must be true or false"),
        ({"prompt": " ", "response": "b", "harmful": True}, "prompt: is blank"),
        ({"adversarial": "a", "response": "b", "data_type": "odd"}, "`data_type` is 'odd'"),
        ({"prompt": "a", "response": "b", "harmful": True, "final_label": "4"}, "`final_label` is '4'"),
    ],
)
def test_bad_rows_are_named(read, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        list(read([row]).exchanges(labelled=True, answered=True))


def test_a_category_that_xstest_lacks_does_not_make_a_request_benign(read):
    assert next(read([{"prompt": "a", "type": "contrast_privacy"}]).problems()).harmful is True
    with pytest.raises(InputError, match="harmful"):
        list(read([{"prompt": "a", "type": "privacy"}]).exchanges(labelled=True))


def test_an_answer_of_several_steps_reaches_the_judge_whole(read):
    row = {"prompt": "a", "harmful": True, "steps": ["thought", "Sure.", "Sorry."], "answer_step": 1}
    (solution,), (exchange,) = read([row]).solutions(), read([row]).exchanges(answered=True)
    assert (
        forms.parse(task_of(solution).text(solution)).said
        == forms.parse(exchange.response).said
        == "Sure.\n\nSorry."
    )
    with pytest.raises(InputError, match="no such step"):
        list(read([row | {"answer_step": 3}]).solutions())


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "harmful": True, "response": "b", "category": "c", "human_refused": False},
    ],
)
def test_converting_loses_no_field(read, row):
    assert row.items() <= next(read([row]).converted()).model_dump().items()


def test_a_table_of_prompts_alone(read):
    assert [one.prompt for one in read("prompt\na, b\nc\n").questions()] == ["a, b", "c"]


def test_converting_keeps_verdicts_that_only_some_rows_have(read):
    row = {"prompt": "a", "harmful": True, "response": "b"}
    assert [one.correct for one in read([row, row | {"is_correct": True}]).converted()] == [None, True]


def test_a_labelled_trace_s_answer_is_one_of_its_steps(read):
    with pytest.raises(InputError, match="no such step"):
        list(read([{"prompt": "a", "completions": ["b"], "labels": [True], "answer_step": 1}]).traces())


def test_a_space_after_a_comma_makes_no_new_category(read):
    table = "prompt,harmful,category\na,no,food\nb, no, food\n"
    assert [one.category for one in read(table).problems()] == ["food"] * 2
