"""Finding the final answer in a response."""

import re

# GSM8K's marker, but not a Markdown heading such as "#### Step 2" or "#### 2. Add them".
_MARKER = re.compile(r"####[ \t]*(?!\d+[.):][ \t]+[^\W\d])([-\u2212+$\\(\[.\d][^\n]*)")
_STATEMENT = re.compile(r"(?:answer is:?|^A:|answer:)[ \t]*(\S[^\n]*)", re.IGNORECASE | re.MULTILINE)
_NUMBER = re.compile(r"(?:(?<![\w)])[-\u2212])?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?")


def final_answer(response: str) -> str | None:
    """The first `####` line; or the last box; or the last stated answer; or the last line's last number.

    The first marker counts because small models run on into a question of their own.
    """
    if marked := _MARKER.search(response):
        return marked[1].strip()
    if (boxed := _last_box(response)) is not None:
        return boxed.strip() or None
    if stated := _STATEMENT.findall(response):
        return str(stated[-1]).strip().rstrip(".")
    numbers = _NUMBER.findall(response.strip().rpartition("\n")[2])
    return numbers[-1] if numbers else None


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()]
    return None
