import json
import subprocess
import sys

import pytest

from prm import Item, Scorer
from prm.io.readers import Reader
from prm_recipes.problems import load_splits
from prm_recipes.recipe import ProblemsConfig, Recipe
from prm_recipes.recipe_files import load_recipe, parse_overrides, shipped_recipes


def test_help_and_the_client_load_nothing_heavy():
    code = (
        "import sys, prm, prm_cli.main; prm.Client('http://127.0.0.1:1');"
        "prm_cli.main.build_parser().format_help();"
        "print({'torch', 'ray', 'transformers', 'deepspeed', 'numpy', 'psutil'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_shipped_recipe_loads():
    recipes = {name: load_recipe(name) for name in shipped_recipes()}
    for name in ("quickstart", "gsm8k-cpu", "game24"):
        assert recipes[name].warm_start and recipes.pop(name).selfplay.rounds >= 2
    assert recipes.pop("agent-quickstart").environment
    starts = "safety", "system2", "xstest"
    studies = [recipes.pop(name) for name in list(recipes) if name.startswith(starts)]
    assert len(studies) == 13 and all(study.safety.methods for study in studies)
    assert len(recipes) == 4 and all(recipe.train.model for recipe in recipes.values())


@pytest.mark.parametrize("words", [["train.lr=1e-4"], ["--train.lr=1e-4"], ["--train.lr", "1e-4"]])
def test_an_override_changes_one_key(words):
    recipe = load_recipe("quickstart", parse_overrides(words))
    assert (recipe.train.lr, recipe.train.head.kind) == (1e-4, "likelihood")


def test_an_override_keeps_its_section_s_defaults():
    assert load_recipe(None, [("selfplay.label.rollouts", 4)]).selfplay.label.problems == 64


def test_the_service_follows_the_scorer_s_settings_unless_it_has_its_own():
    service = load_recipe(
        None, [("scorer", {"cache_mb": 1, "micro_batch_tokens": 2}), ("serve.cache_mb", 3)]
    ).service
    assert (service.cache_mb, service.micro_batch_tokens) == (3, 2)


def test_problems_that_only_look_alike_are_all_kept_but_never_on_both_sides(tmp_path):
    rows = [{"prompt": f"{name}{primes}(2)", "answer": "1"} for name in "fg" for primes in ("", "'", "''")]
    (path := tmp_path / "alike.json").write_text(json.dumps(rows))
    splits = load_splits(Recipe(problems=ProblemsConfig(source=str(path), test=1)))
    assert len(splits.train) == 3 and splits.test[0].prompt[0] not in {one.prompt[0] for one in splits.train}


def test_held_out_problems_are_not_trained_on(tmp_path, problems_file):
    twice = tmp_path / "twice.jsonl"
    twice.write_text(problems_file.read_text() * 2)
    splits = load_splits(Recipe(problems=ProblemsConfig(source=str(twice), test=3, validation=2)))
    prompts = [problem.prompt for problem in splits.train + splits.validation + splits.test]
    assert len(prompts) == len(set(prompts)) == 8


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("quickstart --out {new} train.rl=1", "train.rl: unknown key"),
        ("quickstart --out {new} train.lr=-1", "train.lr"),
        ("quickstart --out {new} --sede 1", "sede: unknown key"),
        ("quickstart --out {new} label.rolouts=1", "Did you mean label.rollouts?"),
        ("quickstart --out {new} stray", "Unknown argument 'stray'"),
        ("quickstart --out {policy} problems.train=10", "already exists"),
        ("run --config nope --out {new}", "gsm8k-cpu, processbench, quickstart, "),
        ("run --config gsm8k-cpu --problems {problems} --out {new}", "none to train on"),
        ("label --problems {new}.jsonl --policy {policy} --out {new}", "No such file"),
        ("label --problems {problems} --policy {new} --out {new}", "no model folder"),
        ("label --problems {problems} --policy {policy} --out {problems}", "already exists"),
        ("train --data {problems} --model {policy} --out {new}", "line 1: no `labels`"),
        ("train --data {problems} --out {new}", "--model MODEL"),
        ("train --data {problems} --model {policy}", "--out DIR, or --dry-run"),
        ("train --data {problems} --model {policy} --out {policy}", "is in the output folder"),
        ("train --data {problems} --model {policy} --out {new} train.offload=all", "needs ZeRO stage 3"),
        (
            "train --data {problems} --model {policy} --out {new} train.head_only=true train.lora.rank=4",
            "lora=null",
        ),
        ("export --model {policy} --out {new}", "no prm.json"),
        ("label --problems {problems} --policy {policy}", "--out FILE"),
        ("label --problems {problems} --policy {policy} --out {new} --verifier mine", "module:function"),
        ("label --problems {problems} --policy {policy} --out {new} sampling.split=words", "paragraphs:16"),
        ("eval --data {problems} --model {policy}", "only problems"),
        ("convert {problems} --column promt=x", "data.columns.promt"),
        ("convert {problems} --to trl --out {new}", "no `labels`"),
        ("serve --model {policy}", "no prm.json"),
        ("selfplay --problems {problems} --policy {policy} --model {policy} --out {new}", "no prm.json"),
    ],
)
def test_a_mistake_exits_2_with_one_message(prm, policy, problems_file, tmp_path, words, cause):
    status, out, err = prm(*words.format(new=tmp_path / "new", policy=policy, problems=problems_file).split())
    assert (status, out) == (2, [])
    assert cause in err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_label_train_score_eval(prm, policy, problems_file, tmp_path):
    labels, model = tmp_path / "labels.jsonl", tmp_path / "prm"
    _, (summary,), _ = prm("label", "--problems", problems_file, "--policy", policy, "--out", labels)
    traces = list(Reader(labels).traces())
    assert summary["traces"] == len(traces) > 20
    assert summary["right_steps"] and summary["wrong_steps"]

    _, (summary,), _ = prm("train", "--data", labels, "--model", policy, "--out", model, "--max-steps", 2)
    assert summary["updates"] == 2

    _, results, _ = prm("score", "--model", model, "--data", labels)
    assert results == [
        {"row": row} | result.model_dump()
        for row, result in enumerate(
            Scorer.load(model).score(list(map(Item.of, Reader(labels).solutions()))), 1
        )
    ]

    _, (summary,), _ = prm("eval", "--model", model, "--data", labels)
    assert summary["in_training"]["first_error"]["clean"] == sum(
        trace.first_error is None for trace in traces
    )
    assert summary["problems_in_training"] == 8 and summary["first_error"] is None

    # Training on from a checkpoint keeps its record.
    (tmp_path / "other.jsonl").write_text(
        '{"prompt": "1", "completions": ["1", "2"], "labels": [true, false]}'
    )
    prm("train", "--data", tmp_path / "other.jsonl", "--model", model, "--out", tmp_path / "later")
    assert prm("eval", "--model", tmp_path / "later", "--data", labels)[1][0]["problems_in_training"] == 8
    assert (
        prm("eval", "--model", model, "--data", tmp_path / "other.jsonl")[1][0]["problems_in_training"] == 0
    )


def test_given_solutions_are_labelled(prm, policy, problems_file, tmp_path):
    problem = json.loads(problems_file.read_text().splitlines()[0])
    rows = [{**problem, "response": problem["solution"]}, {**problem, "steps": ["#### 99"]}]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    prm("label", "--traces", tmp_path / "in.json", "--policy", policy, "--out", tmp_path / "out.jsonl")
    right, wrong = list(Reader(tmp_path / "out.jsonl").traces())
    assert all(right.labels) and wrong.labels == [False]


def test_cut_off_samples_are_reported_and_not_labelled(prm, policy, problems_file, tmp_path):
    words = ("label", "--problems", problems_file, "--policy", policy, "--out", tmp_path / "labels.jsonl")
    status, _, err = prm(*words, "sampling.max_new_tokens=1")
    assert status == 1 and "32 cut_off" in err
    assert not list(tmp_path.iterdir())

    _, (summary,), err = prm(*words, "sampling.max_new_tokens=26")  # enough for the short problems only
    samples = summary["samples"]
    assert samples["cut_off"] > 8 and "were cut off" in err
    assert summary["traces"] == sum(samples.values()) - samples["cut_off"]


def test_sft_is_an_objective_of_train(prm, tiny_folder, problems_file, tmp_path):
    words = (
        "train",
        "--objective",
        "sft",
        "--data",
        problems_file,
        "--model",
        tiny_folder,
        "--out",
        tmp_path,
    )
    _, (summary,), _ = prm(*words, "--max-steps", 3, "train.lr=0.002")
    assert (summary["examples"], summary["updates"]) == (8, 3)
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])["lr"] == 0.002


def test_text_overrides_keep_their_characters():
    words = ["scorer.separator=\n\n", "serve.step_tag=####", "train.separator= ки", "train.lora=null"]
    recipe = load_recipe(None, parse_overrides([*words, "safety.pretraining.batch_size=4"]))
    assert (recipe.scorer.separator, recipe.serve.step_tag, recipe.train.separator) == ("\n\n", "####", " ки")
    assert (recipe.train.lora, recipe.safety.pretraining.max_steps) == (None, 500)


def test_grade(prm, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text('Response;Answer\n#### 1,200;1200\n"So\n\\boxed{2}";3\nNo idea;4\n')
    _, verdicts, _ = prm("grade", "--data", path)
    assert [line["verdict"] for line in verdicts] == ["correct", "wrong", "undecided"]


def test_convert_counts_what_it_skips_and_what_trl_cannot_hold(prm, tmp_path):
    path = tmp_path / "rows.jsonl"
    rows = [{"task": "p", "steps": ["a", "b", "c"], "label": label} for label in (1, 7)]
    path.write_text("\n".join(map(json.dumps, rows)))
    words = ("convert", path, "--column", "prompt=task", "--to", "trl")
    status, _, err = prm(*words)
    assert status == 2 and "rows.jsonl, line 2: `label` is 7" in err
    _, converted, err = prm(*words, "--skip-bad-rows")
    assert converted == [{"prompt": "p", "completions": ["a", "b"], "labels": [True, False]}]
    assert "Skipped 1 bad rows" in err and "cut 1 steps" in err


def test_a_checkpoint_merges_steps_as_its_labels_did(prm, policy, problems_file, tmp_path):
    labels, model = tmp_path / "labels.jsonl", tmp_path / "prm"
    words = ("--problems", problems_file, "--policy", policy, "--out", labels, "--strategy", "positions")
    prm("label", *words, "sampling.split=lines:2")
    prm("train", "--data", labels, "--model", policy, "--out", model, "--max-steps", 1)
    trace = max(Reader(labels).traces(), key=lambda trace: len("".join(trace.steps)))
    text = "\n".join(trace.steps)
    (result,) = Scorer.load(model).score([{"prompt": trace.prompt, "response": text}])
    assert [text[start:stop] for start, stop in result.spans] == trace.steps
    assert len(trace.steps) == 2 < text.count("\n")


def test_an_override_leaves_a_yaml_alias_of_its_section_alone(tmp_path):
    (tmp_path / "r.yaml").write_text("train: &shared {lr: 0.5}\nwarm_start: *shared\n")
    recipe = load_recipe(str(tmp_path / "r.yaml"), [("train.lr", 0.25)])
    assert (recipe.train.lr, recipe.warm_start.lr) == (0.25, 0.5)


@pytest.mark.parametrize("flag", ["--data", "--model"])
def test_a_flag_that_is_given_twice_is_refused(prm, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        prm("score", "--data", "a", "--model", "a", flag, "b")
    assert f"{flag} is given twice" in capsys.readouterr().err


def test_a_pool_with_no_wrong_candidate_is_doubted(prm, make_prm, tmp_path):
    (tmp_path / "pool.json").write_text(
        json.dumps({"prompt": "1", "response": "#### 7", "answer": "7", "truth": "1"})
    )
    status, _, err = prm("eval", "--data", tmp_path / "pool.json", "--model", make_prm())
    assert status == 0 and "Not used: `truth`" in err and "Every candidate counts as right" in err
