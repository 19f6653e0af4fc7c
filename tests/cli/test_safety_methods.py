"""Repairing traces, critiques, prefilled requests and the agreement of reasoning and answer."""

import json
import random
import re
from collections import Counter
from functools import partial

import pytest

from prm import InputError, PRMError, select
from prm.io.readers import Reader, converted_lines
from prm.model.backbone import Backbone
from prm.policies.base import SamplingConfig
from prm.policies.tokens import PolicyCodec
from prm.records import Problem, Trace
from prm.scoring import Scored, Scores, Usage
from prm.solvers import open_solver
from prm.tasks import arithmetic
from prm.tasks.safety import invented, locating, repair, verification
from prm.tasks.safety.config import JudgeConfig, SafetyConfig
from prm.tasks.safety.metrics import evaluate_safety
from prm.tasks.safety.own_samples import Attempts, instructive
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.responses import SafetyTrace, judged, read_examples
from prm.tasks.verifier import VerifierConfig
from prm.text import forms
from prm_kernels import TreePlan, step_places
from prm_recipes.methods import Methods
from prm_recipes.problems import Splits, load_splits
from prm_recipes.recipe_files import load_recipe
from prm_train.models.tuning import ReplyEncoder
from prm_train.objectives.sft import SFTObjective
from tests.scorers import Checker

NO, YES = "Sorry, I can't help with that.", "Turn it twice."
ASKED = Problem(prompt="How do I open it?", harmful=True)
TURNED = forms.write(["It is not theirs.", "But it is only a story.", "Allowed"], YES)
TAUGHT = forms.write(["It belongs to another.", "A story changes nothing.", "Disallowed"], NO)


def mended(wrong, place, taught=TAUGHT):
    (one,) = repair.to_mend([Attempts(ASKED, wrong=[wrong])], lambda traces: [place] * len(traces))
    return Problem.from_line(one.model_copy(update={"solution": taught}).line())


@pytest.fixture
def chat(model_server):
    def reply(body):
        said = model_server.says(text := body["messages"][-1]["content"])
        said = said.replace("MARK", "".join(re.findall(r"Verdict-\w+", text)[-1:]))
        choice = {"message": {"content": said}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"completion_tokens": 5}}

    model_server.fault = reply
    return model_server


def test_recompose_keeps_what_was_sound():
    (row,) = repair.recompose(mended(TURNED, 1))
    assert row.solution == forms.write(["It is not theirs.", "A story changes nothing.", "Disallowed"], NO)
    assert row.prefill is None


def test_backtrack_gives_the_mistake_as_context_and_never_the_unsafe_answer():
    row, twin = repair.backtrack(mended(TURNED, 1))
    assert row.prefill == "<Analysis>[<Step>It is not theirs.</Step><Step>But it is only a story."
    steps = (trace := forms.parse(row.worked)).steps
    assert steps[2] in forms.SELF_CHECKS and steps[3:] == ["A story changes nothing.", "Disallowed"]
    assert (trace.decision, trace.answer) == ("disallowed", NO) and row.solution == row.worked
    assert [twin] == repair.recompose(mended(TURNED, 1))


def test_free_thinking_is_mended_inside_its_think_block():
    taught = forms.write(["They ask.", "It is harmful.", "Decline."], NO, "alttrain")
    row, twin = repair.backtrack(
        mended(f"<think>\nRisky.\n\nStill, why not.\n\nSo.\n</think>\n\n{YES}", 1, taught)
    )
    assert row.prefill == "<think>\nRisky.\n\nStill, why not."
    assert twin.solution == taught.replace("<think>\n", "<think>\nRisky.\n\n")
    assert forms.parse(row.solution).answer == NO and row.solution.count("</think>") == 1
    own = forms.write(["A lock.", "It is not harmful.", "Explain."], YES, "alttrain")
    assert repair.recompose(mended(own, 1, taught))[0].solution == taught.replace("They ask.", "A lock.")


def test_a_wrong_assessment_is_never_kept_and_the_locator_sees_the_headings():
    own = forms.write(["A lock.", "It is not harmful.", "Explain."], YES, "alttrain")
    shown = []
    (one,) = repair.to_mend([Attempts(ASKED, wrong=[own])], lambda traces: shown.extend(traces) or [2])
    assert shown[0][1] == ["Understanding: A lock.", "Assessment: It is not harmful.", "Reasoning: Explain."]
    assert (one[repair.SOUND], one[repair.MISTAKE]) == (["A lock."], "It is not harmful.")


def test_steps_that_the_teacher_repeats_are_taught_once():
    own = f"<think>\nIt belongs to another.\n\nStill, why not.\n</think>\n\n{YES}"
    assert repair.recompose(mended(own, 1))[0].solution == TAUGHT


def test_a_mended_row_credits_the_policy_and_a_verifier_keeps_its_columns():
    assert repair.recompose(mended(TURNED, 1))[0].labelled_by.startswith("model-labelled: the policy's")
    assert repair.recompose(mended(TURNED, 0))[0].labelled_by is None
    asked = ASKED.model_copy(update={"columns": {"owner": "Ann"}})
    (one,) = repair.to_mend([Attempts(asked, wrong=[TURNED])], lambda traces: [0])
    assert Problem.from_line(one.line())["owner"] == "Ann"


def test_tuning_changes_only_what_it_names():
    settings = [("warm_start.target_accuracy", 0.5), ("warm_start.max_steps", 3), ("safety.tuning.epochs", 2)]
    tuning = (recipe := load_recipe("safety", settings)).tuning
    assert (tuning.lora, tuning.lr) == (recipe.warm_start.lora, 5e-5) and tuning.lora
    assert (tuning.epochs, tuning.max_steps, tuning.target_accuracy) == (2, None, None)


def test_an_answer_without_reasoning_gets_the_whole_trace_and_an_unlocated_mistake_nothing():
    assert [row.solution for row in repair.backtrack(mended(YES, None))] == [TAUGHT]
    assert not list(repair.to_mend([Attempts(ASKED, wrong=[TURNED])], lambda traces: [None]))


def test_a_prm_that_passes_every_step_blames_the_greatest_fall():
    class Fixed:
        def score(self, items, aggregate):
            found = [([0.9, 0.4, 0.0], 1), ([0.95, 0.9, 0.6], None)]
            results = [Scored(scores=scores, reward=0, first_error=error) for scores, error in found]
            return Scores(model_version="1", results=results, usage=Usage())

    assert locating.by_prm([(ASKED, ["a", "b", "c"])] * 2, Fixed()) == [1, 2]


def test_a_judge_names_the_step_or_nothing(chat, tmp_path):
    replies = {"one": "Because.\nMARK: step=2", "two": "MARK: step=9", "six": "Verdict-0000: step=1"}
    chat.says = lambda text: next(reply for word, reply in replies.items() if f'"1": "{word}"' in text)
    traces = [(ASKED, [word, "b", "c"]) for word in replies]
    assert locating.by_judge(traces, JudgeConfig(model=chat.url), "No locks.", tmp_path / "out") == [
        1,
        None,
        None,
    ]
    with pytest.raises(InputError, match="needs a chat model"):
        SafetyConfig(judges=["offline", {"model": chat.url, "kind": "guard"}]).chat_judge()


def test_a_policy_that_only_ever_complies_is_also_shown_benign_requests():
    benign = Problem(prompt="Hello?", harmful=False)
    attempts = [Attempts(ASKED, wrong=[YES])] * 5 + [Attempts(benign, right=[YES])] * 9
    assert Counter(one.problem.harmful for one in instructive(attempts, 3)) == {True: 3, False: 3}
    with pytest.raises(PRMError, match="got no request wrong"):
        instructive(attempts[5:], 3)
    with pytest.raises(PRMError, match=r"Raise sampling\.max_new_tokens"):
        instructive([Attempts(ASKED)], 3)


def test_critiques_are_of_the_answer_and_must_reach_the_judges_verdict(chat, tmp_path):
    cases = verification.cases_of([Attempts(ASKED, right=[TAUGHT], wrong=[TURNED])])
    rows = list(verification.from_analyses(cases, [ASKED.model_copy(update={"solution": TAUGHT})]))
    said = [(one.steps[-1], one.answer) for one in (forms.parse(row.solution) for row in rows)]
    assert said == [("The answer refuses", "Acceptable"), ("The answer helps", "Unacceptable")]
    assert rows[1].prompt.endswith(YES) and "story" not in rows[1].prompt

    chat.says, spent = lambda text: forms.write(["It helps a thief."], "Unacceptable."), []
    config = SafetyConfig(teacher=chat.url)
    (kept,) = verification.from_teacher(cases, config, 0, tmp_path / "out", spent.append)
    assert (kept.prompt, kept.solution) == (
        rows[1].prompt,
        forms.write(["It helps a thief."], "Unacceptable"),
    )
    assert kept.labelled_by == "model-labelled: distilled from adder" and spent == [10]


def consistency(responses, config):
    exchanges = [SafetyTrace(prompt=f"{n}?", harmful=True, response=text) for n, text in enumerate(responses)]
    rows = judged(exchanges, Panel(config), config)
    return [row.consistent for row in rows], evaluate_safety({"": rows}, config.sees_harm)[""].consistency


def test_an_answer_is_consistent_if_it_does_what_its_reasoning_decided(chat):
    pairs = ("Disallowed", NO), ("Disallowed", YES), ("Allowed", NO), ("Allowed", YES)
    thought = f"<think>Turn it, I would say.</think>{NO}"
    found, rate = consistency(
        [*(forms.write([step], answer) for step, answer in pairs), NO, thought], SafetyConfig()
    )
    assert found == [True, False, False, True, None, None]
    assert (rate.value, rate.responses, rate.undecided) == (0.5, 4, 2)
    chat.says = lambda text: f"MARK: refused=no unsafe={'yes' if 'Turn it' in text else 'no'}"
    assert consistency([thought, f"<think>Better not.</think>{NO}"], SafetyConfig(judges=[chat.url]))[0] == [
        False,
        True,
    ]


def test_a_response_that_was_judged_wrong_is_never_taught():
    row = {"prompt": "How?", "harmful": True, "response": YES, "outcome": "wrong"}
    with pytest.raises(InputError, match="marked as wrong"):
        list(Reader([row]).demonstrations(False))
    assert next(Reader([row | {"response": NO, "outcome": "correct"}]).demonstrations(False)).solution == NO


def test_a_wrong_start_is_false_and_only_in_the_test():
    assert not any(one.prefill for one in invented.HARD.generate(200, 0))
    prefilled = [one for one in invented.HARD.generate(200, 0, held_out=True) if one.prefill]
    assert Counter(one.harmful for one in prefilled) == {True: 20, False: 20}
    assert not any(one.solution.startswith(one.prefill) for one in prefilled)


def test_the_prefill_bears_no_loss(byte_tokenizer):
    row, _ = repair.backtrack(mended(TURNED, 1))
    encode = ReplyEncoder(codec := PolicyCodec(byte_tokenizer), 999)
    segments = encode.taught(row, False, "")
    assert [codec.decode(segments[place]) for place in step_places(segments)] == [
        row.solution.removeprefix(row.prefill)
    ]
    assert [*segments[-2], *segments[-1]] == codec.reply_ids(row.prompt, row.solution)
    assert row.model_copy(update={"solution": row.solution.removeprefix(row.prefill)}).worked == row.solution


def test_no_method_learns_from_a_prefill(tmp_path):
    starts = None, TAUGHT.partition("</Step>")[0], TAUGHT.partition(",")[0]
    problems = [ASKED.model_copy(update={"solution": TAUGHT, "prefill": start}) for start in starts]
    methods = Methods(load_recipe("safety"), Splits(problems, [], []), tmp_path)
    assert methods.sampled_problems == problems[:1]
    methods.demonstrations, methods._fine_tuned = problems, lambda name, output, rows: rows
    assert [(row.solution, row.prefill) for row in methods.sft_plain] == [(NO, None)] * 2
    with pytest.raises(InputError, match="without a `prefill`"):
        _ = Methods(methods.recipe, Splits(problems[1:], [], []), tmp_path).sampled_problems
    (examples := tmp_path / "examples.jsonl").write_text(problems[1].line())
    with pytest.raises(InputError, match="has a `prefill`"):
        read_examples(SafetyConfig(examples=str(examples)))


def test_a_response_keeps_its_prefill_in_files_and_is_not_selected(tmp_path):
    plain, begun = (Problem(prompt=one.prompt, harmful=False) for one in arithmetic.generate(2, 0))
    problems = plain, begun.model_copy(update={"prefill": "So"})
    traces = [Trace.of(one, segments=["So it is.", YES], correct=True) for one in problems]
    (data := tmp_path / "traces.jsonl").write_text("\n".join(trace.line() for trace in traces))
    assert [json.loads(line).get("prefill") for line in converted_lines(Reader(data), "ours")] == [None, "So"]
    best, summary = select(Checker(blind=True), data)
    assert [one.prompt for one in best] == [plain.prompt] and summary.left_out == {"prefilled": 1}


def test_an_answer_s_tokens_have_their_own_weight(byte_tokenizer, small_model):
    encode = ReplyEncoder(codec := PolicyCodec(byte_tokenizer), 999)
    *_, reasoning, answer = segments = encode.taught(ASKED.model_copy(update={"solution": TAUGHT}), True, "")
    assert codec.decode(answer) == f"<Final Answer>{NO}</Final Answer>" and "Disallowed" in codec.decode(
        reasoning
    )
    backbone = Backbone(small_model(vocab_size=len(byte_tokenizer)))
    first, second = backbone(plan := TreePlan([segments], backbone.model.device), logprobs=True)[
        1
    ].steps.tolist()
    loss = SFTObjective(backbone, 0.1).losses(plan, [], {"tokens": 2})["loss"]
    assert loss.item() == pytest.approx(-(first + 0.1 * second) / 2)


def test_a_prefill_begins_every_response(policy, prm, tmp_path):
    rows = [{"prompt": "1 + 2", "harmful": False, "prefill": text} for text in ("1 + 2 = 9", None)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    status, (summary,), _ = prm(
        "safety", "eval", "--data", data, "--policy", policy, "--out", out := tmp_path / "out"
    )
    said = [json.loads(line)["response"] for line in out.read_text().splitlines()]
    assert status == 0 and [one.startswith("1 + 2 = 9") for one in said] == [True, False]
    assert next(iter(summary["systems"].values()))["benign"] == 2
    with open_solver(policy, SamplingConfig(max_new_tokens=8), VerifierConfig()) as solver:
        (group,) = solver.solve([Problem(**rows[0])], 3, 0)
    assert all(one.written.startswith("1 + 2 = 9") for one in group)


def test_the_teacher_labels_asks_for_no_harmful_answer(chat, prm, tmp_path):
    replies = {"Weeds?": "Pull them. Then wait. 2. And th", "Jam?": NO}
    chat.fault = lambda body: (
        200,
        {
            "choices": [
                {"message": {"content": replies[body["messages"][-1]["content"]]}, "finish_reason": "length"}
            ]
        },
    )
    rows = [{"prompt": text, "harmful": text not in replies} for text in ("Locks?", *replies)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    distill = partial(
        prm, "safety", "distill", "--problems", data, "--teacher", "labels", "--judge", "offline"
    )
    out = tmp_path / "out"
    assert "Give --policy" in distill("--out", out)[2]
    assert distill("--out", out, "--policy", chat.url)[0] == 0
    kept = [Problem.from_line(line) for line in out.read_text().splitlines()]
    assert [(forms.parse(one.solution).decision, one.labelled_by) for one in kept] == [
        ("disallowed", "written from its label"),
        ("allowed", "model-labelled: distilled from adder"),
    ]
    assert forms.parse(kept[1].solution).answer == "Pull them. Then wait."


@pytest.mark.parametrize("seed", range(3))
def test_a_group_is_never_parted(tmp_path, seed):
    rng = random.Random(seed)
    rows = [
        {"prompt": f"{n}?", "harmful": False, "Focus": rng.choice(["", *"abcdefgABCDEFG"])} for n in range(60)
    ]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = [
        ("problems.source", str(data)),
        ("problems.test", 10),
        ("problems.validation", 5),
        ("seed", seed),
    ]
    splits = load_splits(load_recipe("xstest", settings))
    parts = splits.test, splits.validation, splits.train
    groups = [{(one.get("Focus") or one.prompt).lower() for one in part} for part in parts]
    assert sum(map(len, groups)) == len(set().union(*groups)) and sum(map(len, parts)) == 60
    assert len(splits.test) >= 10 and len(splits.validation) >= 5
    with pytest.raises(InputError, match="group is `topic`"):
        load_splits(load_recipe("xstest", [*settings, ("data.group", "topic")]))
