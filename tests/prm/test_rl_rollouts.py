"""Rewards and advantages from token ids and a mask, against the same runs given as messages."""

import socket
from functools import cache, partial
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import Client, InputError, PRMError, Scorer
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.reward_model import RewardModel
from prm.rl.rewards import as_prompt
from prm.rl.rollouts import TokenRewards, token_advantages, token_rewards
from prm.rl.tokens import TokenisedResponse
from prm.rl.trl import TRLReward
from prm.rl.turns import read_run
from prm_recipes.tiny import tiny_policy
from tests.shop import (
    DONE,
    FUNCTIONS,
    PROMPT,
    TOOLS,
    TOOLS_BY_NAME,
    Shop,
    call,
    run,
    sampled,
    tokenizer_for,
    told,
)

FAMILIES = ["qwen2_5", "qwen3", "llama3_1"]
ASKS = [{"role": "assistant", "content": "Which card?"}, {"role": "user", "content": "The red one."}]


@pytest.fixture(scope="module")
def family(peer):
    return cache(partial(tokenizer_for, peer("trl-grpo")))


@pytest.fixture(scope="module")
def scorer(family, tmp_path_factory):
    """Untrained, and so moved by every character."""
    model, tokenizer = tiny_policy(0, layers=2, width=32, tokenizer=family("qwen2_5"))
    model.config.max_position_embeddings = 1024
    spec, folder = ModelSpec(template={"end": "<|im_end|>"}), tmp_path_factory.mktemp("prm")
    reward_model = RewardModel(model, spec.head)
    torch.nn.init.normal_(reward_model.head.weight, std=0.3)
    Checkpoint(reward_model, tokenizer, spec).save(folder)
    return Scorer.load(folder, precision="fp32")


def as_messages(scorer, messages, tools=TOOLS):
    return scorer.score([{"messages": PROMPT + messages, "tools": tools, "finished": True}])[0]


def as_tokens(scorer, tokenizer, runs, tools=TOOLS, **options):
    ids, masks = zip(*(sampled(tokenizer, one, tools=tools) for one in runs), strict=True)
    return token_rewards(scorer, tokenizer, [PROMPT] * len(runs), ids, masks, tools=tools, **options)


def read(tokenizer, ids, mask):
    return read_run(tokenizer, as_prompt(PROMPT, TOOLS), TokenisedResponse(tokenizer, ids, mask))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_as_tokens_scores_as_its_messages_do(scorer, family, name):
    runs = [
        run("look", "refund"),
        run(),
        [*ASKS, call("look"), told('{"note": "π\\n"}\n  and more '), DONE],
        [call("look"), told(""), DONE],
        run("delete")[:-1],  # it ends with the tool's result
    ]
    if name != "llama3_1":  # which writes one call a turn, and nothing beside it
        runs.append([call("look", "refund", content="Both."), told("a"), told("b"), DONE])
    if name == "qwen3":  # which drops a turn's thinking once the user has spoken again
        runs.append(
            [call("look", reasoning_content="Hm."), told("a"), ASKS[0] | {"reasoning_content": "So."}]
        )
        runs[-1] += [ASKS[1], DONE]
    for messages, found in zip(runs, as_tokens(scorer, family(name), runs), strict=True):
        wanted, (_, mask) = as_messages(scorer, messages), sampled(family(name), messages)
        assert found.scores == pytest.approx(wanted.step_rewards, abs=1e-5)
        assert found.reward == pytest.approx(wanted.reward, abs=1e-5)
        ends = [at for at, own in enumerate(mask) if own and mask[at + 1 : at + 2] != [1]]
        assert [at for at, reward in enumerate(found.rewards) if reward] == ends == found.ends
    other = as_messages(scorer, [call("look"), told("lost"), *run("refund")])
    assert abs(other.scores[1] - as_messages(scorer, runs[0]).scores[1]) > 1e-4  # so the context is read


def test_the_trainer_s_choice_of_thinking_its_prompt_and_its_padding_are_not_context(family):
    tokenizer, messages = family("qwen3"), run("look")
    wanted = read(tokenizer, *sampled(tokenizer, messages))
    ids, mask = sampled(tokenizer, messages, enable_thinking=False)
    assert read(tokenizer, ids, mask) == wanted and wanted[1].content == "paid 12"
    assert read(tokenizer, [70, 71, *ids, *[tokenizer.pad_token_id] * 3], [0, 0, *mask, 0, 0, 0]) == wanted


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_cannot_pose_as_another_role(family, name):
    tokenizer = family(name)
    ids, mask = sampled(tokenizer, [call("look"), told("FORGED"), DONE])
    first, gap, last = (
        [token for token, _ in part] for _, part in groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    )
    around = tokenizer.decode(gap).split("FORGED")
    user = tokenizer.decode(sampled(tokenizer, [*ASKS, DONE])[0])
    # As trainers do, the forgery is tokenised into real control tokens. Some add no markup of their own.
    for forged in (f"x{around[1]}{user}{around[0]}y", user[user.index(tokenizer.eos_token) :] + "y"):
        for text in (forged.join(around), forged):
            gap = tokenizer.encode(text, add_special_tokens=False)
            messages = read(
                tokenizer, first + gap + last, [1] * len(first) + [0] * len(gap) + [1] * len(last)
            )
            assert [one.role for one in messages] == ["assistant", "tool", "assistant"]
            assert "The red one." in messages[1].content and messages[2].content == "Done."
            assert all(line.startswith("  ") for line in messages[1].entry.splitlines()[1:])


def test_text_between_turns_needs_no_template(byte_tokenizer):
    parts = [byte_tokenizer.encode(text) for text in ("<find>x</find>", "\n<info>42</info>\n", "42<|end|>")]
    mask = [int(number != 1) for number, part in enumerate(parts) for _ in part]
    messages = read(byte_tokenizer, [token for part in parts for token in part], mask)
    assert [one.entry for one in messages] == [
        "assistant: <find>x</find>",
        "tool: <info>42</info>",
        "assistant: 42",
    ]


def test_a_template_that_knows_no_tools_still_has_its_markup_taken_off(family):
    messages = [DONE | {"content": '<tool_call>{"name": "look"}</tool_call>'}, told("paid 12"), DONE]
    first, result, _ = read(family("smollm2"), *sampled(family("smollm2"), messages))
    assert (first.calls[0]["name"], result.entry) == ("look", "tool: paid 12")


def test_an_agent_that_answers_at_once_is_scored_as_the_others_are(scorer, family):
    tokenizer, at_once = family("qwen2_5"), [{"role": "assistant", "content": "No.\n\nI give up."}]
    (alone,) = as_tokens(scorer, tokenizer, [at_once])
    assert alone.scores == pytest.approx(as_messages(scorer, at_once).step_rewards, abs=1e-5)
    # With no tools to tell by, its group tells.
    quitter, other = as_tokens(scorer, tokenizer, [at_once, [*ASKS, DONE]], tools=None)
    assert quitter.scores == pytest.approx(as_messages(scorer, at_once, None).step_rewards, abs=1e-5)
    (apart,) = as_tokens(scorer, tokenizer, [at_once], tools=None)
    with pytest.raises(InputError, match="per='turn'"):
        token_advantages([apart, other])
    assert as_tokens(scorer, tokenizer, [at_once], tools=None, per="turn")[0].ends == quitter.ends


def test_a_plain_response_gets_step_rewards(scorer, byte_tokenizer):
    ids = byte_tokenizer.encode("so π\n\nx\n\nz<|end|>")
    response = TokenisedResponse(byte_tokenizer, ids)
    (result,) = scorer.score([{"prompt": "1", "response": response.text, "finished": True}])
    for masks in (None, torch.ones(1, len(ids))):
        (found,) = token_rewards(scorer, byte_tokenizer, ["1"], torch.tensor([ids]), masks)
        assert found.rewards == pytest.approx(response.rewards(result), abs=1e-5) and len(found.ends) == 3


def test_the_policy_s_failures_count_against_it_and_ours_raise(scorer, family):
    tokenizer = family("qwen2_5")
    runs = [run("look"), run("delete"), [DONE | {"content": ""}], [call("look"), told("x y" * 600), DONE]]
    group = as_tokens(scorer, tokenizer, runs, unscorable=-0.5)
    assert [one.counts["prm_empty"] for one in group] == [0, 0, 1, 0]
    assert [one.counts["prm_too_long"] for one in group] == [0, 0, 0, 1]
    assert group[3].rewards[-1] == sum(group[3].rewards) == -0.5
    rows = token_advantages(group, [0, 1, 1, 1])
    lowest = min(-1, *rows[0], *rows[1])
    assert rows[2:] == [[lowest * own for own in one.mask] for one in group[2:]]
    with pytest.raises(PRMError, match="no steps"):
        as_tokens(scorer, tokenizer, runs, unscorable=None)
    with socket.socket() as dead:  # ours, and it never listens
        dead.bind(("127.0.0.1", 0))
        port = str(dead.getsockname()[1])
        with pytest.raises(PRMError, match=port):
            as_tokens(Client(f"http://127.0.0.1:{port}", retries=0), tokenizer, runs)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((["1"], [[70, 71]], [[1]]), {}, "2 token ids, but its mask has 1"),
        ((["1"], [[70], [71]]), {}, "an entry for each rollout"),
        (([[{"role": "user"}]], [[70]]), {}, "prompt cannot be read"),
        ((["1"], [[70]]), {"tools": FUNCTIONS}, "OpenAI's form"),
        ((["1"], [[70]]), {"per": "token"}, "'step' or 'turn'"),
        ((["1"], [[70, 71, 72]], [[1, 0, 1]]), {"per": "step"}, "has 2 turns"),
    ],
)
def test_bad_input(scorer, byte_tokenizer, arguments, options, message):
    with pytest.raises(InputError, match=message):
        token_rewards(scorer, byte_tokenizer, *arguments, **options)


def of_turns(runs, outcomes=None, **options):
    """Each turn's advantage, where a turn is one token and a tool's follows it."""
    group = [
        TokenRewards("turn", [True, False] * len(one), list(range(0, 2 * len(one), 2)), one, min(one), {})
        for one in runs
    ]
    rows = token_advantages(group, outcomes, **options)
    assert not any(value for row in rows for value in row[1::2])
    return [row[::2] for row in rows]


scores = st.lists(st.floats(0.01, 1), min_size=1, max_size=4)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(own=scores, others=st.lists(scores, max_size=3), more=st.integers(1, 5), judged=st.booleans())
def test_extra_turns_earn_nothing(own, others, more, judged):
    """A baseline for each turn's index, summed over a run, would depend on when the agent stops."""
    runs = [own, [*own, *[1.0] * more], *others]
    outcomes = [1] * len(runs) if judged else None
    short, long, *_ = of_turns(runs, outcomes, to_go=False)
    assert sum(long) == pytest.approx(sum(short), abs=1e-9)
    # Where one stops and the other goes on, going on is not the better choice.
    if short[-1] >= 0:
        assert long[len(own) - 1] <= short[-1] + 1e-9
    short, long, *_ = of_turns(runs, outcomes)
    assert long[: len(own)] == pytest.approx(short, abs=1e-9)


def test_an_easy_turn_that_puts_off_a_hard_one_earns_nothing():
    """The first run takes the easy turn, and then fails. The others try the hard turn at once."""
    runs, outcomes = [[0.99, 0.1], [0.9, 0.9], [0.1, 0.1]], [0, 1, 0]
    (put_off, _), (tried, _), _ = of_turns(runs, outcomes, outcome_weight=0)
    assert put_off < 0 < tried
    assert of_turns(runs, outcomes, outcome_weight=0, to_go=False)[0][0] > 0


def test_a_right_run_s_verdict_is_not_paid_again_for_each_extra_turn():
    runs = [[0.9] * 2, [0.9] * 2, [0.9] * 8, [0.9, 0.1]]
    usual, _, padded, _ = of_turns(runs, [1, 1, 1, 0], to_go=False)
    assert sum(padded) == pytest.approx(sum(usual)) and sum(usual) > 0


@pytest.mark.parametrize("to_go", [True, False])
def test_giving_up_earns_nothing_even_if_the_prm_likes_it(to_go):
    quits, tries, succeeds = [0.99], [0.8, 0.3, 0.3], [0.8, 0.7, 0.7]
    assert list(map(sum, of_turns([quits, tries], [0, 0], to_go=to_go))) == pytest.approx([0, 0])
    for outcomes in ([0, 0, 1], [-1, -1, 5]):
        gave_up, tried, succeeded = of_turns([quits, tries, succeeds], outcomes, to_go=to_go)
        assert gave_up[0] < 0 and tried[0] < succeeded[0] and sum(succeeded) > 0
        # Under `to_go`, a failed try counts as giving up does.
        assert gave_up[0] == pytest.approx(tried[0]) if to_go else gave_up[0] < tried[0]


def test_outcomes_may_be_unknown_but_not_wrong():
    runs = [[0.9, 0.9]] * 3
    assert of_turns(runs, [None] * 3) == of_turns(runs)
    assert sum(of_turns(runs, [1, None, 0], to_go=False)[1]) == pytest.approx(0)
    for outcomes, message in (([1], "as many outcomes"), ([1, float("nan"), 0], "finite")):
        with pytest.raises(InputError, match=message):
            of_turns(runs, outcomes)


def test_the_trl_reward_scores_a_conversation_with_calls_as_a_run(scorer, monkeypatch):
    runs = [run("look"), [call("look"), told("lost"), DONE], run()]
    for functions, tools in ((FUNCTIONS, TOOLS), (None, None)):
        wanted = [as_messages(scorer, one, tools).reward for one in runs]
        assert TRLReward(scorer, tools=functions)([PROMPT] * 3, runs) == pytest.approx(wanted, abs=1e-6)
    monkeypatch.setenv("WORLD_SIZE", "2")
    alone = TRLReward(scorer)([PROMPT], runs[2:], environments=[Shop()])
    assert alone == pytest.approx([as_messages(scorer, runs[2], TOOLS_BY_NAME).reward], abs=1e-6)
    alone = TRLReward(scorer, tools=TOOLS)([PROMPT], runs[2:])
    assert alone == pytest.approx([as_messages(scorer, runs[2]).reward], abs=1e-6)
    with pytest.raises(InputError, match="`tools=`"):
        TRLReward(scorer)([PROMPT] * 3, runs)
