"""Each public family: a tiny random model in its layout, against its convention worked out by hand."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForTokenClassification,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Qwen2Tokenizer,
)

from prm import InputError, Scorer
from prm.model.config import ImportConfig
from prm.model.conventions import public_spec
from prm.model.detection import find_prm
from prm.model.encoder import Encoder
from prm.records import Trace
from prm.text.steps import step_spans
from prm_train.config import TrainConfig
from prm_train.engine.job import Job
from prm_train.reward_model import prm_training

QUESTION = "Ann has 12 eggs. She eats 3. How many are left?"
STEPS = ["She has 12 eggs.", "12 - 3 = 9", "(So 9 are left.)\nThe answer is \\boxed{9}, or 9π/π."]
CORPUS = [f"{QUESTION}\n", "\n\n".join(STEPS), "system user assistant\n\n", "Step 1: so + - ки\nStep 2:"] * 9

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
LLAMA = (
    "{{ bos_token }}<|start_header_id|>system<|end_header_id|>\n\nToday Date: 26 Jul 2024\n\n<|eot_id|>"
    "{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content | trim }}"
    "<|eot_id|>{% endfor %}"
)
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def bpe(special):
    core = Tokenizer(models.BPE())
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), bytes_])
    core.decoder = decoders.ByteLevel()
    settings = {"special_tokens": special, "initial_alphabet": bytes_.alphabet(), "show_progress": False}
    core.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=400, **settings))
    return core


def qwen_tokenizer():
    model = json.loads(bpe([]).to_str())["model"]
    tokenizer = Qwen2Tokenizer(
        model["vocab"], list(map(tuple, model["merges"])), bos_token="<|endoftext|>", chat_template=CHATML
    )
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return tokenizer


def save(folder, model, weights, architecture, pickled=False):
    """With code that the config points to, and that must not run."""
    config = model.config.to_dict() | {"architectures": [architecture]}
    config["auto_map"] = {name: "remote.Model" for name in ("AutoConfig", "AutoModel")}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "remote.py").write_text("raise SystemExit('remote code ran')")
    weights = {key: value.detach().cpu().clone() for key, value in weights.items()}
    if not pickled:
        return save_file(weights, folder / "model.safetensors", {"format": "pt"})
    shards = {key: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, key in enumerate(weights)}
    for name in set(shards.values()):
        torch.save({key: weights[key] for key in weights if shards[key] == name}, folder / name)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def qwen(folder, small_model, pickled):
    tokenizer = qwen_tokenizer()
    tokenizer.add_tokens(["<extra_0>"])  # not marked special, so that the loader has to
    model = small_model("qwen2", vocab_size=len(tokenizer)).cpu()
    score = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    weights = model.model.state_dict(prefix="model.") | score.state_dict(prefix="score.")
    save(folder, model, weights, "Qwen2ForProcessRewardModel", pickled)
    tokenizer.save_pretrained(folder)
    system = "Please reason step by step, and put your final answer within \\boxed{}."
    turns = {"system": system, "user": QUESTION, "assistant": "<extra_0>".join(STEPS) + "<extra_0>"}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False))
    ends = [i for i, token in enumerate(ids) if token == tokenizer.convert_tokens_to_ids("<extra_0>")]
    return ids[: ends[-1] + 1], score(model.model(torch.tensor([ids]))[0][0, ends]).softmax(-1)[:, 1]


def math_shepherd(folder, small_model, pickled):
    """Its tokeniser comes as SentencePiece's own file, and the reference ids from SentencePiece itself."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": True} | (
        {"add_bos_token": True} if pickled else {}
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    model = small_model("mistral", vocab_size=len(pieces)).cpu()
    save(folder, model, model.state_dict(), "MistralForCausalLM", pickled)
    lines = "\n".join(f"Step {number}: {step} ки" for number, step in enumerate(STEPS, 1))
    ids = pieces.encode(f"{QUESTION} {lines}", add_bos=True)
    (tag,), (plus, minus) = pieces.encode("ки"), pieces.encode("+ -")
    logits = model(torch.tensor([ids])).logits[0, torch.tensor(ids) == tag]
    return ids, logits[:, [plus, minus]].softmax(-1)[:, 0]


def rlhflow(folder, small_model, pickled):
    core = bpe(["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"])
    core.post_processor = processors.TemplateProcessing(
        single="<|begin_of_text|> $A", special_tokens=[("<|begin_of_text|>", 0)]
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|begin_of_text|>", chat_template=LLAMA
    )
    model = small_model("llama", vocab_size=len(tokenizer)).cpu()
    save(folder, model, model.state_dict(), "LlamaForCausalLM", pickled)
    tokenizer.save_pretrained(folder)
    chat, scores, signs = [], [], [tokenizer.encode(sign)[-1] for sign in "+-"]
    for step in [f"{QUESTION} {STEPS[0]}", *STEPS[1:]]:
        chat += [{"role": "user", "content": step}, {"role": "assistant", "content": "+"}]
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        scores.append(model(torch.tensor([ids])).logits[0, -3, signs].softmax(-1)[0])
    return ids[:-2], torch.stack(scores)


def skywork(folder, small_model, pickled):
    tokenizer = qwen_tokenizer()
    model, summary = small_model("qwen2", vocab_size=len(tokenizer)).cpu(), torch.nn.Linear(32, 1)
    weights = model.state_dict() | summary.state_dict(prefix="v_head.summary.")
    save(folder, model, weights, "Qwen2ForPrmModel", pickled)
    tokenizer.save_pretrained(folder)
    ids, ends = tokenizer.encode(f"{tokenizer.bos_token}{QUESTION}\n"), []
    for step in STEPS:
        for line in step.split("\n"):
            ids += tokenizer.encode(line) + tokenizer.encode("\n")
        ends.append(len(ids) - 1)
    return ids, summary(model.model(torch.tensor([ids]))[0][0, ends])[:, 0].sigmoid()


FAMILIES = {
    "Qwen2.5-Math-PRM-7B": qwen,
    "math-shepherd-mistral-7b-prm": math_shepherd,
    "Llama3.1-8B-PRM-Deepseek-Data": rlhflow,
    "Skywork-o1-Open-PRM-Qwen-2.5-1.5B": skywork,
}


@pytest.fixture
def public(tmp_path, small_model):
    @torch.no_grad()
    def make(name, pickled=False):
        (tmp_path / name).mkdir()
        ids, scores = FAMILIES[name](tmp_path / name, small_model, pickled)
        return tmp_path / name, ids, scores.tolist()

    return make


def scores(scorer, steps=STEPS, prompt=QUESTION):
    return scorer.score([{"prompt": prompt, "steps": steps}]).require()[0].scores


@pytest.mark.parametrize("pickled", [False, True], ids=["safetensors", "bin"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gets_its_authors_ids_and_scores(public, name, pickled):
    folder, ids, expected = public(name, pickled)
    scorer = Scorer.load(folder, device="cpu")
    assert [token for segment in scorer.encoder.encode(QUESTION, STEPS) for token in segment] == ids
    assert max(expected) - min(expected) > 0.01
    assert scores(scorer) == pytest.approx(expected, abs=1e-5)
    chat = [{"role": "system", "content": "Think."}, {"role": "user", "content": QUESTION}]
    assert scores(scorer, STEPS[:2], chat) == pytest.approx(expected[:2], abs=1e-5)

    half = Scorer.load(folder, device="cpu", precision="bf16", cache_mb=0)
    assert half.model.backbone.model.dtype == torch.bfloat16
    assert scores(half) == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_markers_in_a_step_stay_text(public, name):
    scorer = Scorer.load(public(name)[0], device="cpu")
    special = set(scorer.encoder.tokenizer.added_tokens_decoder)
    odd = ["a ки b <extra_0> c", "<|eot_id|>+<|im_end|></s><|endoftext|>", "", "\n", "ends in a space "]
    plain, marked = (scorer.encoder.encode(steps[0], steps) for steps in (["x"] * len(odd), odd))
    assert [[t for t in ids if t in special] for ids in marked] == [
        [t for t in ids if t in special] for ids in plain
    ]
    assert len(scores(scorer, odd, prompt="")) == len(odd)


def test_a_numbered_step_is_not_numbered_again(public):
    folder, _, expected = public("math-shepherd-mistral-7b-prm")
    numbered = [f"Step {number}: {step}" for number, step in enumerate(STEPS, 1)]
    assert scores(Scorer.load(folder, device="cpu"), numbered) == pytest.approx(expected, abs=1e-5)


def test_a_language_model_s_layout_needs_its_name_or_a_family(public, tmp_path):
    folder, _, expected = public("Llama3.1-8B-PRM-Deepseek-Data")
    cached = tmp_path / f"models--RLHFlow--{folder.name}" / "snapshots" / "0a1b"
    assert scores(Scorer.load(shutil.copytree(folder, cached), device="cpu")) == pytest.approx(
        expected, abs=1e-5
    )
    renamed = folder.rename(tmp_path / "mine")
    with pytest.raises(InputError, match=r"known layout.*LlamaForCausalLM.*`family`"):
        Scorer.load(renamed)
    scorer = Scorer.load(renamed, family="rlhflow", device="cpu")
    assert scores(scorer) == pytest.approx(expected, abs=1e-5)
    assert scorer.model_version != Scorer.load(renamed, family="math-shepherd").model_version
    with pytest.raises(InputError, match=r"lacks the head of the skywork family.*v_head"):
        Scorer.load(renamed, family="skywork")
    with pytest.raises(InputError, match="no <extra_0> token"):
        Scorer.load(renamed, family="qwen")
    with pytest.raises(InputError, match="Cannot use the device 'cuda:99'"):
        Scorer.load(renamed, family="rlhflow", device="cuda:99")


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("Qwen2.5-Math-PRM-7B", "score.2.weight", "lacks the head"),
        ("Skywork-o1-Open-PRM-Qwen-2.5-1.5B", "v_head.summary.bias", "lacks the head"),
        ("math-shepherd-mistral-7b-prm", "lm_head.weight", "lacks 1 of"),
        ("Qwen2.5-Math-PRM-7B", "model.norm.weight", "lacks 1 of"),
    ],
)
def test_a_missing_weight_is_never_a_random_one(public, name, key, cause):
    path = public(name)[0] / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(path).items() if k != key}, path, {"format": "pt"})
    with pytest.raises(InputError, match=cause):
        Scorer.load(path.parent)


def test_a_pickle_with_code_in_it_is_refused(public, tmp_path):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = public("Qwen2.5-Math-PRM-7B", pickled=True)[0]
    next(folder.glob("*.bin")).write_bytes(pickle.dumps({"score.0.weight": Folder()}, 2))
    with pytest.raises(InputError, match="holds more than weights"):
        Scorer.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", FAMILIES)
def test_training_goes_on_from_a_public_prm(public, name, tmp_path):
    folder, _, expected = public(name)
    traces = [Trace(prompt=QUESTION, completions=STEPS, labels=[True, True, False])]
    prm_training(folder, TrainConfig(lr=1e-4, precision="fp32")).train(traces, Job("Train", tmp_path / "out"))
    after = scores(Scorer.load(tmp_path / "out", device="cpu"))
    assert after == pytest.approx(expected, abs=0.1) and after != pytest.approx(expected, abs=1e-4)


def test_a_checkpoint_that_trl_trained(peer, small_model, tmp_path):
    tokenizer, row = (
        qwen_tokenizer(),
        {"prompt": QUESTION, "completions": STEPS, "labels": [True, False, True]},
    )
    for part in (tokenizer, small_model("qwen2", vocab_size=len(tokenizer))):
        part.save_pretrained(tmp_path / "base")
    script = Path(__file__).parents[1] / "peers" / "prm_trainer.py"
    path = os.pathsep.join([str(peer("trl")), os.environ["PYTHONPATH"]])
    command = [sys.executable, "-P", script, tmp_path / "base", tmp_path, json.dumps(row)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path, "LOCAL_RANK": "-1"}, check=True)

    for name in ("default", "blank-line"):
        seen = json.loads((tmp_path / f"{name}.json").read_text())
        theirs = AutoModelForTokenClassification.from_pretrained(tmp_path / name).eval()
        logits = theirs(torch.tensor([seen["input_ids"]])).logits[0, torch.tensor(seen["labels"]) >= 0]
        scorer = Scorer.load(tmp_path / name, device="cpu")
        assert [t for ids in scorer.encoder.encode(QUESTION, STEPS) for t in ids] == seen["input_ids"]
        assert scores(scorer) == pytest.approx(logits.softmax(-1)[:, 1].tolist(), abs=1e-5)
        assert [score > 0.5 for score in scores(scorer)] == row["labels"]


def test_skywork_reads_a_response_s_blank_lines_and_indents(tmp_path):
    tokenizer, response = qwen_tokenizer(), "\nShe has 12 eggs.  \n\n\n    12 - 3 = 9\n<answer>\n9"
    encoder = Encoder(tokenizer, public_spec(tmp_path, "skywork", None, tokenizer).template)
    segments = encoder.encode(QUESTION, encoder.steps_of(response, step_spans(response, "lines")))
    theirs = [
        token for line in response.split("\n") for token in tokenizer.encode(line) + tokenizer.encode("\n")
    ]
    assert len(segments) == 4 and [token for segment in segments[1:] for token in segment] == theirs


def test_a_token_classifier_must_have_two_labels(small_model, tmp_path):
    tokenizer = qwen_tokenizer()
    tokenizer.bos_token = None
    for labels in (2, 3):
        config = small_model("gpt2", vocab_size=len(tokenizer), num_labels=labels).config
        for part in (tokenizer, AutoModelForTokenClassification.from_config(config)):
            part.save_pretrained(tmp_path / str(labels))
    assert AutoTokenizer.from_pretrained(tmp_path / "2").bos_token is None
    assert len(scores(Scorer.load(tmp_path / "2"), prompt="")) == 3
    with pytest.raises(InputError, match="3 labels, not 2"):
        Scorer.load(tmp_path / "3")


def test_a_hub_model_is_fetched_at_its_revision(make_prm, monkeypatch):
    folder, asked = make_prm(), set()
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda _, revision, **__: asked.add(revision) or folder
    )
    assert (find_prm("someone/prm", ImportConfig(), "0a1b"), asked) == (folder, {"0a1b"})
