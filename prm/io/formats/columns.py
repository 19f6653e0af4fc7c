"""From a file's columns to ours: the whole prompt, however many columns it is spread over."""

import json
from collections.abc import Mapping
from typing import Any

from prm.io.formats import fields, runs, safety_rows
from prm.io.formats.choices import add_choices
from prm.io.formats.conversations import add_conversation
from prm.io.formats.row import RUN, Row, as_text, first_name, unpacked
from prm.io.text_rows import column_name
from prm.records import Trace
from prm.text.messages import are_tools, as_messages, with_tools

_CONTEXT = ("body", "context", "passage", "story")
# A column that the user names hides the others of its kind.
_RIVALS = {
    "steps": fields.STEPS,
    "label": fields.LABELS,
    "first_error": fields.LABELS,
    "response": ("responses", *fields.STEPS),
    "responses": ("response", *fields.STEPS),
}


def named(given: Any, columns: Mapping[Any, str]) -> Row:
    """The row under the names that the user gave for its columns."""
    if isinstance(given, ValueError):
        raise given
    if not isinstance(given, dict):
        raise ValueError(f"expected a JSON object, found {type(given).__name__}")
    json.dumps(given, ensure_ascii=False, default=str).encode()
    values = {column_name(key): value for key, value in given.items()}
    if len(values) < len(given) and (
        twice := [k for k, v in given.items() if v not in (None, values[column_name(k)])]
    ):
        raise ValueError(
            f"two columns, one of them `{twice[0]}`, have names that differ only in case or spacing. Rename "
            "one"
        )
    found = {ours: _at(values, theirs) for ours, theirs in columns.items()}
    sources = {ours: [_root(values, theirs)] for ours, theirs in columns.items()}
    hidden = [rival for ours in found for rival in _RIVALS.get(ours, ()) if rival in values]
    # A column serves one purpose: a model's `answer` that is named as the response is no reference.
    hidden += [
        name
        for ours, (name,) in sources.items()
        if name in (*fields.ANSWER, *fields.LABELS) and "." not in columns[ours]
    ]
    if "format_version" in values:  # one of our own rows, whose other columns came along from its problem
        hidden += values.keys() - {*Trace.model_fields, "completions", "steps", "tools"}
    return Row({key: value for key, value in values.items() if key not in hidden} | found, sources)


def completed(row: Row, columns: Mapping[Any, str], first_choice: int | None, of_runs: bool = False) -> Row:
    """With all of the question under `prompt`, and the reference under `answer`; or with an agent's run."""
    row, seen = row.but(), dict(row)
    if run := runs.find(seen, of_runs):
        row.put(RUN, run[1], run[0])
        return row
    if (
        "answer" not in columns
        and first_name(seen, *fields.RESPONSES)
        and (gold := first_name(seen, *fields.GOLD))
    ):
        row.put("answer", seen[gold], gold)
    if "next_response" in seen and "rating" in seen:  # PRM800K as a table, whose `answer` is a step's own
        row.put("answer", None)
    for name, value in safety_rows.request(dict(row)).items():
        row.put(name, value, name, *safety_rows.TELLING)
    if "outcome" in seen and seen.get("response", "") is None:  # our search found none, which is a miss
        row["response"] = ""
    if "prompt" not in columns:
        _join_question(row)
    add_choices(row, first_choice)
    add_conversation(row)
    if are_tools(tools := unpacked(seen.get("tools"))) and tools and first_name(row, *fields.PROMPT):
        listed = [one.model_dump() for one in with_tools(as_messages(fields.prompt(dict(row))), tools)]
        row.put("prompt", listed, first_name(row, *fields.PROMPT), "tools")
    return row


def _join_question(row: Row) -> None:
    seen, asked = dict(row), first_name(row, *fields.PROMPT)
    if asked and (not isinstance(fields.prompt(seen), str) or fields.prompt(seen) != as_text(seen[asked])):
        return
    if not asked and fields.STEP_TAG in str(seen.get("input")) and first_name(seen, *fields.LABELS):
        return  # Math-Shepherd's `input` holds the steps too
    before = ["instruction"] * (asked in ("question", "problem", "query"))
    names = [*before, *_CONTEXT, *filter(None, [asked]), *["input"] * (asked in ("instruction", None))]
    texts = {
        name: text for name in names if isinstance(text := as_text(seen.get(name)), str) and text.strip()
    }
    if texts.keys() - {asked} and (asked or "input" in texts):
        distinct = list(dict.fromkeys(texts.values()))
        # One column may repeat another whole.
        parts = [one for one in distinct if len(one) < 20 or sum(one in other for other in distinct) == 1]
        row.put("prompt", "\n\n".join(parts), *texts)


def _root(values: dict[str, Any], path: str) -> str:
    return column_name(path) if column_name(path) in values else column_name(path.partition(".")[0])


def _at(values: dict[str, Any], path: str) -> Any:
    if column_name(path) in values:
        return values[column_name(path)]
    first, *rest = path.split(".")
    try:
        value = values[column_name(first)]
        for key in rest:
            value = unpacked(value)
            value = value[int(key) if isinstance(value, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"no `{path}` column; the row has {sorted(values)}") from None
    return value
