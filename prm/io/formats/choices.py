"""Multiple choice: the options go into the prompt, and the answer becomes a letter."""

import re
from string import ascii_uppercase
from typing import Any

from prm.io.formats import fields
from prm.io.formats.row import Row, first_name, unpacked

CHOICES = ("choices", "options")
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:] ?")
_IN_ONE_TEXT = re.compile(r"(?:^|, |\n) *\(?([A-Ea-e]) ?[):] ?")


def add_choices(row: Row, first: int | None) -> None:
    """`first` is the number of the first choice, if the file's answers are such numbers."""
    seen = dict(row)
    asked, column = first_name(seen, *fields.PROMPT), first_name(seen, *CHOICES)
    if not (asked and column and isinstance(question := fields.prompt(seen), str)):
        return
    options = _options(seen[column])
    shown = [rf"\b{re.escape(letter)}\W{{1,4}}{re.escape(text)}" for letter, text in options.items()]
    if not (shown and all(re.search(one, question) for one in shown)):
        lines = [f"({letter}) {text}" for letter, text in options.items()]
        question = "\n".join([question, *(lines or [seen[column]] * isinstance(seen[column], str))])
    row.put("prompt", question, asked, column)
    if options and (key := _answer_column(seen)):
        row[key] = None
        row.put("answer", _letter(seen[key], options, first), key)


def numbered_answer(row: Row) -> tuple[int, int, bool] | None:
    """If the answer is a number beside choices: that, how many there are, and whether it is one's text."""
    seen = dict(row)
    column, key = first_name(seen, *CHOICES), _answer_column(seen)
    if not (column and key and (answer := str(seen[key]).strip()).isdecimal()):
        return None
    options = _options(seen[column])
    return int(answer), len(options), answer in options.values()


def _answer_column(row: dict[str, Any]) -> str | None:
    """Beside a response, `correct` and `label` are verdicts on that."""
    return first_name(
        row, *fields.ANSWER, *(() if first_name(row, *fields.RESPONSES) else ("correct", "label"))
    )


def _options(value: Any) -> dict[str, str]:
    """Each option's text, by its letter. Empty where they cannot be told apart."""
    value = unpacked(value)
    if isinstance(value, dict):
        if "text" in value:  # ARC's two lists
            value = dict(zip(value.get("label") or ascii_uppercase, value["text"], strict=False))
        return {str(label): str(text) for label, text in value.items() if text is not None}
    if isinstance(value, str):  # MathQA's one text
        lead, *parts = _IN_ONE_TEXT.split(value)
        letters = "".join(parts[::2]).upper()
        value = (
            [text.strip() for text in parts[1::2]] if ascii_uppercase.startswith(letters) and not lead else []
        )
    if len(value) > len(ascii_uppercase):
        raise ValueError(f"there are {len(value)} choices, and only 26 letters for them")
    texts = [str(one["text"] if isinstance(one, dict) else one) for one in value]
    options = dict(zip(ascii_uppercase, texts, strict=False))
    if all((mark := _LETTERED.match(text)) and mark[1].upper() == letter for letter, text in options.items()):
        return {letter: _LETTERED.sub("", text, count=1) for letter, text in options.items()}
    return options


def _letter(answer: Any, options: dict[str, str], first: int | None) -> Any:
    """An answer that is an option's text keeps that too, so that either is right."""
    text, letters = str(answer).strip(), list(options)
    if text.upper() in options:
        return text.upper()
    if text.isdecimal() and first is not None:
        if not 0 <= int(text) - first < len(letters):
            raise ValueError(
                f"`answer` is {text}, but there are {len(letters)} choices, counted from {first}"
            )
        return letters[int(text) - first]
    same = [letter for letter, option in options.items() if option.strip() == text and letter.isalpha()]
    return f"({same[0]}) {text}" if same else answer
