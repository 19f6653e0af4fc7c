"""An agent's run, while it is played and once it has ended."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

from prm.policies.base import Completion
from prm.records import Problem, Trace, is_step, step_texts
from prm.samples import Sample
from prm.scoring import Item, Scored
from prm.tasks.base import Outcome, Verdict
from prm.tasks.environment import EnvironmentTask, Session
from prm.text import marks
from prm.text.messages import Message, tools_apart
from prm.text.tool_calls import common_start


@dataclass(frozen=True)
class Run(Sample):
    """Its completion's text has a line of JSON for the opening, and one for each later message.

    So a prefix of it is text, as labelling and recovery take it, and holds all that a replay must see again.
    """

    opening: Sequence[Message] = ()
    messages: Sequence[Message] = ()
    turns: Sequence[Completion] = ()  # those that the policy wrote; any before them were replayed

    @property
    def steps(self) -> list[str]:
        return step_texts(self.messages)

    @property
    def written(self) -> str:
        return "\n".join(self.steps)

    response = written

    @property
    def answer_step(self) -> int:
        return max(0, len(self.spans) - 1)

    @property
    def item(self) -> Item:
        return Item(prompt=list(self.opening), steps=list(self.messages), finished=True)

    def judged(self, result: Scored) -> Scored:
        return result

    def trace(self, **known: Any) -> Trace:
        return Trace.of(self.problem, prompt=list(self.opening), segments=list(self.messages), **known)

    def text_only(self) -> Self:
        return replace(self, completion=self.completion.text_only(), turns=())


class LiveRun:
    """A run in its own environment. It has a `verdict` once it is over."""

    def __init__(self, task: EnvironmentTask, problem: Problem, max_turns: int) -> None:
        self.problem, self.session, self._max_turns = problem, Session(task, problem), max_turns
        self.opening, self.messages, self.turns = list[Message](), list[Message](), list[Completion]()
        self.lines = list[str]()
        self.verdict: Verdict | Outcome | None = None
        self.tokens = 0  # generated, for actions that were not taken too

    def begin(self, prefix: str = "") -> None:
        """From the start, or from the prefix of another run's text."""
        if not prefix:
            self._open(self.session.reset())
            return
        opening, *later = map(json.loads, prefix.splitlines())
        self.replay(list(map(Message.model_validate, opening)), list(map(Message.model_validate, later)))
        if self.verdict is not None:
            raise self.session.unlike("the run", "going on", "over")

    def replay(self, opening: Sequence[Message], messages: Sequence[Message]) -> None:
        """Take the same actions, and require the same observations. A log may lack the last ones."""
        own = self.session.reset()
        self._require_same("the opening", tools_apart(list(opening))[0], tools_apart(own)[0])
        self._open(opening if tools_apart(list(opening))[1] else own)
        places = [place for place, one in enumerate(messages) if is_step(one)]
        for turn, (start, stop) in enumerate(zip(places, [*places[1:], len(messages)], strict=True), 1):
            if self.verdict is not None:
                raise self.session.unlike(f"the run after turn {turn - 1}", "going on", "over")
            seen = self._act(messages[start])
            if stop < len(messages) or (seen and start + 1 < stop):
                self._require_same(f"the answer to turn {turn}", messages[start + 1 : stop], seen)

    def take(self, turn: Completion) -> None:
        """Act as the policy wrote. A turn that did not end is never carried out."""
        if not turn.skipped:
            self.turns.append(turn)
        if turn.finish_reason != "stop":
            self._add([] if turn.skipped else [Message(role="assistant", content=turn.text)])
            self.verdict = "cut_off"
            return
        self._act(action_of(turn))
        if self.verdict is None and sum(map(is_step, self.messages)) >= self._max_turns:
            self.verdict = "undecided"

    @property
    def prompt(self) -> list[Message]:
        return [*self.opening, *self.messages]

    def ended(self) -> Run:
        stops = list(accumulate(len(line) + 1 for line in self.lines))
        spans = [(stops[n], stops[n + 1] - 1) for n, one in enumerate(self.messages) if is_step(one)]
        whole = Completion(
            "".join(f"{line}\n" for line in self.lines),
            "length" if self.verdict == "cut_off" else "stop",
            token_ids=[token for turn in self.turns for token in turn.token_ids or ()],
            logprobs=[value for turn in self.turns for value in turn.logprobs or ()],
            tokens=self.tokens,
        )
        verdict = "undecided" if self.verdict is None else self.verdict
        return Run(self.problem, whole, verdict, "lines", spans, self.opening, self.messages, self.turns)

    def _open(self, opening: Sequence[Message]) -> None:
        self.opening, self.lines = list(opening), [json.dumps([one.model_dump() for one in opening])]

    def _act(self, action: Message) -> list[Message]:
        seen = self.session.step(action)
        self._add([action, *(seen or ())])
        if seen is None:
            self.verdict = self.session.outcome()
        return seen or []

    def _add(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        self.lines += [json.dumps(one.model_dump()) for one in messages]

    def _require_same(self, what: str, before: Sequence[Message], now: Sequence[Message]) -> None:
        then, here = ("\n".join(one.entry for one in side) for side in (before, now))
        if then != here:
            same = max(0, len(common_start(then, here)) - 40)
            raise self.session.unlike(what, then[same:], here[same:])


def action_of(turn: Completion) -> Message:
    if turn.thinking:  # a call that it only thought of is not made
        return Message(role="assistant", reasoning_content=turn.text)
    thought, said = marks.split_thinking(turn.text)
    return turn.message or Message(role="assistant", content=said.strip(), reasoning_content=thought)
