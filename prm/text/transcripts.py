"""Taking a prompt and a response out of text that another program has put through a chat template."""

import re
import unicodedata
from itertools import zip_longest

from prm.text import marks
from prm.text.messages import Message, Prompt

# A mark of thinking or of an answer is matched first, so that it stays.
_STAYS = rf"(?P<stays>{marks.THINKING.pattern}|{marks.ANSWER_OPEN}|{marks.ANSWER_CLOSE})"
_CONTROL = re.compile(rf"{_STAYS}|(?!\[)(?:{marks.TURN.pattern})|{marks.CONTROL.pattern}")


def plain(text: str) -> str:
    """With line breaks for turn marks and control tokens, so that no words run together."""
    return _CONTROL.sub(lambda found: found["stays"] or "\n", text).lstrip("\n").rstrip()


def split_query(query: str, prompt: str | None) -> tuple[Prompt, str]:
    """OpenRLHF's query is its prompt, or the end of a long one, and then the response."""
    turns = _turns(query)
    # The question may come without the template that the query has around it.
    bare = prompt and _answers(turns) and not _turns(prompt) and not query.startswith(prompt)
    if (
        prompt
        and not (bare and not plain(query[: turns[0].start()]))
        and (start := _after_prompt(query, prompt)) is not None
    ):
        asked = last_exchange(prompt)
        return asked[0] if asked else plain(prompt).strip(), marks.left_open(prompt) + plain(query[start:])
    # Not the last: a policy could then write an easy exchange of its own, and be scored on that.
    if not (answers := _answers(turns)):
        raise ValueError(
            "the response cannot be found in it, since it does not hold its prompt and has no known chat "
            "template; send `prompts` too"
        )
    asked = last_exchange(prompt or "")
    return asked[0] if asked else _history(query, turns[: answers[0] + 1]), plain(
        query[turns[answers[0]].end() :]
    )


def last_exchange(text: str) -> tuple[Prompt, str] | None:
    """The turns before the last answer, and all after that answer's header, if the template is known."""
    turns = _turns(text)
    if not (answers := _answers(turns)):
        return None
    return _history(text, turns[: answers[-1] + 1]), text[turns[answers[-1]].end() :]


def _after_prompt(query: str, prompt: str) -> int | None:
    """Decoding may have changed the prompt's Unicode form, or its spaces."""
    forms = dict.fromkeys([prompt, *(unicodedata.normalize(form, prompt) for form in ("NFC", "NFKC", "NFD"))])
    for part in (part for form in forms for part in (form, form[-200:], form.strip())):
        if (start := query.find(part)) >= 0:
            return start + len(part)
    turns, found = _turns(prompt), _turns(query)
    if _answers(turns) and [turn[0] for turn in turns] == [turn[0] for turn in found[: len(turns)]]:
        start, rest = found[len(turns) - 1].end(), prompt[turns[-1].end() :]
        return start + len(rest) * query.startswith(rest, start)
    return None


def _turns(text: str) -> list[re.Match[str]]:
    """The headers of one template. Another template's marks are someone's text."""
    found = list(marks.TURN.finditer(text))
    return [turn for turn in found if turn.lastindex == found[0].lastindex]


def _answers(turns: list[re.Match[str]]) -> list[int]:
    roles = list(map(marks.role_of, turns))
    return [
        at
        for at in range(1, len(roles))
        if roles[at] == "assistant" and roles[at - 1] not in ("assistant", "system")
    ]


def _history(text: str, turns: list[re.Match[str]]) -> Prompt:
    """Without the system message, since most templates write one that the user never did."""
    messages = []
    for turn, following in zip_longest(turns[:-1], turns[1:]):
        thought, said = marks.split_thinking(content := plain(text[turn.end() : following.start()]))
        if (role := marks.role_of(turn)) == "assistant":
            messages.append(Message(role=role, content=said.strip(), reasoning_content=thought.strip()))
        elif role != "system":
            messages.append(Message(role=role, content=content.strip()))
    return messages[0].content if [message.role for message in messages] == ["user"] else messages
