"""Taking a problem and a response out of text that another program has put through a chat template."""

import re

_BAR = "[|\uff5c]"
# ChatML (Qwen, SmolLM), Llama 3, Gemma, Granite, DeepSeek, Phi and Mistral.
_TURN = re.compile(
    r"<\|?im_start\|?>(\w+)(?:<\|im_sep\|>|\n)"
    r"|<\|start_(?:header_id|of_role)\|>(\w+)<\|end_(?:header_id|of_role)\|>"
    r"|<start_of_turn>(\w+)\n"
    rf"|<{_BAR}(user|assistant|system){_BAR}>"
    r"|\[(/?INST)\]",
    re.IGNORECASE,
)
_CONTROL = re.compile(rf"<{_BAR}[\w\u2581]{{1,40}}{_BAR}>|<(?:/?s|im_end|end_of_turn|bos|eos|pad)>")
_ROLES = {"inst": "user", "/inst": "assistant", "model": "assistant"}


def plain(text: str) -> str:
    """Without control tokens."""
    return _CONTROL.sub("", text).strip()


def last_exchange(text: str) -> tuple[str, str] | None:
    """The last user turn and all that follows the assistant's header after it, if the template is known."""
    asked: tuple[int, int] | None = None
    user = previous = answered = None
    for turn in _TURN.finditer(text):
        name = turn[turn.lastindex or 0].lower()
        role = _ROLES.get(name, name)
        if previous == "user" and user is not None:
            asked, answered = (user, turn.start()), None
        if role == "assistant" and asked and answered is None:
            answered = turn.end()
        previous, user = role, turn.end()
    return None if asked is None or answered is None else (plain(text[slice(*asked)]), text[answered:])


def split_query(query: str, prompt: str | None) -> tuple[str, str]:
    """OpenRLHF's query is its prompt, or the end of a long one, and then the response."""
    response = None
    if prompt:
        for part in (prompt, prompt[-200:], prompt.strip()):
            if (start := query.find(part)) >= 0:
                response = query[start + len(part) :]
                break
    if response is None and (exchange := last_exchange(query)):
        prompt, response = prompt or exchange[0], exchange[1]
    if response is None or prompt is None:
        raise ValueError("it does not hold its prompt, and has no known chat template; send `prompts` too")
    exchange = last_exchange(prompt)
    return exchange[0] if exchange else plain(prompt), plain(response)
