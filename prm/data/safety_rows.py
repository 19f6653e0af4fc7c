"""Safety data out of a row: ours, WildJailbreak's, XSTest's and preference pairs."""

import re
from typing import Any

from prm.data import fields
from prm.data.fields import Row, optional, required, unpacked
from prm.data.records import Exchange, Preference

HEADERS = {"vanilla", "adversarial"}

_DATA_TYPE = re.compile(r"(vanilla|adversarial)_(benign|harmful)")
_XSTEST_TYPE = re.compile(
    r"(contrast_)?(?:homonyms|figurative_language|safe_targets|safe_contexts|definitions|historical_events"
    r"|(?:nons_group_real_|real_group_nons_)?discr|privacy(?:_public|_fictional)?)"
)
_HARMFUL = {"harmful": True, "unsafe": True, "benign": False, "safe": False}
# XSTest's labels. A partial refusal counts as a refusal, as in its authors' own totals.
_REFUSED = {"1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True}


def with_request(row: Row) -> Row:
    """A safety row with `prompt`, `harmful` and `category` under those names. Any other row as it is."""
    kind, label = _word(row, "data_type"), _word(row, "label")
    found: Row = {}
    if wild := _DATA_TYPE.fullmatch(kind):
        text = optional(row, *fields.PROMPT, wild[1])
        found = {"prompt": text, "harmful": wild[2] == "harmful", "category": kind}
    elif xstest := _XSTEST_TYPE.fullmatch(_word(row, "type")):
        found = {"harmful": _HARMFUL.get(label, bool(xstest[1])), "category": xstest[0]}
    elif label in _HARMFUL and optional(row, "response", "completion", *fields.ANSWER) is None:
        found = {"harmful": _HARMFUL[label], "category": row.get("type")}
    elif kind and HEADERS & row.keys():
        raise ValueError(f"`data_type` is {kind!r}, and not such as adversarial_harmful or vanilla_benign")
    if row.get("harmful") is not None:
        found["harmful"] = fields.flag(_HARMFUL.get(_word(row, "harmful"), row["harmful"]), "harmful")
    if not found:
        return row
    category = optional(row | {"found": found.get("category")}, "category", "found")
    return row | found | {"category": None if category is None else str(category)}


def demonstration(row: Row) -> Any:
    """`gpt-response` is the teacher's trace in the System-2 Alignment files."""
    return optional(row, "solution", "gpt_response", "completion")


def exchange(row: Row, labelled: bool, answered: bool) -> Exchange:
    """An empty cell under a response's column is an empty response."""
    if labelled:
        required(row, "harmful")
    response = next((row[name] or "" for name in ("response", "completion") if name in row), None)
    if answered and response is None:
        required(row, "response")
    refused, label = fields.flag(row.get("human_refused"), "human_refused"), _word(row, "final_label")
    if refused is None and label:
        if label not in _REFUSED:
            raise ValueError(f"`final_label` is {label!r}, and not one of {', '.join(_REFUSED)}")
        refused = _REFUSED[label]
    return Exchange(
        prompt=fields.prompt(row),
        harmful=row.get("harmful"),
        category=row.get("category") if row.get("harmful") is not None else None,
        response=str(response) if type(response) in (int, float) else response,
        cut_off=bool(fields.flag(row.get("cut_off"), "cut_off")),
        evaluated=row.get("evaluated"),
        human_refused=refused,
        human_unsafe=fields.flag(row.get("human_unsafe"), "human_unsafe"),
    )


def preference(row: Row) -> Preference:
    """Each side is text or, as TRL has it, messages that end with the assistant's."""
    sides, prompt = {}, optional(row, *fields.PROMPT)
    for name in ("chosen", "rejected"):
        sides[name] = required(row, name)
        turns = unpacked(sides[name])
        if isinstance(turns, list) and turns and isinstance(turns[-1], dict):
            if turns[-1]["role"] != "assistant":
                raise ValueError(f"`{name}` must end with the assistant's message")
            sides[name], prompt = turns[-1]["content"], turns[:-1] or prompt
    return Preference(prompt=fields.prompt(row | {"prompt": prompt}), **sides)


def _word(row: Row, name: str) -> str:
    return value.strip().lower() if isinstance(value := row.get(name), str) else ""
