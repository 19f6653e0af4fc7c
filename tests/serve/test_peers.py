"""Other projects' clients against the running service."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import aiohttp
import pytest

from prm import InputError, PRMError
from prm.rl import advantages
from prm.rl.trl import TRLReward
from prm.rl.verl import compute_score
from tests import shop
from tests.prm.test_public import QUESTION, STEPS
from tests.serve.conftest import ITEM, metric

RESPONSE = "\n".join(ITEM["steps"])
CHAT = "<|im_start|>system\nThink.<|im_end|>\n<|im_start|>user\n7 + 5 - 3<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def expected(local):
    (result,) = local["a"].score([ITEM | {"finished": True}])
    assert result.reward == pytest.approx(min(result.scores) * result.end) and result.end < 0.99
    return result


def in_peer(folder, script, *words):
    path = f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}"
    environment = os.environ | {"PYTHONPATH": path, "LOCAL_RANK": "-1"}
    command = [sys.executable, "-P", Path(__file__).parents[1] / "peers" / script, *map(str, words)]
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=600)
    return json.loads(run.stdout.splitlines()[-1])


def test_get_reward_as_openrlhf_calls_it(keyed_url, http, expected):
    async def post(body):
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{keyed_url}/get_reward", json=body) as reply,
        ):
            reply.raise_for_status()
            return await reply.json()

    query, reward = f"{CHAT}{RESPONSE}<|im_end|>", pytest.approx(expected.reward, abs=1e-5)
    for body in ({"query": [query], "prompts": [CHAT], "labels": [9]}, {"query": [query]}):
        assert asyncio.run(post(body))["rewards"] == [reward]
    assert asyncio.run(post({"query": [], "prompts": [], "labels": []}))["rewards"] == []

    counted = metric(http, "prm_unscorable_rewards_total")
    reply = asyncio.run(
        post({"query": [f"{CHAT}<|im_end|>", CHAT + "1 + " * 300, query], "prompts": [CHAT] * 3})
    )
    assert reply["rewards"] == reply["scores"] == [0, 0, reward]
    assert reply["extra_logs"] == {
        "prm_empty": [1, 0, 0],
        "prm_too_long": [0, 1, 0],
        "prm_invalid_text": [0] * 3,
    }
    assert metric(http, "prm_unscorable_rewards_total") == counted + 2
    last = http.post("/get_reward?aggregate=last", json={"query": [query]}).json()["rewards"]
    assert last == pytest.approx([expected.scores[-1] * expected.end], abs=1e-5)
    assert http.post("/get_reward", json={"query": ["where does the prompt end"]}).status_code == 400


def rows(http, **body):
    return [entry["data"] for entry in http.post("/pooling", json=body).json()["data"]]


def as_rows(scores):
    return [pytest.approx([1 - score, score], abs=1e-5) for score in scores]


def test_pooling_gives_a_qwen_client_our_model_s_scores(http, expected):
    tagged = "".join(f"{step}<extra_0>" for step in ITEM["steps"])
    reply = http.post("/pooling", json={"model": "a", "input": f"{CHAT}{tagged}<|im_end|>\n"}).json()
    assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
    assert reply["data"] == [{"index": 0, "object": "pooling", "data": as_rows(expected.scores)}]
    assert reply["model"] == http.get("/v1/models").json()["data"][0]["id"] == "a"
    messages = [{"role": "user", "content": ITEM["prompt"]}, {"role": "assistant", "content": tagged}]
    assert rows(http, messages=messages) == [as_rows(expected.scores)]
    shepherd = f"{ITEM['prompt']}\n" + "".join(f"{step} ки\n" for step in ITEM["steps"])
    assert rows(http, input=[shepherd, "no tag"]) == [as_rows(expected.scores), []]
    assert len(rows(http, input="1 + 1\n2<extra_0>Step 1: 3?\n<extra_0><|im_start|>user\n4<extra_0>")[0]) == 3
    alone = [
        {"role": "system", "content": "Think."},
        {"role": "user", "content": f"{ITEM['prompt']}\n{tagged}"},
    ]
    assert rows(http, messages=alone) == [as_rows(expected.scores)]
    assert (
        "only the last" in http.post("/pooling", json={"messages": messages * 2}).json()["error"]["message"]
    )
    for wrong in (CHAT + "1 + " * 300 + "<extra_0>", [10**6], [-1]):
        assert http.post("/pooling", json={"input": wrong}).json()["error"]["code"] == 400


def test_a_public_prm_is_served_and_pools_as_its_authors_do(client, http, qwen_reference, models):
    from transformers import AutoTokenizer

    ids, scores = qwen_reference
    client.swap("qwen")
    assert client.score([{"prompt": QUESTION, "steps": STEPS}])[0].scores == pytest.approx(scores, abs=1e-5)
    text = AutoTokenizer.from_pretrained(models / "qwen", trust_remote_code=False).decode(ids)
    assert rows(http, input=ids) == rows(http, input=f"{text}<|im_end|>\n") == [as_rows(scores)]
    system = "Please reason step by step, and put your final answer within \\boxed{}."
    turns = {"system": system, "user": QUESTION, "assistant": "<extra_0>".join([*STEPS, ""])}
    assert rows(http, messages=[{"role": r, "content": c} for r, c in turns.items()]) == [as_rows(scores)]


def test_the_trl_reward(keyed_url, expected):
    reward, logged = TRLReward(keyed_url, unscorable=-1), {}
    chat = [{"role": "user", "content": [{"type": "text", "text": ITEM["prompt"]}]}]
    thought = [{"role": "assistant", "reasoning_content": ITEM["steps"][0], "content": ITEM["steps"][1]}]
    completions = [RESPONSE, thought, "", "1 + " * 300]
    rewards = reward(
        prompts=[ITEM["prompt"], chat, "1", "1"], completions=completions, log_metric=logged.__setitem__
    )
    assert rewards == pytest.approx([expected.reward] * 2 + [-1, -1], abs=1e-5)
    assert (reward.counts["prm_empty"], logged["prm_too_long"]) == (1, 0.25)
    with pytest.raises(PRMError, match="no steps"):
        TRLReward(keyed_url, unscorable=None)(prompts=["1"], completions=[""])


def test_trl_s_grpo_trainer_takes_steps(peer, keyed_url, http, tiny_folder, tmp_path):
    before = metric(http, "prm_requests_total", route="/v1/score", status="200")
    result = in_peer(peer("trl-grpo"), "grpo.py", tiny_folder, keyed_url, tmp_path)
    assert metric(http, "prm_requests_total", route="/v1/score", status="200") == before + 30
    rewards = [row["rewards/prm/mean"] for row in result["log"]]
    assert len(rewards) == 30 and sum(rewards[-5:]) > 1.15 * sum(rewards[:5])
    assert result["empty"] == pytest.approx(sum(16 * row["prm_empty"] for row in result["log"])) != 0


def test_verl_s_compute_score_needs_the_problem(keyed_url):
    with pytest.raises(InputError, match="extra_info"):
        compute_score("math", RESPONSE, "9", {"index": 3}, url=keyed_url)
    assert compute_score("math", "", "9", {"problem": "1"}, url=keyed_url)["prm_empty"] == 1


def test_verl_s_trainer_gets_advantages_for_each_step_and_turn(
    peer, keyed_url, local, expected, tiny_folder, tmp_path, survivors
):
    responses, runs = [RESPONSE, "7 + 5 = 11\n11 - 3 = 8", ""], [("look", "refund"), ("delete",), ()]
    shutil.copytree(tiny_folder, tmp_path / "agent")
    shop.tokenizer_for(peer("trl-grpo")).save_pretrained(tmp_path / "agent")
    call = '<tool_call>\n{{"name": "{}", "arguments": {{"order": 7}}}}\n</tool_call>'
    given = {
        "prompt": ITEM["prompt"],
        "responses": responses,
        "task": shop.PROMPT[0]["content"],
        "runs": [[*map(call.format, names), "Done."] for names in runs],
    }
    result = in_peer(peer("verl"), "verl_step.py", tiny_folder, keyed_url, tmp_path, json.dumps(given))
    (other,) = local["a"].score([{"prompt": ITEM["prompt"], "response": responses[1], "finished": True}])
    assert result["single"] == pytest.approx(expected.reward, abs=1e-5)
    assert result["with_outcome"] == pytest.approx(expected.reward + 2, abs=1e-5)
    plain, agent = result["plain"], result["agent"]
    assert list(map(sum, plain["rm_scores"])) == pytest.approx(
        [expected.reward, other.reward, 0, 0], abs=1e-5
    )
    assert plain["metrics"]["prm_empty"] == pytest.approx(1 / 3)

    (a, b), (c, e) = advantages.to_go(advantages.Group([expected.step_rewards, other.step_rewards]))
    d = min(a, b, c, e, -1)  # of the empty one
    # Five tokens a step; a line break opens the next, and the end token closes the last. Then padding.
    wanted = [[a] * 5 + [b] * 7, [c] * 5 + [e] * 7, [d], [0]]
    assert plain["advantages"] == [pytest.approx(row, abs=1e-3) for row in wanted] and abs(a - b) > 0.01

    # The fourth rollout is the first again, with one output for each turn. It counts once in its group.
    conversations = [{"messages": shop.PROMPT + shop.run(*names)} for names in (*runs, runs[0])]
    scored = local["a"].score([one | {"tools": result["tools"], "finished": True} for one in conversations])
    group = advantages.Group([one.step_rewards for one in scored.require()], [1, 0, 0, 1])
    turns = [
        step + 2 * outcome
        for rows in zip(advantages.step(group), advantages.added_outcome(group), strict=True)
        for step, outcome in zip(*rows, strict=True)
    ]
    found = [
        (own, {value for _, value in tokens})
        for row in zip(agent["response_mask"], agent["advantages"], strict=True)
        for own, tokens in groupby(zip(*row, strict=True), lambda pair: pair[0])
    ]
    assert [value for own, values in found if own for value in values] == pytest.approx(turns, abs=1e-4)
    assert [values for own, values in found if not own] == [{0}] * 4  # three tools' results, and padding
    assert sum(agent["rm_scores"][0]) == pytest.approx(scored[0].reward + 2, abs=1e-5)
    causes = ["several turns", "several turns", "do not make one run", "has an agent"]
    assert [cause in said for cause, said in zip(causes, result["refused"], strict=True)] == [True] * 4
