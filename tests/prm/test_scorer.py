import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from prm import InputError, Item, PRMError, Scorer
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec, Template
from prm.model.encoder import Encoder
from prm.model.reward_model import RewardModel
from prm.records import Trace
from prm.scorers.base import ScorerConfig
from prm_recipes.tiny import tiny_tokenizer
from tests.conftest import long_rope

ITEM = {"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 9", "#### 9"]}


@pytest.fixture(scope="module")
def scorer(make_prm):
    return Scorer.load(make_prm(), precision="fp32")


@pytest.mark.parametrize("step", ["1", "so ", "so.", "so\n", "ки", "<|end|>", "a\nb", ""])
def test_each_step_has_one_read_position_and_its_text_stays_text(byte_tokenizer, step):
    encoder = Encoder(byte_tokenizer, Template())
    prompt, first, _ = encoder.encode("<|start|>", [step, "\nso"])
    assert encoder.encode("other", [step])[1] == first
    assert first[-1] == byte_tokenizer.encode("\n")[0]
    assert byte_tokenizer.decode(first) == step + "\n"
    assert not {*prompt, *first} & set(byte_tokenizer.all_special_ids)


@pytest.mark.parametrize(
    "head", [{}, *({"kind": "likelihood", "logprob": way} for way in ("sum", "mean", "log"))]
)
@pytest.mark.parametrize("cache_mb", [0, 1])
def test_scores_equal_the_formula_on_plain_transformers(make_prm, head, cache_mb):
    folder = make_prm(**head)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    weights = load_file(folder / "head.safetensors")
    ids = torch.tensor(tokenizer.encode("7 + 5 - 3\n7 + 5 = 12\n12 - 3 = 9\n#### 9\n"))
    output = model(ids[None], output_hidden_states=True)
    logprobs = output.logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    expected, lowest = [], 0
    for before, end in [(5, 11), (11, 17), (17, 20)]:
        logit = output.hidden_states[-1][0, end] @ weights["weight"] + weights["bias"]
        if head:
            total = logprobs[before:end].sum()
            own = {"sum": total, "mean": total / (end - before), "log": -(1 - total).log()}[head["logprob"]]
            logit += own + lowest
            lowest = min(lowest, own)
        expected.append(logit.sigmoid().item())
    scorer = Scorer.load(folder, precision="fp32", cache_mb=cache_mb)
    scorer.score([{**ITEM, "steps": ITEM["steps"][:1]}])
    assert scorer.score([ITEM])[0].scores == pytest.approx(expected, rel=1e-4, abs=0)


def test_one_more_step_costs_one_step_and_leaves_the_earlier_scores(scorer):
    scorer.cache.clear()
    first, second, third = (scorer.score([{**ITEM, "steps": ITEM["steps"][:n]}]) for n in (2, 3, 3))
    assert [scores.usage.computed_tokens for scores in (first, second, third)] == [18, 3, 0]
    assert len(second[0].scores) == 3
    assert second[0].scores[:2] == pytest.approx(first[0].scores, abs=1e-7)
    assert third[0] == second[0]


def test_threads_may_share_a_scorer(make_prm):
    scorer = Scorer.load(make_prm(), precision="fp32")
    scorer.cache.capacity = 40_000  # a few traces, so that they push one another out
    items = [{"prompt": str(number % 7), "steps": ["1", str(number % 11)]} for number in range(200)]
    entries = [scorer.encode(Item(**item)) for item in items]
    with ThreadPoolExecutor(4) as pool:
        rewards = list(pool.map(lambda entry: scorer.score_encoded([entry], "mean")[0][0].reward, entries))
    assert rewards == pytest.approx([result.reward for result in scorer.score(items, "mean")], abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
@pytest.mark.parametrize("kind", ["linear", "likelihood"])
def test_a_lower_precision_moves_scores_a_little(make_prm, precision, kind):
    folder = make_prm(kind=kind, logprob="mean")
    exact, rounded = (Scorer.load(folder, device="cpu", precision=name) for name in ("fp32", precision))
    scores = rounded.score([ITEM])[0].scores
    assert scores != exact.score([ITEM])[0].scores
    assert scores == pytest.approx(exact.score([ITEM])[0].scores, abs=0.02)
    assert {buffer.dtype for buffer in rounded.model.backbone.model.model.rotary_emb.buffers()} == {
        torch.float32
    }


def test_int8_scores_do_not_depend_on_neighbours(make_prm):
    scorer = Scorer.load(make_prm(), device="cpu", precision="int8", cache_mb=0)
    together = scorer.score([{"prompt": "1", "steps": ["2"] * 20}, ITEM])
    assert together[1].scores == pytest.approx(scorer.score([ITEM])[0].scores, abs=1e-4)


def test_only_a_trace_past_the_rotary_limit_is_padded(small_model):
    tokenizer = tiny_tokenizer()
    model = RewardModel(small_model("phi3", vocab_size=len(tokenizer), **long_rope(24)), HeadConfig())
    scorer = Scorer(Checkpoint(model, tokenizer, ModelSpec()), "test", ScorerConfig())
    usage = scorer.score([ITEM, {**ITEM, "steps": ITEM["steps"] * 2}, ITEM]).usage
    assert (usage.tokens, usage.computed_tokens) == (21 + 36 + 21, 21 + 36)


@pytest.mark.parametrize(
    ("name", "function"), [("min", min), ("product", math.prod), ("mean", fmean), ("last", lambda s: s[-1])]
)
def test_aggregates(scorer, name, function):
    (result,) = scorer.score([ITEM], name)
    assert result.reward == pytest.approx(function(result.scores))
    assert result.first_error == next((i for i, score in enumerate(result.scores) if score < 0.5), None)


def test_scores_do_not_depend_on_neighbours_or_later_steps(scorer):
    longer = {**ITEM, "steps": ITEM["steps"] * 10}
    scorer.cache.clear()
    together = scorer.score([longer, {"prompt": "1", "steps": ["2"]}, ITEM])
    scorer.cache.clear()
    alone = scorer.score([ITEM])[0].scores
    assert together[2].scores == pytest.approx(alone, abs=1e-5)
    assert together[0].scores[:3] == pytest.approx(alone, abs=1e-5)
    assert (together.usage.tokens, together.usage.computed_tokens) == (156 + 4 + 21, 156 + 4)


def test_a_response_is_split_and_a_lone_message_reads_as_its_text(scorer):
    prompt = [{"role": "user", "content": ITEM["prompt"]}]
    (result,) = scorer.score([{"prompt": prompt, "response": "7+5=12\n\n12 - 3 = 9\n\n#### 9\n"}])
    assert result.spans == [(0, 6), (8, 18), (20, 26)]
    assert result.scores == scorer.score([ITEM])[0].scores


def test_an_item_that_cannot_be_scored_fails_alone(scorer):
    bad = [{"steps": []}, {"response": " \n"}, {"steps": ["1"] * 200}, {"steps": ["\ud800"]}]
    scores = scorer.score([*({"prompt": "1", **item} for item in bad), ITEM])
    codes = [result.error.code for result in scores.results[:4]]
    assert codes == ["no_steps", "no_steps", "too_long", "invalid_text"]
    assert len(scores[4].scores) == 3
    with pytest.raises(PRMError, match="Item 0"):
        scores.require()


def test_bad_arguments_are_named(scorer):
    with pytest.raises(InputError, match="Item 1: give either"):
        scorer.score([ITEM, {"prompt": "1"}])
    with pytest.raises(InputError, match="aggregate"):
        scorer.score([ITEM], "max")
    with pytest.raises(InputError, match=r"precision: .*cache_mb: .*cache: unknown key"):
        Scorer.load("unread", precision="int4", cache_mb=-1, cache=1)


def test_broken_weights_give_no_score(make_prm):
    folder = make_prm()
    save_file({"weight": torch.full((32,), math.nan), "bias": torch.zeros(1)}, folder / "head.safetensors")
    with pytest.raises(InputError, match="not all finite"):
        Scorer.load(folder)
    scorer = Scorer.load(make_prm())
    scorer.model.head.weight.data.fill_(math.nan)
    assert scorer.score([ITEM])[0].error.code == "not_finite"


def test_the_version_follows_content(make_prm, scorer, tmp_path):
    assert Scorer.load(shutil.copytree(make_prm(), tmp_path / "copy")).model_version == scorer.model_version
    assert Scorer.load(make_prm(seed=1)).model_version != scorer.model_version


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("head.safetensors", None, "head or adapter"),
        ("head.safetensors", "junk", "head or adapter"),
        ("model.safetensors", "junk", "Cannot load"),
        ("tokenizer.json", None, "Cannot load"),
        ("prm.json", None, "no prm.json"),
        ("prm.json", "[]", "not a JSON object"),
        ("prm.json", json.dumps({"format_version": 99, "new": 1}), "newer format_version"),
        ("prm.json", json.dumps({"format_version": 1, "adapter": True}), "adapter_config.json is missing"),
    ],
)
def test_a_damaged_checkpoint_is_a_load_error(make_prm, name, content, cause):
    folder = make_prm()
    (folder / name).unlink()
    if content:
        (folder / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        Scorer.load(folder)


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_an_overflow_fails_only_its_own_trace(make_prm, cache_mb):
    scorer = Scorer.load(make_prm(), cache_mb=cache_mb)
    good, bad = ({"prompt": "1 + 1", "steps": [step]} for step in ("2", "9"))
    expected = scorer.score([good])[0].scores
    with torch.no_grad():
        embedding = scorer.model.backbone.model.get_input_embeddings()
        embedding.weight[scorer.encoder.tokenizer.encode("9")[0]] = torch.inf
    results = scorer.score([good, bad])
    assert results[0].scores == pytest.approx(expected, abs=1e-5) and results[1].error.code == "not_finite"
    scorer.forget()
    assert scorer.score([bad])[0].error.code == "not_finite" and scorer.cache.size == 0
    assert scorer.score([good])[0].scores == pytest.approx(expected, abs=1e-5)


def test_a_record_of_too_many_steps_is_named():
    with pytest.raises(InputError, match="'long' has 9000 steps"):
        Item.of(Trace(prompt="long", steps=["1"] * 9000))
