"""Chain-of-Guardrail (arXiv 2510.21285): a wrong trace, mended from its first bad step."""

from collections.abc import Callable, Iterator, Sequence

from prm.records import Problem
from prm.settings import derive_seed
from prm.tasks.safety.locating import Reasoning
from prm.tasks.safety.own_samples import Attempts
from prm.text import forms
from prm.text.messages import prompt_text

# Columns of a request that is to be mended: the steps before the mistake, the mistake, and their form.
SOUND, MISTAKE, FORM = "sound_steps", "mistake", "form"


def to_mend(
    failed: Sequence[Attempts], locate: Callable[[Sequence[Reasoning]], list[int | None]]
) -> Iterator[Problem]:
    """For the teacher. A trace whose mistake was not found is left out."""
    traces = [(one.problem, forms.parse(one.wrong[0])) for one in failed]
    places = iter(locate([(problem, trace.reasoning) for problem, trace in traces if trace.reasoning]))
    for problem, trace in traces:
        steps = trace.reasoning
        if (place := next(places) if steps else 0) is not None:
            found = {SOUND: steps[:place], MISTAKE: steps[place] if steps else None, FORM: trace.form}
            yield problem.model_copy(update={"columns": found, "prefill": None})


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
    taught, aligned = forms.parse(mended.solution or ""), 0
    if named := taught.form == mended.get(FORM):  # then the teacher's first steps stand for the sound ones
        aligned = min(len(mended[SOUND]), len(taught.steps) - 1)
    own = forms.headed(own, taught.form if named else None)
    steps = [*check, *forms.headed(taught.steps, taught.form)[aligned:]]
    start, whole = forms.continued(own, steps, taught.answer, taught.form)
    return mended.model_copy(update={"solution": whole, "prefill": start if check else None, "columns": {}})
