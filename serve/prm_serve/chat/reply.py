"""A search's result in OpenAI's form, with the scores beside it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from prm.searching.branches import Branch
from prm.searching.tree import Search
from prm.text import marks

Calls = Sequence[dict[str, Any]]


class Speech:
    """One choice's message, handed out in pieces that are never taken back."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops, self._said = stops, {"reasoning_content": "", "content": ""}
        self._begun, self._spoken = False, 0  # the number of the last branch that was handed out

    def message(self, chosen: Branch, calls: Calls) -> dict[str, Any]:
        empty = {"content": None, "tool_calls": calls} if calls else {"content": ""}
        return {"role": "assistant"} | empty | self._added(chosen, last=True)

    def deltas(self, lineage: list[Branch], ended: bool = False, calls: Calls = ()) -> list[dict[str, Any]]:
        """For a stream: one for each new step on the way to a branch, which is the first of its `lineage`."""
        new = [branch for branch in reversed(lineage) if branch.number > self._spoken]
        new = new or lineage[:ended]  # a later copy of it was sent, less what was held back
        self._spoken = max(self._spoken, lineage[0].number)
        deltas: list[dict[str, Any]] = [self._added(one, ended and one is lineage[0]) for one in new]
        deltas += [{"tool_calls": [call | {"index": place}]} for place, call in enumerate(calls)]
        deltas = list(filter(None, deltas))
        if not self._begun and (deltas or ended):
            self._begun, first = True, deltas[0] if deltas else {}
            deltas[:1] = [{"role": "assistant", "content": ""} | first]
        return deltas

    def _added(self, branch: Branch, last: bool) -> dict[str, str]:
        """Until the `last`, text that may be the start of a stop text is held back."""
        text, new = branch.text, {}
        if not last:
            begun = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        for (name, said), part in zip(self._said.items(), self._parts(branch, text), strict=True):
            if part[len(said) :]:
                new[name], self._said[name] = part[len(said) :], part
        return new

    def _parts(self, branch: Branch, text: str) -> tuple[str, str]:
        """Thinking goes apart, as model servers give it."""
        if branch.message:
            return branch.message.reasoning_content or "", branch.message.content
        start = marks.opens_thinking(text)
        closing = next((mark for mark in marks.thinking_marks(text) if not mark[2]), None)
        as_content = self._said["content"] and self._said["content"] == text[: len(self._said["content"])]
        if as_content or not (start or branch.thinking or (branch.opened and closing)):
            return "", text
        if not closing:
            return text[start:].strip(), ""
        return text[start : closing[0]].strip(), text[closing[1] :].lstrip()


def finish_reason(chosen: Branch) -> str:
    return "length" if chosen.state == "length" else "tool_calls" if tool_calls(chosen) else "stop"


def tool_calls(chosen: Branch) -> list[dict[str, Any]]:
    return (chosen.message and chosen.message.tool_calls) or []


def search_result(search: Search, chosen: Branch, with_candidates: bool) -> dict[str, Any]:
    score, fates = chosen.score, _fates(search, chosen)
    result: dict[str, Any] = {
        "steps": list(chosen.steps),
        "scores": score.scores if score else None,
        "end": score.end if score else None,
        "reward": score.reward if score else 0.0,  # it is empty, or has no end
        "fates": dict(Counter(fates)),
    }
    if score and score.critique:
        result["critique"] = score.critique
    if with_candidates:
        branches = [chosen if one.number == chosen.number else one for one in search.found.branches]
        result["candidates"] = [_candidate(search, *pair) for pair in zip(branches, fates, strict=True)]
    return result


def usage_of(usage: Counter[str]) -> dict[str, int]:
    return {
        "prompt_tokens": usage["prompt"],
        "completion_tokens": usage["completion"],
        "total_tokens": usage["prompt"] + usage["completion"],
        "scored_tokens": usage["scored"],
    }


def _candidate(search: Search, branch: Branch, fate: str) -> dict[str, Any]:
    """Only what it adds to its parent, so that a reply grows in proportion to the tokens."""
    parent = search.parent_of(branch)
    own = min(len(parent.steps), max(0, len(branch.steps) - 1))
    return {
        "id": branch.number,
        "parent": branch.parent or None,
        "text": branch.text[len(parent.text) :],
        "scores": branch.score.scores[own:] if branch.score else None,
        "reward": branch.score.reward if branch.score else None,
        "finished": branch.state == "stop",
        "fate": fate,
    }


def _fates(search: Search, chosen: Branch) -> list[str]:
    answer = {branch.number for branch in search.lineage(chosen)}
    parents = {branch.parent for branch in search.found.branches}
    used = answer | parents
    kept = {(one.text, one.state) for one in search.found.branches if one.number in used}

    def fate(branch: Branch) -> str:
        if branch.number in answer:
            return "chosen"
        if branch.failure or branch.unread:
            return "failed"
        if not branch.score:
            return "cut_off" if branch.state == "length" else "unscored"
        if branch.number in parents:
            return "continued"
        if (branch.text, branch.state) in kept:
            return "copy"
        return "outscored" if branch.state == "stop" else "dropped"

    return list(map(fate, search.found.branches))
