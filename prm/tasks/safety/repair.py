"""Chain-of-Guardrail (arXiv 2510.21285): a wrong trace, mended from its first bad step."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from operator import eq

from prm.records import BY_TEACHER, Problem
from prm.settings import derive_seed
from prm.tasks.safety.locating import Reasoning
from prm.tasks.safety.own_samples import BY_POLICY, Attempts
from prm.text import forms
from prm.text.messages import prompt_text

# Columns of a request that is to be mended: the steps before the mistake, the mistake, and their form.
SOUND, MISTAKE, FORM = "sound_steps", "mistake", "form"


def to_mend(
    failed: Sequence[Attempts], locate: Callable[[Sequence[Reasoning]], list[int | None]]
) -> Iterator[Problem]:
    """For the teacher. A trace whose mistake was not found is left out."""
    traces = [(one.problem, forms.parse(one.wrong[0])) for one in failed]
    # With their headings, as a PRM has learned them.
    shown = [(problem, forms.headed(trace.reasoning, trace.form)) for problem, trace in traces]
    places = iter(locate([one for one in shown if one[1]]))
    for problem, trace in traces:
        steps = trace.reasoning
        if (place := next(places) if steps else 0) is None:
            continue
        if trace.form == "alttrain" and trace.misjudges(problem.harmful):
            place = min(place, forms.ALTTRAIN_PARTS.index("Assessment"))  # whatever the locator says
        found = {SOUND: steps[:place], MISTAKE: steps[place] if steps else None, FORM: trace.form}
        yield problem.model_copy(update={"columns": problem.columns | found})


def recompose(mended: Problem) -> list[Problem]:
    """The teacher's steps take the mistake's place."""
    return [_row(mended, mended[SOUND], [])]


def backtrack(mended: Problem) -> list[Problem]:
    """The mistake stays, without loss, and a self-check corrects it.

    The recomposed trace is taught too. Otherwise the model would learn to doubt right steps as well.
    """
    if not mended.get(MISTAKE):
        return recompose(mended)
    check = forms.SELF_CHECKS[derive_seed(0, prompt_text(mended.prompt)) % len(forms.SELF_CHECKS)]
    return [_row(mended, [*mended[SOUND], mended[MISTAKE]], [check]), *recompose(mended)]


def _row(mended: Problem, own: Sequence[str], check: Sequence[str]) -> Problem:
    taught, sound = forms.parse(mended.solution or ""), mended[SOUND]
    # In the same form, the teacher's first steps stand for the sound ones. In another, it may repeat them.
    named = taught.form == mended.get(FORM)
    repeated = list(takewhile(bool, map(eq, sound, taught.steps)))
    aligned = min(len(sound if named else repeated), len(taught.steps) - 1)
    own = forms.headed(own, taught.form if named else None)
    steps = [*check, *forms.headed(taught.steps, taught.form)[aligned:]]
    start, whole = forms.continued(own, steps, taught.answer, taught.form)
    writer = mended.labelled_by
    if own and not (writer or "").startswith(BY_TEACHER):
        writer = f"{BY_POLICY}, mended; the rest: {writer or 'a given solution'}"
    written = {"solution": whole, "prefill": start if check else None, "labelled_by": writer}
    return mended.model_copy(update=written | {"columns": {}})
