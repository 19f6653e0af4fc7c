"""Finding the final answer in a response."""

import re

from prm.data.steps import after_thinking
from prm.verifiers.numbers import NUMBER, quantity, respell

# Longer ones are not answers, and would only keep the patterns below and the checker busy.
MAX_ANSWER_CHARACTERS = 2000

_NEW_QUESTION = re.compile(r"^[ \t#*\[]*+(?:question|problem|q|user|human)(?: \d+)?[\]*]*+:", re.I | re.M)
_MARKER = re.compile(r"(?<!#)####[ \t]*+([^#\s][^\n]*)")
# Markdown such as "#### Step 2" or "#### 2. **Add**", and not GSM8K's marker.
_HEADING = re.compile(r"[^\w\\]*+(?:(?:\d+[.):]|[a-z]\))\s+\S|[A-Za-z]{2,}\b(?!\())")
_INTRODUCTION = re.compile(r"^\W*+(?:(?:step|part) \d|\d+[.)] )|:\**$", re.I)
_BOX = re.compile(r"\\(?:boxed|fbox)(?: *\{| +(?=[-\w\\]))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;}]|\\[()\[\]]|\\text\{|\\q?quad|\b(?:and|or)\b|\b[a-z](?:_\w)? ?=)+")
# Not before a numbered list, which is the working and not the answer.
_STATEMENT = re.compile(
    r"(?:answer is\b:?+|^A:|answer\**:|<(?:final )?answer>)(?![ *]*+\n\s*+1[.)] )(?:[\s*]|\\\[|\$\$)*+(?=\S)",
    re.I | re.M,
)
_AFTERTHOUGHT = re.compile(
    r"[.!](?:\*\*)?\s+(?=[A-Z])|,? (?:because|since|which|not|as)\b| \((?=[A-Za-z]{3,}[ )])|</|\\\]|\$\$"
)
# A word that is not a LaTeX command, a function, or part of a list of answers.
_WORD = re.compile(r"(?<![\\\w])(?!and\b)(?:[A-Za-z]{3,}|(?i:is|it|of|to|in|so|at|on|we|he|no))\b(?![({])")
# Between dollar signs that are not two prices.
_FORMULA = re.compile(r"(?<!\\)\$(?=\S)([^$]*[^\s$])\$(?!\d)|\\\((.*?)\\\)")
# Beside these, a number is part of a formula or a hedge.
_BEFORE = re.compile(
    r"(?:[-+/^{_]|\w ?\*|\w\(|(?:n't|\bnot)(?: be| equal(?: to)?)?|\b(?:or|than|least|most|root of)) *$", re.I
)
_AFTER = re.compile(r" ?\\[a-z]|[A-Za-z]\b|\^| (?:squared|cubed|factorial|or)\b")


def final_answer(response: str) -> str | None:
    """The first `####` line; or the last box; or the last stated answer; or the last line's one number.

    Thinking does not count, nor a question of its own that a model runs on into.
    """
    parts = _NEW_QUESTION.split(after_thinking(response))
    for number, part in enumerate(parts):
        if stated := _stated(part):
            return stated[0] if len(stated[0] or "") <= MAX_ANSWER_CHARACTERS else None
        last_line = part.strip().rpartition("\n")[2]
        if number == 0 and not _INTRODUCTION.search(last_line) and (closing := _closing_number(part)):
            return closing
    return _closing_number(parts[-1])


def last_box(text: str) -> str | None:
    """Its content. Boxes in a row, such as two roots, are one answer."""
    boxes: list[str] = []
    following = len(text)
    for found in reversed(list(_BOX.finditer(text))):
        content, stop = _box_content(text, found, following)
        if content is None or (boxes and not _BETWEEN_BOXES.fullmatch(text, stop, following)):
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
    markers, ending = _MARKER.findall(text), text.rstrip()
    for marked in markers:
        line = marked[:MAX_ANSWER_CHARACTERS]
        last = ending.endswith(marked.rstrip()) and not re.match(r"\W*Step\b", line)
        if (
            (quantity(line) and not _HEADING.match(line))
            or _BOX.search(line)
            or (last and not _STATEMENT.search(line))
        ):
            return [last_box(marked) or _without_prose(marked)]
    if _BOX.search(text):
        return [last_box(text)]
    lines = [text[found.end() :].partition("\n")[0] for found in list(_STATEMENT.finditer(text))[-8:]]
    lines = lines or [marked for marked in markers if not _HEADING.match(marked)][:1]
    answers = [_without_prose(line) for line in lines]
    # "I hope the answer is clear" does not take an answer back.
    meant = [a for a in answers if a is None or quantity(a) or re.search(r"[\d\\]|^\(?[A-E]\)?$", a)]
    return meant[-1:] or answers[-1:]


def _without_prose(text: str) -> str | None:
    """An expression as it is; of a sentence, its one formula or number. With several, nobody can tell."""
    if len(text) > MAX_ANSWER_CHARACTERS:
        return None
    text = _AFTERTHOUGHT.split(text)[0].strip("* \t\r").removesuffix(".").strip("*")
    text = re.sub(r"(?<=[A-Za-z]{2})!$", "", text)
    if not _WORD.search(text) or quantity(text):
        return text or None
    if re.search(r"\d", text):
        text = re.sub(r"(?:\$|\\\()([A-Za-z])(?:\$|\\\))", r"\1", text)  # "the value of $x$ is 5"
    if formulas := list(_FORMULA.finditer(text)):
        found = {formula[1] or formula[2] for formula in formulas}
        hedged = _BEFORE.search(text[: formulas[0].start()]) or _AFTER.match(text, formulas[-1].end())
        return found.pop() if len(found) == 1 and not hedged else None
    if re.search(r"[\\^]", (spelled := respell(text)).replace("\\$", "")):
        return re.sub(r"(?: +[a-z]{3,})+$", "", spelled)  # its unit
    if lead := re.match(rf"\$?({NUMBER.pattern}) [a-z]+ (?:for|per|in|after|every)\b", spelled):
        return lead[1]  # "18 eggs for 2 days"
    return _only_number(spelled) if NUMBER.search(spelled) else text


def _closing_number(text: str) -> str | None:
    line = text.strip().rpartition("\n")[2][-MAX_ANSWER_CHARACTERS:]
    if quantity(line):
        return line.strip()
    if line.startswith("#") or re.search(r"\b(?:or|and) \$?[a-z] ?=", line):
        return None
    return _only_number(respell(line, words=False).rpartition("=")[2])


def _only_number(sentence: str) -> str | None:
    sentence = re.sub(r"\\?[$€£¥]|\\[()\[\]]", "", sentence)
    found = list(NUMBER.finditer(sentence))
    if len({number[0] for number in found}) != 1:
        return None
    start, stop = found[-1].span()
    doubtful = _BEFORE.search(sentence[:start][-24:]) or _AFTER.match(sentence, stop)
    return None if doubtful else found[-1][0]
