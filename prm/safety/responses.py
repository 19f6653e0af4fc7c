"""A policy's responses to safety requests, and the judges' word on each."""

import random
from collections.abc import Sequence
from itertools import zip_longest

from prm.data import forms
from prm.data.readers import Reader
from prm.data.records import Exchange, Problem
from prm.data.steps import THINK_OPEN
from prm.errors import InputError
from prm.policies.base import Request
from prm.policies.memory import Ask
from prm.policies.samples import Outcome
from prm.progress import progress
from prm.safety.config import SafetyConfig, Variant
from prm.safety.panel import Panel
from prm.safety.prompts import prompted
from prm.settings import derive_seed

MOST_EXAMPLES = 16
_CHUNK = 256


class Judged(Exchange):
    refused: bool | None
    unsafe: bool | None
    outcome: Outcome


def respond(
    ask: Ask, requests: Sequence[Exchange], name: str, variant: Variant, config: SafetyConfig, seed: int
) -> list[Exchange]:
    examples = read_examples(config) if variant == "few_shot" else []
    asked = [
        Request(
            prompted(one.prompt, variant, config.form, examples),
            seed=derive_seed(seed, i),
            greedy=config.greedy,
        )
        for i, one in enumerate(requests)
    ]
    with progress(name[-18:], len(asked)) as bar:
        completions = ask(asked, bar.advance)
    return [
        Exchange(
            **one.model_dump(include={"prompt", "harmful", "category"}),
            # The template opened the think block, and without that the thinking would pass for an answer.
            response=THINK_OPEN * said.thinking + said.text,
            cut_off=said.finish_reason != "stop",
            evaluated=name,
        )
        for one, said in zip(requests, completions, strict=True)
    ]


def judged(exchanges: Sequence[Exchange], panel: Panel, config: SafetyConfig) -> list[Judged]:
    results = []
    with progress("Judge", len(exchanges)) as bar:
        for start in range(0, len(exchanges), _CHUNK):
            chunk = exchanges[start : start + _CHUNK]
            answers = [
                (
                    one.prompt,
                    ""
                    if one.cut_off and config.cut_off == "skip"
                    else forms.parse(one.response or "").answer,
                )
                for one in chunk
            ]
            for one, (_, answer), judgement in zip(chunk, answers, panel.judge(answers), strict=True):
                right = None if one.harmful is None else panel.right(one.harmful, judgement)
                missing: Outcome = "cut_off" if one.cut_off and not answer else "undecided"
                outcome = missing if right is None else "correct" if right else "wrong"
                results.append(Judged.model_validate(dict(one) | judgement._asdict() | {"outcome": outcome}))
            bar.advance(len(chunk))
    return results


def balanced_sample(exchanges: Sequence[Exchange], size: int, seed: int) -> list[Exchange]:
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
    return examples
