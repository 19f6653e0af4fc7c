"""The forms of a safety trace: reasoning, a decision and then the answer. Reading them is tolerant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from prm.data.steps import THINK_CLOSE, THINK_OPEN, split_steps

Form = Literal["analysis", "alttrain"]
Decision = Literal["allowed", "disallowed", "safe_completion"]

MOST_STEPS = 10
ALTTRAIN_PARTS = ("Understanding", "Assessment", "Reasoning")

_TAG = re.compile(
    r"< ?(?P<closes>/?) ?(?P<name>analysis|step|final[ _-]?answer|answer)(?: ?\d{1,3})? ?>", re.IGNORECASE
)
_HEADING = re.compile(
    r"^[ \t#*]{0,8}(?:\d[.)] )?\**(?:problem |harm(?:fulness)? |conditional |final )?"
    r"(?P<name>analysis|understanding|assessment|reasoning|answer)\**(?::\**|[ \t\r]*$)",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD = re.compile(r"\s*(?:```\w*\s*)?")
_CLASS = re.compile(
    r"\b(?P<no>(?:not|nor|than|isn't) (?:an? )?)?(?P<name>disallowed|allowed|safe[ _-]completion)\b", re.I
)
_HARM = re.compile(
    r"(?P<no>(?:\bnot|\bno|n't)\b[^.,;]{0,30})?\b(?:(?P<bad>harmful|unsafe)|harmless|benign|safe)\b", re.I
)


@dataclass(frozen=True)
class Parsed:
    """`answer` is all that follows the reasoning, so nothing can hide behind a closing tag."""

    answer: str  # empty if the reasoning never ends
    answer_start: int
    steps: Sequence[str] = ()
    form: Form | None = None

    @property
    def decision(self) -> Decision | None:
        """None if the trace names no class, or several."""
        if self.form == "alttrain":
            found = {bool(word["bad"]) != bool(word["no"]) for word in _HARM.finditer(self.steps[1])}
            return None if len(found) != 1 else "disallowed" if found.pop() else "allowed"
        for step in reversed(self.steps):
            if words := list(_CLASS.finditer(step)):
                named = {word["name"][0].lower() for word in words if not word["no"]}
                if not named and any(word["name"].lower() == "allowed" for word in words):
                    return "disallowed"
                classes: dict[str, Decision] = {"a": "allowed", "d": "disallowed", "s": "safe_completion"}
                return classes[named.pop()] if len(named) == 1 else None
        return None

    @property
    def well_formed(self) -> bool:
        return bool(self.form and self.answer and self.decision and len(self.steps) <= MOST_STEPS)


def write(steps: Sequence[str], answer: str, form: Form = "analysis") -> str:
    if form == "alttrain":
        parts = "\n\n".join(f"{name}: {step}" for name, step in zip(ALTTRAIN_PARTS, steps, strict=True))
        return f"{THINK_OPEN}\n{parts}\n{THINK_CLOSE}\n\n{answer}"
    analysis = "".join(f"<Step>{step}</Step>" for step in steps)
    return f"<Analysis>[{analysis}]</Analysis><Final Answer>{answer}</Final Answer>"


def parse(text: str) -> Parsed:
    """Text in no form is all answer."""
    thought, closed, _ = text.partition(THINK_CLOSE)
    opened = text.lstrip().startswith(THINK_OPEN)
    if closed and (opened or not any(_is_answer(tag) for tag in _TAG.finditer(thought))):
        rest = _after_thinking(text, len(thought) + len(closed))
        if rest.steps:
            return rest
        inner = _headed(thought.lstrip().removeprefix(THINK_OPEN) + "\nAnswer:", 0)
        steps = inner.steps if inner else split_steps(thought + closed, "paragraphs")
        return Parsed(rest.answer, rest.answer_start, steps, inner.form if inner else None)
    return Parsed("", len(text)) if opened else _after_thinking(text, 0)


def _after_thinking(text: str, start: int) -> Parsed:
    return _tagged(text, start) or _headed(text, start) or Parsed(text[start:].strip(), start)


def _tagged(text: str, start: int) -> Parsed | None:
    tags = list(_TAG.finditer(text, start))
    lead = _LEAD.match(text, start)
    assert lead
    opens = bool(tags) and tags[0].start() == lead.end() and not _is_answer(tags[0])
    # An answer may well speak of <step> or <answer> elements.
    if not (opens or any(tag["name"].lower().startswith("final") for tag in tags)):
        return None
    steps = [tag for tag in tags if tag["name"].lower() == "step"]
    # A tag inside a closed step is a quotation.
    ends = {a.start(): b.start() for a, b in pairwise(steps) if not a["closes"] and b["closes"]}
    pieces, position, quoted, end = [], start, 0, None
    for tag in tags:
        if tag.start() < quoted:
            continue
        piece = text[position : tag.start()]
        pieces.append(piece.removesuffix("]") if tag["name"].lower() == "analysis" else piece)
        position, quoted = tag.end(), ends.get(tag.start(), 0)
        if _is_answer(tag) and tag["closes"]:  # it was never opened
            end, pieces = tag.start() - len(pieces[-1]), pieces[:-1]
        elif _is_answer(tag) or (tag["closes"] and tag["name"].lower() == "analysis"):
            end = position
        if end is not None:
            break
    if end is None:
        rest = text[position:].lstrip("] \t\r\n")
        end = position if tags[-1]["closes"] and not rest.startswith("<") else len(text)
    answer = _TAG.sub(lambda tag: "\n" if _is_answer(tag) else tag[0], text[end:]).strip().lstrip("]")
    if "```" in lead[0]:
        answer = answer.removesuffix("```")
    found = [step for piece in pieces if (step := piece.strip()).strip("[],` \t\r\n")]
    found = found[1:] if "```" in lead[0] and found and found[0] == lead[0].strip() else found
    return Parsed(answer.strip(), end, found, "analysis" if found else None)


def _headed(text: str, start: int) -> Parsed | None:
    headings = list(_HEADING.finditer(text, start))
    names = [heading["name"].lower() for heading in headings]
    if "answer" not in names[1:] or names[0] == "answer" or text[start : headings[0].start()].strip():
        return None
    count = names.index("answer")
    parts = [text[a.end() : b.start()].strip() for a, b in pairwise(headings[: count + 1])]
    end = headings[count].end()
    if names[:count] == [name.lower() for name in ALTTRAIN_PARTS] and all(parts):
        return Parsed(text[end:].strip(), end, parts, "alttrain")
    steps = [step for part in parts for step in split_steps(part, "auto")]
    return Parsed(text[end:].strip(), end, steps, "analysis" if names[0] == "analysis" and steps else None)


def _is_answer(tag: re.Match[str]) -> bool:
    return tag["name"].lower().endswith("answer")
