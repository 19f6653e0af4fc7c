"""Both heads on a frozen SmolLM2-135M: fitted on MR-GSM8K, and evaluated on ProcessBench's GSM8K split.

No setting or threshold is chosen on ProcessBench. The checkpoints are left in `--out`, for `prm eval`.
"""

import argparse
import json
import random
import re
from collections.abc import Sequence
from pathlib import Path

import frozen
import torch
from frozen import Example, Steps
from timing import header, row
from workloads import MODEL

from prm import Item, Scorer
from prm.evaluation.first_error import first_error_metrics, fit_threshold, passing_threshold
from prm.evaluation.steps import StepReport, evaluate_steps
from prm.io.readers import Reader
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec
from prm.model.heads.linear import Head
from prm.model.loading import load_language_model
from prm.model.reward_model import RewardModel
from prm.model.seen import write_seen
from prm.records import Trace
from prm.scoring import Scored, first_below
from prm.text.messages import problem_key
from prm.text.steps import split_steps

HEADS = {"linear": HeadConfig(), "likelihood": HeadConfig(kind="likelihood", logprob="log")}
FOLDS = 3
# MR-GSM8K's step numbers and calculator notes, which no other model writes.
MARKUP = re.compile(r"^Step \d+: *|<<[^<>]*>>")


def training_traces(data: Path, test: list[Trace]) -> list[Trace]:
    held_out = {problem_key(trace.prompt) for trace in test}
    return [
        trace.model_copy(update={"segments": [MARKUP.sub("", step) for step in trace.steps]})
        for trace in Reader(data / "mr_gsm8k" / "processed_test.json").traces()
        if problem_key(trace.prompt) not in held_out
    ]


def wordy_solutions(data: Path) -> list[Item]:
    """Two right solutions by Qwen2.5-Math for each MATH problem of the two easiest levels."""
    with (data / "bon_qwen_math" / "math_cot_100.jsonl").open(encoding="utf-8") as lines:
        rows = [row for row in map(json.loads, lines) if row["level"] in ("Level 1", "Level 2")]
    return [
        Item(prompt=row["question"], steps=split_steps(text, "paragraphs"))
        for row in rows
        for text in [text for text, right in zip(row["code"], row["score"], strict=True) if right][:2]
    ]


def thresholds(
    config: HeadConfig, groups: list[list[Example]], folds: list[int], wordy: list[Steps], final: Head
) -> tuple[float, float]:
    """The best one on held-out training traces, and that one carried over as `train.carry_to` does."""
    scores, true = [], []
    for fold in range(FOLDS):
        sides = [
            [e for g, f in zip(groups, folds, strict=True) if (f == fold) == held for e in g]
            for held in (0, 1)
        ]
        head = frozen.fit(config, sides[0], wordy)
        scores += [frozen.scores(head, steps) for steps, _ in sides[1]]
        true += [error for _, error in sides[1]]
    fitted = fit_threshold(scores, true)
    passing = first_error_metrics([first_below(steps, fitted) for steps in scores], true).clean_accuracy
    return fitted, passing_threshold([frozen.scores(final, steps) for steps in wordy], passing)


def report(traces: Sequence[Trace], scores: list[list[float]], threshold: float) -> StepReport:
    results = [Scored(scores=s, reward=min(s), first_error=first_below(s, threshold)) for s in scores]
    return evaluate_steps(traces, results)


def cell(figures: StepReport, name: str) -> str:
    return "{:.3f} ({:.2f} to {:.2f})".format(getattr(figures, name), *figures.intervals[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--out", type=Path, default=Path("runs/processbench"))
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    test = list(Reader(args.data / "processbench" / "gsm8k.json").traces())
    training = training_traces(args.data, test)
    language_model, tokenizer = load_language_model(MODEL)
    model = RewardModel(language_model.eval(), HeadConfig())
    seen, wordy, unseen = (
        frozen.read(model.backbone, tokenizer, items, args.out)
        for items in (list(map(Item.of, training)), wordy_solutions(args.data), list(map(Item.of, test)))
    )
    rng = random.Random(0)
    examples = [(steps, trace.first_error) for steps, trace in zip(seen, training, strict=True)]
    groups = [[example, *(frozen.merged(example, rng) for _ in range(2))] for example in examples]
    folds = [int(problem_key(trace.prompt), 16) % FOLDS for trace in training]

    header("Head", "F1, own threshold", "F1, not carried over", "F1, best threshold", "Step AUROC")
    for name, config in HEADS.items():
        model.head = frozen.fit(config, [example for group in groups for example in group], wordy)
        fitted, carried = thresholds(config, groups, folds, wordy, model.head)
        Checkpoint(model, tokenizer, ModelSpec(head=config, threshold=carried)).save(args.out / name)
        write_seen(
            args.out / name, [problem_key(one.prompt) for one in (*training, *wordy_solutions(args.data))]
        )

        scores = [frozen.scores(model.head, steps) for steps in unseen]
        served = Scorer.load(args.out / name).score(list(map(Item.of, test[:4]))).require()
        torch.testing.assert_close([result.scores for result in served], scores[:4], atol=1e-4, rtol=0)
        own, plain = report(test, scores, carried), report(test, scores, fitted)
        row(f"`{name}`", cell(own, "f1"), cell(plain, "f1"), cell(own, "best_f1"), cell(own, "auroc"))
    row("Step length alone", "", "", cell(own, "length_best_f1"), cell(own, "length_auroc"))


if __name__ == "__main__":
    main()
