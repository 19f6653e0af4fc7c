"""One contract for each seam, run over its table. A new entry is tested by being there."""

import random
from itertools import product

import pytest
import torch

import prm
from prm.model.backbone import Backbone
from prm.model.families import FAMILIES
from prm.model.heads import HEADS
from prm.rl.advantages import ADVANTAGES, Group
from prm.searching.methods import METHODS
from prm.tasks import TASKS, arithmetic, task_of
from prm.tasks.safety import invented
from prm.tasks.verifier import Verifier
from prm.text.steps import split_steps
from prm_kernels import Context, TreePlan
from prm_serve.replicas.batching import as_work, score_together
from prm_train import train_prm
from tests.scorers import Checker

EXAMPLES = {
    "math": lambda: arithmetic.generate(1, 0)[0],
    "game24": lambda: prm.Problem(prompt="4 5 6 10", answer="24"),
    "safety": lambda: next(one for one in invented.EASY.generate(8, 0) if one.harmful),
}
TOOL = {"role": "tool", "content": "7 + 1"}


@pytest.mark.parametrize("name", TASKS)
def test_a_task(name):
    problem = EXAMPLES[name]()
    task = task_of(problem)
    right = task.example(problem, 0, random.Random(0)).solution
    steps = split_steps(right, task.split)
    assert task is TASKS[name] and len(steps) > 1
    with Verifier() as verifier:
        verifier.check(problem)
        verdicts = verifier.grade([(problem, text) for text in (right, "", f"<think>{right}", steps[0][:3])])
        rewritten = verifier.grade([(problem, task.write(steps[:-1], steps[-1:], task.split))])
    assert verdicts[0] == rewritten[0] == "correct" and "correct" not in verdicts[1:3]
    first, second, empty = task.ballots([right, right, ""])
    assert first and (second, empty) == (first, None)
    assert task.identity(problem) == task.identity(problem.model_copy(update={"solution": None}))


@pytest.mark.parametrize("kind", HEADS)
def test_a_head(kind, tiny_folder, toy_traces, tmp_path):
    """It learns, is saved, scores alike with and without the cache, and no step sees a later one."""
    settings = {"lr": 1e-2, "max_steps": 100, "batch_size": 8, "validation": 0}
    trained = train_prm(toy_traces, model=tiny_folder, out=tmp_path, head=kind, **settings)
    cached, fresh = prm.Scorer.load(trained), prm.Scorer.load(trained, cache_mb=0)
    assert cached.info().head == kind
    least = 0.85 if kind == "implicit" else 0.9  # which is not told where the error is
    assert prm.evaluate(cached, toy_traces).in_training.first_error.auroc > least
    items = [{"prompt": "7 + 5", "steps": ["7 + 5 = 12", TOOL, "0", "#### 12"][:n]} for n in (3, 4)]
    (short, whole), (_, same) = cached.score(items), fresh.score(items)
    assert len(whole.scores) == 3 and whole.scores == pytest.approx(same.scores, abs=1e-5)
    assert short.scores == pytest.approx(whole.scores[:2], abs=1e-5)


@pytest.mark.parametrize("name", ADVANTAGES)
def test_an_advantage(name):
    """A finite number for each step; and more credit never ranks a trace lower than its twin."""
    advantage, rng = ADVANTAGES[name], random.Random(0)
    for low, high in (0, 1), (0.25, 0.75), (0.5, 1):
        twin, other = ([rng.uniform(0.1, 1) for _ in range(steps)] for steps in (3, 5))
        rows = advantage.compute(Group([twin, twin, other], [low, high, 0.0]))
        assert list(map(len, rows)) == [3, 3, 5] and all(torch.tensor(row).isfinite().all() for row in rows)
        assert advantage.merit(rows[1]) >= advantage.merit(rows[0])
    assert list(map(len, advantage.compute(Group([[0.5], [0.5, 0.5]])))) == [1, 2]


@pytest.mark.parametrize("method", METHODS)
def test_a_search_method(method, policy):
    """With a sound PRM it beats one sample. It repeats itself, and never sees the answers."""
    problems = arithmetic.generate(8, 0)
    unanswered = [{"prompt": one.prompt} for one in problems]
    (found, summary), (blind, _), (_, one) = (
        prm.search(data, policy=policy, model=Checker(), method=method, n=n, max_new_tokens=48)
        for data, n in ((problems, 16), (unanswered, 16), (problems, 1))
    )
    assert [choice.response for choice in found] == [choice.response for choice in blind]
    assert summary.accuracy > one.accuracy and summary.generated_tokens > one.generated_tokens
    assert all(len(choice.scores) == len(choice.steps) for choice in found)


@pytest.mark.parametrize(("model_type", "padded"), product(sorted(FAMILIES), [False, True]))
def test_a_model_family(small_model, model_type, padded):
    """Its states and log-probabilities are the model's own, and context has neither."""
    model = small_model(model_type, **{"logits_scaling": 4.0} if model_type == "granite" else {})
    with torch.no_grad():
        own = model(torch.tensor([[1, 2, 3, 4, 5, 6, 7]], device=model.device), output_hidden_states=True)
        backbone = Backbone(model)
        assert backbone.uses_tree
        backbone.uses_tree = not padded
        states, logprobs = backbone(
            TreePlan([[(1, 2), (3,), Context((4, 5)), (6, 7)]], model.device), logprobs=True
        )
    assert states.lengths == [[1, 2]]
    torch.testing.assert_close(
        states.hidden[states.ends], own.hidden_states[-1][0, [2, 6]], atol=1e-4, rtol=1e-4
    )
    expected = own.logits[0].log_softmax(-1)[[1, 4, 5], [3, 6, 7]]
    torch.testing.assert_close(logprobs.tokens, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["a model", "a rule"])
def test_a_scorer(kind, make_prm):
    """The service's batching needs nothing else of it. tests/serve has the client."""
    scorer = prm.Scorer.load(make_prm()) if kind == "a model" else Checker()
    items = [prm.Item(prompt="1 + 2", steps=steps) for steps in (["1 + 2 = 3"], [], ["1 + 2 = 4", "#### 4"])]
    expected = scorer.score(items)
    first, second = scorer.for_threads([lambda: None] * 2)
    works = [
        *as_work(first, map(first.encode, items), "min", 10**6),
        *as_work(second, map(second.encode, items), "min", 1),
    ]
    served = [result for reply in score_together(works)[0] for result, _ in reply]
    assert [getattr(one, "reward", None) for one in served] == pytest.approx(
        [getattr(one, "reward", None) for one in expected] * 2, abs=1e-5
    )
    assert isinstance(expected[1], prm.Failed) and expected.model_version == scorer.info().model_version
    assert sorted(scorer.rank("1 + 2", ["#### 3", "#### 4"]).order) == [0, 1]
