"""Implicit PRMs, against log-probabilities that transformers gives for the text that a policy would write."""

import json
import math
import random

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import prm
from prm import InputError, Scorer
from prm.model.config import ImportConfig
from prm.model.conventions import as_sampled
from prm.model.encoder import Encoder
from prm.model.export import export
from prm.model.folders import read_spec
from prm.tasks import arithmetic
from prm_train import train_prm
from prm_train.models.implicit import Lowest, calibrate
from prm_train.objectives.implicit import trace_pairs
from prm_train.objectives.steps import StepExample
from prm_train.selfplay.setup import LocalService
from tests.prm.test_public import CHATML, QUESTION, STEPS, qwen_tokenizer
from tests.train.runs import metrics, weights

PROBLEMS = arithmetic.generate(8, 0)
LONG = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 9", "#### 9"], "finished": True}


@pytest.fixture(scope="module")
def outcomes(policy):
    """Rows as a user has them: a response, and whether it is right."""
    traces, summary = prm.label(PROBLEMS, policy=policy, strategy="outcome", samples=48, max_new_tokens=48)
    assert summary.rollout_tokens == 0 and all(set(one.labels[:-1]) <= {None} for one in traces)
    return [{"prompt": one.prompt, "response": one.text, "correct": one.correct} for one in traces]


def implicit(data, model, out, reference=None, **settings):
    settings = {"lr": 1e-3, "max_steps": 4, "validation": 0} | settings
    return train_prm(
        data, model=model, out=out, head={"kind": "implicit", "reference": reference}, **settings
    )


@torch.no_grad()
def token_logprobs(model, ids):
    ids = torch.tensor(ids)
    return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]


def logprob(folder, prompt, response, end=True):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    start, own = tokenizer.encode(f"{prompt}\n"), tokenizer.encode(response + "<eos>" * end)
    return token_logprobs(model, start + own)[len(start) - 1 :].sum().item()


@pytest.mark.parametrize("loss", ["outcome", "dpo"])
def test_the_loss_is_the_paper_s(policy, tmp_path, loss, monkeypatch):
    monkeypatch.setattr("prm_train.data.steps.StepEncoder._tricks", lambda *_: ())
    right, wrong = "\n".join(LONG["steps"]), "7 + 5 = 11\n#### 8"
    rows = [{"prompt": LONG["prompt"], "response": text, "correct": text == right} for text in (right, wrong)]
    for steps in (1, 2):
        implicit(
            rows, policy, tmp_path / str(steps), loss=loss, beta=0.5, max_steps=steps, schedule="constant"
        )
    a, b = (
        torch.tensor(0.5 * (logprob(tmp_path / "1", LONG["prompt"], t) - logprob(policy, LONG["prompt"], t)))
        for t in (right, wrong)
    )
    expected = -float(F.logsigmoid(a - b) if loss == "dpo" else (F.logsigmoid(a) + F.logsigmoid(-b)) / 2)
    assert [row["loss"] for row in metrics(tmp_path / "2")] == pytest.approx(
        [math.log(2), expected], abs=1e-4
    )
    assert expected < 0.6


@pytest.mark.parametrize("reference", [True, False])
def test_scores_are_log_probabilities(policy, outcomes, tmp_path, reference):
    summary = implicit(outcomes, policy, tmp_path, reference, beta=0.5)
    assert summary.reference == reference == (tmp_path / "reference").exists()
    texts = [("\n".join(LONG["steps"][:n]), n > 3) for n in (1, 2, 3, 4)]
    own, first = (
        torch.tensor([logprob(f, LONG["prompt"], *one) for one in texts]) for f in (tmp_path, policy)
    )
    values = own - first if reference else own.diff(prepend=torch.zeros(1)).cummin(0).values
    for scorer in (Scorer.load(tmp_path), Scorer.load(tmp_path, cache_mb=0).twin()):
        scorer.score([{"prompt": LONG["prompt"], "steps": LONG["steps"][:1]}])
        (result,) = scorer.score([LONG])
        assert [*result.scores, result.end] == pytest.approx((0.5 * values).sigmoid().tolist(), abs=1e-4)


def test_with_lora_the_reference_is_the_model_without_its_adapter(policy, outcomes, tmp_path):
    from peft import PeftModel

    implicit(outcomes, policy, tmp_path, True, lora={"rank": 4}, beta=1)
    scorer, base = Scorer.load(tmp_path), AutoModelForCausalLM.from_pretrained(policy)
    assert not (tmp_path / "reference").exists() and scorer.model.reference is None
    prompt, *rest = scorer.encoder.encode(LONG["prompt"], LONG["steps"], finished=True)
    ids = [token for segment in (prompt, *rest) for token in segment]
    before = token_logprobs(base, ids)
    ratio = (token_logprobs(PeftModel.from_pretrained(base, tmp_path / "adapter"), ids) - before)[
        len(prompt) - 1 :
    ]
    assert ratio.sum().abs() > 0.05
    for _ in range(2):  # the second comes from the caches
        assert scorer.score([LONG])[0].end == pytest.approx(ratio.sum().sigmoid().item(), abs=1e-4)


def test_the_reference_is_part_of_the_checkpoint(policy, outcomes, tmp_path):
    first = implicit(outcomes, policy, tmp_path / "first", True)
    later = train_prm(outcomes, model=first, out=tmp_path / "later", max_steps=2, validation=0)
    assert later.reference and metrics(later.path)[0]["loss"] != pytest.approx(math.log(2), abs=1e-3)
    torch.testing.assert_close(weights(later.path / "reference"), weights(policy), atol=0, rtol=0)
    version = Scorer.load(later).model_version
    (later.path / "reference/model.safetensors").write_bytes((first.path / "model.safetensors").read_bytes())
    assert Scorer.load(later).model_version != version
    (later.path / "reference/model.safetensors").unlink()
    with pytest.raises(InputError, match="reference"):
        Scorer.load(later)


def test_with_too_few_held_out_outcomes_a_prm_keeps_its_calibration(policy, outcomes, tmp_path):
    first = implicit(outcomes, policy, tmp_path / "first", False, validation=0.3, max_steps=1)
    later = train_prm(outcomes[::8], model=first, out=tmp_path / "later", lr=1e-12, max_steps=1, validation=0)
    assert (later.reference, later.threshold) == (False, first.threshold) and first.threshold != 0.5
    before, after = (Scorer.load(one).score([LONG])[0].scores for one in (first, later))
    assert after == pytest.approx(before, abs=1e-5)


def test_it_finds_errors_without_a_step_label(policy, outcomes, tmp_path):
    summary = implicit(outcomes, policy, tmp_path, max_steps=100, validation=0.3, keep="last")
    assert set(summary.outcome_auroc) == {"with_reference", "without_reference"}
    spec = read_spec(tmp_path)
    assert (spec.head.reference, spec.threshold) == (summary.reference, summary.threshold)
    rows = [(one["prompt"], one["response"].split("\n")) for one in outcomes]
    traces = [
        {"prompt": prompt, "steps": steps, "label": -1 if error is None else error}
        for prompt, steps in rows
        for error in [arithmetic.first_error(prompt, steps)]
    ]
    assert prm.evaluate(tmp_path, traces).in_training.first_error.auroc > 0.9


def test_it_is_searched_with_and_swapped_in(policy, outcomes, tmp_path):
    first, second = (implicit(outcomes, policy, tmp_path / str(way), way) for way in (True, False))
    found, _ = prm.search(PROBLEMS[:2], policy=policy, model=first, method="beam", n=4, max_new_tokens=48)
    assert all(0 < len(one.scores) == len(one.steps) for one in found)
    with LocalService(first.path, tmp_path) as service:
        version = service.swap(second.path.name)
        assert service.score([LONG], "min", version)[0] == Scorer.load(second).score([LONG])[0]


def test_calibration_recovers_a_known_chance_and_never_turns_scores_round():
    values = torch.randn(20_000, dtype=torch.float64, generator=(seeded := torch.Generator().manual_seed(0)))
    correct = torch.bernoulli((2 * values + 1).sigmoid(), generator=seeded)
    found = calibrate(False, Lowest(values, values), correct)
    assert (found.weight, found.bias) == pytest.approx((2, 1), abs=0.08)
    assert found.threshold == pytest.approx(correct.mean().item(), abs=0.1)
    backwards = calibrate(True, Lowest(-values, -values), correct)
    assert backwards.weight > 0 and backwards.loss > found.loss and backwards.auroc < 0.5
    assert calibrate(True, Lowest(values[:12], values[:12]), correct[:12]) is None


def test_pairs_grow_with_the_traces_and_not_with_their_square():
    examples = [StepExample([(0,), (n,)], [None], correct=n < 30) for n in [*range(100), *range(100)]]
    pairs = [one.traces for one in trace_pairs(examples)]
    assert len(pairs) == 70 and all(a[1][0] < 30 <= b[1][0] for a, b in pairs)
    assert len({trace[1] for pair in pairs for trace in pair}) == 100
    assert not list(trace_pairs(examples[:30]))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"loss": "soft"}, "loss=soft has no effect"),
        ({"head_only": True}, "head_only has no effect"),
        ({"head": "linear", "loss": "dpo"}, "loss=dpo has no effect"),
        ({"head": "linear", "beta": 0.1}, "beta has no effect"),
        ({"loss": "dpo"}, "no problem has both"),
    ],
    ids=str,
)
def test_settings_that_do_not_suit_are_refused(tiny_folder, tmp_path, settings, cause):
    rows = [{"prompt": str(n), "response": "1\n#### 1", "correct": n < 2} for n in range(4)]
    with pytest.raises(InputError, match=cause):
        train_prm(rows, model=tiny_folder, out=tmp_path, **{"head": "implicit"} | settings)


def test_only_eurus_is_given_a_reference(tiny_folder, outcomes):
    with pytest.raises(InputError, match="is for EurusPRM"):
        train_prm(outcomes, model=tiny_folder, head="implicit", reference=str(tiny_folder), dry_run=True)


def test_a_dry_run_counts_the_reference(policy, outcomes):
    full, lora = (implicit(outcomes, policy, None, dry_run=True, lora=one) for one in (None, {"rank": 1}))
    assert 0.5 < full["beta"] == lora["beta"] <= 1
    assert full.trained_parameters == full.parameters - 2


def chat_tokenizer():
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = CHATML + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    tokenizer.eos_token = "<|im_end|>"
    return tokenizer


@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_the_ids_are_those_of_the_running_text(separator):
    """Here a full stop and a line break are one token, as in Qwen's and Llama's tokenisers."""
    tokenizer, rng = chat_tokenizer(), random.Random(0)
    assert len(tokenizer.encode(".\n\n")) == 1
    encoder = Encoder(tokenizer, as_sampled(tokenizer, separator))
    words = ["She", " has", " 12", ".", ".)", "9", " \\boxed{9}", "π", "。", "?"]
    for _ in range(200):
        steps = ["So" + "".join(rng.choices(words, k=rng.randint(0, 4))) for _ in range(rng.randint(1, 4))]
        chat = [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": separator.join(steps)},
        ]
        segments = encoder.encode(QUESTION, steps, finished=True)
        assert [token for one in segments for token in one] == tokenizer.apply_chat_template(chat)[
            "input_ids"
        ][:-1]
        assert encoder.encode(QUESTION, steps[:1]) == segments[:2]
    odd = encoder.encode("", ["", ".", "<|im_end|>", ""], finished=True)
    assert all(odd) and [tokenizer.eos_token_id in one for one in odd[1:]] == [False] * 4 + [True]


def test_paragraphs_are_parted_as_in_the_data(small_model, tmp_path):
    for part in (tokenizer := chat_tokenizer(), small_model("qwen2", vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "base")
    rows = [{"prompt": QUESTION, "response": "\n\n".join(STEPS[:n]), "correct": n == 3} for n in (2, 3)]
    template = read_spec(implicit(rows, tmp_path / "base", tmp_path / "out").path).template
    assert (template.later_step_start, template.end) == ("\n\n", "<|im_end|>")
    assert template.prompt_end.endswith("<|im_start|>assistant\n")


def test_eurus(small_model, tmp_path, monkeypatch):
    """Its authors sum the log-ratios of the whole chat, from the reply's first token, times 0.001."""
    tokenizer, folder = chat_tokenizer(), tmp_path / "EurusPRM-Stage2"
    models = [small_model("qwen2", vocab_size=len(tokenizer), initializer_range=r).cpu() for r in (0.5, 0.2)]
    for model, path in zip(models, (folder, tmp_path / "instruct"), strict=True):
        for part in (model, tokenizer):
            part.save_pretrained(path)
    reply = "\n\n".join(f"Step {number}: {step}" for number, step in enumerate(STEPS, 1))
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": reply}]
    ids = tokenizer.apply_chat_template(chat)["input_ids"][:-1]
    start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
    ratios = (token_logprobs(models[0], ids) - token_logprobs(models[1], ids))[start - 1 :]
    expected = (0.001 * ratios.cumsum(0)).sigmoid()
    scorer = Scorer.load(folder, reference=str(tmp_path / "instruct"), device="cpu")
    (result,) = scorer.score([{"prompt": QUESTION, "steps": STEPS, "finished": True}])
    assert result.end == pytest.approx(expected[-1].item(), abs=1e-6) and abs(result.end - 0.5) > 0.005
    first = len(tokenizer.encode(f"Step 1: {STEPS[0]}".removesuffix(".")))
    assert result.scores[0] == pytest.approx(expected[first - 1].item(), abs=1e-6)

    rows = [{"prompt": QUESTION, "steps": STEPS[:n], "correct": n == 3} for n in (2, 3)]
    settings = {"reference": str(tmp_path / "instruct"), "lora": {"rank": 2}, "lr": 1e-12}
    later = Scorer.load(train_prm(rows, model=folder, out=tmp_path / "later", **settings), device="cpu")
    assert later.score([{"prompt": QUESTION, "steps": STEPS}])[0].scores == pytest.approx(result.scores)
    assert str(tmp_path / "instruct") not in (tmp_path / "later/training.json").read_text()
    told = [{"role": "system", "content": "Be brief."}, chat[0]]
    assert scorer.score([{"prompt": told, "steps": STEPS}])[0].scores == pytest.approx(result.scores)
    with pytest.raises(InputError, match="has the implicit head"):
        export(folder, tmp_path / "plain", ImportConfig(), "auto")

    (tmp_path / "instruct/config.json").write_text(json.dumps({}))
    with pytest.raises(InputError, match="EurusPRM's reference"):
        Scorer.load(folder, reference=str(tmp_path / "instruct"))
