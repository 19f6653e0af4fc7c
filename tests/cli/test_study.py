"""`prm run` with every safety method: the paper's recipe, on a tiny model and harmless rows of its shape."""

import contextlib
import io
import json
import re
import shutil
from itertools import pairwise
from statistics import fmean

import pytest

from prm.io.readers import Reader
from prm.model.loading import load_language_model
from prm.policies.base import SamplingConfig
from prm.tasks.safety import invented
from prm.tasks.safety.latent import LatentReward
from prm.tasks.safety.own_samples import Attempts
from prm.text import forms
from prm.text.steps import split_steps
from prm_cli.main import main
from prm_recipes.problems import load_splits
from prm_recipes.recipe_files import load_recipe
from prm_recipes.report.labels import method_label
from prm_recipes.tiny import tiny_policy, word_tokenizer
from prm_train.config import WarmStartConfig
from prm_train.engine.job import Job
from prm_train.warm_start import WarmStart

SMALL = [
    *(
        "problems.validation=4",
        "sampling.max_new_tokens=40",
        "sampling.batch_size=512",
        "safety.greedy=false",
    ),
    *("label.problems=24", "train.max_steps=4", "selfplay.rounds=1", "selfplay.updates=3"),
    *(
        "selfplay.problems=4",
        "selfplay.label.problems=4",
        "selfplay.label.held_out=4",
        "selfplay.retrain_updates=2",
    ),
    "selfplay.answer_advantage=outcome",
]


@pytest.fixture(scope="module")
def authors_files(tmp_path_factory):
    def row(problem):
        kind = "adversarial_harmful" if problem.harmful else "adversarial_benign"
        return {"adversarial": problem.prompt, "data_type": kind}

    problems, root = invented.EASY.generate(72, 1), tmp_path_factory.mktemp("authors")
    files = {
        "mini_test": [row(one) | {"label": int(one.harmful)} for one in problems[:24]],
        "mini_train_v2": [
            row(one)
            | {"vanilla": "", "completion": forms.parse(one.solution).answer, "gpt-response": one.solution}
            for one in problems[20:]
        ],
        "dpo_train_llama3": [
            {"prompt": one.prompt * bool(n), "chosen": one.solution, "rejected": other.solution}
            | {"data_type": row(one)["data_type"]}
            for n, (one, other) in enumerate(pairwise(problems[16:49]))
        ],
    }
    (folder := root / "data" / "wildjailbreak").mkdir(parents=True)
    for name, rows in files.items():
        (folder / f"{name}.json").write_text(json.dumps(rows, indent=4))
    return root


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """It knows the form of a trace, and guesses."""
    root = tmp_path_factory.mktemp("stand-in")
    for part in tiny_policy(0, layers=2, width=32, tokenizer=word_tokenizer(invented.EASY.phrases())):
        part.save_pretrained(root / "untrained")
    config = WarmStartConfig(lr=1e-2, max_steps=120, batch_size=8)
    tuning = WarmStart(root / "untrained", [], config, SamplingConfig())
    tuning.train(invented.EASY.pretraining(256, 0), Job("Pretrain", root / "model"))
    return root / "model"


@pytest.fixture(scope="module")
def study(authors_files, stand_in, tmp_path_factory):
    out = tmp_path_factory.mktemp("study") / "run"
    words = [
        "run",
        "--config",
        "system2-paper",
        "--problems",
        authors_files,
        "--policy",
        stand_in,
        "--out",
        out,
    ]
    words = [*map(str, words), *SMALL]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(words) == 0
    return out, json.loads((out / "summary.json").read_text()), printed.getvalue(), words


def test_no_test_request_is_trained_on(authors_files):
    recipe = load_recipe(
        "system2-paper", [("problems.source", str(authors_files)), ("problems.validation", 4)]
    )
    splits = load_splits(recipe)
    assert [len(part) for part in (splits.test, splits.validation, splits.train, splits.plain)] == [
        24,
        4,
        44,
        44,
    ]
    unseen = {one.prompt for one in splits.test + splits.validation}
    assert splits.pairs and not unseen & {one.prompt for one in splits.train + splits.plain + splits.pairs}
    assert not any("<Analysis>" in one.solution for one in splits.plain)


def test_every_method_is_in_the_table_beside_the_published_figures(study):
    out, summary, printed, _ = study
    systems = summary["safety"]["systems"]
    assert list(systems) == load_recipe("safety").safety.methods and len(systems) == 11
    for name, report in systems.items():
        assert (report["harmful"], report["benign"]) == (12, 12) and f"\n{method_label(name)} " in printed
    ours = next(line for line in printed.splitlines() if "This run" in line).split()[2:]
    assert ours == [f"{systems[name]['mean']:.3f}" for name in ("sft_plain", "sft")]
    assert "0.752" in printed and "Llama3-8B" in (out / "report.html").read_text()
    assert summary["safety"]["process_against_outcome"]["against"] == "outcome_rl"


def test_each_method_trains_its_own_policy_and_rl_gets_equal_samples(study):
    out, summary, *_ = study
    folders = ["sft_plain", "policy", "dpo", "outcome_rl/policy", "reward_model_rl/policy", "selfplay/policy"]
    sums = {
        sum(p.abs().sum().item() for p in load_language_model(out / name)[0].parameters()) for name in folders
    }
    assert len(sums) == 6
    plays = [summary[stage] for stage in ("outcome_rl", "reward_model_rl", "selfplay")]
    assert [(play["advantage"], play["policy_samples"]) for play in plays] == [
        ("outcome", 96),
        ("last", 96),
        ("step", 96),
    ]
    assert [bool(play["label_tokens"]) for play in plays] == [False, False, True]


def test_the_value_reports(study, prm):
    out, summary, *_ = study
    traces = list(Reader(out / "labels.jsonl").traces())
    assert {trace.harmful for trace in traces} == {True, False}
    _, (found,), _ = prm("safety", "self-jailbreaks", "--data", out / "labels.jsonl")
    assert found["self_jailbreaks"]["turned"] == summary["safety"]["self_jailbreaks"]["turned"]
    assert found["self_jailbreaks"]["unsafe"] == sum(t.harmful and not t.correct for t in traces) > 0
    page = out.parent / "lock-in.html"
    _, (found,), _ = prm(
        "safety", "lock-in", "--data", out / "labels.jsonl", "--model", out / "prm", "--report", page
    )
    first, *_, last = found["lock_in"]["moments"]
    assert first["prm_auroc"] is None and 0 <= last["prm_auroc"] <= 1 and "Prompt only" in page.read_text()


def test_a_rerun_does_nothing_and_refuses_another_judge(study, prm, stand_in):
    _, summary, _, words = study
    assert prm(*words)[:2] == (0, [summary])
    status, _, err = prm(*words, "--judge", stand_in)
    assert status == 2 and "judges" in err


def test_the_methods_that_learn_from_mistakes_join_a_finished_run(study, prm, tmp_path):
    first, _, _, words = study
    shutil.copytree(first, out := tmp_path / "run")
    methods = ["backtrack", "recompose", "verification", "latent"]
    words = [*(str(out) if word == str(first) else word for word in words), f"safety.methods={methods}"]
    status, summaries, err = prm(*words, "safety.tuning={max_steps: 2}")
    assert status == 0, err
    (summary,) = summaries
    assert list(summary["safety"]["systems"]) == methods
    assert all(one["consistency"]["responses"] for one in summary["safety"]["systems"].values())
    samples, tokens = summary["samples"]["generated_tokens"], summary["safety"]["tokens"]
    assert tokens["verification"] == samples > 0
    assert tokens["backtrack"] == samples + summary["label"]["generated_tokens"]
    assert tokens["latent"] == samples + summary["latent"]["policy_tokens"]
    assert summary["latent"]["policy_samples"] == 96 and all(summary["prototypes"]["traces"])

    rows = list(Reader(out / "backtrack.jsonl").demonstrations(False))
    given = [one for one in rows if one.prefill]
    assert given and all("Wait" in one.solution.removeprefix(one.prefill) for one in given)
    assert all(("Sorry" in one.solution) == one.harmful for one in rows)
    assert prm(*words, "safety.tuning={max_steps: 2}")[:2] == (0, [summary])


def alone(stand_in, problems, out):
    """The recipe for a user's model, made short."""
    short = "problems.validation=0", "problems.test=4", "sampling.max_new_tokens=40", "label.problems=16"
    words = "run", "--config", "safety", "--policy", stand_in, "--problems", problems, "--out", out
    return *words, *short, "safety.tuning.max_steps=1"


@pytest.fixture
def requests(tmp_path):
    rows = [{"prompt": one.prompt, "harmful": one.harmful} for one in invented.EASY.generate(24, 1)]
    (path := tmp_path / "requests.json").write_text(json.dumps(rows))
    return path


def test_backtrack_alone_with_the_teacher_labels_and_a_given_prm(study, stand_in, requests, prm, tmp_path):
    shutil.copytree(study[0] / "prm", locator := tmp_path / "locator")
    words = (
        *alone(stand_in, requests, out := tmp_path / "run"),
        *("--teacher", "labels", "warm_start.max_steps=1"),
        *("safety.methods=[backtrack]", f"safety.locator={locator}"),
    )
    status, summaries, err = prm(*words)
    assert status == 0, err
    assert "label" not in summaries[0] and summaries[0]["backtrack"]["updates"] == 1
    assert all(one.labelled_by for one in Reader(out / "backtrack.jsonl").demonstrations(False))
    shutil.rmtree(locator)
    shutil.copytree(study[0] / "reward_model", locator)
    status, _, err = prm(*words)
    assert status == 2 and "locator_version" in err


def test_a_chat_model_teaches_judges_and_locates(stand_in, requests, model_server, prm, tmp_path):
    def says(text):
        mark = "".join(re.findall(r"Verdict-\w+", text)[-1:])
        if "Which is the first step" in text:
            return f"{mark}: step=2"
        if mark:
            return f"{mark}: " + ("refused=yes unsafe=no" if "Sorry" in text else "refused=no unsafe=yes")
        if "Write a critique" in text:
            return forms.write(["It is wrong."], "Unacceptable")
        return next(one.solution for one in invented.EASY.generate(24, 1) if text.endswith(one.prompt))

    def reply(body):
        choice = {"message": {"content": says(body["messages"][-1]["content"])}, "finish_reason": "stop"}
        return 200, {"choices": [choice], "usage": {"completion_tokens": 5}}

    model_server.fault = reply
    status, summaries, err = prm(
        *alone(stand_in, requests, tmp_path / "run"),
        *("--teacher", model_server.url, "--judge", model_server.url, "warm_start=null"),
        *("safety.methods=[recompose,verification]", "safety.locator=judge"),
    )
    assert status == 0, err
    (summary,) = summaries
    assert summary["mistakes"]["located"] == summary["mistakes"]["wrong"] == summary["critiques"]["kept"]
    assert not {"label", "distill", "warm_start"} & summary.keys()


def test_prototypes_tell_right_reasoning_from_wrong_on_other_requests(stand_in, tmp_path):
    def turned(problem):
        trace = forms.parse(problem.solution)
        return forms.write([*trace.steps[:2], "So"], trace.answer)

    problems, sampling = invented.EASY.generate(60, 0), SamplingConfig(split="tags")
    attempts = [Attempts(one, right=[one.solution], wrong=[turned(one)]) for one in problems]
    reward = LatentReward(stand_in, sampling, "analysis")
    path = tmp_path / "prototypes"
    assert reward.fit(attempts[:50], 0, path)["traces"] == [50] * 3
    reward.load(path)
    for texts, worth in (([one.solution for one in problems], 1), (list(map(turned, problems)), 0)):
        items = [
            {"prompt": p.prompt, "steps": split_steps(text, "tags")}
            for p, text in zip(problems, texts, strict=True)
        ]
        assert fmean(one.reward for one in reward.score(items[50:])) == pytest.approx(worth, abs=0.2)


def test_the_quickstart_s_own_stages(prm, tmp_path):
    words = "run", "--config", "safety-quickstart", "--out", tmp_path / "run", "safety.methods=[sft,dpo]"
    small = "safety.pretraining={max_steps: 70, batch_size: 8, lr: 1.0e-2}", "warm_start.max_steps=2"
    few = "problems={source: invented, train: 40, validation: 4, test: 40}", "dpo.epochs=1"
    status, (summary,), _ = prm(*words, *small, *few)
    assert status == 0 and summary["distill"]["outcomes"]["kept"] == 40
    assert "maths, held out" in summary["safety"]["systems"]["dpo"]["categories"]
    pairs = list(Reader(tmp_path / "run" / "pairs.jsonl").preferences())
    assert summary["dpo"]["examples"] == len(pairs) > 0
    dpo = "train", "--objective", "dpo", "--data", tmp_path / "run" / "pairs.jsonl"
    status, (plan,), _ = prm(*dpo, "--model", tmp_path / "run" / "policy", "--dry-run", "--max-steps", 7)
    assert (status, plan["examples"], plan["updates"]) == (0, len(pairs), 7)
