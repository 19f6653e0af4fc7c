"""Real runs of TRL's GRPO trainer on a tiny agent, with a PRM that was trained for its task."""

import json
import os
import re
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch

from prm import Scorer
from prm.records import labels_up_to
from prm.rl import advantages
from prm.rl.rollouts import token_advantages, token_rewards
from prm_recipes.tiny import tiny_policy
from prm_train import train_prm
from tests import shop

ROOT = Path(__file__).parents[2]
RIGHT = ("look", "refund")
# The same task as plain steps, one a line.
PLAIN, LINES = "Steps:\n", shop.RESULTS


@pytest.fixture(scope="module")
def tokenizer(peer):
    return shop.tokenizer_for(peer("trl-grpo"))


@pytest.fixture(scope="module")
def folder(tokenizer, tmp_path_factory):
    """A policy that calls tools at random, and a PRM that knows which are right."""
    folder, (model, _) = (
        tmp_path_factory.mktemp("shop"),
        tiny_policy(0, 2, 64, tokenizer),
    )
    model.config.max_position_embeddings = 1024
    texts, traces = [], []
    for names in shop.RUNS:
        lines, messages = [*map(LINES.get, names), "Done."], shop.run(*names)
        texts.append(PLAIN + "\n".join(lines) + tokenizer.eos_token)
        for tools in (shop.TOOLS, shop.TOOLS_BY_NAME):
            texts.append(tokenizer.apply_chat_template(shop.PROMPT + messages, tools, tokenize=False))
        error = next((n for n in range(3) if names[n : n + 1] != RIGHT[n : n + 1]), None)
        labels = labels_up_to(error, len(lines))
        known = {"labels": labels, "correct": error is None}
        traces.append({"prompt": PLAIN, "completions": lines, **known})
        traces.append({"prompt": shop.PROMPT, "tools": shop.TOOLS, "completions": messages, **known})
    # Or the policy would find that the PRM does not mind a broken call.
    for before, broken in product(
        [[], shop.run("look")[:2]], ["<tool_call>", "<tool_call>\n</tool_response>", "{"]
    ):
        messages, labels = [*before, shop.DONE | {"content": broken}], [*[True] * bool(before), False]
        traces.append({"prompt": shop.PROMPT, "tools": shop.TOOLS, "completions": messages, "labels": labels})
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    targets = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.9))
    for step, rows in enumerate(torch.randint(len(texts), (200, 8))):
        optimizer.param_groups[0]["lr"] = 8e-3 * (1 - step / 200)
        model(batch.input_ids[rows], labels=targets[rows]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, tokenizer):
        part.save_pretrained(folder / "policy")
    settings = {"lr": 3e-3, "max_steps": 200, "validation": 0, "split": "lines"}
    train_prm(traces, model=folder / "policy", out=folder / "prm", **settings)
    return folder


@pytest.fixture(scope="module")
def scorer(folder):
    return Scorer.load(folder / "prm", precision="fp32")


def grpo(peer, folder, out, ranks, *cases):
    path = os.pathsep.join([str(peer("trl-grpo")), str(ROOT), os.environ["PYTHONPATH"]])
    command = [
        sys.executable,
        "-P",
        ROOT / "tests/peers/grpo_steps.py",
        folder / "policy",
        folder / "prm",
        out,
    ]
    started = []
    try:
        for rank in range(ranks):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            place = place | {"MASTER_ADDR": "127.0.0.1"} if ranks > 1 else {"LOCAL_RANK": -1}
            variables = {name: str(value) for name, value in place.items()} | {"PYTHONPATH": path}
            started.append(subprocess.Popen([*command, *cases], env=os.environ | variables))
        assert [process.wait(600) for process in started] == [0] * ranks
    finally:
        for process in started:
            process.kill()
    return [json.loads((out / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def runs(peer, folder, tmp_path_factory):
    cases = "tools", "plain", "environment", "refused"
    return grpo(peer, folder, tmp_path_factory.mktemp("grpo"), 1, *cases)[0]


def mask_of(tokenizer, ids):
    """From an end token to the assistant's next header, the tokens are a tool's."""
    mask, own = [], True
    for at, token in enumerate(ids):
        mask.append(own)
        own = (
            token != tokenizer.eos_token_id
            if own
            else tokenizer.decode(ids[: at + 1]).endswith("assistant\n")
        )
    return mask


def check(scorer, tokenizer, batch, tools, judged, to_go=None):
    """One group's advantages, as the plain functions give them, with TRL's own of the outcome."""
    ids = [row["ids"] for row in batch]
    masks = [mask_of(tokenizer, one) for one in ids]
    group = token_rewards(
        scorer, tokenizer, [shop.PROMPT if tools else PLAIN] * len(ids), ids, masks, tools=tools
    )
    outcomes = [float("<tool_response>\nsent 12" in tokenizer.decode(one)) for one in ids]
    theirs = [(one - fmean(outcomes)) / (stdev(outcomes) + 1e-4) for one in outcomes]
    wanted = (
        token_advantages(group, outcomes, outcome_advantages=theirs, to_go=to_go)
        if judged
        else token_advantages(group)
    )
    assert [row["advantages"] for row in batch] == [pytest.approx(row, abs=1e-3) for row in wanted]
    return group, outcomes


@pytest.mark.parametrize("case", ["tools", "plain"])
def test_it_learns_from_the_prm_alone(runs, scorer, tokenizer, case):
    def share_right(batches):
        texts = [tokenizer.decode(row["ids"]) for batch in batches for row in batch]
        wanted = [*map(shop.RESULTS.get, RIGHT), "Done."]
        return fmean(re.findall("|".join([*LINES.values(), "Done."]), text) == wanted for text in texts)

    *batches, evaluated = runs[case]["batches"]
    assert share_right(batches[-6:]) > 0.35  # at first, one of the seven runs that it knows is right
    tools = shop.TOOLS if case == "tools" else None
    check(scorer, tokenizer, evaluated, tools, judged=False)
    group, _ = check(scorer, tokenizer, batches[0], tools, judged=False)
    compute = advantages.to_go if case == "tools" else advantages.step
    wanted = compute(advantages.Group([one.scores for one in group if one.scores]))
    found = [[row["advantages"][end] for end in one.ends] for row, one in zip(batches[0], group, strict=True)]
    assert list(filter(None, found)) == [pytest.approx(row, abs=1e-3) for row in wanted]
    assert case == "tools" or any(row[0] > 0 > min(row) for row in wanted)  # a right step before a wrong one
    logged = runs[case]["log"][0]
    assert logged["reward"] == pytest.approx(fmean(one.reward for one in group), abs=1e-3)
    assert logged["prm_too_long"] == 0 and "eval_prm_empty" in runs[case]["log"][-1]


def test_an_environment_s_reward_is_the_outcome(runs, scorer, tokenizer):
    trained, evaluated = runs["environment"]["batches"]
    check(scorer, tokenizer, evaluated, shop.TOOLS_BY_NAME, judged=True, to_go=False)
    group, outcomes = check(scorer, tokenizer, trained, shop.TOOLS_BY_NAME, judged=True, to_go=False)
    logged = runs["environment"]["log"][0]
    assert 0 < logged["reward"] == pytest.approx(fmean(outcomes), abs=1e-3) and not all(outcomes)
    assert logged["rewards/prm/mean"] == pytest.approx(fmean(one.reward for one in group), abs=1e-3)


def test_a_group_may_be_split_between_processes(peer, folder, scorer, tokenizer, tmp_path):
    first, second = (one["rollout"] for one in grpo(peer, folder, tmp_path, 2, "rollout"))
    for ours, theirs in zip(first["batches"], second["batches"], strict=True):  # training, then evaluation
        group, outcomes = check(scorer, tokenizer, ours + theirs, shop.TOOLS, judged=True)
        assert len(ours) == len(theirs) and 0 < fmean(outcomes) < 1
    assert first["log"][-1]["eval_rewards/prm/mean"] == pytest.approx(
        fmean(one.reward for one in group), abs=1e-3
    )


def test_one_ratio_for_the_sequence_is_refused(runs):
    assert "importance_sampling_level='token'" in runs["refused"]
