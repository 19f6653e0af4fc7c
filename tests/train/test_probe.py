import json

import pytest
import torch

import prm
from prm import InputError, PRMError
from prm.io.files import write_records
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec
from prm.model.heads.probe import described
from prm.model.reward_model import RewardModel
from prm.model.seen import read_seen
from prm.tasks import arithmetic
from prm.text.messages import problem_key
from prm_cli.main import main
from prm_kernels import TreePlan
from prm_train import self_play, train_prm
from prm_train.probing import run, states
from prm_train.probing.regression import Rows, applied, fit


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt2", "bloom"])
def test_scores_are_those_of_a_plain_forward_pass(family, small_model, byte_tokenizer, tmp_path):
    """Our own layers, transformers' layers over the cache, and padded batches. One step has several pages."""
    model = small_model(family, vocab_size=len(byte_tokenizer), num_hidden_layers=3).cpu()
    spec = ModelSpec(head=HeadConfig(kind="probe", layer=2), template={"end": "<|end|>"})
    checkpoint = Checkpoint(RewardModel(model, spec.head), byte_tokenizer, spec)
    steps, ends = torch.randn(2, 35) * 0.3
    checkpoint.model.probe.fitted(steps, ends)
    checkpoint.save(tmp_path)
    scorer = prm.Scorer.load(tmp_path, device="cpu")
    texts = ["so 12 + 7 = 29", "no digits", "word 3 " * 20]
    scorer.score([{"prompt": "p", "steps": texts[:1]}])
    (result,) = scorer.score([{"prompt": "p", "steps": texts, "finished": True}])

    checkpoint.model.backbone.release()
    segments = [*scorer.encoder.encode("p", texts), scorer.encoder.end]
    ids, digits = (
        [token for one in segments for token in one],
        byte_tokenizer.convert_tokens_to_ids(list("0123456789")),
    )
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_hidden_states=True)
    logits, hidden, start, wanted = output.logits[0], output.hidden_states[2][0], len(segments[0]), []
    for segment in segments[1:]:
        places, start = range(start, start + len(segment)), start + len(segment)
        numbers = {
            t: -logits[t - 1, digits].log_softmax(0)[digits.index(ids[t])] for t in places if ids[t] in digits
        }
        words = {t: -logits[t - 1].log_softmax(0)[ids[t]] for t in places if t not in numbers}
        weights = torch.tensor([numbers[t] if t in numbers else 0.1 * words[t] for t in places]) + 1e-3
        mean = weights @ torch.nn.functional.rms_norm(hidden[list(places)], (32,)) / weights.sum()
        total = float(sum((words if segment is segments[-1] else numbers).values()))
        features = torch.cat([mean, torch.tensor([total, total / (len(numbers) + 1)]).log1p()])
        wanted.append(float(applied(ends if segment is segments[-1] else steps, features).sigmoid()))
    assert [*result.scores, result.end] == pytest.approx(wanted, abs=1e-4)
    assert checkpoint.model(TreePlan([segments]))[0].scores.tolist() == pytest.approx(wanted, abs=1e-4)


def test_the_regression_finds_known_weights():
    torch.manual_seed(0)
    features, true = (
        torch.randn(20_000, 4) * torch.tensor([1, 9, 0.1, 1]) + 3,
        torch.tensor([1, -0.1, 5, 0, -17.0]),
    )
    targets = applied(true, features).sigmoid()
    found = fit(Rows(features, targets, torch.ones(20_000), torch.zeros(20_000)), 1e-6)
    assert (applied(found, features).sigmoid() - targets).abs().max() < 0.02


@pytest.fixture(scope="module")
def probe(policy, toy_traces, tmp_path_factory):
    return train_prm(toy_traces, model=policy, out=tmp_path_factory.mktemp("probe"), head="probe")


def test_it_picks_a_layer_and_learns_steps_and_ends(probe, policy, toy_traces):
    assert (
        probe.layer == min(probe.loss_by_layer, key=probe.loss_by_layer.get) and len(probe.loss_by_layer) == 2
    )
    assert probe.validation.f1 > 0.9 and not (probe.path / "state").exists()
    assert (probe.path / "model.safetensors").read_bytes() == (policy / "model.safetensors").read_bytes()
    found = prm.evaluate(probe, toy_traces, gaming=True)
    assert found.in_training.first_error.f1 > 0.9 and found.gaming.tricks["stop_early"].pays < 0.1


def test_a_stopped_reading_goes_on(probe, policy, toy_traces, tmp_path, monkeypatch):
    parts, real = [], states.StateStore.add

    def add(self, keys, sums):
        parts.append(len(keys))
        if len(parts) == 3:
            raise PRMError("The disk has gone.")
        real(self, keys, sums)

    monkeypatch.setattr(states.StateStore, "add", add)
    given = {"model": policy, "out": tmp_path, "head": "probe", "micro_batch_tokens": 500}
    with pytest.raises(PRMError, match="has gone"):
        train_prm(toy_traces, **given)
    with pytest.raises(InputError, match="another training"):
        train_prm(toy_traces[2:], **given)
    resumed = train_prm(toy_traces, **given)
    assert resumed.computed_tokens < 1.1 * probe.computed_tokens and resumed.layer == probe.layer
    assert resumed.validation_loss == pytest.approx(probe.validation_loss, abs=0.01)
    assert train_prm(toy_traces, **given) == resumed


def test_kept_states_serve_another_training(policy, toy_traces, tmp_path, monkeypatch):
    given = {"model": policy, "states": tmp_path / "states"}
    train_prm(toy_traces, out=tmp_path / "a", head="probe", **given)
    monkeypatch.setattr(run, "read_states", None)
    assert train_prm(toy_traces, out=tmp_path / "b", head={"kind": "probe", "layer": 1}, **given).layer == 1


def test_files_share_a_budget_and_a_test_set_is_left_out(policy, toy_traces, tmp_path):
    files = [tmp_path / f"{name}.jsonl" for name in ("a", "b", "test")]
    for path, part in zip(files, (toy_traces[:60], toy_traces[60:], toy_traces[:20]), strict=True):
        write_records(path, part)
    given = {"model": policy, "head": "probe", "exclude": files[2], "budget": 1500}
    plan = train_prm(files[:2], dry_run=True, **given)
    trained = train_prm(files[:2], out=tmp_path / "out", **given)
    assert 1500 <= plan.tokens_to_read < 1700 and trained.traces == plan.traces < 100
    seen = [
        sum(problem_key(one.prompt) in read_seen(trained.path) for one in toy_traces[a:b])
        for a, b in ((0, 20), (20, 60), (60, 120))
    ]
    assert seen[0] == 0 and min(seen[1:]) > 0.3 * trained.traces


def test_a_probe_of_a_probe_keeps_its_layer(probe, toy_traces, tmp_path):
    assert train_prm(toy_traces[:40], model=probe, out=tmp_path).layer == probe.layer


def test_a_probe_that_sees_no_ending_does_not_judge_one(probe, toy_traces, tmp_path):
    prefixes = [
        {"prompt": one.prompt, "completions": one.steps[:2], "labels": one.labels[:2]} for one in toy_traces
    ]
    assert not prm.Scorer.load(train_prm(prefixes, model=probe, out=tmp_path)).info().judges_end


def test_another_layer_is_another_training(probe, policy, toy_traces):
    with pytest.raises(InputError, match="layers was"):
        train_prm(toy_traces, model=policy, out=probe.path, head={"kind": "probe", "layer": 1})


def test_self_play_tests_a_retrained_probe_on_other_problems(probe, policy, tmp_path):
    label = {"problems": 6, "held_out": 3, "samples": 8, "rollouts": 2}
    settings = {"rounds": 1, "updates": 1, "label": label, "max_new_tokens": 48}
    played = self_play(arithmetic.generate(8, 0), policy=policy, model=probe, out=tmp_path, **settings)
    (first,) = played["rounds"]
    assert first["retraining"]["traces"] < first["labels"]["traces"]
    (tmp_path / "prm-1" / "README.md").write_text("Mine.")
    assert (
        self_play(arithmetic.generate(8, 0), policy=policy, model=probe, out=tmp_path, **settings) == played
    )


def test_no_feature_counts_words():
    sums = torch.rand(3, 9)
    sums[:, 4] = 0
    wordier = sums.clone()
    wordier[:, 3] *= 10
    assert described(sums).equal(described(wordier))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.head.kind=probe", "train.lr=1"], "train.lr has no effect on a probe"),
        (["train.head.kind=probe", "train.head.layer=3"], "has 2 layers"),
        (["train.head.kind=probe", "train.loss=pairwise"], "has no effect"),
        (["train.head.layer=1"], "has no effect"),
        (["train.budget=9"], "has no effect"),
        (["--precision=int8"], "has no effect"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(
    words, message, tiny_folder, toy_traces, tmp_path, capsys
):
    write_records(data := tmp_path / "data.jsonl", toy_traces)
    assert (
        main(["train", f"--data={data}", f"--model={tiny_folder}", f"--out={tmp_path / 'out'}", *words]) == 2
    )
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_shipped_recipe_on_its_real_files(shared_data, small_model, byte_tokenizer, tmp_path, capsys):
    for part in (small_model(vocab_size=len(byte_tokenizer)), byte_tokenizer):
        part.save_pretrained(tmp_path / "model")
    words = [
        f"--data={shared_data}/mr_gsm8k/processed_test.json",
        f"--data={shared_data}/prm800k/phase1_test.jsonl",
        f"train.exclude={shared_data}/processbench/gsm8k.json",
        f"train.carry_to={shared_data}/bon_qwen_math/math_cot_100.jsonl",
        *("train.budget=30000", "train.max_tokens=900", "--precision=auto"),
    ]
    assert (
        main(
            [
                "train",
                "--config=processbench",
                f"--model={tmp_path / 'model'}",
                f"--out={tmp_path / 'out'}",
                "--json",
                *words,
            ]
        )
        == 0
    )
    assert json.loads(capsys.readouterr().out)["labelled_by"]["PRM800K"] > 0
    spec = prm.Scorer.load(tmp_path / "out").spec
    assert (spec.template.prompt_start, spec.template.prompt_end, spec.split) == (
        "<|start|>user\n",
        "<|end|><|start|>",
        "paragraphs",
    )
    test = json.loads((shared_data / "processbench/gsm8k.json").read_text())
    assert not {problem_key(row["problem"]) for row in test} & read_seen(tmp_path / "out")
