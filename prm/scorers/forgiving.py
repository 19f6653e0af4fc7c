"""The `forgiving` aggregate: a trace has recovered if it is right once its errors are left out.

Scores alone cannot tell. Some PRMs pass any step that follows from an error, and others fail all of them.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from prm.answers.finding import final_answer
from prm.records import Segment, is_step, step_texts, text_of
from prm.scoring import Failed, Item, Scored, Usage
from prm.text.turns import is_turn

# What is left of the reward after each wrong attempt. It is under 1, so an error always costs something.
FORGIVEN = 0.9
# Of one trace, beside the first.
MOST_READINGS = 8

Outcome = tuple[Scored | Failed, Usage]


def forgive(
    items: Sequence[Item | None], outcomes: Sequence[Outcome], score: Callable[[list[Item]], list[Outcome]]
) -> list[Outcome]:
    """`outcomes` and `score` use `min`. An item is cut into steps, or is None if nothing can mend it."""
    usages, traces = [usage for _, usage in outcomes], [_Trace(result) for result, _ in outcomes]
    plans = {number: traces[number].mend(item) for number, item in enumerate(items)}
    trials = {number: trial for number, plan in plans.items() if (trial := next(plan, None))}
    for _ in range(MOST_READINGS):
        asked, trials = trials, {}
        for number, (found, usage) in zip(asked, score(list(asked.values())), strict=True):
            usages[number] += Usage(computed_tokens=usage.computed_tokens)
            with suppress(StopIteration):
                trials[number] = plans[number].send(found)
    return [(trace.result, usage) for trace, usage in zip(traces, usages, strict=True)]


@dataclass
class _Trace:
    result: Scored | Failed

    def mend(self, item: Item | None) -> Generator[Item, Scored | Failed, None]:
        """Yields the trace with more and more left out, and updates `result` at each error that is mended.

        That is done by the very next step, or from a later turn on.
        """
        if isinstance(own := self.result, Failed):
            return
        self.result = own.model_copy(update={"recovered": False})
        segments, error, share = list(item.steps or ()) if item else [], own.first_error, 1.0
        while item and error is not None:
            start, *later = [place for place, one in enumerate(segments) if is_step(one)][error:]
            resumes = [place for place in later if place == later[0] or is_turn(text_of(segments[place]))]
            for place in resumes:
                # What the trace finally answers is no error that it has left behind.
                if _answer(kept := segments[:start] + segments[place:]) != _answer(segments):
                    return
                found = yield item.model_copy(update={"steps": kept})
                if isinstance(found, Failed):
                    self.result = found
                    return
                if found.first_error is None or found.first_error > error:
                    break
            else:
                return
            share *= FORGIVEN ** (1 + sum(is_turn(text_of(one)) for one in segments[start + 1 : place]))
            segments, error = kept, found.first_error
            reward = max(self.result.reward, share * found.reward)
            self.result = own.model_copy(update={"recovered": error is None, "reward": reward})


def _answer(segments: Sequence[Segment]) -> str | None:
    return final_answer("\n".join(step_texts(segments)))
