"""How a policy lengthens branches: by one step, or to their end."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace

from prm.policies.base import Completion, Request, SamplingConfig
from prm.searching.branches import Branch, Fork
from prm.settings import derive_seed
from prm.text.marks import closes_thinking
from prm.text.steps import pause_mark, step_end


def grow(
    forks: Sequence[Fork], asked: Request, sampling: SamplingConfig, stepwise: bool
) -> Generator[list[Request], list[list[Completion]], list[list[Branch]]]:
    """Each fork's children. A policy may pause inside a step, or past its end, so some take several calls."""
    children: list[list[Branch]] = [[] for _ in forks]
    waiting = [
        (number, replace(f, parent=replace(f.parent, spent=0))) for number, f in enumerate(forks) if f.n
    ]
    asked = replace(asked, pause=pause_mark(sampling.split)) if stepwise else asked
    while waiting:
        groups = yield [_request(fork, asked, sampling) for _, fork in waiting]
        answered, waiting = waiting, []
        for (number, fork), group in zip(answered, groups, strict=True):
            for sample, completion in enumerate(group):
                child = _stopped(fork.parent.extended(completion), asked.stop)
                if whole := _grown(child, forks[number].parent, sampling, stepwise):
                    children[number].append(whole)
                else:
                    waiting.append((number, Fork(child, 1, derive_seed(fork.seed, sample))))
    return children


def _request(fork: Fork, asked: Request, sampling: SamplingConfig) -> Request:
    room = sampling.max_new_tokens - fork.parent.tokens
    return replace(asked, prefix=fork.parent.text, n=fork.n, seed=fork.seed, max_tokens=room)


def _stopped(child: Branch, stops: Sequence[str]) -> Branch:
    """Cut at the first stop text, which may have begun in an earlier step."""
    said = child.message.content if child.message else child.text  # and not the arguments of a call
    if not (places := [place for stop in stops if (place := said.find(stop)) >= 0]):
        return child
    if not child.message:
        return replace(child, text=said[: min(places)], state="stop")
    message = child.message.model_copy(update={"content": said[: min(places)], "tool_calls": None})
    return replace(child, text=message.text, message=message, state="stop")


def _grown(child: Branch, parent: Branch, sampling: SamplingConfig, stepwise: bool) -> Branch | None:
    """None if it has further to go."""
    start, end = len(parent.text), None
    if stepwise and not child.failure:
        end = step_end(child.text, start, sampling.split, more=child.state != "stop")
    if end is not None:
        kept = math.ceil(child.spent * (end - start) / (len(child.text) - start))
        text = child.text[:end]  # which may leave out the end of its thinking
        thinking = child.thinking or (
            child.opened and closes_thinking(child.text) and not closes_thinking(text)
        )
        child = replace(child, text=text, state="pause", tokens=parent.tokens + kept, thinking=thinking)
    if child.state == "pause" and child.tokens >= sampling.max_new_tokens:
        return replace(child, state="length")
    return None if end is None and child.state == "pause" else child
