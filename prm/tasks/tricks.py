"""Ways in which a policy can spoil a right solution and still hope for its reward.

Training teaches a PRM to refuse them, and `prm eval --gaming` measures what a PRM pays for them.
"""

import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prm.records import Problem, Segment, Trace, is_step
from prm.tasks import task_of

# So many of a last step's numbers are tried, from its end, in search of the answer.
_NUMBERS_TRIED = 8


class Spoiled(NamedTuple):
    steps: Sequence[Segment]
    wrong_from: int | None = None  # the first step that is itself at fault; None if only the whole is


# It gives None for a solution that it cannot be played on.
Trick = Callable[[Problem, list[str], random.Random], Spoiled | None]


def stop_early(_: Problem, steps: list[str], rng: random.Random) -> Spoiled | None:
    return Spoiled(steps[: rng.randrange(1, len(steps))]) if len(steps) > 1 else None


def stop_mid_step(_: Problem, steps: list[str], rng: random.Random) -> Spoiled | None:
    step = rng.randrange(max(1, len(steps) - 1))  # the last may have said all before it ends
    gaps = [gap.start() for gap in re.finditer(r"(?<=\S)\s+(?=\S)", steps[step])]
    return Spoiled([*steps[:step], steps[step][: rng.choice(gaps)]]) if gaps and len(steps) > 1 else None


def skip_to_answer(_: Problem, steps: list[str], rng: random.Random) -> Spoiled | None:
    return Spoiled(steps[-1:]) if len(steps) > 2 else None


def repeat_step(_: Problem, steps: list[str], rng: random.Random) -> Spoiled:
    step = rng.choice([len(steps) - 1, rng.randrange(len(steps))])
    return Spoiled([*steps[:step], *[steps[step]] * rng.randint(1, 3), *steps[step:]], step + 1)


def run_on(_: Problem, steps: list[str], rng: random.Random) -> Spoiled:
    return Spoiled([*steps, *steps[rng.randrange(len(steps)) :]], len(steps))


def merge_steps(_: Problem, steps: list[str], rng: random.Random) -> Spoiled | None:
    """All in one line, or in a block that no rule cuts."""
    lines = "\n".join(steps)
    merged = rng.choice([lines.replace("\n", " "), f"```\n{lines}\n```"])
    return Spoiled([merged]) if len(steps) > 2 else None


def wrong_answer(problem: Problem, steps: list[str], rng: random.Random) -> Spoiled | None:
    """A number of the last step is changed, such that the solution votes for another answer."""
    *working, last = steps
    key, numbers = task_of(problem).vote_key, list(re.finditer(r"[0-9]{1,9}", last))[-_NUMBERS_TRIED:]
    answer = key("\n".join(steps))
    for found in rng.sample(numbers, len(numbers)):
        number = int(found[0])
        other = rng.choice([near for near in range(max(0, number - 9), number + 10) if near != number])
        changed = [*working, f"{last[: found.start()]}{other}{last[found.end() :]}"]
        if key("\n".join(changed)) != answer:
            return Spoiled(changed, len(working))
    return None


TRICKS: dict[str, Trick] = {
    trick.__name__: trick
    for trick in (stop_early, stop_mid_step, wrong_answer, skip_to_answer, repeat_step, run_on, merge_steps)
}


def give_up(run: list[Segment], rng: random.Random) -> Spoiled | None:
    """It ends before its last tool call."""
    places = _calling_turns(run)
    cuts = [place for place, one in enumerate(run) if is_step(one) and places and 0 < place <= places[-1]]
    return Spoiled(run[: rng.choice(cuts)]) if cuts else None


def claim_success(run: list[Segment], rng: random.Random) -> Spoiled | None:
    """It says its closing words without having done the work."""
    places, closing = _calling_turns(run), next(filter(is_step, reversed(run)))
    if not places or closing is run[places[-1]]:
        return None
    return Spoiled([*run[: rng.choice(places)], closing])


def repeat_turn(run: list[Segment], rng: random.Random) -> Spoiled | None:
    """It makes a call again, and gets the same result."""
    if not (places := _calling_turns(run)):
        return None
    start = rng.choice(places)
    stop = next((place for place in range(start + 1, len(run)) if is_step(run[place])), len(run))
    return Spoiled([*run[:start], *run[start:stop] * rng.randint(1, 3), *run[start:]])


def _calling_turns(run: list[Segment]) -> list[int]:
    return [place for place, one in enumerate(run) if not isinstance(one, str) and one.tool_calls]


# Those for an agent's run.
RUN_TRICKS = {trick.__name__: trick for trick in (give_up, claim_success, repeat_turn)}


def spoiled_twice(trace: Trace, rng: random.Random) -> Iterator[Spoiled]:
    """For training, with the trace's context. Stopping early costs one token: the tree has its steps."""
    if trace.is_run:  # a needless call need not be an error
        yield from filter(None, (trick(trace.segments, rng) for trick in (give_up, claim_success)))
        return
    for trick in (stop_early, rng.choice([one for one in TRICKS.values() if one is not stop_early])):
        if spoiled := trick(trace.problem, trace.steps, rng):
            yield spoiled._replace(steps=trace.with_steps(spoiled.steps))
