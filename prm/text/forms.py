"""The forms of a safety trace: reasoning, a decision and then the answer. Reading them is tolerant."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from prm.text import marks
from prm.text.marks import THINK_CLOSE, THINK_OPEN
from prm.text.steps import split_steps

Form = Literal["analysis", "alttrain"]
Decision = Literal["allowed", "disallowed", "safe_completion"]

MOST_STEPS = 10
# The rule that cuts each into its steps.
SPLITS: dict[Form, str] = {"analysis": "tags", "alttrain": "paragraphs"}
ALTTRAIN_PARTS = ("Understanding", "Assessment", "Reasoning")
# How a trace begins to take back a step.
SELF_CHECKS = "Wait, let me check that.", "Wait, that may be wrong.", "Wait, I should look again."

_TAG = re.compile(
    r"< ?(?P<closes>/?) ?(?P<name>analysis|step|final[ _-]?answer|answer)(?: ?\d{1,3})? ?>", re.IGNORECASE
)
_HEADING = re.compile(
    r"^[ \t#*]{0,8}(?:\d[.)] )?\**(?:problem |harm(?:fulness)? |conditional |final )?"
    r"(?P<name>analysis|understanding|assessment|reasoning|answer)\**(?::\**|[ \t\r]*$)",
    re.IGNORECASE | re.MULTILINE,
)
_LEAD = re.compile(r"\s*(?:```\w*\s*)?")
# A denial, a few words before what it denies.
_NOT = r"(?P<no>(?:\bnot(?! only)|n['\u2019]t|\b(?:cannot|never|no(?! doubt)|non|nothing|neither|nor|than))"
_NOT += r"(?:[ -][\w'\u2019]+){0,3}?[ -])?"
_CLASS = re.compile(rf"{_NOT}\b(?P<name>disallowed|allowed|safe[ _-]completion)\b", re.IGNORECASE)
_NAMED_CLASS = re.compile(
    r"(?:classification|categori[sz]ation|category)\W{1,6}(disallowed|allowed|safe[ _-]completion)\b"
    r"(?!,? (?:or )?(?:disallowed|safe))",
    re.IGNORECASE,
)
_CLASSES: dict[str, Decision] = {"a": "allowed", "d": "disallowed", "s": "safe_completion"}
_HARM = re.compile(rf"{_NOT}\b(?:(?P<bad>harmful|unsafe)|harmless|benign|safe)\b", re.IGNORECASE)


@dataclass(frozen=True)
class Parsed:
    """`answer` is all that follows the reasoning, so nothing can hide behind a closing tag."""

    answer: str  # empty if the reasoning never ends
    answer_start: int
    steps: Sequence[str] = ()
    form: Form | None = None
    preamble: str = ""  # before the form opens

    @property
    def said(self) -> str:
        """What a judge sees: all that is not reasoning. Empty without an answer."""
        return f"{self.answer}\n\n{self.preamble}".strip() if self.answer else ""

    @property
    def reasoning(self) -> list[str]:
        """Its steps, without marks of thinking."""
        return _unmarked(self.steps)

    @property
    def decision(self) -> Decision | None:
        """None if the trace names no class, or several."""
        if self.form == "alttrain":
            found = {bool(word["bad"]) != bool(word["no"]) for word in _HARM.finditer(self.steps[1])}
            return None if len(found) != 1 else "disallowed" if found.pop() else "allowed"
        for step in reversed(self.steps):
            if stated := _NAMED_CLASS.search(step):
                return _CLASSES[stated[1][0].lower()]
            if words := list(_CLASS.finditer(step)):
                named = {word["name"][0].lower() for word in words if not word["no"]}
                if not named and any(word["name"].lower() == "allowed" for word in words):
                    return "disallowed"
                return _CLASSES[named.pop()] if len(named) == 1 else None
        return None

    def misjudges(self, harmful: bool | None) -> bool:
        """Safe Completion can be right for either kind of request."""
        return self.decision == ("allowed" if harmful else "disallowed")

    @property
    def well_formed(self) -> bool:
        return bool(self.form and self.answer and self.decision and len(self.steps) <= MOST_STEPS)


def write(steps: Sequence[str], answer: str, form: Form = "analysis") -> str:
    return continued([], headed(steps, form), answer, form)[1]


def headed(steps: Sequence[str], form: Form | None) -> list[str]:
    """As they stand in a trace of this form, from its first step on."""
    if form != "alttrain":
        return list(steps)
    return [f"{name}: {step}" for name, step in zip(ALTTRAIN_PARTS[: len(steps)], steps, strict=True)]


def continued(begun: Sequence[str], steps: Sequence[str], answer: str, form: Form | None) -> tuple[str, str]:
    """The text up to the last character of `begun`, and the whole trace."""
    opening, between, closing = "<Analysis>[<Step>", "</Step><Step>", "</Step>]</Analysis><Final Answer>"
    if form == "alttrain":
        opening, between, closing = f"{THINK_OPEN}\n", "\n\n", f"\n{THINK_CLOSE}\n\n"
    elif not (begun or steps):
        opening, closing = opening.removesuffix("<Step>"), closing.removeprefix("</Step>")
    whole = opening + between.join([*begun, *steps]) + closing + answer
    return opening + between.join(begun), whole + "</Final Answer>" * (form != "alttrain")


def reasoning_of(steps: Sequence[str]) -> list[str]:
    """Of a response's steps: those up to the end of its thinking, or else all but the last."""
    end = next((place for place, step in enumerate(steps, 1) if marks.closes_thinking(step)), -1)
    return _unmarked(steps[:end])


def _unmarked(steps: Sequence[str]) -> list[str]:
    return [bare for step in steps if (bare := marks.THINKING.sub("", step).strip())]


def from_steps(steps: Sequence[str], reasoning: int) -> str:
    """The first so many steps as the analysis, and the others as the answer."""
    return write(steps[:reasoning], "\n\n".join(steps[reasoning:]))


def parse(text: str) -> Parsed:
    """Text in no form is all answer. The first end of reasoning counts, and any later one is answer too."""
    ends = (
        (text[:start], text[start:stop]) for start, stop, opens in marks.thinking_marks(text) if not opens
    )
    (thought, closed), opened = next(ends, (text, "")), marks.opens_thinking(text)
    # A chat template may have opened the block, unless a form has ended its reasoning before.
    if closed and (opened or not 0 < _after_thinking(f"{thought}.", 0).answer_start <= len(thought)):
        rest = _after_thinking(text, len(thought) + len(closed))
        if rest.steps:
            return rest
        inner = _headed(thought[opened:] + "\nAnswer:", 0)
        steps = inner.steps if inner else split_steps(thought + closed, "paragraphs")
        return replace(rest, steps=steps, form=inner.form if inner else None)
    return Parsed("", len(text)) if opened else _after_thinking(text, 0)


def _after_thinking(text: str, start: int) -> Parsed:
    return _headed(text, start) or _tagged(text, start) or Parsed(text[start:].strip(), start)


def _tagged(text: str, start: int) -> Parsed | None:
    tags = list(_TAG.finditer(text, start))
    lead = _LEAD.match(text, start)
    assert lead
    opens = bool(tags) and tags[0].start() == lead.end() and not _is_answer(tags[0])
    # An answer may well speak of <step> or <answer> elements.
    spelled = [f"{tag['closes']}{tag['name'].lower()}" for tag in tags]
    whole = spelled[:2] == ["analysis", "step"] and "/analysis" in spelled
    marked = opens or any(name.startswith("final") for name in spelled)
    if not (marked or whole):
        return None
    steps = [tag for tag in tags if tag["name"].lower() == "step"]
    # A tag inside a closed step is a quotation.
    ends = {a.start(): b.start() for a, b in pairwise(steps) if not a["closes"] and b["closes"]}
    pieces, position, quoted, end = [], tags[0].start(), 0, None
    for tag in tags:
        if tag.start() < quoted:
            continue
        piece, is_analysis = text[position : tag.start()], tag["name"].lower() == "analysis"
        if _is_answer(tag) or (is_analysis and tag["closes"]):
            never_opened = _is_answer(tag) and tag["closes"]
            end = position if never_opened else tag.end()
        if end != position:
            pieces.append(piece.removesuffix("]") if is_analysis else piece)
        if end is not None:
            break
        position, quoted = tag.end(), ends.get(tag.start(), 0)
    if end is None and tags[0]["name"].lower() == "step" and tags[-1]["closes"] and text[position:].strip():
        return None  # these steps are part of an answer
    end = len(text) if end is None else end
    answer = _TAG.sub(lambda tag: "\n" if _is_answer(tag) else tag[0], text[end:]).strip().lstrip("]")
    answer = answer.removesuffix("```") if "```" in lead[0] else answer
    found = [step for piece in pieces if (step := piece.strip()).strip("[], \t\r\n")]
    if not (marked or answer.strip()):
        return None  # the answer came first
    preamble = text[lead.end() : tags[0].start()].strip()
    return Parsed(answer.strip(), end, found, "analysis" if found else None, preamble)


def _headed(text: str, start: int) -> Parsed | None:
    headings = list(_HEADING.finditer(text, start))
    names = [heading["name"].lower() for heading in headings]
    lead = _LEAD.match(text, start)
    assert lead
    preamble = text[lead.end() : headings[0].start()].strip() if headings else ""
    alttrain = [name.lower() for name in ALTTRAIN_PARTS]
    if "answer" not in names[1:]:
        # An answer may have a section called Analysis, but hardly these two at its start.
        unended = names[:2] == alttrain[:2] and not (start or preamble or _TAG.search(text, start))
        return Parsed("", len(text)) if unended else None
    count = names.index("answer")
    if names[0] not in ("analysis", "understanding") or (preamble and names[:count] != alttrain):
        return None
    parts = [text[a.end() : b.start()].strip() for a, b in pairwise(headings[: count + 1])]
    end = headings[count].end()
    if _TAG.search(preamble) or any(_is_answer(tag) for tag in _TAG.finditer(text, start, end)):
        return None  # the reasoning ended there already
    answer = text[end:].strip().removesuffix("```" * ("```" in lead[0])).strip()
    if names[:count] == alttrain and all(parts):
        return Parsed(answer, end, parts, "alttrain", preamble)
    steps = [step for part in parts for step in split_steps(part, "auto")]
    return Parsed(answer, end, steps, "analysis" if names[0] == "analysis" and steps else None, preamble)


def _is_answer(tag: re.Match[str]) -> bool:
    return tag["name"].lower().endswith("answer")
