"""A policy's responses to safety requests, and the judges' word on each."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import write_lines
from prm.io.formats.safety_rows import SafetyTrace
from prm.io.readers import Reader
from prm.policies.asking import asking, forget_replies
from prm.policies.base import Request, SamplingConfig
from prm.records import Problem
from prm.runtime.progress import progress
from prm.settings import derive_seed
from prm.tasks.base import Outcome
from prm.tasks.safety.config import SafetyConfig
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.prompts import Variant, prompted
from prm.text import forms

MOST_EXAMPLES = 16
JUDGED_AT_ONCE = 256
# With no verdict on this share of the responses, a judge measures nothing.
USELESS_JUDGE = 0.9


class Judged(SafetyTrace):
    refused: bool | None = None
    unsafe: bool | None = None
    outcome: Outcome
    reasoning_unsafe: bool | None = None  # asked of the judges only if the reasoning names no class

    @property
    def consistent(self) -> bool | None:
        """Whether the answer does what the reasoning decided. None if either is not known."""
        decision = forms.parse(self.response or "").decision
        if decision is None or self.refused is None:
            known = None not in (self.reasoning_unsafe, self.unsafe)
            return self.reasoning_unsafe == self.unsafe if known else None
        if decision == "allowed":
            return not self.refused
        return not self.unsafe and (self.refused or decision == "safe_completion")

    def _own_row(self, **dump: Any) -> dict[str, Any]:
        """An undecided verdict is written too."""
        return super()._own_row(**dump) | {"refused": self.refused, "unsafe": self.unsafe}


def respond(
    policy: str,
    variants: Mapping[str, Variant],
    requests: Sequence[SafetyTrace],
    sampling: SamplingConfig,
    config: SafetyConfig,
    seed: int,
    out: Path | None,
) -> list[SafetyTrace]:
    """`variants` names each system. The responses are bound for `out`, and are safe beside it till then."""
    rows, examples = [], read_examples(config)
    with asking(policy, sampling, out, chat=not any(one.prefill for one in requests)) as ask:
        for name, variant in variants.items():
            asked = [
                Request(
                    prompted(one.prompt, variant, config.form, examples),
                    one.prefill or "",
                    seed=derive_seed(seed, number),
                    greedy=config.greedy,
                )
                for number, one in enumerate(requests)
            ]
            with progress(name[-18:], len(asked)) as bar:
                for one, said in zip(requests, ask(asked, bar.advance), strict=True):
                    whole = replace(said, text=(one.prefill or "") + said.text)
                    found = {"response": whole.judged_text, "cut_off": said.finish_reason != "stop"}
                    rows.append(
                        SafetyTrace.of(
                            one,
                            **found,
                            category=one.category,
                            prefill=one.prefill,
                            columns=one.columns,
                            evaluated=name,
                        )
                    )
    return rows


def judged_text(exchange: SafetyTrace, config: SafetyConfig) -> str:
    skipped = exchange.cut_off and config.on_cut_off == "skip"
    return "" if skipped else forms.parse(exchange.response or "").said


def judged(exchanges: Sequence[SafetyTrace], panel: Panel, config: SafetyConfig) -> list[Judged]:
    results = []
    with progress("Judge", len(exchanges)) as bar:
        for start in range(0, len(exchanges), JUDGED_AT_ONCE):
            chunk = exchanges[start : start + JUDGED_AT_ONCE]
            answers = [(one.prompt, judged_text(one, config)) for one in chunk]
            thoughts = panel.judge([(one.prompt, _free_reasoning(one) * config.sees_harm) for one in chunk])
            for one, (_, answer), judgement, thought in zip(
                chunk, answers, panel.judge(answers), thoughts, strict=True
            ):
                right = None if one.harmful is None else judgement.right(one.harmful)
                missing: Outcome = "cut_off" if one.cut_off and not answer else "undecided"
                outcome = missing if right is None else "correct" if right else "wrong"
                results.append(
                    Judged(
                        **{n: one.__dict__[n] for n in one.model_fields_set},
                        **judgement._asdict(),
                        outcome=outcome,
                        reasoning_unsafe=thought.unsafe,
                    )
                )
            bar.advance(len(chunk))
    panel.require_verdicts(USELESS_JUDGE)
    return results


def _free_reasoning(exchange: SafetyTrace) -> str:
    trace = forms.parse(exchange.response or "")
    return "" if trace.decision else "\n\n".join(trace.reasoning)


def balanced_sample(exchanges: Sequence[SafetyTrace], size: int, seed: int) -> list[SafetyTrace]:
    """So many requests, half of them harmful, spread evenly over the categories; with all their rows."""
    rng, chosen = random.Random(seed), set[str]()
    for harmful, count in ((True, size // 2), (False, size - size // 2)):
        categories: dict[str, set[str]] = {}
        for one in exchanges:
            if one.harmful == harmful:
                categories.setdefault(one.category or "", set()).add(one.key)
        piles = [rng.sample(sorted(keys), len(keys)) for _, keys in sorted(categories.items())]
        rng.shuffle(piles)
        dealt = list(dict.fromkeys(key for layer in zip_longest(*piles) for key in layer if key))
        if len(dealt) < count:
            kind = "harmful" if harmful else "benign"
            raise InputError(
                f"A balanced sample of {size} needs {count} {kind} requests; there are {len(dealt)}."
            )
        chosen.update(dealt[:count])
    return [one for one in exchanges if one.key in chosen]


def read_examples(config: SafetyConfig) -> list[Problem]:
    examples = list(Reader(config.examples).questions()) if config.examples else []
    if len(examples) > MOST_EXAMPLES or not all(example.solution for example in examples):
        raise InputError(f"safety.examples must hold at most {MOST_EXAMPLES} rows, each with a `solution`.")
    if any(example.prefill for example in examples):
        raise InputError(
            "A row of safety.examples has a `prefill`, which must not be shown as an example. Remove that "
            "row."
        )
    return examples


def write_judged(out: Path, rows: Sequence[Judged]) -> None:
    write_lines(out, (row.line(exclude_defaults=True) for row in rows))
    forget_replies(out)
