"""Finding the final answer in a response."""

import re

from prm.data.steps import after_thinking
from prm.verifiers.numbers import NUMBER, quantity, respell

# Longer ones are not answers, and would only keep the patterns below and the checker busy.
MAX_ANSWER_CHARACTERS = 2000

_NEW_QUESTION = re.compile(r"^[ \t#*\[]*+(?:question|problem|q|user|human)(?: \d+)?[\]*]*+:", re.I | re.M)
_MARKER = re.compile(r"(?<!#)####[ \t]*+([^#\s][^\n]*)")
# Markdown such as "#### Step 2" or "#### 2. **Add**", and not GSM8K's marker.
_HEADING = re.compile(r"\d+[.):]\s+\S|\**[A-Za-z]{2,}\b(?!\()")
_BOX = re.compile(r"\\(?:boxed|fbox)(?: *\{| +(?=[-\w\\]))")
_STATEMENT = re.compile(
    r"(?:answer is\b:?+|^A:|answer\**:|<(?:final )?answer>)(?:[\s*]|\\\[|\$\$)*+([^\n]+)", re.I | re.M
)
_AFTERTHOUGHT = re.compile(
    r"[.!](?:\*\*)?\s+(?=[A-Z])|,? (?:because|since|which|not|as)\b| \((?=[A-Za-z]{3,}[ )])|</|\\\]|\$\$"
)
# A word that is not a LaTeX command, a function, or part of a list of answers.
_WORD = re.compile(r"(?<![\\\w])(?!and\b)(?:[A-Za-z]{3,}|(?i:is|it|of|to|in|so|at|on|we|he|no))\b(?![({])")
_DOUBT = re.compile(r"\b(?:not|or|between|than|least|most|squared|cubed|root|factorial)\b|n't\b", re.I)


def final_answer(response: str) -> str | None:
    """The first `####` line; or the last box; or the last stated answer; or the last line's last number.

    Thinking does not count, nor a question of its own that a model runs on into.
    """
    response = after_thinking(response)
    for part in _NEW_QUESTION.split(response):
        if stated := _stated(part):
            return stated[0] if len(stated[0] or "") <= MAX_ANSWER_CHARACTERS else None
    return _closing_number(response.strip().rpartition("\n")[2][-MAX_ANSWER_CHARACTERS:])


def last_box(text: str) -> str | None:
    """Its content. Boxes in a row, such as two roots, are one answer."""
    boxes: list[str] = []
    following = len(text)
    for found in reversed(list(_BOX.finditer(text))):
        content, stop = _box_content(text, found, following)
        joined = re.fullmatch(r"(?:[\s$,]|\\[()]|\\text\{|\}|\band\b|\bor\b)+", text[stop:following])
        if content is None or (boxes and not joined):
            break
        boxes.insert(0, content)
        following = found.start()
    return ", ".join(dict.fromkeys(filter(None, boxes))) or None


def _box_content(text: str, opening: re.Match[str], limit: int) -> tuple[str | None, int]:
    if not opening[0].endswith("{"):
        bare = re.split(r"[$\s]", text[opening.end() : limit], maxsplit=1)[0]
        return bare.removesuffix("."), opening.end() + len(bare)
    depth = 1
    for token in re.compile(r"\\.|[{}]").finditer(text, opening.end(), limit):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return text[opening.end() : token.start()].strip(), token.end()
    return None, limit


def _stated(text: str) -> list[str | None]:
    """Empty if the text states no answer; `[None]` if it states one that cannot be read."""
    for marked in _MARKER.findall(text):
        line = marked[:MAX_ANSWER_CHARACTERS]
        alone = text.rstrip().endswith(marked.rstrip()) and not re.match(r"\W*Step\b", line)
        if not _HEADING.match(line) or (alone and not _STATEMENT.search(line)):
            return [last_box(marked) or _without_prose(marked)]
    if _BOX.search(text):
        return [last_box(text)]
    return [_without_prose(line) for line in _STATEMENT.findall(text)[-1:]]


def _without_prose(text: str) -> str | None:
    """An expression as it is; of a sentence, its one formula or number. With several, nobody can tell."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    text = _AFTERTHOUGHT.split(text)[0].strip("* \t\r").removesuffix(".").strip("*")
    text = re.sub(r"(?<=[A-Za-z]{2})!$", "", text)
    if not _WORD.search(text) or quantity(text):
        return text or None
    formulas = re.findall(r"\$([^$]*[\\^=][^$]*)\$", text) or re.findall(r"\\\((.*?)\\\)", text)
    if not formulas and re.search(r"[\\^]", text):
        return text
    if _DOUBT.search(text):
        return None
    found = set(formulas or NUMBER.findall(respell(text))) or {text}
    if len(found) > 1 and (
        lead := re.match(rf"\$?({NUMBER.pattern}) [a-z]+ (?:for|per|in|after|every)\b", text)
    ):
        return lead[1]  # "18 eggs for 2 days"
    return found.pop() if len(found) == 1 else None


def _closing_number(line: str) -> str | None:
    if quantity(line):
        return line.strip()
    numbers = list(NUMBER.finditer(line := respell(line, words=False)))
    if not numbers or line.startswith("#"):
        return None
    before, after = line[: numbers[-1].start()].rstrip(), line[numbers[-1].end() :]
    in_formula = re.search(r"(?:[-+/^{_]|\w ?\*|\w\(|\bor|\bnot)$", before[-5:]) or re.match(
        r" ?\\[a-z]", after
    )
    return None if in_formula else numbers[-1][0]
