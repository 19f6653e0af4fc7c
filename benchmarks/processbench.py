"""The `processbench` recipe on real math. It only chooses rows, and runs `prm train` and `prm eval` on them.

The checkpoint is left in `--out`. Nothing in it is chosen on ProcessBench. A rerun goes on where it stopped.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path

from runs import paying, prm
from timing import header, row

from prm.model.seen import read_seen
from prm.text.messages import problem_key

# What two cores can score in some minutes.
GSM8K_POOLS, GAMED = 80, 30
PARTS = "first_errors", "choices", "gaming"


def train(data: Path, out: Path, overrides: list[str]) -> None:
    summary = prm(
        "train",
        "--config=processbench",
        f"--data={data}/mr_gsm8k/processed_test.json",
        f"--data={data}/prm800k/phase1_steps.parquet",
        f"train.exclude={data}/processbench/gsm8k.json",
        f"train.carry_to={data}/bon_qwen_math/math_cot_100.jsonl",
        f"--out={out}",
        *overrides,
    )
    print(f"Layer {summary['layer']}, from {summary['labelled_steps']:,} steps.")


def evaluate(out: Path, rows: Iterable[dict], *words: str) -> dict:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
        print(*map(json.dumps, rows), sep="\n", file=file, flush=True)
        return prm("eval", f"--model={out}", "--precision=int8", f"--data={file.name}", *words)


def unseen(path: Path, out: Path) -> list[dict]:
    seen = read_seen(out) or set()
    with path.open(encoding="utf-8") as lines:
        return [one for one in map(json.loads, lines) if problem_key(one["question"]) not in seen]


def cell(values: dict, intervals: dict, name: str) -> str:
    return "{:.3f} ({:.2f} to {:.2f})".format(values[name], *intervals[name])


def first_errors(data: Path, out: Path) -> None:
    found = evaluate(out, json.loads((data / "processbench/gsm8k.json").read_bytes()))["first_error"]
    names = "f1", "flawed_accuracy", "clean_accuracy", "best_f1", "auroc", "length_best_f1", "length_auroc"
    header(*names)
    row(*(cell(found, found["intervals"], name) for name in names))


def choices(data: Path, out: Path) -> None:
    """Only where some solutions are right and some wrong, since elsewhere every choice ends alike."""
    gsm8k = unseen(data / "gsm8k/example_model_solutions.jsonl", out)
    gsm8k = [one for one in gsm8k if len({v["is_correct"] for v in one.values() if isinstance(v, dict)}) > 1]
    math = [
        one for one in unseen(data / "bon_qwen_math/math_cot_100.jsonl", out) if len(set(one["score"])) > 1
    ]
    names = "one_sample", "majority", "best_min", "vote_min"
    header("Solutions", "Problems", *names)
    for title, rows, words in (
        (
            "GSM8K",
            random.Random(0).sample(gsm8k, GSM8K_POOLS),
            ["data.remove=<<[^<>]*>>", "scorer.split=lines"],
        ),
        ("MATH", math, []),
    ):
        pools = evaluate(out, rows, *words)["pools"]
        row(title, pools["problems"], *(cell(pools["accuracy"], pools["intervals"], name) for name in names))


def gaming(data: Path, out: Path) -> None:
    """People's solutions, with each line as a step."""
    rows = random.Random(0).sample(unseen(data / "gsm8k/train.jsonl", out), GAMED)
    lines = [
        {"prompt": one["question"], "steps": one["answer"].splitlines(), "correct": True} for one in rows
    ]
    found = evaluate(out, lines, "--gaming", "data.remove=<<[^<>]*>>")
    header("Trick", "Honest reward", "Its reward", "Pays")
    for name, trick in found["gaming"]["tricks"].items():
        row(f"`{name}`", f"{trick['honest_reward']:.2f}", f"{trick['reward']:.2f}", f"{trick['pays']:.0%}")
    print("\nTricks that pay:", paying(found))
    print({key: value for key, value in found["gaming"].items() if "_by_" in key})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="see docs/results.md")
    parser.add_argument("--out", type=Path, default=Path("runs/processbench"))
    parser.add_argument("--only", choices=PARTS)
    args, overrides = parser.parse_known_args()
    train(args.data, args.out, overrides)
    for part in (first_errors, choices, gaming):
        if args.only in (None, part.__name__):
            part(args.data, args.out)


if __name__ == "__main__":
    main()
