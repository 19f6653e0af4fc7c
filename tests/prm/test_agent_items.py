"""Runs as items and as rows of files."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prm
from prm import InputError, Item, Scorer, Trace
from prm.evaluation.rows import score_rows
from prm.io.readers import DataConfig, Reader, converted_lines
from prm.job import JobSettings
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec, Template
from prm.model.encoder import Encoder
from prm.model.reward_model import RewardModel
from prm.scoring import ScoreRequest
from prm.text.messages import Message, prompt_text, tools_apart
from prm_recipes.report.page import write_evaluation
from tests.agents import TOOLS, calling, order_run, said


@pytest.fixture(scope="module")
def reader_folder(small_model, byte_tokenizer, tmp_path_factory):
    """An untrained PRM that reads any text."""
    import torch

    spec, folder = ModelSpec(head=HeadConfig(), template={"end": "<|end|>"}), tmp_path_factory.mktemp("prm")
    model = RewardModel(
        small_model(vocab_size=len(byte_tokenizer), max_position_embeddings=1024).cpu(), spec.head
    )
    torch.nn.init.normal_(model.head.weight, std=0.3)
    Checkpoint(model, byte_tokenizer, spec).save(folder)
    return folder


@pytest.fixture
def scorer(reader_folder):
    return Scorer.load(reader_folder, precision="fp32")


def scores(scorer, messages, **more):
    return scorer.score([{"messages": messages, "tools": TOOLS, **more}]).require()[0].scores


def test_each_assistant_message_gets_a_score_that_depends_on_all_before_it(scorer):
    first = scores(scorer, order_run())
    assert len(first) == 3
    assert abs(scores(scorer, order_run("delete_order"))[0] - first[0]) > 1e-4
    assert abs(scores(scorer, order_run(), tools=TOOLS[:1])[0] - first[0]) > 1e-4
    lost = scores(scorer, order_run(result="lost"))
    assert lost[0] == pytest.approx(first[0], abs=1e-6)
    assert abs(lost[1] - first[1]) > 1e-4
    renumbered = json.loads(json.dumps(order_run()).replace("call00000", "other"))
    assert scores(scorer, renumbered) == pytest.approx(first, abs=1e-6)


def test_one_more_turn_changes_no_score_and_computes_only_its_tokens(scorer, reader_folder):
    run = order_run()
    run[4]["reasoning_content"] = "Many templates drop this once the user speaks again."
    results = [scorer.score([{"messages": run[:stop], "tools": TOOLS}]) for stop in (3, 4, 5, 7)]
    tokens = [one.usage.tokens for one in results]
    assert [one.usage.computed_tokens for one in results] == [
        tokens[0],
        0,
        tokens[2] - tokens[1],
        tokens[3] - tokens[2],
    ]
    whole = scores(Scorer.load(reader_folder, precision="fp32"), run)
    assert [one[0].scores for one in results] == [pytest.approx(whole[:n], abs=1e-5) for n in (1, 1, 2, 3)]


def test_earlier_turns_in_a_prompt_are_read_alike_and_not_scored(scorer):
    run = order_run()
    (result,) = scorer.score([{"prompt": run[:6], "tools": TOOLS, "steps": run[6:]}])
    assert result.scores == pytest.approx(scores(scorer, run)[2:], abs=1e-5)


_GET = {"name": "get", "arguments": {"id": 7}}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"name": "get", "args": {"id": 7}}]},  # LangChain's
        {"role": "assistant", "tool_calls": [{"function": "get", "arguments": {"id": 7}}]},  # Inspect's
        {"role": "assistant", "tool_calls": [{"custom": {"name": "get", "input": '{"id": 7}'}}]},
        {"role": "assistant", "tool_calls": json.dumps([{"function": _GET}])},
        {"role": "assistant", "function_call": _GET},
        {"role": " Assistant", "tool_calls": [_GET]},
        {"role": "tool_call", "content": json.dumps(_GET)},
        {"from": "function_call", "value": json.dumps(_GET)},
        {"from": "gpt", "value": "", "tool_calls": [_GET]},
    ],
)
def test_a_call_is_read_in_other_tools_forms(message):
    assert Message.model_validate(message).entry == Message(**calling("get", id=7)).entry


def test_a_call_in_an_unknown_form_is_not_dropped():
    assert "rm -r" in Message(role="assistant", tool_calls=[{"action": {"command": "rm -r"}}]).entry


def test_results_are_read_in_the_order_of_their_calls(scorer):
    both = {"role": "assistant", "tool_calls": [{"id": name, "function": {"name": name}} for name in "ab"]}

    def last(*results):
        told = [said("tool", text) | {"tool_call_id": name} for name, text in results]
        return scores(scorer, [said("user", "Hi"), both, *told, said("assistant", "Done.")])[-1]

    assert last(("b", "no"), ("a", "yes")) == last(("a", "yes"), ("b", "no"))
    assert abs(last(("b", "no"), ("a", "yes")) - last(("a", "no"), ("b", "yes"))) > 1e-4


def test_a_row_is_scored_as_its_item_and_keeps_its_outcome(scorer, reader_folder):
    item = {"messages": order_run(), "tools": TOOLS, "finished": True}
    rows = [item | {"reward": -7}, item | {"finished": "noon"}]
    ended, going = score_rows(reader_folder, rows, "min", JobSettings())
    assert (ended["end"], ended["input_reward"]) == (pytest.approx(scorer.score([item])[0].end, abs=1e-2), -7)
    assert ("end" in going, going["finished"]) == (False, "noon")


_PIECES = ["\n", "\r", "  ", "a", "user: ", "tool: ", "assistant:", "<|end|>", Message(**calling("f")).text]
_TEXT = st.lists(st.sampled_from(_PIECES), max_size=5).map("".join)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["tool", "user", "assistant"]), _TEXT, st.booleans()), max_size=4))
def test_only_a_message_or_a_call_begins_a_line(byte_tokenizer, turns):
    messages = [
        Message(**calling("f") | {"content": text}) if call else Message(role=role, content=text)
        for role, text, call in turns
    ]
    messages = [Message(role="user", content="Hi"), Message(**calling("f")), *messages]
    encoder = Encoder(byte_tokenizer, Template(leading=False))
    ids = [token for segment in encoder.encode(messages[:1], messages[1:]) for token in segment]
    assert byte_tokenizer.eos_token_id not in ids
    expected = [word for one in messages for word in (one.role, *["<tool_call>"] * len(one.calls))]
    for text in (byte_tokenizer.decode(ids), prompt_text(messages)):
        starts = [line for line in text.splitlines() if not line.startswith("  ")]
        assert len(starts) == len(expected)
        assert all(map(str.startswith, starts, expected))


def test_a_run_that_is_too_long_says_how_much_fits(scorer):
    long, short = scorer.score([{"messages": order_run(result="x" * n)} for n in (2000, 2)])
    assert long.error.code == "too_long"
    assert "at most 1024 tokens. The first 1 of its steps fit." in long.error.message
    assert len(short.scores) == 3


def test_bad_items_name_the_cause(scorer):
    (silent,) = scorer.score([{"messages": order_run()[:2]}])
    assert silent.error.code == "no_steps"
    for item, cause in (
        ({"messages": order_run(), "prompt": "Hi"}, "no `prompt` beside"),
        ({"messages": order_run(), "tools": "get_order"}, "tools"),
        ({"messages": [said("tools", "none"), calling("f")]}, "list of tools"),
        ({"messages": order_run(), "tool": []}, "tool"),
    ):
        with pytest.raises(InputError, match=cause):
            scorer.score([item])


def test_an_item_crosses_the_wire_whole():
    item = Item.model_validate({"messages": order_run(), "tools": TOOLS, "finished": True})
    assert ScoreRequest.model_validate_json(json.dumps({"items": [item.model_dump()]})).items == [item]
    assert "Conversation" in ScoreRequest.model_json_schema()["$defs"]


def read(rows, how="traces", **config):
    return list(getattr(Reader(rows, DataConfig(**config)), how)())


@pytest.mark.parametrize(
    ("told", "labels"),
    [
        ({"step_labels": {"2": 1, "4": 0, "6": -1}}, [True, True, False]),
        ({"step_labels": {"2": -1, "3": None, "6": 1}}, [False, None, True]),
        ({"labels": [True, False, None]}, [True, False, None]),
        ({"labels": [None, None, 1, None, 1, None, 0]}, [True, True, False]),
        ({"mistake_step": "4"}, [True, False, None]),
        ({"mistake_step": 3}, [False, None, None]),  # a tool's output
        ({"first_error": 0}, [False, None, None]),
        ({"first_error": 3}, [True, True, False]),
        ({"first_error": -1}, [True, True, True]),
    ],
)
def test_labels_of_turns(told, labels):
    (trace,) = read([{"messages": order_run(), "tools": TOOLS} | told])
    assert trace.labels == labels
    assert tools_apart(trace.prompt) == (list(map(Message.model_validate, order_run()[:2])), TOOLS)
    assert read([row := json.loads(trace.line())]) == [trace] == [Trace.from_line(trace.line())]
    assert row["tools"] == TOOLS


@pytest.mark.parametrize(
    ("told", "cause"),
    [
        ({"step_labels": {"3": 1}}, r"names message 3, but the assistant's messages are \[2, 4, 6\]"),
        ({"step_labels": {"2": 5}}, "not 1, 0 or -1"),
        ({"labels": [True]}, "each of the assistant's 3 messages"),
        ({"mistake_step": 9}, "names message 9"),
        ({"labels": [True] * 3, "reward": 7}, "a number from 0 to 1"),
        ({}, "no `step_labels`"),
    ],
)
def test_bad_labels_name_the_cause(told, cause):
    with pytest.raises(InputError, match=cause):
        read([{"messages": order_run()} | told])


def test_a_neutral_turn_follows_the_setting():
    row = {"messages": order_run(), "step_labels": {"2": 1, "4": 0, "6": -1}, "final_label": -1}
    (trace,) = read([row], neutral="unlabelled")
    assert (trace.labels, trace.correct) == ([True, None, False], False)


def test_tables_read_as_json_does(tmp_path):
    rows = [
        {"messages": order_run(), "tools": TOOLS, "step_labels": {"2": 1, "4": -1}},
        {"messages": order_run()[:3], "tools": TOOLS, "step_labels": {"2": -1}},
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "runs.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "runs.csv", index=False)
    for name in ("runs.parquet", "runs.csv"):
        assert [(one.steps, one.labels) for one in read(tmp_path / name)] == [
            (one.steps, one.labels) for one in read(rows)
        ]


def test_a_run_without_a_call_is_read_as_those_beside_it():
    gave_up = [said("user", "Hi"), said("assistant", "No.\nBye.")]
    rows = [{"messages": messages, "reward": 0.5} for messages in (gave_up, order_run())]
    assert [(len(one.steps), one.correct, one.credit) for one in read(rows, "records")] == [
        (1, False, 0.5),
        (3, False, 0.5),
    ]
    assert read(rows[:1], "solutions")[0].response == "No.\nBye."


_CHAT = [said("user", "Hi"), said("assistant", "look"), said("user", "A door."), said("assistant", "open")]


@pytest.mark.parametrize(
    ("row", "turns"),
    [
        ({"messages": order_run()[:5], "response": "It has shipped."}, 2),
        ({"messages": order_run(), "steps": 3}, 3),
        ({"messages": 7, "traj": order_run()}, 3),
        ({"messages": [one | {"label": None} for one in order_run()]}, 3),
        ({"messages": order_run(result="page 1\x0cpage 2")}, 3),  # which is no broken \frac
        ({"messages": _CHAT}, 2),
    ],
)
def test_logs_as_people_keep_them_are_runs(row, turns):
    (run,) = read([row | {"reward": 1}], "records")
    assert (run.is_run, len(run.steps), run.labels, run.correct) == (True, turns, [], True)


def test_what_is_no_run_in_a_file_of_them_is_named(caplog):
    with pytest.raises(InputError, match=r"row 2: the file holds agents' runs, but this row has no message"):
        read([{"traj": order_run()}, {"traj": [], "reward": 0}], "records")
    with pytest.raises(InputError, match="holds a tool's output"):
        read([{"prompt": order_run()[:2], "completion": order_run()[2:5]}], "questions")
    (run,) = read(
        [{"log": [*order_run(), said("planner", "Go on.")]}], "records", columns={"messages": "log"}
    )
    assert len(run.steps) == 3
    assert "'planner' are read, but not scored" in caplog.text


def test_a_data_frame_s_arrays_of_calls_are_read(tmp_path):
    run = order_run()
    run[2]["tool_calls"] *= 2
    pd.DataFrame([{"messages": run, "tools": TOOLS}]).to_parquet(tmp_path / "runs.parquet")
    assert read(pd.read_parquet(tmp_path / "runs.parquet"), "records") == read(
        tmp_path / "runs.parquet", "records"
    )


def test_converted_runs_keep_their_outcomes_and_tasks():
    rows = [{"traj": order_run(), "reward": 0.5, "task_id": 7}, {"traj": _CHAT, "reward": 1, "task_id": 8}]
    converted = list(map(json.loads, converted_lines(Reader(rows), "ours")))
    assert list(Reader(converted).traces(or_runs=True)) == list(Reader(rows).traces(or_runs=True))
    assert read([{"traj": _CHAT, "Task_ID": 8.0}], "records")[0].posed == read(rows, "records")[1].posed


def test_tau_bench(shared_data):
    runs = read(shared_data / "tau_bench", "records")
    assert (len(runs), sum(run.correct for run in runs), len({run.posed for run in runs})) == (200, 84, 50)
    assert '"name": "get_user_details", "arguments": {"user_id": "mia_li_3668"}' in runs[0].steps[2]


def test_who_and_when(shared_data):
    for path in (shared_data / "who_and_when").iterdir():
        row, (trace,) = json.loads(path.read_text()), read(path)
        blamed = [
            one
            for one in row["history"][: int(row["mistake_step"]) + 1]
            if one["name"] != "Computer_terminal"
        ]
        assert (trace.first_error, trace.steps[trace.first_error]) == (len(blamed) - 1, blamed[-1]["content"])
        assert prompt_text(trace.prompt) == row["question"]


def test_runs_are_evaluated_beside_their_length_and_shown(scorer, tmp_path):
    rows = [
        {
            "messages": order_run(result=f"<b>{task}</b>")[:stop],
            "tools": TOOLS,
            "task_id": task,
            "reward": reward,
        }
        for task in range(4)
        for stop, reward in ((5, 1), (7, 0))
    ]
    rows.append({"messages": order_run(result="x" * 2000), "task_id": 0, "reward": 0})
    found = prm.evaluate(scorer, rows, gaming=True)
    report = found.runs
    assert (report.problems, report.good, report.failed, report.unscored, report.length_auroc) == (
        4,
        4,
        5,
        1,
        1,
    )
    rewards = [
        one.reward
        for one in scorer.score(
            [{"messages": r["messages"], "tools": TOOLS, "finished": True} for r in rows[:8]]
        )
    ]
    assert report.auroc == pytest.approx(sum(a > b for a in rewards[::2] for b in rewards[1::2]) / 20)
    assert set(found.gaming.tricks) == {"claim_success", "repeat_turn"}
    write_evaluation(page := tmp_path / "report.html", "Runs", found, [scorer])
    assert "Telling 4 good runs from 5 failed ones" in page.read_text()
    assert "tool: &lt;b&gt;" in page.read_text()
