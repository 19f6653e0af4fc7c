"""Finding the final answer in a response."""

import json
import re
from contextlib import suppress

from prm.answers.equivalence import spelled_alike
from prm.answers.reading import MOST_CHARACTERS, read
from prm.answers.sentences import SENTENCE_END, answer_in
from prm.answers.units import is_measure
from prm.text import marks

_NEW_QUESTION = re.compile(
    r"^[ \t#*\[]*+(?:question|problem|q|user|human"
    r"|问题|问|题目|問題|문제|frage|aufgabe|pregunta|problème|вопрос|задача)"
    rf"(?: ?\d+)?[\]*]*+ ?[:：]|{marks.END.pattern}",
    re.IGNORECASE | re.MULTILINE,
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?: *\{| +(?=[-\w\\]))")
_INSIDE = re.compile(r"(?:[\d^_/]|[\^_}]\{|\\(?:d?frac|sqrt)\{|(?:n['\u2019]t|\bnot) \$?)\Z")
_GOES_ON = re.compile(
    r"[\^/万亿][^\s$,.。]{0,20}|[ ]?(?:\\?%|(?:[mb]illion|thousand)\b"
    r"|(?:\\(?:sqrt|pi|times|cdot|d?frac)(?![A-Za-z])|[+*] ?\d)(?:(?!\\[\])])[^$\n=,]){0,80})"
)
_PLACEHOLDER = re.compile(
    r"(?:\\\w+\{|[\s.{}<>?_]|\\[,; ]|\\[lc]?dots|\\quad|your|final|answer|here)*+", re.I
)
_TAGGED = re.compile(
    rf"(?i:{marks.ANSWER_OPEN}|<final[ _]answer>)|(?P<closes>(?i:{marks.ANSWER_CLOSE}|</final[ _]answer>))"
)
_JSON = re.compile(r"""["'](?:final[ _]?)?answer["']\s*+:\s*+""", re.IGNORECASE)
_MARKER = re.compile(r"(?<!#)####[ \t]*+([^#\s][^\n]*)")
_STATEMENT = re.compile(
    r"(?:(?:answer|correct (?:option|choice))(?: to (?:the|this) \w+)? (?:is|would be|should be)\b:?+"
    r"|^A:|answer\**+ ?[:：=]"
    r"|(?:答案|答え|正解|정답|답|答)(?:\**+[:：]|[是为為は은选][:：]?)|故选|(?:réponse|antwort|respuesta|resposta|risposta|ответ)"
    r"(?: finale?| correcta| correcte)?(?:\**+ ?:| (?:est|ist|lautet|es|é|è)\b:?))"
    r"(?![ *]*+\n\s*+1[.)] )[\s*]*+(?=\S)",  # not before a numbered list, which is the working
    re.IGNORECASE | re.MULTILINE,
)
_RETRACTION = re.compile(
    r"\b(?:wait|actually|no,|oops|sorry|but|however|correction|mistake|slip|wrong|instead)|不对", re.I
)
_SUPPOSED = re.compile(r"\b(?:suppose|assume|assuming|if|whether)(?: that)? (?:the )?(?:final )?\Z", re.I)
_TAKEN_BACK = re.compile(
    r"[.!,]\s+(?:no,? wait|wait,? no|oops|(?:actually|wait|but),? "
    r"(?:no\b|(?:that|this)(?: is|'s) (?:wrong|incorrect|not))|(?:actually|wait|no),? it(?: is|'s) )|不对",
    re.IGNORECASE,
)
_DISPLAY = re.compile(r"\\\[((?:(?!\\\[).){0,600}?)\\\]|\$\$([^$]{0,600})\$\$", re.DOTALL)
_INTRODUCTION = re.compile(r"^\W*+(?:(?:step|part) \d+\W*$|\d+[.)]$|#(?!###))|:\**$", re.IGNORECASE)
_LIST_MARK = re.compile(r"^[\s*]*+(?:step \d+\**[:.]\**|\d+[.)](?= )|[-•](?= [A-Za-z]{2}))", re.IGNORECASE)
_LAST_STATEMENTS, _MOST_BOXES = 8, 32


def final_answer(response: str) -> str | None:
    """What is boxed or marked as the answer; or else stated as it; or else said by the closing sentence.

    Thinking does not count, nor a question of its own that a model runs on into.
    """
    parts = _NEW_QUESTION.split(marks.after_thinking(response))
    for number, part in enumerate(parts[:_LAST_STATEMENTS]):
        if marked := _marked(part):
            return marked[0] if len(marked[0] or "") <= MOST_CHARACTERS else None
        if number in (0, len(parts) - 1) and (closing := _closing(part)):
            return closing
    return None


def marks_answer(response: str) -> bool:
    """Whether it boxes, tags or announces an answer, where a closing sentence may be only one more step."""
    return any(_marked(marks.after_thinking(response)))


def last_box(text: str) -> str | None:
    return _boxed(text)[0]


def _marked(text: str) -> list[str | None]:
    """Empty if the text marks no answer; `[None]` if it marks one that cannot be read."""
    tags = list(_TAGGED.finditer(text))
    if opening := next((tag for tag in reversed(tags) if not tag["closes"]), None):
        stop = next((tag.start() for tag in tags if tag.start() > opening.start()), len(text))
        if inner := text[opening.end() : stop].strip():
            return _marked(inner) or [_closing(inner) if "\n" in inner else _statement(inner)]
    boxed, end = _boxed(text)
    rest = text[end:]
    if not end and (keys := list(_JSON.finditer(text))):
        return [_json_value(text[keys[-1].end() :][: 2 * MOST_CHARACTERS])]
    marker = _marker(rest)
    if end and not (marker or _RETRACTION.search(rest)):
        return [
            boxed
            if boxed is None or read(boxed).is_math
            else _statement(_unwrapped(boxed), math=True) or boxed
        ]
    rest = _DISPLAY.sub(_one_line, rest[marker.end() if marker else 0 :])
    stated = list(_STATEMENT.finditer(rest))[-_LAST_STATEMENTS:]
    lines = [rest[found.end() :][: 2 * MOST_CHARACTERS] for found in stated]
    for found, said in zip(reversed(stated), reversed(lines), strict=True):
        answer = _statement(line := said.partition("\n")[0])
        # "I hope the answer is clear" takes no answer back.
        if (answer and read(answer).is_math) or re.search(r"[\d\\]", SENTENCE_END.split(line)[0]):
            doubted = _SUPPOSED.search(rest[: found.start()][-40:]) or _TAKEN_BACK.search(said[:200])
            return [None if doubted else answer]
    if marker:
        return [_statement(marker[1])]
    return [boxed] if end else [_statement(lines[-1].partition("\n")[0])] if lines else []


def _boxed(text: str) -> tuple[str | None, int]:
    """The last box that is not empty, and its end. Boxes in one clause, as of two roots, are one answer."""
    boxes: list[str] = []
    following, end = len(text), 0
    for found in reversed(list(_BOX.finditer(text))):
        content, stop = _box_content(text, found, following)
        if content is None:
            end = end or stop
            break
        between = text[stop:following]
        apart = len(between) > 60 or re.search(r"[.!?。]|\n\s*\n|=\s*\S.*=|approx|\n.*[A-Za-z]{4}", between)
        if boxes and (apart or _RETRACTION.search(between) or between.strip() == "="):
            break
        following = found.start()
        if not _PLACEHOLDER.fullmatch(content):
            if (content := _with_neighbours(content, text[: found.start()][-20:], between)) is None:
                return None, end or stop
            boxes, end = [content, *boxes], end or stop
        if len(boxes) > _MOST_BOXES:
            return None, end
    distinct = dict.fromkeys(spelled_alike(boxes) if len(boxes) > 1 else boxes)
    return ", ".join(filter(None, distinct)) or None, end


def _with_neighbours(content: str, before: str, after: str) -> str | None:
    """A box may hold only a part of what is said, as in `-\\boxed{5}` or `\\boxed{5} million`."""
    if _INSIDE.search(before):
        return None
    whole = "-" * before.endswith(("-", "\u2212")) + content
    if more := _GOES_ON.match(after):
        return f"{whole}{more[0].rstrip('.,;。 ')}"
    unit = re.match(r"\$? ([A-Za-z]{2,}(?:/[a-z]+|\^\d|[²³])?)(?![\w/^])", after)
    return (
        f"{whole} {unit[1]}" if unit and is_measure(unit[1]) and read(f"{whole} {unit[1]}").is_math else whole
    )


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


def _marker(text: str) -> re.Match[str] | None:
    """GSM8K's `#### 18`. Markdown's headings look the same, but text follows them."""
    found = list(_MARKER.finditer(text))
    numbered = [one[1].strip() for one in found[:2]] == ["1", "2"]
    for one in found[:_LAST_STATEMENTS] + found[_LAST_STATEMENTS:][-1:]:
        line = one[1].strip()
        if not text[one.end() :].strip():
            return None if _STATEMENT.search(line) or re.match(r"\W*Step\b", line) else one
        if (
            not (numbered or re.search(r"(?<![\\\w])[A-Za-z]{3,}\b(?![({])|^\W*\w+[.):](?!\d)", line))
            and read(line).is_math
        ):
            return one
    return None


def _statement(line: str, math: bool = False) -> str | None:
    if len(line) > 2 * MOST_CHARACTERS:
        return None
    first, *later = SENTENCE_END.split(line)
    return None if later and re.match(r"Or\b", later[0]) else answer_in(first, words=not math)


def _unwrapped(text: str) -> str:
    return re.sub(r"\\text\w*\{([^{}]*)\}", r" \1 ", text) if len(text) <= MOST_CHARACTERS else ""


def _json_value(text: str) -> str | None:
    if quoted := re.match(r"""(["'])((?:\\.|(?!\1)[^\\])*)\1""", text):
        # LaTeX is as often written with one backslash as with two.
        return _statement(quoted[2].replace("\\\\", "\\") if "\\\\" in quoted[2] else quoted[2])
    with suppress(ValueError, RecursionError):
        value, stop = json.JSONDecoder().raw_decode(text)
        return None if value is None or isinstance(value, dict) else text[:stop].replace('"', "")
    return None


def _one_line(display: re.Match[str]) -> str:
    return " ".join((display[1] or display[2] or "").split())


def _closing(text: str) -> str | None:
    line = _DISPLAY.sub(_one_line, text.strip()[-2 * MOST_CHARACTERS :]).strip().rpartition("\n")[2]
    if len(line) > MOST_CHARACTERS or _INTRODUCTION.search(line) or line.startswith("#"):
        return None
    sentences = [one for one in SENTENCE_END.split(_LIST_MARK.sub("", line)) if one.strip()]
    while len(sentences) > 1 and re.match(r"(?i)(?:I )?hope|let me know|done|that's it", sentences[-1]):
        sentences.pop()
    alone = re.fullmatch(r"\W*[A-Za-z]+\W*", text)
    answer = answer_in(sentences[-1], words=bool(alone)) if sentences else None
    # A response that breaks off in mid-sum has not answered.
    return None if answer and re.fullmatch(r"[\d\s()]+(?:[-+*][\d\s()]+)+", answer) else answer
