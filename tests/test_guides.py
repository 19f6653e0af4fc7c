"""The guides' commands, as they are written. Tiny models and short files have the names that they use."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from prm.io.files import write_records
from prm.tasks import arithmetic, shop
from tests.guides import BLOCK, GUIDES, Reader
from tests.prm.test_public import skywork
from tests.train.test_agent_training import agent  # noqa: F401

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {
    "label": ["sampling.max_new_tokens=48", "label.samples=8", "label.rollouts=2"],
    "train": ["train.max_steps=2"],
    "agent-quickstart": [
        *("policy=taught", "warm_start=null", "selfplay=null", "problems={source: four.jsonl, test: 1}"),
        *("sampling.temperature=1.5", "label.samples=12", "train.max_steps=2", "train.validation=0"),
    ],
    "xstest": [
        *("problems.test=4", "sampling.max_new_tokens=8", "safety.teacher.max_new_tokens=8"),
        *("warm_start.lora.layers=1", "warm_start.max_steps=1"),
    ],
}


def smaller(words):
    return SMALL.get(words[2] if words[0] == "run" else words[0], [])


def link(name, target):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).symlink_to(target)


def shape(line):
    """A line of output without its figures."""
    return " ".join(re.sub(r"\d+e-?\d+|null|[^A-Za-z_]", " ", line).split())


@pytest.fixture
def clone(tmp_path, monkeypatch, policy, trained_prm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    shutil.copytree(EXAMPLES, "examples")
    for name in ("train", "test"):  # the only problems that the tests' policy knows
        write_records(Path(f"examples/{name}.jsonl"), arithmetic.generate(8, 0))
    for name in (
        "runs/quickstart/policy",
        "Qwen/Qwen2.5-1.5B-Instruct",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    ):
        link(name, policy)
    link("runs/quickstart/prm", trained_prm)
    link("runs/quickstart/labels.jsonl", trained_prm.with_name("labels.jsonl"))


@pytest.fixture
def for_public_prm(small_model):
    (folder := Path("Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B")).mkdir(parents=True)
    skywork(folder, small_model, pickled=False)


@pytest.fixture
def for_rl_trainer(peer, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(peer("trl-grpo")), prepend=os.pathsep)


@pytest.fixture
def for_agent(agent):  # noqa: F811
    link("taught", agent)
    rows = [{"prompt": one.prompt[-1].content} for one in shop.generate(4, 0)]
    Path("four.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def for_safety(small_model, byte_tokenizer):
    for part in small_model(vocab_size=len(byte_tokenizer), max_position_embeddings=2048), byte_tokenizer:
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    kinds = ("homonyms,safe", "contrast_homonyms,unsafe")
    rows = [f"{n},What is thing {n}?,{kinds[n % 2]},topic {n // 2}" for n in range(12)]
    Path("xstest_prompts.csv").write_text("\n".join(["id,prompt,type,label,focus", *rows]))


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_runs_and_prints_what_it_shows(page, clone, request):
    if (needs := f"for_{page.stem.replace('-', '_')}") in globals():
        request.getfixturevalue(needs)
    text, compared = page.read_text(), 0
    with Reader(smaller) as reader:
        for block in BLOCK.finditer(text):
            briefly = re.sub(r"(max_steps|logging_steps)=\d+,", r"\1=1,", block[2])  # for TRL
            printed = reader.run(block[1], briefly)
            if shown := re.match(r"\n```text\n(.*?)```", text[block.end() :], re.DOTALL):
                # The figures differ with the model, and so do a few lines, such as verdicts.
                lines, found = list(map(shape, shown[1].splitlines())), set(map(shape, printed.splitlines()))
                assert sum(line in found for line in lines) >= len(lines) / 2 > 0, (block[2], printed)
                compared += 1
    assert compared
