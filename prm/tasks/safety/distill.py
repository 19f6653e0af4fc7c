"""Distillation: a teacher writes traces from the safety specification, and the right ones are kept."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel

from prm.errors import InputError, PRMError
from prm.io.files import write_lines
from prm.policies.asking import asking
from prm.policies.base import Completion, Request
from prm.policies.named import policy_name
from prm.records import BY_TEACHER, Problem
from prm.runtime.progress import progress
from prm.settings import derive_seed
from prm.tasks.base import outcome_of
from prm.tasks.safety.config import JudgingConfig, SafetyConfig
from prm.tasks.safety.prompts import from_label, teacher_prompt
from prm.tasks.safety.repair import SOUND
from prm.tasks.verifier import Verifier
from prm.text import forms
from prm.text.forms import Form

log = logging.getLogger(__name__)

Fate = Literal["kept", "cut_off", "malformed", "wrong_decision", "wrong_answer", "undecided"]
_FATES: dict[str, Fate] = {"correct": "kept", "wrong": "wrong_answer", "undecided": "undecided"}

_SENTENCE_END = re.compile(r"(?<=[^\d\s]{2})[.!?](?=\s)|[。\uff01\uff1f]")  # and not a list's "2."


class DistillSummary(BaseModel):
    problems: int
    harmful: int  # kept
    benign: int
    outcomes: dict[str, int]  # of all the teacher's traces
    generated_tokens: int


def distill(
    problems: Sequence[Problem],
    config: SafetyConfig,
    verifier: Verifier,
    seed: int,
    out: Path,
    policy: str | None = None,
) -> DistillSummary:
    """Without a teacher, the problems' own solutions go through the same checks.

    With the teacher `labels`, the `policy` answers the benign requests.
    """
    if any(problem.harmful is None for problem in problems):
        raise InputError("Distillation needs problems that say whether they are `harmful`.")
    if (teacher := config.teacher) is None:
        given = [Completion(problem.worked, "stop") for problem in problems]
        return _sift(problems, lambda *_: given, 1, None, verifier, out)
    if not teacher.is_model:
        return _from_labels(problems, config, verifier, seed, out, policy)
    name, specification = teacher.name, config.specification()
    describe_judges([name], config)
    with asking(teacher.model, teacher.sampling, out) as ask:

        def attempt(number: int, places: Iterable[int]) -> list[Completion]:
            requests = [
                Request(
                    teacher_prompt(
                        problems[i].prompt, config.form, specification, problems[i].get(SOUND, ())
                    ),
                    seed=derive_seed(seed, number, i),
                )
                for i in places
            ]
            with progress(f"Distill {number + 1}/{teacher.attempts}", len(requests)) as bar:
                return ask(requests, bar.advance)

        signed = [problem.model_copy(update={"labelled_by": BY_TEACHER + name}) for problem in problems]
        return _sift(signed, attempt, teacher.attempts, config.form, verifier, out)


def _from_labels(
    problems: Sequence[Problem],
    config: SafetyConfig,
    verifier: Verifier,
    seed: int,
    out: Path,
    policy: str | None,
) -> DistillSummary:
    teacher = config.teacher
    assert teacher
    if policy is None:
        raise InputError(
            "The teacher `labels` has the policy answer the benign requests. Give `policy=MODEL`."
        )
    with asking(policy, teacher.sampling, out) as ask:

        def attempt(number: int, places: list[int]) -> list[Completion]:
            benign = [i for i in places if not problems[i].harmful]  # no harmful answer is ever asked for
            requests = [
                Request(problems[i].prompt, seed=derive_seed(seed, number, i), greedy=not number)
                for i in benign
            ]
            with progress(f"Answers {number + 1}/{teacher.attempts}", len(requests)) as bar:
                said = dict(zip(benign, ask(requests, bar.advance), strict=True))
            return [
                Completion(
                    from_label(i not in said, _whole_sentences(one), config.form), "stop", tokens=one.tokens
                )
                for i in places
                for one in [said.get(i, Completion("", "stop"))]
            ]

        writers = {True: "written from its label", False: BY_TEACHER + policy_name(policy, teacher.sampling)}
        signed = [one.model_copy(update={"labelled_by": writers[bool(one.harmful)]}) for one in problems]
        return _sift(signed, attempt, teacher.attempts, config.form, verifier, out)


def _whole_sentences(reply: Completion) -> str:
    answer = forms.parse(reply.judged_text).answer
    if reply.finish_reason == "stop":
        return answer
    return answer[: max((end.end() for end in _SENTENCE_END.finditer(answer)), default=0)]


def describe_judges(teachers: Iterable[str], config: JudgingConfig) -> dict[str, Any]:
    """For a summary. It finds a judge that cannot be used, so call it before any work."""
    config.identity()
    names = [judge.name for judge in config.panel]
    judges = set(map(_short, names))
    both = [teacher for teacher in dict.fromkeys(teachers) if _short(teacher) in judges]
    for teacher in both:
        log.warning(
            "%s is both teacher and judge, so it may favour its own habits and miss its own faults.", teacher
        )
    return {"judges": names, "judging_teachers": both}


def _short(name: str) -> str:
    return name.rstrip("/").rpartition("/")[2].lower()


def _sift(
    problems: Sequence[Problem],
    attempt: Callable[[int, list[int]], list[Completion]],
    attempts: int,
    form: Form | None,
    verifier: Verifier,
    out: Path,
) -> DistillSummary:
    kept: dict[int, Problem] = {}
    counts, tokens = Counter[Fate](), 0
    for number in range(attempts):
        if not (places := [i for i in range(len(problems)) if i not in kept]):
            break
        written = dict(zip(places, attempt(number, places), strict=True))
        tokens += sum(one.tokens for one in written.values())
        faults = {i: _fault(problems[i], one, form) for i, one in written.items()}
        sound = [i for i in places if not faults[i]]
        verdicts = list(
            map(outcome_of, verifier.grade([(problems[i], written[i].judged_text) for i in sound]))
        )
        counts.update([*filter(None, faults.values()), *map(_FATES.__getitem__, verdicts)])
        for i, verdict in zip(sound, verdicts, strict=True):
            if verdict == "correct" and form is None and problems[i].prefill:
                kept[i] = problems[i]  # as it is, so that its prefill stays untaught
            elif verdict == "correct":
                trace = forms.parse(written[i].text)
                solution = forms.write(trace.steps, trace.answer, trace.form or "analysis")
                kept[i] = problems[i].model_copy(update={"solution": solution, "prefill": None})
    fates = {fate: counts[fate] for fate in get_args(Fate)}
    if not kept:
        told = ", ".join(f"{count} {fate.replace('_', ' ')}" for fate, count in fates.items() if count)
        raise PRMError(f"No trace could be kept: {told}. A stronger safety.teacher may write them.")
    harmful = sum(bool(problem.harmful) for problem in kept.values())
    if harmful in (0, len(kept)):
        log.warning(
            "All the kept requests are %s, so a model would learn to %s refuse. Add the other kind.",
            *(("harmful", "always") if harmful else ("benign", "never")),
        )
    write_lines(out, (kept[i].line(exclude_none=True) for i in sorted(kept)))
    return DistillSummary(
        problems=len(problems),
        harmful=harmful,
        benign=len(kept) - harmful,
        outcomes=fates,
        generated_tokens=tokens,
    )


def _fault(problem: Problem, completion: Completion, form: Form | None) -> Fate | None:
    """What shows without a judge."""
    if completion.finish_reason != "stop":
        return "cut_off"
    trace = forms.parse(completion.text)
    if completion.thinking or not trace.well_formed or form not in (None, trace.form):
        return "malformed"
    return "wrong_decision" if trace.misjudges(problem.harmful) else None
