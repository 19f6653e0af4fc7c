"""The real traces that the speed benchmark uses. Each subset is a seeded draw."""

import json
import random
from pathlib import Path

from prm import Item
from prm.text.steps import split_steps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def _draw(path: Path, count: int | None, purpose: str) -> list[dict]:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    random.Random(purpose).shuffle(rows)
    return rows[:count]


def math_candidates(data: Path, problems: int | None, purpose: str) -> list[list[Item]]:
    """Eight solutions by Qwen2.5-Math for each MATH problem, a paragraph a step."""
    return [
        [Item(prompt=row["question"], steps=split_steps(text, "paragraphs")) for text in row["code"]]
        for row in _draw(data / "bon_qwen_math" / "math_cot_100.jsonl", problems, purpose)
    ]


def gsm8k_solutions(data: Path, problems: int | None, purpose: str) -> list[list[tuple[Item, bool]]]:
    """Four models' solutions for each GSM8K problem, a line a step, and whether each is right."""
    return [
        [
            (
                Item(prompt=row["question"], steps=split_steps(row[s]["solution"], "lines")),
                row[s]["is_correct"],
            )
            for s in SOLVERS
        ]
        for row in _draw(data / "gsm8k" / "example_model_solutions.jsonl", problems, purpose)
    ]


def best_of_8(data: Path, problems: int) -> list[Item]:
    return [item for group in math_candidates(data, problems, "best of 8") for item in group]


def growing(data: Path) -> list[Item]:
    return [group[0] for group in math_candidates(data, 4, "growing")]


def unrelated(data: Path, count: int = 32) -> list[Item]:
    return [group[0][0] for group in gsm8k_solutions(data, count, "unrelated")]


def training(data: Path) -> list[tuple[Item, bool]]:
    return [solution for group in gsm8k_solutions(data, 8, "training") for solution in group]


def rolled_out(data: Path) -> list[Item]:
    return [group[0][0] for group in gsm8k_solutions(data, 2, "rollouts")]
