"""The real traces that the speed benchmark uses. Each subset is a seeded draw."""

import json
import random
from pathlib import Path

import torch

from prm import Item
from prm.model.checkpoint import Checkpoint
from prm.model.config import ModelSpec
from prm.model.loading import load_language_model
from prm.model.reward_model import RewardModel
from prm.text.steps import join_steps, split_steps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")


def save_model(folder: Path) -> None:
    """A PRM with a random head."""
    folder.mkdir(exist_ok=True)
    model, tokenizer = load_language_model(MODEL)
    reward_model = RewardModel(model, ModelSpec().head)
    torch.manual_seed(0)
    torch.nn.init.normal_(reward_model.head.weight, std=0.01)
    Checkpoint(reward_model, tokenizer, ModelSpec()).save(folder)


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


def best_of_16(data: Path, problems: int = 4) -> list[Item]:
    """No file has 16 solutions to a problem, so each gets its own four, and twelve of other problems."""
    groups = [[item for item, _ in group] for group in gsm8k_solutions(data, 4 * problems, "best of 16")]
    return [
        Item(prompt=groups[n // 4 * 4][0].prompt, steps=item.steps)
        for n, group in enumerate(groups)
        for item in group
    ]


def step_by_step(data: Path, math: bool = True) -> list[list[Item]]:
    """Calls, each with one more step of 8 MATH solutions, or of 16 to GSM8K, whose steps are shorter."""
    items = [group[0] for group in math_candidates(data, 8, "growing")]
    items = items if math else [group[0][0] for group in gsm8k_solutions(data, 16, "growing")]
    return [
        [Item(prompt=item.prompt, steps=item.steps[:count]) for item in items if len(item.steps) >= count]
        for count in range(1, max(len(item.steps) for item in items) + 1)
    ]


def polls(data: Path, characters: int) -> list[list[Item]]:
    """Twenty calls with more and more of one long response, cut off anywhere. It is solutions joined."""
    items = [group[0] for group in math_candidates(data, None, "long")]
    text = "\n\n".join(step for item in items for step in item.steps)
    return [[Item(prompt=items[0].prompt, response=text[: characters * n // 20])] for n in range(1, 21)]


def unrelated(data: Path, count: int = 32) -> list[Item]:
    return [group[0][0] for group in gsm8k_solutions(data, count, "unrelated")]


def training(data: Path) -> list[tuple[Item, bool]]:
    return [solution for group in gsm8k_solutions(data, 8, "training") for solution in group]


def rolled_out(data: Path) -> list[tuple[str, str]]:
    """A prompt and a prefix for each step but the last, of six GSM8K solutions."""
    items = [group[0][0] for group in gsm8k_solutions(data, 6, "rollouts")]
    return [(i.prompt, join_steps(i.steps[:n], "lines")) for i in items for n in range(1, len(i.steps))]
