"""Training on an agent's turns: the policy by SFT and self-play, and a PRM by outcomes."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import prm
from prm import InputError, Scorer
from prm.policies.base import SamplingConfig
from prm.policies.tokens import PolicyCodec
from prm.records import is_step
from prm.rl.advantages import Group, added_outcome, step
from prm.solvers import open_solver
from prm.tasks import shop
from prm.tasks.verifier import VerifierConfig
from prm.text.messages import Message, tools_apart
from prm_kernels import Context, TreePlan, step_places
from prm_recipes import run as run_recipe
from prm_recipes.recipe_files import load_recipe
from prm_train import self_play, sft, train_prm
from prm_train.models.tuning import ReplyEncoder
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.episodes import Rewarded, episodes_of
from tests.agents import TOOLS, order_run


def rows(problems, **more):
    for problem in problems:
        messages, tools = tools_apart([*problem.prompt, *problem.turns])
        yield {"messages": [one.model_dump() for one in messages], "tools": tools, **more}


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """It has learned four returns by heart, but for an occasional slip."""
    from prm_recipes.tiny import shop_tokenizer, tiny_policy

    folder = tmp_path_factory.mktemp("agent")
    for part in tiny_policy(0, layers=2, tokenizer=shop_tokenizer()):
        part.save_pretrained(folder / "start")
    sft(
        list(rows(shop.generate(4, 0))),
        model=folder / "start",
        out=folder / "policy",
        max_steps=70,
        epochs=70,
        lr=5e-3,
        schedule="constant",
    )
    return folder / "policy"


def test_the_recipe_labels_trains_chooses_and_plays(agent, tmp_path):
    problems = tmp_path / "problems.jsonl"
    problems.write_text(
        "".join(json.dumps({"prompt": one.prompt[-1].content}) + "\n" for one in shop.generate(4, 0))
    )
    changes = {
        "policy": str(agent), "warm_start": None, "problems": {"source": str(problems), "test": 1},
        "sampling.temperature": 1.5, "label.samples": 12,
        "label.rollouts": 4, "train.max_steps": 5, "train.validation": 0, "evaluate.n": 4,
        "selfplay": {"rounds": 1, "updates": 2, "problems": 2, "lr": 1e-4, "retrain_updates": 2},
        "selfplay.label.held_out": 1,
    }  # fmt: skip
    summary = run_recipe(load_recipe("agent-quickstart", changes.items()), tmp_path / "run")
    assert (
        min(
            summary["label"]["right_steps"],
            summary["label"]["wrong_steps"],
            summary["label"]["rollout_tokens"],
        )
        > 0
    )
    assert {"actions", "common_actions", "greedy"} <= summary["evaluate"]["best_of_n"].keys()
    assert summary["selfplay"]["rounds"][0]["retraining"]["traces"] > 0
    assert summary["selfplay"]["advantage"] == "to_go"
    metrics = [
        json.loads(line) for line in (tmp_path / "run/selfplay/metrics.jsonl").read_text().splitlines()
    ]
    # Only the sampled tokens are in the loss, and the trainer gives them what the sampler did.
    assert all(row["sampler_gap"] < 1e-3 for row in metrics)
    assert "PRM picks each action" in (tmp_path / "run/report.html").read_text()


def test_each_sampled_token_gets_its_turn_s_advantage_and_no_other_gets_any(agent):
    judged = VerifierConfig(shop.Shop, is_environment=True)
    with open_solver(
        agent, SamplingConfig(max_new_tokens=12, max_turns=7, temperature=1.5), judged
    ) as solver:
        problems, codec = list(shop.generate(4, 0)), solver.policy.codec
        groups = solver.solve(problems, 6, 0) + solver.solve(problems, 1, 0, greedy=True)
        runs = [run for group in groups for run in group]
    assert {"correct"} < {run.outcome for run in runs}
    for run in runs:
        episodes = episodes_of(Rewarded(run, None), range(len(run.steps)), codec)
        steps = [
            (one.segments[:at], one.segments[at]) for one in episodes for at in step_places(one.segments)
        ]
        assert [(sum(before, ()), own) for before, own in steps] == [
            (t.prompt_ids, tuple(t.token_ids)) for t in run.turns
        ]
        assert [value for one in episodes for value in one.advantages] == [
            n for n, t in enumerate(run.turns) for _ in t.token_ids
        ]
        assert len(episodes) == 1 or not run.correct


def test_a_template_that_rewrites_earlier_turns_is_taught_what_it_would_read(peer, hub):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.chat_template = (peer("trl-grpo") / "trl/chat_templates/qwen3.jinja").read_text()
    run = [
        Message(**one, reasoning_content=f"Thought {n}." * (one["role"] == "assistant"))
        for n, one in enumerate(order_run())
    ]
    prompt = prm.Problem(prompt=run[:2], tools=TOOLS).prompt
    sequences = ReplyEncoder(PolicyCodec(tokenizer), 8192).turns(prompt, run[2:], "It")
    texts = [tokenizer.decode(sum(one, ())) for one in sequences]
    assert ["Thought 2." in text for text in texts] == [True, False]
    taught = [tokenizer.decode(one[at]) for one in sequences for at in step_places(one)]
    assert [text.count("<|im_end|>") for text in taught] == [1, 1, 1]
    assert '{"name": "get_order", "arguments": {"id": "7"}}' in taught[0]
    assert not any("tool_response" in text or "And order 8" in text for text in taught)
    assert isinstance(sequences[0][-2], Context)
    assert len(TreePlan(sequences, "cpu")) < 0.7 * sum(len(segment) for one in sequences for segment in one)


@pytest.mark.parametrize("head", ["linear", "probe", "implicit"])
def test_logged_runs_teach_by_their_outcomes_alone(agent, tmp_path, head):
    problems, logged = list(shop.generate(120, 1)), []
    for number, row in enumerate(rows(problems)):
        if number % 2:  # it cancels where it should set the stock
            row["messages"][5]["tool_calls"] = [
                {"function": {"name": "cancel", "arguments": {"order": "o10"}}}
            ]
        logged.append(row | {"reward": 1 - number % 2, "task_id": number // 2})
    more = {} if head == "probe" else {"lr": 2e-3, "max_steps": 25, "epochs": 25, "batch_size": 16}
    model = train_prm(logged[:100], model=agent, out=tmp_path / "prm", head=head, **more)
    found = prm.evaluate(model, logged)
    assert (found.problems_in_training, found.runs.problems, found.runs.length_auroc) == (50, 10, 0.5)
    assert found.runs.auroc > 0.9
    if head == "linear":  # the score falls at the turn that decides the outcome
        good, bad = (
            one.scores
            for one in Scorer.load(model).score(
                [{k: r[k] for k in ("messages", "tools")} for r in logged[-2:]]
            )
        )
        assert abs(good[1] - bad[1]) < 0.2 < good[2] - bad[2]


def test_what_needs_one_sequence_or_a_right_run_is_refused(agent, tmp_path):
    with pytest.raises(InputError, match="turn by turn"):
        self_play(
            [{"prompt": "Hi"}], policy=agent, environment=shop.Shop, advantage="prime", out=tmp_path / "a"
        )
    with pytest.raises(InputError, match="must not be used for fine-tuning"):
        sft(list(rows(shop.generate(1, 0), reward=0)), model=agent, out=tmp_path / "b")


def by_default(scores, credits):
    """Each turn's advantage, as an agent's self-play has it."""
    config, group = SelfPlayConfig().for_agents(), Group(scores, credits)
    (advantage,) = config.advantages
    rows = zip(advantage.compute(group), added_outcome(group), strict=True)
    return [[a + config.verdict_weight(advantage) * b for a, b in zip(*row, strict=True)] for row in rows]


def test_putting_off_a_hard_turn_earns_nothing():
    """One run fails at its third turn. The other takes an easy turn there, and fails at its fourth."""
    for more, credits in (([], []), ([[1.0] * 5], [1])):
        tried, put_off, *_ = by_default([[1, 1, 0, 0, 0], [1, 1, 1, 0], *more], [0, 0, *credits])
        assert put_off[2] <= tried[2] + 1e-9


def earned(scores, credits):
    """The sum of each run's advantages under `step`."""
    group = Group(scores, credits)
    return [sum(a) + 0.5 * sum(b) for a, b in zip(step(group), added_outcome(group), strict=True)]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.integers(1, 20))
def test_neither_extra_turns_nor_giving_up_earn_anything(seed, extra):
    rng = random.Random(seed)
    right, wrong, other = ([rng.uniform(0.05, 1) for _ in range(5)] for _ in range(3))
    padded = [*right[:2], *[1.0] * extra, *right[2:]]
    plain, longer, *_ = earned([right, padded, wrong, other], [1, 1, 0, 0])
    assert longer <= plain + 1e-9
    group = Group([right, wrong, [1.0]], [1, 0, 0])
    solved, tried, gave_up = map(sum, step(group))
    assert gave_up == pytest.approx(tried)
    assert gave_up < solved
    # By default, where two runs part, an extra turn gets no more than the direct one, and giving up no more
    # than trying and failing.
    direct, longer, tried, gave_up = by_default([right, padded, wrong, [1.0]], [1, 1, 0, 0])
    assert longer[2] <= direct[2] + 1e-9
    assert gave_up[0] <= tried[0] + 1e-9 and gave_up[0] < direct[0]


def test_the_shop_s_right_run_has_five_turns_and_wins():
    for problem in shop.generate(50, 0):
        (world := shop.Shop()).reset(problem)
        actions = list(filter(is_step, problem.turns))
        assert [world.step(action) is None for action in actions] == [False] * 4 + [True]
        assert world.outcome()
