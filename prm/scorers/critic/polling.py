"""Putting questions to a critic, and counting its votes."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

from prm.policies.base import Completion, Request
from prm.policies.reply_cache import cache_key, prompt_key
from prm.scorers.critic.chat_model import ChatModel
from prm.scorers.critic.config import VOTES
from prm.scorers.critic.layouts import NO_ERROR, Answer, Question, Review, Reviewing, Vote
from prm.scoring import UNREADABLE, Failed
from prm.settings import derive_seed

log = logging.getLogger(__name__)

# For each question, its answer and the tokens that were generated for it.
Poll = Callable[[Sequence[Question]], list[tuple[Answer | Failed, int]]]
_Ballot = tuple[Completion, Vote | None]


def review_all(plans: Sequence[Reviewing], poll: Poll) -> list[tuple[Review | Failed, int]]:
    """Runs the plans side by side. Equal questions, as about a shared prefix, are asked once."""
    results, spent = dict[int, Review | Failed](), [0] * len(plans)
    waiting = dict(enumerate(map(next, plans)))
    while waiting:
        keys = {number: _key(question) for number, question in waiting.items()}
        distinct = {keys[number]: question for number, question in waiting.items()}
        answers = dict(zip(distinct, poll(list(distinct.values())), strict=True))
        waiting = {}
        for number, key in keys.items():
            answer, tokens = answers[key]
            answers[key], spent[number] = (answer, 0), spent[number] + tokens
            if isinstance(answer, Failed):
                results[number] = answer
                continue
            try:
                waiting[number] = plans[number].send(answer)
            except StopIteration as end:
                results[number] = end.value
    return [(results[number], spent[number]) for number in range(len(plans))]


def vote(
    model: ChatModel, votes: int | None, questions: Sequence[Question]
) -> list[tuple[Answer | Failed, int]]:
    """Without a number of `votes`, one greedy reply is enough if its verdict has a probability."""
    first = Request("", n=votes or 1, greedy=votes in (None, 1), tail=True)
    ballots = _ballots(model, questions, first)
    if votes is None:
        unsure = [
            n for n, ((reply, one),) in enumerate(ballots) if not (reply.skipped or (one and one.chances))
        ]
        if any(ballots[n][0][1] and not ballots[n][0][0].tail for n in unsure):
            _warn_of_votes(model.name)
        more = _ballots(model, [questions[n] for n in unsure], Request("", n=VOTES - 1, seed=1))
        for number, others in zip(unsure, more, strict=True):
            ballots[number] += others
    return [_counted(*pair, model) for pair in zip(questions, ballots, strict=True)]


def sample(model: ChatModel, seed: int, questions: Sequence[Question]) -> list[tuple[Answer | Failed, int]]:
    """One sampled reply each, taken at its word."""
    ballots = _ballots(model, questions, Request("", seed=seed))
    return [_counted(*pair, model) for pair in zip(questions, ballots, strict=True)]


def _key(question: Question) -> str:
    return cache_key(prompt_key(question.prompt))


def _ballots(model: ChatModel, questions: Sequence[Question], like: Request) -> list[list[_Ballot]]:
    """A question's seed comes from its text, so no other item in the call changes its replies."""
    requests = [
        replace(like, prompt=one.prompt, prefix=one.opening, seed=derive_seed(like.seed, _key(one)))
        for one in questions
    ]
    return [
        [(reply, question.read(reply) if reply.finish_reason == "stop" else None) for reply in replies]
        for question, replies in zip(questions, model.reply(requests), strict=True)
    ]


def _counted(question: Question, ballots: Sequence[_Ballot], model: ChatModel) -> tuple[Answer | Failed, int]:
    tokens = sum(reply.tokens for reply, _ in ballots)
    if not (read := [(reply, one) for reply, one in ballots if one]):
        return _failure([reply for reply, _ in ballots], model), tokens
    totals = Counter[str]()
    for _, one in read:
        totals.update(one.chances or {one.verdict: 1})
    # A tie goes to the later error, as it does at the threshold.
    verdict = max(totals, key=lambda word: (totals[word], word in (NO_ERROR, "yes"), len(word), word))
    # Or a text that quotes the critic's way of finding fault would leave only the votes that pass it.
    if {question.judged.silenced(reply.text) for reply, one in ballots if not one} - {None, verdict}:
        message = (
            "No verdict could be read: some of the critic's verdicts cannot be told apart from quotations "
            "of the text that it judged."
        )
        return Failed.of(UNREADABLE, message), tokens
    critique = next((reply for reply, one in read if one.verdict == verdict), read[0][0]).text
    chances = {word: total / len(read) for word, total in totals.items()}
    return Answer(chances, verdict, model.redact(critique), len(read)), tokens


def _failure(replies: Sequence[Completion], model: ChatModel) -> Failed:
    if all(reply.skipped for reply in replies):
        return Failed.of("too_long", "The trace does not fit the critic's context.")
    cut_off = sum(reply.finish_reason != "stop" for reply in replies)
    advice = f" {cut_off} of them ran out of tokens: raise scorer.critic.max_new_tokens." if cut_off else ""
    return Failed.of(
        UNREADABLE,
        f"No verdict could be read in the critic's replies, of which there were {len(replies)}.{advice} "
        f"The first ends: {model.redact(replies[0].text)[-200:]!r}",
    )


@cache
def _warn_of_votes(name: str) -> None:
    log.warning(
        "The critic %s gives no log-probabilities, so each verdict is a vote among %d replies. To change "
        "that number, set scorer.critic.votes.",
        name,
        VOTES,
    )
