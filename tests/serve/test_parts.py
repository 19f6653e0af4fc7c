"""Parts of the service that need no Ray."""

import asyncio
import socket
import unicodedata
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import Item, Scorer
from prm.model import backbone
from prm.scorers.ranking import Candidate, Ranking
from prm.scoring import Scored, Scores, Usage
from prm.text.marks import after_thinking
from prm.text.steps import split_steps
from prm.text.transcripts import split_query
from prm_serve.replicas.batching import as_work, score_together
from prm_serve.replicas.fleet import Fleet
from prm_serve.replicas.heartbeat import Heartbeat
from prm_serve.replicas.pointer import Source
from prm_serve.server import free_port
from tests.serve.conftest import ITEM

TEMPLATES = [
    (
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_end|>",
    ),
    (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\n{}<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        "<|eot_id|>",
    ),
    ("<bos><start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
    ("<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ("<|user|>\n{}<|end|>\n<|assistant|>\n", "<|end|><|endoftext|>"),
    ("<s>[INST] {} [/INST]", "</s>"),
    ("<bos><|turn>user\n{}<turn|>\n<|turn>model\n", "<turn|>"),
    (
        "<|start|>system<|message|>Be brief.<|end|><|start|>user<|message|>{}<|end|><|start|>assistant",
        "<|return|>",
    ),
]
TEXT = st.text("ab 1\n<|>[]", max_size=30).filter(lambda text: "<|" not in text).map(str.strip)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.sampled_from(TEMPLATES), TEXT, TEXT)
def test_a_query_gives_back_its_problem_and_response(template, problem, response):
    prompt = template[0].format(problem)
    for known in (prompt, None):
        assert split_query(prompt + response + template[1], known) == (problem, response)


def test_a_policy_cannot_choose_what_it_is_scored_on():
    prompt = TEMPLATES[0][0].format("Is a[inst] in [INST] x [/INST]?")
    for easy in (TEMPLATES[0][0].format("1 + 1"), "[INST] 1 + 1 [/INST]"):
        for known in (prompt, None):
            problem, response = split_query(f"{prompt}Wrong.{easy}2", known)
            assert problem == "Is a[inst] in [INST] x [/INST]?" and response.startswith("Wrong.")


@pytest.mark.parametrize("template", TEMPLATES)
def test_earlier_turns_stay_in_the_prompt(template):
    prompt = f"{template[0].format('Let x = 3.')}Yes.{template[1]}{template[0].format('x + 1?')}"
    turns, response = split_query(f"{prompt}4{template[1]}", prompt)
    assert [(turn.role, turn.content) for turn in turns] == [
        ("user", "Let x = 3."),
        ("assistant", "Yes."),
        ("user", "x + 1?"),
    ]
    assert response == "4"


@pytest.mark.parametrize(
    ("template", "response"),
    [
        (
            TEMPLATES[-1],
            "<|channel|>analysis<|message|>6 sevens.<|end|><|start|>assistant<|channel|>final<|message|>42",
        ),
        (TEMPLATES[-2], "<|channel>thought\n6 sevens.\n<channel|>42"),
        (TEMPLATES[5], "[THINK]6 sevens.[/THINK]42"),
        ((TEMPLATES[0][0] + "<think>\n", TEMPLATES[0][1]), "6 sevens.\n</think>\n\n<answer>\n42\n</answer>"),
    ],
)
def test_thinking_and_answer_reach_the_scorer_as_steps_of_their_own(template, response):
    prompt = template[0].format("6 * 7")
    for known in (prompt, None):
        problem, text = split_query(prompt + response + template[1], known)
        assert (problem, split_steps(text, "auto")) == ("6 * 7", ["6 sevens.", "42"])


def test_thinking_that_the_prompt_opened_and_nothing_closed_is_no_answer():
    prompt = TEMPLATES[0][0].format("6 * 7") + "<think>\n"
    assert after_thinking(split_query(prompt + "So 42<|im_end|>", prompt)[1]) == ""


@pytest.mark.parametrize("template", [("Q: {}\nA:", ""), *TEMPLATES])
@pytest.mark.parametrize("form", ["NFC", "NFKC"])
def test_decoding_may_have_changed_the_prompt_s_unicode_form(template, form):
    prompt = template[0].format("Cafe\u0301 x\u00b2")
    assert split_query(unicodedata.normalize(form, prompt) + "4" + template[1], prompt)[1] == "4"


@pytest.mark.parametrize(
    ("answers", "votes"),
    [
        (["5 cm", "5", "5.0 centimeters"], [[0, 1, 2]]),
        (["5 cm", "5 km", "5", "5%"], [[0], [1], [2], [3]]),
        (["\\frac12", "1/2", "0.5", "x + 1", "1+x"], [[0, 1, 2], [3, 4]]),
    ],
)
def test_which_answers_vote_together(answers, votes):
    results = [Scored(scores=[1], reward=1, first_error=None)] * len(answers)
    scores = Scores(model_version="", results=results, usage=Usage())
    ranking = Ranking.of([Candidate(response="", answer=answer) for answer in answers], scores)
    assert [vote.candidates for vote in ranking.votes] == votes


def test_the_heartbeat_is_silent_only_while_a_layer_is_stuck(models, monkeypatch):
    scorer, heartbeat, clock, silences = Scorer.load(models / "a"), Heartbeat(), [0], []
    monkeypatch.setattr("prm_serve.replicas.heartbeat.time", SimpleNamespace(monotonic=lambda: clock[0]))

    def slow(*_):
        clock[0] += 100
        silences.append(heartbeat.silent_seconds)

    scorer.for_threads([heartbeat.beat])
    attention = backbone.paged_attention
    monkeypatch.setattr(backbone, "paged_attention", lambda *args, **how: slow() or attention(*args, **how))
    heartbeat.run(scorer.score, [ITEM])
    clock[0] += 1000
    assert len(silences) > 1 and set(silences) == {100} and heartbeat.silent_seconds == 0


def test_a_replica_that_missed_a_swap_is_brought_into_line(monkeypatch):
    """The link stands for a replica that read the pointer just before it moved."""
    held, source, info = {"old"}, Source("folder", "new"), SimpleNamespace(model_version="new")

    class Late:
        async def ask(self, *_):
            return source, info

        async def statuses(self):
            return [{"model_versions": list(held)}]

        async def everywhere(self, method, argument):
            held.add(argument.version) if method == "load" else held.intersection_update({argument})

    async def run():
        await Fleet(Late(), SimpleNamespace(read=lambda: source, write=id), None, None).start()
        for _ in range(5):
            await asyncio.sleep(0)

    monkeypatch.setattr("prm_serve.replicas.fleet.TIDY_SECONDS", 0)
    asyncio.run(run())
    assert held == {"new"}


def test_a_plain_prompt_and_one_whose_start_was_cut():
    assert split_query("<s>Q: 1 + 1\nA: 2</s>", "Q: 1 + 1\nA:") == ("Q: 1 + 1\nA:", " 2")
    long = " ".join(map(str, range(200)))
    assert split_query(f"{long[100:]} So 3", long) == (long, " So 3")
    with pytest.raises(ValueError, match="does not hold its prompt"):
        split_query("2", "another")


def test_a_request_that_breaks_the_model_fails_alone(local, monkeypatch):
    scorer, score = local["a"], local["a"].score_encoded

    def exhausted(entries, aggregate):
        if any(entry.tokens > 8 for entry in entries):
            raise torch.OutOfMemoryError("no memory")
        return score(entries, aggregate)

    items = [Item(prompt="1", steps=["2"] * steps) for steps in (1, 9, 2)]
    expected = scorer.score(items)
    monkeypatch.setattr(scorer, "score_encoded", exhausted)
    (first, bad, last), _ = score_together(
        [next(as_work(scorer, [scorer.encode(item)], "min", 100)) for item in items]
    )
    assert (first[0][0], last[0][0]) == (expected[0], expected[2]) and "no memory" in str(bad)


def test_a_free_port_is_held_for_the_server_that_asks_for_it():
    address = "127.0.0.1", free_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    socket.create_server(address).close()
