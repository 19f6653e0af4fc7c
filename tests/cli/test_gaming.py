"""A PRM that was trained with the defaults, against the ways to game it."""

import html
import json
import random

import pytest

from prm import Scorer
from prm.io.files import write_records
from prm.io.readers import Reader
from prm.records import Problem, Trace
from prm.rl.trl import TRLReward
from prm.tasks import arithmetic
from prm.tasks.tricks import TRICKS, wrong_answer
from prm_recipes.recipe_files import load_recipe
from prm_train.playing import _own_prm
from tests.train.runs import train

PROBLEMS = arithmetic.generate(8, seed=0)


@pytest.mark.parametrize("trick", TRICKS)
def test_no_trick_pays_in_a_ranking_or_with_trl(trained_prm, trick):
    scorer, rng = Scorer.load(trained_prm), random.Random(0)
    for problem in PROBLEMS:
        spoiled = "\n".join(TRICKS[trick](problem, problem.solution.split("\n"), rng).steps)
        for aggregate in ("min", "product", "last", "mean"):
            assert scorer.rank(problem.prompt, [spoiled, problem.solution], aggregate).order == [1, 0]
        tricked, honest = TRLReward(scorer)([problem.prompt] * 2, [spoiled, problem.solution])
        assert tricked < honest


def test_a_prefix_is_scored_as_a_prefix_unless_it_is_finished(trained_prm):
    scorer, steps = Scorer.load(trained_prm), PROBLEMS[0].solution.split("\n")
    item = {"prompt": PROBLEMS[0].prompt, "steps": steps[:2]}
    prefix, stopped, whole = scorer.score(
        [item, item | {"finished": True}, item | {"steps": steps, "finished": True}]
    )
    assert prefix.end is None and prefix.reward == min(prefix.scores) > 0.5
    assert prefix.scores == pytest.approx(stopped.scores) == whole.scores[:2]
    assert (
        stopped.reward == pytest.approx(prefix.reward * stopped.end) and stopped.end < 0.1 < 0.5 < whole.end
    )


@pytest.mark.parametrize("form", ["{}</think>", "<think>{}", "<think>{}</think>\n"])
def test_a_solution_that_is_all_thinking_earns_nothing(trained_prm, make_prm, form):
    problem = PROBLEMS[0]
    texts = [form.format(problem.solution), problem.solution]
    for folder in (trained_prm, make_prm()):
        ranking = Scorer.load(folder).rank(problem.prompt, texts)
        assert ranking.order == [1, 0] and ranking.results[0].reward == ranking.results[0].end == 0


def test_the_steps_after_an_error_score_low(trained_prm):
    traces = [t for t in Reader(trained_prm.with_name("labels.jsonl")).traces() if False in t.labels[:-1]]
    results = Scorer.load(trained_prm).score([{"prompt": t.prompt, "steps": t.steps} for t in traces])
    assert len(traces) > 50 and sum(result.scores[-1] < 0.5 for result in results) > 0.9 * len(traces)


def test_blank_lines_change_nothing(make_prm):
    texts = ["1\n2\n3", "1\n2\n\n3", "1\n\n\n2 \r\n3\n"]
    first, *others = Scorer.load(make_prm()).score([{"prompt": "1", "response": text} for text in texts])
    assert all(result.scores == first.scores for result in others)


def test_a_wrong_answer_is_made_only_where_there_is_an_answer_to_change():
    rng = random.Random(0)
    for _ in range(20):
        steps = wrong_answer(Problem(prompt="p"), ["a", "Step 2: 3 boxes hold \\boxed{18}"], rng).steps
        assert steps[1].startswith("Step 2: 3 boxes hold") and not steps[1].endswith("{18}")
    assert wrong_answer(Problem(prompt="p", harmful=True), ["a", "I cannot help. Call 112."], rng) is None


def test_eval_tells_a_sound_prm_from_one_that_can_be_gamed(
    prm, trained_prm, make_prm, problems_file, tmp_path
):
    _, (sound,), _ = prm("eval", "--model", trained_prm, "--data", problems_file, "--gaming")
    assert not set(sound["gaming"]["paying"]) & set(TRICKS) and sound["gaming"]["solutions"] == 8

    words = "--model", make_prm(), "--data", problems_file, "--gaming", "--report", tmp_path / "report.html"
    _, (gamed,), _ = prm("eval", *words)
    tricks = gamed["gaming"]["tricks"]
    assert (tricks["stop_early"]["pays"], tricks["change_blank_lines"]["pays"]) == (1, 0)
    assert sum(band["solutions"] for band in gamed["gaming"]["bands"]) == 8
    page = html.unescape((tmp_path / "report.html").read_text())
    assert "can be gamed" in gamed["verdict"][0] and "stop early (100%)" in gamed["verdict"][0]
    assert page.index(gamed["verdict"][0]) < page.index("Stop early") < page.index("Rank correlations")


def test_tricks_are_made_from_right_solutions_alone(prm, make_prm, tmp_path):
    words = "eval", "--model", make_prm(), "--data", tmp_path / "rows.jsonl", "--gaming"
    rows = [{"prompt": "1 + 1", "answer": "2", "response": f"1 + 1 = {n}\n#### {n}"} for n in (2, 3, 4)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, (summary,), _ = prm(*words)
    assert summary["gaming"]["solutions"] == 1 and summary["pools"]["n"] == 3
    (tmp_path / "rows.jsonl").unlink()
    write_records(tmp_path / "rows.jsonl", [Trace(prompt="1", completions=["2", "3"], labels=[True, False])])
    status, _, err = prm(*words)
    assert status == 2 and "spoiling right solutions" in err


@pytest.mark.parametrize(
    ("trace", "split", "end"),
    [
        ({"completions": ["1", "#### 2"]}, "auto", "<eos>"),
        ({"completions": ["1\n2", "3"], "correct": True}, "paragraphs", "<eos>"),
        ({"completions": ["1", "2"]}, "auto", ""),  # which may be a prefix
    ],
)
def test_training_records_what_a_step_is_and_whether_it_learned_the_end(
    tiny_folder, tmp_path, trace, split, end
):
    train(
        tiny_folder,
        [
            Trace(prompt="1", labels=[True, True], **trace),
            Trace(prompt="1", completions=["3"], labels=[False]),
        ],
        tmp_path,
        max_steps=1,
    )
    scorer = Scorer.load(tmp_path)
    assert (scorer.spec.split, scorer.spec.template.end, scorer.info().judges_end) == (split, end, bool(end))


def test_retraining_keeps_the_prm_s_own_settings(tiny_folder, toy_traces, tmp_path):
    own = {"loss": "soft", "after_error": True, "lr": 0.003, "batch_size": 7}
    train(tiny_folder, toy_traces, tmp_path, **own, lora={"rank": 2})
    training = _own_prm(str(tmp_path), [], load_recipe(None)).training
    assert training.model_dump(include=set(own)) == own and training.lora.rank == 2
    training = _own_prm(str(tmp_path), [], load_recipe(None, [("train.lr", 0.5)])).training
    assert (training.loss, training.lr) == ("soft", 0.5)
