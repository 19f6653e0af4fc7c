"""One row of a file, which notes the columns that are read from it."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

# In JSON and in Python, one backslash before b, f, r, t, a or v gives a control character.
# Each branch starts with its control character, which lets the search skip all other text.
_BROKEN_COMMAND = re.compile(
    r"\x0c[a-z]{3}\w*|\x08[a-z]{2}\w*|\x07(?:lpha|ngle|pprox|rc)|\x0b(?:ec|ar)|\r(?:ight|ho\b|angle)"
    r"|\t(?:imes|ext\w*\{|heta\b|frac|an(?:[({^]| \w\b)|riangle|au\b|ilde)|\to\b(?<=\S\to)"
    r"|\neq\b(?<=[\w ]\neq)|\nabla\b|\nu\b(?<=\A\nu)|\ne (?<=\w\ne )\d"
)
_ESCAPES = {"\x0c": "f", "\x08": "b", "\t": "t", "\r": "r", "\x07": "a", "\x0b": "v", "\n": "n"}
# Where a run's messages are put, once they are read.
RUN = "the run's messages"


class Row(dict[str, Any]):
    """`sources` names the columns that a key was made of. To look without using, take `dict(row)`."""

    def __init__(
        self, values: dict[str, Any], sources: dict[str, list[str]], used: set[str] | None = None
    ) -> None:
        super().__init__(values)
        self.sources, self.used = sources, set[str]() if used is None else used

    def __getitem__(self, name: str) -> Any:
        self.used.update(self.sources.get(name, [name]))
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.update(self.sources.get(name, [name]))
        return super().get(name, default)

    def put(self, name: str, value: Any, *origins: str | None) -> None:
        self.sources[name] = [source for one in origins if one for source in self.sources.get(one, [one])]
        self[name] = value

    def but(self, **values: Any) -> "Row":
        return Row(dict(self) | values, self.sources | {name: [] for name in values}, self.used)


def first_name(row: dict[str, Any], *names: str) -> str | None:
    """The first of these that has a value. Asking does not use it."""
    for name in names:  # a plain loop, since this runs dozens of times for each row
        if name in row and dict.get(row, name) is not None:
            return name
    return None


def optional(row: dict[str, Any], *names: str) -> Any:
    return row[name] if (name := first_name(row, *names)) else None


def required(row: dict[str, Any], *names: str) -> Any:
    if (value := optional(row, *names)) is None:
        filled = sorted(key for key, value in row.items() if value is not None and key != RUN)
        raise ValueError(
            f"no `{names[0]}`; the row has values for {filled}. If its column has another name, "
            f"give `columns={{'{names[0]}': NAME}}`"
        )
    return value


def unpacked(value: Any) -> Any:
    """A list or object that a table holds as text, in JSON or as pandas writes it. Anything else as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints no commas, and Python would then join its neighbouring strings into one.
        if not re.search(r"""(?<!\\)['"]\s+['"](?![,\]}])""", value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def listed(row: dict[str, Any], *names: str) -> list[Any]:
    if not isinstance(value := unpacked(required(row, *names)), list):
        raise ValueError(f'`{names[0]}` must be a list, such as ["a", "b"], and not {str(value)[:40]!r}')
    return value


def as_text(value: Any) -> Any:
    """A spreadsheet, or JSON, makes a number of text that looks like one."""
    return str(value) if type(value) in (int, float) else value


def require_whole_commands(name: str, value: Any) -> None:
    """Refuses LaTeX that was typed with one backslash. A model's own slip has sound commands around it."""
    texts, waiting = list[str](), [unpacked(value)]
    while waiting:
        if isinstance(one := waiting.pop(), str):
            texts.append(one)
        elif isinstance(one, list | dict):
            waiting += one.values() if isinstance(one, dict) else one
    text, is_cell = "\0".join(texts), isinstance(value, str) and value not in texts
    typed_once = "\\\\" not in value if is_cell else "\\" not in text
    if typed_once and (found := _BROKEN_COMMAND.search(text)):
        command = _ESCAPES[found[0][0]] + re.sub(r"\W", "", found[0][1:])
        raise ValueError(
            f"`{name}` holds a control character where \\{command} was meant. In JSON and in lists, "
            f"write each backslash twice: \\\\{command}"
        )
