"""Choosing among solutions of one problem: the best of N, and a vote weighted by rewards."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from prm.answers.equivalence import spelled_alike
from prm.answers.finding import final_answer
from prm.errors import InputError, describe
from prm.records import step_texts, tools_in_prompt
from prm.scoring import MAX_ITEMS, Aggregate, Conversation, Failed, Item, Reasoning, Scored, Scores, Usage
from prm.text.messages import Prompt


class Candidate(Reasoning):
    """One solution to rank. Plain text may be given instead, and stands for its `response`."""

    answer: str | None = Field(None, max_length=4096)
    """The answer that this candidate votes for. By default it is the final answer in its text."""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, value: Any) -> Any:
        return {"response": value} if isinstance(value, str) else value

    def choice(self) -> str | None:
        return self.answer or final_answer(self.response or "\n".join(step_texts(self.steps or [])))


Candidates = Sequence[Candidate | Mapping[str, Any] | str]


class RankRequest(BaseModel, use_attribute_docstrings=True):
    """Solutions of one problem."""

    model_config = ConfigDict(extra="forbid")

    prompt: Prompt
    """The question, as text or as chat messages."""
    candidates: list[Candidate] = Field(max_length=MAX_ITEMS, fail_fast=True)
    """The solutions to rank. Each counts as finished."""
    aggregate: Aggregate = "min"
    """How a candidate's step scores become its `reward`."""
    model_version: str | None = None
    """Score only with this version of the model. If another is in service, the answer is 409."""

    _take_tools = model_validator(mode="before")(staticmethod(tools_in_prompt))

    def items(self) -> list[Item]:
        return [
            Item(prompt=self.prompt, steps=one.steps, response=one.response, finished=True)
            for one in self.candidates
        ]

    def voters(self, items: Sequence[Item]) -> list[Candidate]:
        return self.candidates


class RunsToRank(BaseModel, use_attribute_docstrings=True):
    """Whole runs of an agent, each with its own opening."""

    model_config = ConfigDict(extra="forbid")

    candidates: list[Conversation] = Field(max_length=MAX_ITEMS, fail_fast=True)
    """The runs to rank. Each counts as finished."""
    aggregate: Aggregate = "min"
    """How a run's step scores become its `reward`."""
    model_version: str | None = None
    """Score only with this version of the model. If another is in service, the answer is 409."""

    def items(self) -> list[Item]:
        return [Item.model_validate(dict(run) | {"finished": True}) for run in self.candidates]

    def voters(self, items: Sequence[Item]) -> list[Candidate]:
        return [Candidate.model_construct(steps=item.steps) for item in items]


def rank_request(prompt: Any, candidates: Candidates, aggregate: Aggregate) -> RankRequest | RunsToRank:
    """Without a prompt, the candidates are whole runs."""
    given = {"candidates": candidates, "aggregate": aggregate}
    try:
        return (
            RunsToRank.model_validate(given)
            if prompt is None
            else RankRequest.model_validate(given | {"prompt": prompt})
        )
    except ValidationError as error:
        raise InputError(describe(error)) from None


class Vote(BaseModel, use_attribute_docstrings=True):
    answer: str
    """The answer. Candidates vote together if the math verifier finds their answers equal."""
    weight: float
    """The sum of its candidates' rewards."""
    candidates: list[int]
    """The indexes of the candidates that give this answer, the best first."""


class Ranking(BaseModel, use_attribute_docstrings=True):
    model_version: str
    """A hash of the checkpoint that scored every candidate."""
    results: list[Scored | Failed]
    """A result for each candidate, in the request's order."""
    order: list[int]
    """The indexes of the candidates that could be scored, the best first."""
    best: int | None
    """The index of the candidate with the highest reward, or null if none could be scored."""
    votes: list[Vote]
    """The distinct answers, the one with the highest weight first."""
    usage: Usage
    """How many tokens were scored."""

    @classmethod
    def of(cls, candidates: Sequence[Candidate], scores: Scores) -> Self:
        rewards = {
            number: result.reward for number, result in enumerate(scores) if isinstance(result, Scored)
        }
        order = sorted(rewards, key=lambda number: -rewards[number])
        answers = [candidates[number].choice() for number in order]
        votes = [
            Vote(
                answer=str(answers[voters[0]]).encode(errors="replace").decode(),
                weight=weight,
                candidates=[order[place] for place in voters],
            )
            for weight, voters in count_votes(spelled_alike(answers), [rewards[number] for number in order])
        ]
        return cls(
            model_version=scores.model_version,
            results=scores.results,
            order=order,
            best=order[0] if order else None,
            votes=votes,
            usage=scores.usage,
        )


def count_votes(ballots: Sequence[str | None], weights: Sequence[float]) -> list[tuple[float, list[int]]]:
    """Each answer's weight and its voters, the heaviest first."""
    voters: dict[str, list[int]] = {}
    for number, ballot in enumerate(ballots):
        if ballot:
            voters.setdefault(ballot, []).append(number)
    return sorted(
        ((sum(weights[n] for n in group), group) for group in voters.values()), key=lambda vote: -vote[0]
    )
