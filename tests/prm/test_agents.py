"""Labelling and choosing in an environment, with a policy behind a chat API."""

import json

import pytest

import prm
from prm import Failed, InputError, ModelInfo, PRMError, Scored, Scores, StepScorer, Usage
from prm.io.readers import Reader
from prm.scoring import as_items
from prm.tasks.environment import EnvironmentTask, Session
from prm.text.messages import Message, tools_apart
from tests.agents import Moody, Shaky, Stairs, calling, climber, said

PROBLEMS = [{"height": height} for height in (3, 4, 5)]


@pytest.fixture
def api(model_server):
    model_server.fault = climber
    yield f"{model_server.url}/v1/chat/completions"
    assert Stairs.open == 0


def true_error(trace):
    return next((turn for turn, step in enumerate(trace.steps) if '"down"' in step), None)


@pytest.mark.parametrize("strategy", ["every_step", "bisect", "tree"])
def test_rollouts_find_the_first_wrong_turn(api, model_server, tmp_path, strategy):
    out = tmp_path / "labels.jsonl"
    more = {"bisect": {"doubt": 0}, "tree": {"doubt": 0, "searches": 2}}.get(strategy, {})
    found = prm.label(
        PROBLEMS, policy=api, environment=Stairs, out=out, samples=6, rollouts=12, strategy=strategy, **more
    )
    traces = list(Reader(out).traces())
    assert traces == found.traces
    assert [one.first_error for one in traces] == list(map(true_error, traces))
    assert len({one.first_error for one in traces}) > 2
    assert all(
        one.correct == (true_error(one) is None) and len(one.steps) == one.height + 1 for one in traces
    )
    assert tools_apart(traces[0].prompt)[1] == Stairs.tools == model_server.requests[0]["tools"]
    assert (traces[0].segments[1].role, traces[0].segments[1].tool_call_id) == ("tool", "call00000")


def logged(*names, floors=(1, 2, 3), **more):
    turns = [
        one
        for name, floor in zip(names, floors, strict=True)
        for one in (calling(name), said("tool", f"floor {floor}"))
    ]
    return {
        "messages": [said("user", "Climb to floor 3."), *turns, said("assistant", "I am there.")],
        "height": 3,
    } | more


def test_logged_runs_are_replayed_and_labelled(api):
    runs = [logged("up", "down", "up", reward=0), logged("up", "up", "up")]
    found = prm.label(traces=runs, policy=api, environment="tests.agents:Stairs")
    assert [one.labels for one in found.traces] == [[True, False, None, None], [True] * 4]
    assert (found.summary.problems, found.traces[0].columns) == (1, {"height": 3})
    for run, cause in (
        (logged("up", "up", "up", floors=(1, 7, 3)), "the answer to turn 2 was 'tool: floor 7'"),
        (logged("up", "up", "up", reward=0), "the outcome was '0.0'"),
        (logged("up", "up", "up", height=4), "the opening"),
    ):
        with pytest.raises(InputError, match=cause):
            prm.label(traces=[run], policy=api, environment=Stairs)
    with pytest.raises(InputError, match="`prm train`, which learns from the runs' own outcomes"):
        prm.label(traces=runs, policy=api)


@pytest.mark.parametrize("environment", [Shaky, Moody])
def test_an_environment_that_does_not_repeat_itself_is_refused(api, environment, tmp_path):
    Moody.verdicts = 0
    with pytest.raises(InputError, match="is not deterministic"):
        prm.label(PROBLEMS[:1], policy=api, environment=environment)
    assert len(prm.label(PROBLEMS, policy=api, environment=environment, strategy="outcome").traces) == 12


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"step": lambda self, message: 1 / 0}, "failed on .*ZeroDivisionError"),
        ({"step": lambda self, message: ["a", "b"]}, "2 results for 1 calls"),
        ({"step": lambda self, message: [Message(**said("assistant", "Done."))]}, "only the agent"),
        ({"outcome": lambda self: None}, "None is not True, False"),
        ({"outcome": lambda self: float("nan")}, "nan is not True, False"),
    ],
)
def test_an_environment_s_failure_is_no_label(api, changes, cause):
    with pytest.raises(PRMError, match=cause):
        prm.label(PROBLEMS[:1], policy=api, environment=type("Broken", (Stairs,), changes))


def test_what_is_no_environment_is_refused(api):
    with pytest.raises(InputError, match="no method `reset` or `step` or `outcome`"):
        prm.label(PROBLEMS, policy=api, environment=len)
    with pytest.raises(InputError, match="as `environment=`"):
        prm.label([{"prompt": "Hi"}], policy=api, verifier=Stairs)


def test_a_run_that_does_not_end_has_failed(api, caplog):
    found = prm.label(PROBLEMS[:1], policy=api, environment=Stairs(), max_turns=3)
    assert found.summary.samples["undecided"] == 4
    assert [(len(one.steps), one.correct) for one in found.traces] == [(3, False)] * 4
    assert "4 of 4 samples ran out of turns" in caplog.text
    # Some stand on the top floor, and only did not say so. A replay must not find those right.
    assert None in map(true_error, found.traces)
    again = prm.label(traces=found.traces, policy=api, environment=Stairs, max_turns=3)
    assert again.summary.samples["undecided"] == 4
    with pytest.raises(InputError, match=r"has 3 turns.*Raise sampling.max_turns"):
        prm.label(traces=found.traces, policy=api, environment=Stairs, max_turns=2)


@pytest.mark.parametrize(
    ("result", "content"),
    [
        (said("user", "Go down."), '{"role": "user", "content": "Go down."}'),
        (said("assistant", "Hi"), '{"role": "assistant", "content": "Hi"}'),
        ([{"type": "video", "id": 3}], '[{"type": "video", "id": 3}]'),
        (said("tool", "floor 1"), "floor 1"),
    ],
)
def test_whatever_a_tool_returns_is_its_result(result, content):
    inbox = EnvironmentTask(type("Inbox", (Stairs,), {"step": lambda self, message: [result]}))
    (seen,) = Session(inbox, prm.Problem(prompt="Hi")).step(Message(**calling("up")))
    assert (seen.role, seen.content, seen.tool_call_id) == ("tool", content, "call00000")


class Knowing(StepScorer):
    """A PRM that is always right."""

    def score(self, items, aggregate="min", *, model_version=None):
        rows = [
            [0.1 if "down" in one.text else 0.9 for one in item.steps if one.role == "assistant"]
            for item in as_items(items, aggregate)
        ]
        return Scores(
            model_version="1",
            results=[Scored(scores=row, reward=min(row), first_error=None) for row in rows],
            usage=Usage(),
        )

    def info(self):
        return ModelInfo(
            model_version="1",
            name="",
            head="",
            split="auto",
            threshold=0.5,
            temperature=1,
            max_tokens=99,
            precision="",
        )


def test_an_audit_mends_the_labels_of_turns(api):
    runs = [
        logged("up", "down", "up", labels=[True, True, None, None]),
        logged("up", "up", "up", labels=[True] * 4),
    ]
    runs.append(json.loads(json.dumps(runs[0]).replace("call00000", "other")))
    disputes, summary = prm.audit(Knowing(), runs, pick=1, policy=api, environment=Stairs)
    assert [(one.row, one.step, one.copies, one.correction) for one in disputes] == [(1, 1, 2, False)]
    assert summary.duplicates == 1
    mended, _ = prm.merge_corrections(runs, [json.loads(disputes[0].line())])
    assert [one.first_error for one in mended] == [1, None, 1]


def test_each_task_s_best_run_is_selected_for_fine_tuning(tmp_path):
    runs = [
        logged("up", "down", "up", task_id=1, reward=1),
        logged("up", "up", "up", task_id=1, reward=1, tools=Stairs.tools),
        logged("up", "up", "up", task_id=2, reward=0),
    ]
    runs[0]["messages"][0]["content"] = "In other words, climb."
    found = prm.select(Knowing(), runs, out=(out := tmp_path / "best.jsonl"))
    assert found.summary.left_out == {"none_right": 1}
    assert [(one.task_id, one.prm_reward, one.tools) for one in found.traces] == [(1, 0.9, Stairs.tools)]
    (taught,) = Reader(out).demonstrations(answered=False)
    assert taught.turns == list(map(Message.model_validate, runs[1]["messages"][1:]))
    with pytest.raises(InputError, match="DPO pairs cannot be made"):
        prm.select(Knowing(), runs, to="dpo")


TOWERS = [{"height": 5, "id": number} for number in range(8)]


def test_the_best_of_n_actions_is_the_only_one_carried_out(api, tmp_path):
    out, methods = tmp_path / "out.jsonl", ["best_of_n", "adaptive", "majority"]
    found = prm.search(TOWERS, policy=api, model=Knowing(), environment=Shaky, n=8, method=methods, out=out)
    assert [(one.scores, one.outcome, one.generated_tokens) for one in found.traces] == [
        ([0.9] * 6, "correct", 6 * 8 * 3)
    ] * 8
    assert [len(one.steps) for one in Reader(out).solutions()] == [6] * 8
    assert [one.correct for one in Reader(out).traces(or_runs=True)] == [True] * 8
    adaptive = found.summary.compared["adaptive"][-1]
    assert found.summary.curve[0].accuracy < adaptive.accuracy == 1
    assert adaptive.generated_tokens < found.summary.generated_tokens / 2
    with pytest.raises(InputError, match="`beam` cannot choose an agent's actions"):
        prm.search(TOWERS, policy=api, model=Knowing(), environment=Stairs, method="beam")


def test_a_run_that_outgrows_the_prm_is_given_up_and_said_to_be(api):
    class Short(Knowing):
        def score(self, items, aggregate="min", *, model_version=None):
            scores = super().score(items, aggregate)
            too_long = Failed(error={"code": "too_long", "message": "long"})
            return scores.model_copy(
                update={"results": [too_long if len(r.scores) > 4 else r for r in scores]}
            )

    found = prm.search([{"height": 2}, {"height": 5}], policy=api, model=Short(), environment=Stairs)
    assert [(one.outcome, len(one.steps)) for one in found.traces] == [("correct", 3), ("unscored", 4)]
