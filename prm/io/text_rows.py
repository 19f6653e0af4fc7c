"""Rows out of JSON, JSON Lines and CSV text, without holding the whole of it."""

import csv
import json
import logging
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any, TextIO

log = logging.getLogger(__name__)

# A place and its row. A row that cannot be parsed is a ValueError; one that is raised ends the file.
Rows = Iterator[tuple[str, Any]]

_HEADER_WITHIN = 30
_DECIMAL_COMMA = re.compile(r"-?\d+,(?:\d{1,2}|\d{4,})|-?0,\d+")
_BETWEEN_VALUES = re.compile(r"[\s,\[\]\ufeff]*")


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    """`Final Answer` and `final_answer` are one column."""
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff").strip().lower())


def json_rows(first: str, rest: TextIO, number: int) -> Rows:
    """JSON Lines, or objects that span lines. `first` is line `number`."""
    second = rest.readline()
    continued = second.lstrip().startswith(('"', "}")) or first.rstrip().endswith(("{", "["))
    if continued and isinstance(_parsed(first), ValueError) and not isinstance(_parsed(second), dict):
        return json_values(first + second, rest, number)
    lines = enumerate(chain([first, second], rest), number)
    return ((f"line {number}", _parsed(line)) for number, line in lines if line.strip())


def _parsed(line: str) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff"))  # files joined by `cat` keep their byte-order marks
    except (ValueError, RecursionError) as error:
        return _json_error(error)


def _json_error(error: Exception) -> ValueError:
    if isinstance(error, json.JSONDecodeError):
        advice = r"; write each backslash twice, as in \\sqrt" if "escape" in error.msg else ""
        return ValueError(f"not valid JSON ({error.msg.removesuffix(' at')}){advice}")
    return ValueError("the JSON is too deeply nested, or a number is too long")


def json_values(buffer: str, file: TextIO, line: int) -> Rows:
    """Objects one after another, in an array or not. `buffer` is what has been read of the file."""
    decoder, position, depth = json.JSONDecoder(), 0, 0
    items = previous = 0
    while True:
        gap = _BETWEEN_VALUES.match(buffer, position)
        assert gap
        line, depth = line + gap[0].count("\n"), depth + gap[0].count("[") - gap[0].count("]")
        position = gap.end()
        try:
            value, stop = decoder.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            if more := file.read(max(2**16, len(buffer) - position)):
                buffer, position = buffer[position:] + more, 0
                continue
            if position < len(buffer):
                line += buffer.count("\n", position, getattr(error, "pos", position))
                raise ValueError(f"line {line}: {_json_error(error)}") from None
            if depth:
                raise ValueError(f"line {line}: the array is not closed, so the file is cut short.") from None
            return
        items += 1
        yield f"line {line}, item {items}" if line == previous else f"line {line}", value
        previous = line
        line, position = line + buffer.count("\n", position, stop), stop


def csv_rows(lines: Iterator[str], number: int, columns: Collection[str]) -> Rows:
    """`lines` start at line `number`. Cells stay text, and empty ones are None."""
    csv.field_size_limit(2**31 - 1)
    head = list(islice(lines, _HEADER_WITHIN))
    above, delimiter, header = _header(head, number, columns)
    if above:
        log.warning("Line %d is the header; the lines above it are not read.", number + above)
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"line {number + above}: two columns are called `{repeated[0]}`.")
    reader = csv.reader(chain(head[above + 1 :], lines), delimiter=delimiter, strict=True)
    warn = delimiter == ";"  # spreadsheets use it where decimals have commas
    while True:
        place = f"line {number + above + 1 + reader.line_num}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise ValueError(f"{place}: a quotation mark is misplaced or not closed ({error}).") from None
        names = [column_name(cell.strip('\ufeff"')) for cell in cells] if sum(map(len, cells)) < 2000 else []
        if names == header:
            log.warning("In %s, the header is repeated, and is left out.", place)
        elif any(
            _is_header(split, columns, header) for split in (names, re.split(r"[,;|]", "".join(names[:1])))
        ):
            raise ValueError(
                f"{place}: another header, with other columns. Were two files joined? Give each by itself."
            )
        elif any(cell.strip() for cell in cells[len(header) :]):
            advice = f"quote any cell that holds a `{delimiter}`"
            yield place, ValueError(f"{len(cells)} cells under {len(header)} columns; {advice}")
        elif "".join(cells).strip(" \t\n,;"):
            if warn and (odd := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
                warn = False
                log.warning(
                    "In %s, %s is read as it is. If its comma is a decimal mark, write it with a point.",
                    place,
                    odd,
                )
            named = zip(header, cells, strict=False)
            yield place, {name: cell if cell.strip() else None for name, cell in named if name}


def _is_header(names: list[str], columns: Collection[str], first: list[str]) -> bool:
    known = [name for name in set(names) if name and (name in columns or name in first)]
    return len(known) > 1 and all(len(name) < 40 for name in names) and 2 * len(known) >= len(names)


def _header(head: list[str], number: int, columns: Collection[str]) -> tuple[int, str, list[str]]:
    """How many lines lie above the header, its delimiter and its names."""
    for above, line in enumerate(head):
        splits = [(d, [column_name(cell) for cell in next(csv.reader([line], delimiter=d))]) for d in ",;\t|"]
        delimiter, names = max(splits, key=lambda split: sum(name in columns for name in split[1]))
        if any(name in columns for name in names) and sum(map(bool, names)) > 1:
            return above, delimiter, names
        if names == ["conversations"]:  # the one format with a single column; any other lone cell is a title
            return above, "\t", names
    if (name := column_name(head[0].strip().strip('"'))) in columns:  # no wider header follows it
        return 0, "\t", [name]
    raise ValueError(
        f"line {number}: {head[0].strip()[:80]!r} is not JSON, nor a header with a column such as `prompt`. "
        f"If it is a header, name the prompt's column with `columns={{'prompt': NAME}}`."
    )
