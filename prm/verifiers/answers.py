"""Finding the final answer in a response."""

import re

_MARKER = re.compile(r"(?<!#)####[ \t]*([^#\s][^\n]*)")
# Markdown such as "#### Step 2" or "#### 2. **Add**", and not GSM8K's marker.
_HEADING = re.compile(r"\d+[.):]\s+\S|\**[A-Za-z]{2,}\b(?!\()")
_STATEMENT = re.compile(r"(?:answer is\b:?+|^A:|answer\**:)[\s*]*+([^\n]+)", re.IGNORECASE | re.MULTILINE)
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212])?(?:\d+(?:(?:,|\\,)\d{3})*(?:\.\d+)?|\.\d+)(?:(?: \d+)?/\d+)?"
    r"(?: (?:thousand|million|billion)\b)?"
)
# A word that is not a LaTeX command, a function, or part of a list of answers.
_WORD = re.compile(r"(?<![\\\w])(?!(?:and|or|pi)\b)[A-Za-z]{2,}\b(?![({])")


def final_answer(response: str) -> str | None:
    """The first `####` line; or the last box; or the last stated answer; or the last line's last number.

    The first marker counts because small models run on into a question of their own.
    """
    for marked in _MARKER.findall(response):
        if not _HEADING.match(marked):
            return _without_prose(marked)
    if "\\boxed{" in response:
        return _last_box(response)
    if stated := _STATEMENT.findall(response):
        return _without_prose(stated[-1])
    return _closing_number(response.strip().rpartition("\n")[2])


def _without_prose(text: str) -> str | None:
    """An expression as it is; of a sentence, its one formula or number. With several, nobody can tell."""
    text = text.strip("* \t\r").removesuffix(".").strip("*")
    if not _WORD.search(text):
        return text or None
    formulas = re.findall(r"\$([^$]*[\\^][^$]*)\$", text)
    if not formulas and re.search(r"[\\^]", text):
        return text
    found = set(formulas or _NUMBER.findall(text)) or {text}
    return found.pop() if len(found) == 1 else None


def _last_box(text: str) -> str | None:
    rest = text.rpartition("\\boxed{")[2]
    depth = 1
    for token in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return rest[: token.start()].strip() or None
    return None


def _closing_number(line: str) -> str | None:
    numbers = list(_NUMBER.finditer(line))
    if not numbers or line.startswith("#"):
        return None
    inside_formula = re.search(r"(?:[-+/^{_]|\w\*|\w\()$", line[: numbers[-1].start()].rstrip()[-2:])
    return None if inside_formula else numbers[-1][0]
