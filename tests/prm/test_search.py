import asyncio
import random
import re
import tempfile
from contextlib import closing, suppress
from itertools import pairwise
from pathlib import Path

import pytest

from prm import PRMError
from prm.policies.api import Api, ContextFull
from prm.policies.base import Completion, Request, SamplingConfig, ServerConfig
from prm.policies.local import LocalPolicy
from prm.policies.server import ServerPolicy
from prm.records import Problem
from prm.scoring import Failed, Failure, Scored, Scores, Usage
from prm.searching.config import SearchConfig
from prm.searching.methods import METHODS
from prm.searching.run import run_search
from prm.searching.searcher import Searcher, choose
from prm.searching.tree import Search, ToSample
from prm.tasks import arithmetic
from prm.tasks.verifier import Verifier, VerifierConfig
from prm.text.messages import Message, with_tools
from prm.text.steps import split_steps, step_end
from prm_recipes.report.search import search_tables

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

    searcher = Searcher(
        policy, scorer, SearchConfig(**{"method": "beam"} | settings), SamplingConfig(**sampling or {})
    )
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
        searcher = Searcher(
            Reciting(), Rule(lambda *_: 0.5), SearchConfig(method="beam", n=1), SamplingConfig(split=rule)
        )
        best = choose(searcher.search(PROBLEMS[:1], [0])["beam", 1][0], "beam", Verifier())
        assert (best.text, len(best.score.scores)) == (text, len(split_steps(text, rule)))


def test_best_of_n_and_the_vote_and_their_curves():
    policy = Scripted("a\n#### 1", "b\n#### 2", "c\n#### 1.0", "d\n#### 2…", "e\n#### 2")
    scorer = Rule(lambda _, step: {"a": 0.5, "b": 0.8, "c": 0.4, "e": None}.get(step, 1))
    problems = [Problem(prompt="?", answer="1"), Problem(prompt="?", answer=None)]
    for method, text, curve in (
        ("best_of_n", "b\n#### 2", [1, 0, 0, 0]),
        ("vote", "a\n#### 1", [1, 0, 1, 1]),
        ("majority", "a\n#### 1", [1, 1, 1, 1]),
    ):
        summary, choices = run(policy, scorer, problems, method=method, n=5)
        assert [choice.response for choice in choices] == [text] * 2 and choices[1].outcome == "undecided"
        assert [(p.n, p.accuracy, p.generated_tokens) for p in summary.curve] == list(
            zip([1, 2, 4, 5], curve, [16, 32, 70, 86], strict=True)
        )
        assert (summary.cut_off_traces, summary.unscored_traces) == (2, 2)
        assert summary.curve[0].interval == pytest.approx((0.2065, 1), abs=1e-4)  # one of one proves little


def test_a_method_is_not_ranked_at_fewer_tokens_than_it_used():
    def curve(*points):
        return [{"n": 1, "generated_tokens": x, "accuracy": y, "interval": None} for x, y in points]

    compared = {"vote": curve((20, 0.2), (80, 0.8)), "beam": curve((50, 0.9), (100, 1))}
    summary = {
        "method": "adaptive",
        "problems": 1,
        "curve": curve((20, 0.2), (40, 0.4)),
        "compared": compared,
    }
    assert search_tables(summary)[0].rows[1:] == [
        ["PRM-weighted vote", "50.0%"],
        ["Adaptive", "40.0%"],
        ["PRM beam search", "needs more tokens"],
    ]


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


@pytest.mark.parametrize("method", METHODS)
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


def test_the_default_method_works_with_a_server_that_turns_out_only_to_chat(model_server):
    reply = {"choices": [{"finish_reason": "stop", "message": {"content": PROBLEMS[0].solution}}]}
    model_server.fault = lambda body: (200, reply) if "messages" in body else (404, {})
    with closing(ServerPolicy(model_server.url, SamplingConfig(server={"tokenizer": "none"}))) as served:
        assert run(served, checker(), PROBLEMS[:1], method="adaptive")[0].accuracy == 1
        with pytest.raises(PRMError, match="cannot continue a response from a step"):
            run(served, checker(), PROBLEMS[:1], method="beam")


def test_a_caller_that_leaves_as_its_turn_comes_passes_the_turn_on(model_server):
    async def callers():
        api = Api(model_server.url, ServerConfig(concurrency=1))
        async with api._slot():
            leaving, staying = (asyncio.create_task(api.models()) for _ in range(2))
            await asyncio.sleep(0)
        leaving.cancel()
        assert await asyncio.wait_for(staying, 20)
        await api.close()

    asyncio.run(callers())


def test_one_request_that_overfills_a_server_does_not_slow_it_for_good(model_server):
    model_server.fault = lambda body: (500, "Context size has been exceeded") if body else (200, {})

    async def callers():
        api = Api(model_server.url, ServerConfig(concurrency=3))
        with pytest.raises(ContextFull):
            await api.call("completions", {"prompt": "long"})
        limits = [api._most]
        for _ in range(60):
            await api.call("completions", {})
            limits.append(api._most)
        await api.close()
        return limits

    assert asyncio.run(callers()) == [1] * 8 + [2] * 16 + [3] * 37


def driven(search, write, rate):
    """Runs it with `write(request, sample)` as the policy. Gives the requests, and what was settled."""
    run, reply, rounds, settled = search.run(), None, [], []
    with suppress(StopIteration):
        while need := run.send(reply):
            settled.append(search.settled.text)
            if isinstance(need, ToSample):
                rounds.append([(one.prefix, one.n) for one in need.requests])
                reply = [[write(one, sample) for sample in range(one.n)] for one in need.requests]
            else:
                reply = Rule(lambda _, step: rate(step)).score(need.items, "min")
    return rounds, settled


def a_search(prompt="?", continues=True, stop=(), **settings):
    config, sampling = SearchConfig(**settings), SamplingConfig(max_new_tokens=6)
    return Search(Problem(prompt=prompt), config, sampling, Request(prompt, stop=stop), continues)


def reading(*lines):
    """A policy that writes these in turn. Each is its own score. One without a line break ends its trace."""
    left = iter(lines)
    return lambda *_: Completion(text := next(left), "pause" if text.endswith("\n") else "stop", tokens=1)


def test_dvts_keeps_the_best_of_each_subtree_where_a_beam_keeps_the_best_of_all():
    lines = ".9\n", ".8\n", ".2\n", ".3\n", ".1", ".7", ".6\n", ".1", *[".5"] * 4
    beam, dvts = (
        driven(a_search(method=m, n=4, width=2), reading(*lines), float)[0] for m in ("beam", "dvts")
    )
    assert beam[1] == [(".9\n", 2), (".8\n", 2)]
    assert dvts == [[("", 2), ("", 2)], [(".9\n", 2), (".3\n", 2)], [(".3\n.6\n", 2)]]


def test_rebase_shares_out_what_is_left_by_a_softmax_of_the_rewards():
    lines = ".7\n", ".9\n", ".5\n", ".1\n", ".11\n", ".12\n", ".3", ".4", *[".5"] * 6
    rounds, _ = driven(a_search(method="rebase", n=8), reading(*lines), float)
    assert rounds == [[("", 8)], [(".9\n", 4), (".7\n", 2)]]  # 6 times 0.64, and 2 times 0.67, rounded up


def test_adaptive_samples_once_while_the_prm_is_sure_and_tries_again_only_the_doubtful_step():
    rounds, settled = driven(a_search(n=16), reading(".95\n", ".1\n", ".96\n", ".97"), float)
    assert rounds == [[("", 1)], [(".95\n", 1)], [(".95\n", 1)], [(".95\n.96\n", 1)]]
    assert list(dict.fromkeys(settled)) == ["", ".95\n", ".95\n.96\n"]


def test_adaptive_drops_a_prefix_that_cannot_win_and_keeps_to_its_budget():
    rounds, _ = driven(a_search(n=4), reading(".6", ".59\n", ".58\n", ".57\n"), float)
    assert [prefix for one in rounds for prefix, n in one for _ in range(n)] == [""] * 4


def test_adaptive_finishes_a_trace_even_if_copies_have_used_up_its_budget():
    def write(request, _):
        return Completion(".4\n", "pause" if request.prefix.count("\n") < 3 else "stop", tokens=1)

    driven(search := a_search(n=4), write, float)
    assert choose(search.found, "adaptive", Verifier()).text == ".4\n" * 4


def test_adaptive_finishes_a_trace_whatever_was_cut_off_before_a_settled_step():
    def write(request, _):
        text = next(texts, ".4")
        return Completion(text, "length" if text == "…" else "pause" if "\n" in text else "stop", tokens=0)

    texts = iter([".95\n", "…", ".95\n", "…", ".95\n", ".4\n", ".4\n", ".4\n"])
    driven(search := a_search(n=2), write, float)
    assert choose(search.found, "adaptive", Verifier())


@pytest.mark.parametrize(("sure", "samples"), [(0.7, 2), (1, 8)])
def test_adaptive_asks_a_chat_api_for_whole_replies(sure, samples):
    def write(request, _):
        assert not (request.prefix or request.pause)
        return Completion(next(texts), "stop", tokens=2)

    texts, search = iter([".9\n.2", *[f".9\n.8{n}" for n in range(7)]]), a_search(continues=False, sure=sure)
    driven(search, write, float)
    assert len(search.found.branches) == samples


@pytest.mark.parametrize("method", METHODS)
def test_what_is_settled_is_never_taken_back(method):
    def write(request, _):
        text = ""
        for _ in range(1 if request.pause else 6):
            text += rng.choice([".1", ".5", ".6", ".91", ".95", ".99"])
            if rng.random() < 0.25:
                return Completion(text, "stop", tokens=1)
            text += "\n"
        return Completion(text, "pause" if request.pause else "length", tokens=1)

    early = 0
    for seed in range(400):
        rng, search = random.Random(seed), a_search(method=method, n=1 + seed % 8)
        _, settled = driven(search, write, float)
        if best := choose(search.found, method, Verifier()):
            assert all(later.startswith(earlier) for earlier, later in pairwise([*settled, best.text]))
            early += bool(settled[-1])
        assert len(search.found.branches) <= 2 * 6 * (1 + seed % 8)
    assert (early > 40) == METHODS[method].stepwise


def test_a_step_is_still_thinking_if_the_end_of_that_lay_past_it():
    driven(search := a_search(n=1), reading(".95\n.96\n</think>\n.97\n", ".96\n</think>\n.97", ".97"), float)
    assert [branch.thinking for branch in search.found.branches] == [True, False, False]


def test_a_stop_text_may_begin_in_an_earlier_step():
    search = a_search(n=1, stop=("5\n.7",))
    driven(search, reading(".95\n", ".77\n"), float)
    assert choose(search.found, "adaptive", Verifier()).text == ".9"


@pytest.mark.parametrize(("method", "chosen"), [("beam", "get"), ("adaptive", "get"), ("majority", "drop")])
def test_an_agent_s_turn_is_one_step_and_its_earlier_turns_decide_nothing(method, chosen):
    def calling(name):
        return Message(role="assistant", content="a\nb", tool_calls=[{"function": {"name": name}}])

    def write(request, _):
        assert not request.pause
        return Completion("raw", "stop", tokens=1, message=calling(next(names)))

    def rate(step):
        return {"old": 0.01, "drop": 0.2, "get": 0.6}[step.calls[0]["name"]] if step.tool_calls else 1

    names, history = iter(["drop", "get", "drop"]), [Message(role="user", content="?"), calling("old")]
    prompt = with_tools([*history, Message(role="tool", content="1")], [{"name": "get"}])
    driven(search := a_search(prompt, method=method, n=3), write, rate)
    best = choose(search.found, method, Verifier())
    assert best.calls[0]["name"] == chosen and best.score.scores == [best.reward] == [rate(best.message)]
