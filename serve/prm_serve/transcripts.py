"""Taking a problem and a response out of text that another program has put through a chat template."""

import re
from collections import deque
from collections.abc import Iterator

_BAR = "[|\uff5c]"
# ChatML (Qwen, SmolLM), Llama 3, Gemma, Granite, DeepSeek, Phi and Mistral.
_TURN = re.compile(
    r"<\|?im_start\|?>(\w+)(?:<\|im_sep\|>|\n)"
    r"|<\|start_(?:header_id|of_role)\|>(\w+)<\|end_(?:header_id|of_role)\|>"
    r"|<start_of_turn>(\w+)\n"
    rf"|<{_BAR}((?i:user|assistant|system)){_BAR}>"
    r"|\[(/?INST)\]"
)
_CONTROL = re.compile(rf"<{_BAR}[\w\u2581]{{1,40}}{_BAR}>|<(?:/?s|im_end|end_of_turn|bos|eos|pad)>")
_ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant"}


def plain(text: str) -> str:
    """Without control tokens."""
    return _CONTROL.sub("", text).strip()


def last_exchange(text: str) -> tuple[str, str] | None:
    """The last user turn that is answered, and all after the assistant's header, if the template is known."""
    found = deque(_exchanges(text), maxlen=1)
    return _parts(text, *found[0]) if found else None


def _first_exchange(text: str) -> tuple[str, str] | None:
    return next((_parts(text, *found) for found in _exchanges(text)), None)


def _parts(text: str, asked: slice, answered: int) -> tuple[str, str]:
    return plain(text[asked]), text[answered:]


def _exchanges(text: str) -> Iterator[tuple[slice, int]]:
    """Where each answered user turn is, and where its answer begins."""
    family = user = asked = None
    for turn in _TURN.finditer(text):
        family = family or turn.lastindex
        if turn.lastindex != family:  # another template's marks are someone's text
            continue
        name = turn[family or 0].lower()
        role = _ROLES.get(name, name)
        if user is not None:
            asked = slice(user, turn.start())
        if role == "assistant" and asked:
            yield asked, turn.end()
            asked = None
        user = turn.end() if role == "user" else None


def split_query(query: str, prompt: str | None) -> tuple[str, str]:
    """OpenRLHF's query is its prompt, or the end of a long one, and then the response."""
    for part in (prompt, prompt[-200:], prompt.strip()) if prompt else ():
        if (start := query.find(part)) >= 0:
            return _problem(prompt or ""), plain(query[start + len(part) :])
    # Not the last: a policy could then write an easy exchange of its own, and be scored on that.
    if exchange := _first_exchange(query):
        return _problem(prompt) if prompt else exchange[0], plain(exchange[1])
    raise ValueError("it does not hold its prompt, and has no known chat template; send `prompts` too")


def _problem(prompt: str) -> str:
    exchange = last_exchange(prompt)
    return exchange[0] if exchange else plain(prompt)
