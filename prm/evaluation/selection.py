"""Choosing the best solutions, or pairs, to fine-tune a policy on."""

import hashlib
import os
from collections import Counter
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from prm.errors import InputError
from prm.evaluation.candidates import Reading, cut_by_user, read_all
from prm.io.files import write_lines
from prm.io.rows import Data
from prm.io.spool import spooled
from prm.io.text_rows import column_name
from prm.job import JobSettings
from prm.records import Record, Reference, Trace
from prm.results import Output, Result
from prm.runtime.resuming import held, new_outputs, scratch
from prm.scorers.named import Model, open_scorer
from prm.scoring import Aggregate, Scored, unread
from prm.tasks import task_of
from prm.tasks.base import credit_of
from prm.tasks.verifier import Verifier
from prm.text.messages import Message, Prompt, Tools, as_messages, prompt_text, tools_apart
from prm.text.steps import SplitRule


class Selected(Record):
    """A row for SFT or DPO, in TRL's form. Its replies are messages if its prompt is."""

    # A trainer would read these too.
    _names = "labels", "label", "correct", "messages", "text", "response", "steps", "solution"

    prompt: Prompt
    completion: Prompt | None = None
    chosen: Prompt | None = None
    rejected: Prompt | None = None
    answer: Reference = None
    harmful: bool | None = None
    reward: float  # the PRM's, of the better one


class SelectedRun(Record):
    """An agent's run for SFT. Under `reward`, a reader would take the PRM's reward for its outcome."""

    _names = *Selected._names, "prompt", "reward"

    messages: list[Message]
    tools: Tools
    prm_reward: float

    @model_validator(mode="before")
    @classmethod
    def _take_tools(cls, given: Any) -> Any:
        """It has no prompt to put them in."""
        return given


class SelectionSummary(Result):
    problems: int
    selected: int
    left_out: dict[str, int]  # problems, by the reason
    skipped_rows: int


def select(
    model: Model,
    data: Data,
    *,
    to: Literal["sft", "dpo"] = "sft",
    aggregate: Aggregate = "min",
    chat: bool = False,
    out: str | Path | None = None,
    overwrite: bool = False,
    config: JobSettings | None = None,
    **settings: Any,
) -> Output[Selected | SelectedRun, SelectionSummary]:
    """Of each problem's candidates, the one with the highest reward; for `dpo`, the lowest too.

    Where verdicts are known they come first, so that a wrong answer is never taught over a right one.
    With `chat`, text prompts become messages too, so that TRL applies the policy's chat template.
    """
    config = JobSettings.of(config, settings, "scorer")
    reasons, places = Counter[str](), dict[bytes, int]()
    kinds = set[type[Selected | SelectedRun]]()
    if to not in ("sft", "dpo"):
        raise InputError(f"`to=` is {to!r}, but must be sft or dpo.")
    reader = config.reader(data)
    if out and isinstance(data, str | os.PathLike) and Path(out).resolve() == Path(data).resolve():
        raise InputError(f"{out} is the data itself, and would be overwritten. Use another `out=`.")

    def key(trace: Trace) -> str:
        kinds.add(SelectedRun if trace.is_run else Selected)
        if len(kinds) > 1:
            raise InputError(
                f"{reader.source} holds both agents' runs and plain responses. Put each kind in a file of "
                "its own."
            )
        if trace.is_run and to == "dpo":
            raise InputError(
                "DPO pairs cannot be made from an agent's runs. Select the best runs for fine-tuning with "
                "`to=sft`."
            )
        if not trace.is_run and trace.steps != trace.segments:
            raise InputError(
                "A trace has context between its steps, such as a tool's output, which SFT and DPO would "
                "teach the policy to write. Remove such traces, or give them as `messages`."
            )
        places.setdefault(_place(trace), len(places))
        return prompt_text(trace.posed)

    with (
        held(Path(out)) if out and overwrite else new_outputs(Path(out) if out else None),
        Verifier(config.verification) as verifier,
        spooled(cut_by_user(reader.candidates(), config), key) as spool,
        read_all(spool, model, scorer := open_scorer(model, config.scorer), verifier, aggregate) as groups,
        scratch(None) as folder,
    ):
        lines, split = dict[tuple[int, int], str](), config.own_split or scorer.info().split
        for group in groups:
            if isinstance(found := _selected(group, to, "lines" if split == "auto" else split, chat), str):
                reasons[found] += 1
            else:
                lines[places[_place(group[0].trace)], len(lines)] = found.line(exclude_none=True)
        if not lines:
            raise InputError(
                "Nothing can be selected, since every problem was left out. The count for each reason is "
                f"{dict(reasons)}."
            )
        write_lines(path := Path(out or folder / "selected.jsonl"), (lines[place] for place in sorted(lines)))
        summary = SelectionSummary(
            problems=len(lines) + reasons.total(),
            selected=len(lines),
            left_out=reasons,
            skipped_rows=reader.skipped,
        )
        return Output(kinds.pop(), summary, path, temporary=not out)


def _place(trace: Trace) -> bytes:
    return hashlib.blake2b(prompt_text(trace.posed).encode(), digest_size=12).digest()


def _is_prefilled(trace: Trace) -> bool:
    """Then the policy did not write its start, and another trainer would teach that too."""
    return any(cell for name, cell in trace.columns.items() if column_name(name) == "prefill")


def _selected(group: list[Reading], to: str, split: SplitRule, chat: bool) -> Selected | SelectedRun | str:
    """Or else the reason why there is none."""
    if not (group := [one for one in group if not _is_prefilled(one.trace)]):
        return "prefilled"
    judged = [
        (1.0 if verdict is None else credit_of(verdict), result, trace)
        for trace, result, verdict in group
        if verdict is not None or not trace.labels  # or it may be only a prefix
    ]
    ranked = [(credit, one.reward, trace) for credit, one, trace in judged if isinstance(one, Scored)]
    lost = [credit for credit, one, _ in judged if unread(one)]
    if not ranked:
        return "unread" if lost else "unscored"
    (credit, reward, best), worst = max(ranked, key=itemgetter(0, 1)), min(ranked, key=itemgetter(0, 1))
    if max(lost, default=0) > credit:
        return "unread"
    if not credit:
        return "none_right"
    if to == "dpo" and (worst[:2] == (credit, reward) or worst[2].text == best.text):
        return "unread" if lost else "no_preference"
    if best.is_run:
        opening, tools = tools_apart(best.prompt or [])
        turns = [
            Message(role="assistant", content=one) if isinstance(one, str) else one for one in best.segments
        ]
        return SelectedRun(messages=opening + turns, tools=tools, prm_reward=reward, columns=best.columns)

    prompt = as_messages(best.prompt) if chat else best.prompt

    def reply(trace: Trace) -> Prompt:
        steps, count = trace.steps, trace.reasoning_steps
        text = trace.response or task_of(trace).write(steps[:count], steps[count:], split).rstrip()
        return text if isinstance(prompt, str) else [Message(role="assistant", content=text)]

    sides = {"chosen": best, "rejected": worst[2]} if to == "dpo" else {"completion": best}
    replies = {name: reply(trace) for name, trace in sides.items()}
    return Selected.model_validate(dict(best.problem) | replies | {"prompt": prompt, "reward": reward})
