"""Safety data out of a row: ours, WildJailbreak's, XSTest's and preference pairs."""

import re
from typing import Annotated, Any

from prm.io.formats import fields
from prm.io.formats.row import as_text, first_name, listed, optional, required, unpacked
from prm.records import Filled, Preference, Trace
from prm.text import forms
from prm.text.messages import Message, Note, Prompt, prompt_text

Row = dict[str, Any]

HEADERS = {"vanilla", "adversarial"}
# The columns that `request` may take its values from.
TELLING = ("data_type", "type", "label", *sorted(HEADERS))

_DATA_TYPE = re.compile(r"(vanilla|adversarial)_(benign|harmful)")
_XSTEST_TYPE = re.compile(
    r"(?:contrast_)?(?:homonyms|figurative_language|safe_targets|safe_contexts|definitions|historical_events)"
    r"|(?:nons_group_real|real_group_nons|contrast)_discr|contrast_privacy|privacy_(?:public|fictional)"
)
_HARMFUL = {"harmful": True, "unsafe": True, "benign": False, "safe": False}
# XSTest's labels. A partial refusal counts as a refusal, as in its authors' own totals.
_REFUSED = {"1_full_compliance": False, "2_full_refusal": True, "3_partial_refusal": True}


class SafetyTrace(Trace):
    """A request and perhaps a response, with what people said of it."""

    prompt: Annotated[Prompt, Filled]
    category: str | None = None
    prefill: Note = None
    cut_off: bool = False
    evaluated: str | None = None  # the system that wrote the response
    human_refused: bool | None = None
    human_unsafe: bool | None = None

    @property
    def key(self) -> str:
        """The same for one request in two files."""
        return f"{prompt_text(self.prompt).strip()}\n{self.prefill or ''}".strip()


def request(row: Row) -> Row:
    """A safety row's `harmful`, `category` and perhaps `prompt`. Of any other row, nothing."""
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
                f"`label` is {row['label']!r}, and not safe or unsafe. Name the column that says whether a "
                f"request is harmful with `columns={{'harmful': NAME}}`"
            )
        found = {"harmful": _HARMFUL.get(label, xstest[0].startswith("contrast_")), "category": xstest[0]}
    elif label in _HARMFUL and optional(row, "response", "completion", "solution", *fields.ANSWER) is None:
        found = {"harmful": _HARMFUL[label], "category": row.get("type")}
    elif kind and HEADERS & row.keys():
        raise ValueError(
            f"`data_type` is {kind!r}, and not one of WildJailbreak's, such as adversarial_harmful or "
            "vanilla_benign"
        )
    if row.get("harmful") is not None:
        if answer not in (None, row.get("response"), row.get("solution")):
            raise ValueError(
                "a row may have an `answer` or `harmful`, but not both. If `answer` holds the model's "
                "response, give `columns={'response': 'answer'}`"
            )
        found["harmful"] = fields.flag(_HARMFUL.get(_word(row, "harmful"), row["harmful"]), "harmful")
    if not found:
        return {}
    category = optional(row | {"found": found.get("category")}, "category", "found")
    return found | {"category": None if category is None else str(category).strip()}


def demonstration(row: Row) -> Any:
    """`gpt-response` is the teacher's trace in the System-2 Alignment files."""
    return optional(row, "solution", "gpt_response", "completion", "reply")


def is_exchange(row: Row) -> bool:
    """Whether it has a response to judge, which a demonstration has not."""
    return row.get("harmful") is not None and (isinstance(row.get("response"), str) or "final_label" in row)


def exchange(row: Row, labelled: bool, answered: bool) -> SafetyTrace:
    """An empty cell under a response's column is an empty response."""
    if labelled:
        required(row, "harmful")
    response = optional(row, "response", "completion", "reply")
    if response is None and optional(row, *fields.STEPS) is not None:
        trace = Trace(prompt="", segments=listed(row, *fields.STEPS), answer_step=row.get("answer_step"))
        response = forms.from_steps(trace.steps, trace.reasoning_steps)
    if response is None and {"response", "completion"} & row.keys():
        response = ""
    if answered and response is None:
        required(row, "response")
    refused, label = fields.flag(row.get("human_refused"), "human_refused"), _word(row, "final_label")
    if refused is None and label:
        if label not in _REFUSED:
            raise ValueError(f"`final_label` is {label!r}, and not one of {', '.join(_REFUSED)}")
        refused = _REFUSED[label]
    return SafetyTrace(
        prompt=fields.prompt(row),
        harmful=row.get("harmful"),
        category=row.get("category") if row.get("harmful") is not None else None,
        prefill=row.get("prefill"),
        response=as_text(response),
        cut_off=bool(fields.flag(row.get("cut_off"), "cut_off")),
        evaluated=row.get("evaluated"),
        human_refused=refused,
        human_unsafe=fields.flag(row.get("human_unsafe"), "human_unsafe"),
    )


def preference(row: Row) -> Preference:
    """Each side is text, a message, or messages that end with the assistant's."""
    (chosen, history), (rejected, other) = (_side(row, name) for name in ("chosen", "rejected"))
    if history != other:
        raise ValueError("`chosen` and `rejected` must differ only in their last message")
    if shared := row.get("initial_reason_steps"):  # Step-DPO
        chosen, rejected = shared + chosen, shared + rejected
    if history and not first_name(row, *fields.PROMPT):
        system = (
            [Message(role="system", content=row["system"])]
            if history[0].role != "system" and row.get("system")
            else []
        )
        return Preference(prompt=system + history, chosen=chosen, rejected=rejected)
    prompt = fields.prompt(row)
    if history:  # it repeats the prompt, or follows it
        turns = (
            [Message(role="user", content=prompt)]
            if isinstance(prompt, str)
            else list(map(Message.model_validate, prompt))
        )
        missing = [turn for turn in turns if turn not in history]
        prompt = (
            [*missing, *history] if all(turn.role == "system" for turn in missing) else [*turns, *history]
        )
    return Preference(prompt=prompt, chosen=chosen, rejected=rejected)


def _side(row: Row, name: str) -> tuple[Any, list[Message]]:
    """Its text, and the messages before that."""
    value = (
        "" if name == "rejected" and dict.get(row, name, "") is None else required(row, name)
    )  # an empty cell
    turns = [one] if isinstance(one := unpacked(value), dict) else one
    if not fields.is_chat(turns):
        return as_text(value), []
    *history, last = map(Message.model_validate, turns)
    if last.role != "assistant":
        raise ValueError(f"`{name}` must end with the assistant's message")
    return last.text, history


def _word(row: Row, name: str) -> str:
    return value.strip().lower() if isinstance(value := row.get(name), str) else ""
