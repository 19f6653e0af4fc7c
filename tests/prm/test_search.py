import random
import re
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from prm import PRMError
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.server import ServerPolicy
from prm.records import Problem
from prm.scoring import Failed, Failure, Scored, Scores, Usage
from prm.searching.config import SearchConfig
from prm.searching.run import run_search
from prm.searching.searcher import Searcher
from prm.tasks import arithmetic
from prm.tasks.verifier import Verifier, VerifierConfig
from prm.text.steps import split_steps, step_end

PROBLEMS = arithmetic.generate(40, seed=0)


class Rule:
    """A scorer by a function of the prompt and the step."""

    def __init__(self, rate, code="too_long"):
        self.rate, self.code, self.version, self.seen = rate, code, "one", []

    def score(self, items, aggregate):
        self.seen += [item.steps for item in items]
        rows = [[self.rate(item.prompt, step) for step in item.steps] for item in items]
        failed = Failed(error=Failure(code=self.code, message="The cause."))
        results = [
            failed if None in r or not r else Scored(scores=r, reward=min(r), first_error=None) for r in rows
        ]
        return Scores(model_version=self.version, results=results, usage=Usage())


class Scripted:
    def __init__(self, *texts):
        self.texts = texts

    def generate(self, requests):
        return [
            [Completion(t, "length" if t.endswith("…") else "stop", tokens=len(t)) for t in self.texts]
            for _ in requests
        ]


def checker():
    return Rule(lambda prompt, step: 0.9 if step in arithmetic.solve(prompt) else 0.1)


def run(policy, scorer, problems=PROBLEMS, sampling=None, **settings):
    def verifier(problem, text):
        return "correct" if text.endswith(f"#### {problem.answer}") else "wrong"

    searcher = Searcher(policy, scorer, SearchConfig(**settings), SamplingConfig(**sampling or {}))
    with tempfile.TemporaryDirectory() as folder:
        choices, summary = run_search(
            problems, searcher, Verifier(VerifierConfig(verifier)), 0, out=Path(folder, "c")
        )
        return summary, choices


@pytest.mark.parametrize(
    ("text", "start", "rule", "kept"),
    [
        ("a\n", 0, "lines", "a\n"),
        ("a\nb\n  c", 2, "lines:4", "a\nb\n"),
        ("a\n\n", 2, "lines", None),
        ("a\nb\n", 0, "paragraphs", None),
        ("a\nb\n\nc", 0, "paragraphs", "a\nb\n\n"),
        ("$$\n", 0, "lines", None),
        ("\\[\nx\n", 0, "lines", None),
        ("\\begin{align*}\nx\n", 0, "lines", None),
        ("$$\nx\n$$\n", 0, "lines", "$$\nx\n$$\n"),
        ("```\nx\n", 0, "lines", None),
        ("Step", 0, "numbered", None),
        ("Step 1: see Step", 0, "numbered", None),
        ("Step 1: a\n**Step", 0, "numbered", "Step 1: a\n"),
        ("<Analysis>[<Step>a</Step>", 0, "tags", "<Analysis>[<Step>a</Step>"),
        ("<think>\n", 0, "lines", None),
    ],
)
def test_where_a_step_ends(text, start, rule, kept):
    end = step_end(text, start, rule, more=True)
    assert (end and text[:end]) == kept


@pytest.mark.parametrize("rule", ["lines", "paragraphs", "numbered", "tags", "auto"])
def test_a_beam_of_one_rebuilds_any_text_however_the_policy_pauses(rule):
    rng = random.Random(0)
    pieces = [
        "a",
        " ",
        "\n",
        "\n\n",
        "Step 2:",
        "</Step>",
        "<Step>",
        "$$",
        "```",
        "\\[",
        "\\]",
        "</think>",
        "1",
    ]

    class Reciting:
        def generate(self, requests):
            ((start, stop),) = [(len(r.prefix), len(r.prefix) + rng.randint(1, 12)) for r in requests]
            assert text.startswith(requests[0].prefix)
            return [[Completion(text[start:stop], "stop" if stop > len(text) else "pause", tokens=1)]]

    for _ in range(300):
        text = "b" + "".join(rng.choices(pieces, k=rng.randrange(16)))
        searcher = Searcher(Reciting(), Rule(lambda *_: 0.5), SearchConfig(n=1), SamplingConfig(split=rule))
        best = searcher.choose(searcher.search(PROBLEMS[:1], [0])[1][0], Verifier())
        assert (best.text, len(best.score.scores)) == (text, len(split_steps(text, rule)))


def test_best_of_n_and_the_vote_and_their_curves():
    policy = Scripted("a\n#### 1", "b\n#### 2", "c\n#### 1.0", "d\n#### 2…", "e\n#### 2")
    scorer = Rule(lambda _, step: {"a": 0.5, "b": 0.8, "c": 0.4, "e": None}.get(step, 1))
    problems = [Problem(prompt="?", answer="1"), Problem(prompt="?", answer=None)]
    for method, text, curve in (
        ("best_of_n", "b\n#### 2", [1, 0, 0, 0]),
        ("vote", "a\n#### 1", [1, 0, 1, 1]),
    ):
        summary, choices = run(policy, scorer, problems, method=method, n=5)
        assert [choice.response for choice in choices] == [text] * 2 and choices[1].outcome == "undecided"
        assert [(p.n, p.accuracy, p.generated_tokens) for p in summary.curve] == list(
            zip([1, 2, 4, 5], curve, [16, 32, 70, 86], strict=True)
        )
        assert (summary.cut_off_traces, summary.unscored_traces) == (2, 2)


@pytest.mark.parametrize("method", ["best_of_n", "beam"])
def test_a_critic_s_failure_does_not_lower_the_accuracy(method):
    problems = [Problem(prompt=str(number), answer="1") for number in range(1000)]
    critic = Rule(lambda prompt, _: None if prompt == "0" else 1, "unreadable")
    summary, choices = run(Scripted("#### 1"), critic, problems[:3], method=method, n=1)
    assert (summary.accuracy, summary.outcomes["unread"], choices[0].outcome) == (1, 1, "unread")
    for count in (3, 1000):
        critic = Rule(lambda prompt, _: 1 if prompt == "0" else None, "unreadable")
        with pytest.raises(PRMError, match=r"too few for a result\. The cause"):
            run(Scripted("#### 1"), critic, problems[:count], method=method, n=1)
    assert len(critic.seen) < 1000


@pytest.mark.parametrize("method", ["best_of_n", "vote", "beam"])
def test_a_failure_is_never_chosen(method):
    with pytest.raises(PRMError, match="could score no trace"):
        run(Scripted(""), checker(), PROBLEMS[:1], method=method, n=1)
    summary, (choice,) = run(Scripted("a…"), checker(), PROBLEMS[:1], method=method, n=1)
    assert (choice.outcome, choice.response, choice.reward, summary.outcomes["cut_off"]) == (
        "cut_off",
        None,
        None,
        1,
    )


def test_a_change_of_model_ends_the_search():
    scorer = Rule(lambda *_: setattr(scorer, "version", len(scorer.seen) * "a") or 1)
    with pytest.raises(PRMError, match="changed its model"):
        run(Scripted("a"), scorer, sampling={"batch_size": 1}, method="best_of_n", n=1)


def test_a_local_policy_pauses_where_it_would_have_gone_on(policy):
    local = LocalPolicy.load(policy, SamplingConfig(max_new_tokens=48))
    asked = [{}, {"pause": "\n"}, {"pause": "\n", "max_tokens": 3}]
    whole, paused, short = local.generate([Request(PROBLEMS[0].prompt, n=4, **ending) for ending in asked])
    assert [(c.text, c.finish_reason) for c in paused] == [
        (re.match(".*\n", c.text)[0], "pause") for c in whole
    ]
    assert [(c.token_ids, c.finish_reason) for c in short] == [(c.token_ids[:3], "length") for c in whole]


def test_a_beam_beats_best_of_n_for_the_same_tokens_whatever_the_batch(policy):
    local, problems = (
        LocalPolicy.load(policy, SamplingConfig(max_new_tokens=48)),
        arithmetic.generate(8, 0) * 48,
    )
    best, _ = run(local, checker(), problems, method="best_of_n", n=2)
    beam, choices = run(local, checker(), problems, n=2, curve=True)
    assert beam.accuracy > best.accuracy > beam.curve[0].accuracy
    assert beam.generated_tokens == sum(c.generated_tokens for c in choices) < 1.05 * best.generated_tokens
    assert run(local, checker(), problems[:9], {"batch_size": 1}, n=2)[1] == choices[:9]
    # The limit is on a whole trace: each step would fit.
    short, choices = run(local, checker(), problems[:64], {"max_new_tokens": 14}, n=8)
    assert short.outcomes["cut_off"] > 32
    assert all(len(local.codec.tokenizer.encode(choice.response or "")) < 14 for choice in choices)


@pytest.mark.parametrize(
    ("owner", "field"), [("vllm", "stop_reason"), ("sglang", "matched_stop"), ("other", "")]
)
def test_a_beam_on_a_server_with_and_without_stop_texts(model_server, owner, field):
    spent = []

    def limited(body):
        """A word is a token."""
        _, reply = model_server.completion(body)
        for choice in reply["choices"]:
            words = re.findall(r"\S+\s*", choice["text"])
            choice["text"] = "".join(words[: body["max_tokens"]])
            if "stop" in body and "\n" in choice["text"]:
                choice |= {"text": choice["text"].partition("\n")[0], field: "\n"}
            elif len(words) > body["max_tokens"]:
                choice["finish_reason"] = "length"
        spent.append(sum(len(choice["text"].split()) for choice in reply["choices"]))
        return 200, reply | {"usage": {"completion_tokens": spent[-1]}}

    model_server.fault, model_server.owner, scorer = limited, owner, checker()
    config = SamplingConfig(server={"tokenizer": "none", "pause_tokens": 7})
    with closing(ServerPolicy(model_server.url, config)) as served:
        summary, choices = run(served, scorer, PROBLEMS[:10], n=8)
    assert [choice.steps for choice in choices] == [arithmetic.solve(p.prompt) for p in PROBLEMS[:10]]
    assert summary.generated_tokens == sum(spent) and {len(steps) for steps in scorer.seen[:64]} == {1}
    assert {"stop" in body for body in model_server.requests} == {bool(field)}
