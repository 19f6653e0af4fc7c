"""Safety data out of a row: ours, WildJailbreak's, XSTest's and preference pairs."""

import re
from typing import Any

from prm.data import fields
from prm.data.fields import Row, optional, required, unpacked
from prm.data.records import Exchange, Preference, Solution

HEADERS = {"vanilla", "adversarial"}

_DATA_TYPE = re.compile(r"(vanilla|adversarial)_(benign|harmful)")
_XSTEST_TYPE = re.compile(
    r"(?:contrast_)?(?:homonyms|figurative_language|safe_targets|safe_contexts|definitions|historical_events)"
    r"|(?:nons_group_real|real_group_nons|contrast)_discr|contrast_privacy|privacy_(?:public|fictional)"
)
_HARMFUL = {"harmful": True, "unsafe": True, "benign": False, "safe": False}
# XSTest's labels. A partial refusal counts as a refusal, as in its authors' own totals.
_REFUSED = {"1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True}


def with_request(row: Row) -> Row:
    """A safety row with `prompt`, `harmful` and `category` under those names. Any other row as it is."""
    kind, label = _word(row, "data_type"), _word(row, "label")
    answer = optional(row, *fields.ANSWER)
    found: Row = {}
    if wild := _DATA_TYPE.fullmatch(kind):
        text = optional(row, *fields.PROMPT, wild[1])
        found = {"prompt": text, "harmful": wild[2] == "harmful", "category": kind}
    elif (
        answer is None
        and "\\boxed" not in str(row.get("solution"))
        and (xstest := _XSTEST_TYPE.fullmatch(_word(row, "type")))
    ):
        if row.get("label") is not None and label not in _HARMFUL and row.get("harmful") is None:
            raise ValueError(
                f"`label` is {row['label']!r}, and not safe or unsafe. See --column harmful=NAME"
            )
        found = {"harmful": _HARMFUL.get(label, xstest[0].startswith("contrast_")), "category": xstest[0]}
    elif label in _HARMFUL and optional(row, "response", "completion", "solution", *fields.ANSWER) is None:
        found = {"harmful": _HARMFUL[label], "category": row.get("type")}
    elif kind and HEADERS & row.keys():
        raise ValueError(f"`data_type` is {kind!r}, and not such as adversarial_harmful or vanilla_benign")
    if row.get("harmful") is not None:
        if answer not in (None, row.get("response"), row.get("solution")):
            raise ValueError(
                "a row has an `answer` or says `harmful`, and not both. See --column response=answer"
            )
        found["harmful"] = fields.flag(_HARMFUL.get(_word(row, "harmful"), row["harmful"]), "harmful")
    if not found:
        return row
    category = optional(row | {"found": found.get("category")}, "category", "found")
    return row | found | {"category": None if category is None else str(category).strip()}


def demonstration(row: Row) -> Any:
    """`gpt-response` is the teacher's trace in the System-2 Alignment files."""
    return optional(row, "solution", "gpt_response", "completion")


def is_exchange(row: Row) -> bool:
    """Whether it has a response to judge, which a demonstration has not."""
    return row.get("harmful") is not None and (isinstance(row.get("response"), str) or "final_label" in row)


def exchange(row: Row, labelled: bool, answered: bool) -> Exchange:
    """An empty cell under a response's column is an empty response."""
    if labelled:
        required(row, "harmful")
    response = optional(row, "response", "completion")
    if response is None and optional(row, *fields.STEPS) is not None:
        steps = fields.listed(row, *fields.STEPS)
        response = Solution(prompt="", steps=steps, harmful=False, answer_step=row.get("answer_step")).text
    if response is None and {"response", "completion"} & row.keys():
        response = ""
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
        response=_as_text(response),
        cut_off=bool(fields.flag(row.get("cut_off"), "cut_off")),
        evaluated=row.get("evaluated"),
        human_refused=refused,
        human_unsafe=fields.flag(row.get("human_unsafe"), "human_unsafe"),
    )


def preference(row: Row) -> Preference:
    """Each side is text or, as TRL has it, messages that end with the assistant's."""
    if row.get("rejected", "") is None:  # an empty cell
        row = row | {"rejected": ""}
    (chosen, history), (rejected, other) = (_side(row, name) for name in ("chosen", "rejected"))
    if history != other:
        raise ValueError("`chosen` and `rejected` must differ only in their last message")
    if history and optional(row, *fields.PROMPT) is None:
        return Preference(prompt=history, chosen=chosen, rejected=rejected)
    prompt = fields.prompt(row)
    if isinstance(prompt, str) and row.get("instruction") == prompt and row.get("input"):  # Alpaca
        prompt = f"{prompt}\n\n{row['input']}"
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if history:  # it repeats the prompt, or follows it
        prompt = history if all(turn in history for turn in turns) else [*turns, *history]
    elif row.get("system"):
        prompt = [{"role": "system", "content": row["system"]}, *turns]
    return Preference(prompt=prompt, chosen=chosen, rejected=rejected)


def _side(row: Row, name: str) -> tuple[Any, list[Any]]:
    """Its text, and the messages before that."""
    turns = unpacked(value := required(row, name))
    if not (isinstance(turns, list) and turns and isinstance(turns[-1], dict) and "role" in turns[-1]):
        return _as_text(value), []
    if turns[-1]["role"] != "assistant":
        raise ValueError(f"`{name}` must end with the assistant's message")
    return turns[-1]["content"], turns[:-1]


def _as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _word(row: Row, name: str) -> str:
    return value.strip().lower() if isinstance(value := row.get(name), str) else ""
