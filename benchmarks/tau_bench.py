"""How well a small PRM tells failed runs from good ones, on tasks of tau-bench that it has not seen.

A probe on a frozen model learns from the logged runs' outcomes alone. Each fifth of the tasks is held out in
turn. The model reads each run once: held-out runs are scored from the stored states, and as a check, one run
of each fifth is scored again by the checkpoint itself.

    python benchmarks/tau_bench.py --data ../shared/data --out runs/tau-bench
"""

import argparse
import json
import random
from pathlib import Path

import torch

from prm import Failed, Item, Scored, Scorer, Trace
from prm.evaluation.runs import RunFigures
from prm.io.readers import Reader
from prm.model.states import States
from prm.scoring import reward
from prm_kernels import step_places
from prm_train import train_prm
from prm_train.probing.cases import Case
from prm_train.probing.states import open_states

FOLDS = 5


def from_states(scorer: Scorer, run: Trace, states: Path) -> Scored | Failed:
    if isinstance(encoded := scorer.encode(Item.of(run)), Failed):
        return encoded
    keys, layer = Case(encoded.content, {}, "").keys, scorer.spec.head.layer
    with open_states(next(states.glob("*.sqlite")), [layer]) as store:
        sums = store.sums([keys[place] for place in step_places(encoded.content)], layer)
    read = States(sums, torch.arange(len(sums)), [[1] * len(sums)])
    scores = scorer.model.head(read, torch.zeros(len(sums)), "min", 1.0).scores.tolist()
    return Scored(scores=scores, reward=reward(scores, None, "min"), first_error=None)


def held_out(rows: list[dict], seed: int, args: argparse.Namespace) -> dict:
    tasks = sorted({row["task_id"] for row in rows})
    random.Random(seed).shuffle(tasks)
    settings = {
        "head": "probe",
        "states": args.out / "states",
        "max_truncated": 1,
        "micro_batch_tokens": 8192,
        "precision": args.precision,
    }
    folders = [args.out / f"trials-{args.trials}-seed-{seed}-fold-{fold}" for fold in range(FOLDS)]
    for fold, folder in enumerate(folders):
        trained = [row for row in rows if row["task_id"] not in tasks[fold::FOLDS]]
        train_prm(trained, model=args.model, out=folder, **settings)
    figures, fitting, gap = RunFigures(), RunFigures(), 0.0
    for fold, folder in enumerate(folders):
        scorer, scored = Scorer.load(folder, precision=args.precision), []
        for task in tasks[fold::FOLDS]:
            runs = Reader([row for row in rows if row["task_id"] == task]).solutions()
            figures.add(own := [(run, from_states(scorer, run, args.out / "states")) for run in runs])
            fitting.add([pair for pair in own if isinstance(pair[1], Scored)])
            scored += own
        if seed == 0:
            run, stored = min(scored, key=lambda pair: Item.of(pair[0]).characters)
            (direct,) = scorer.score([run]).require()
            gap = max(gap, *(abs(a - b) for a, b in zip(stored.scores, direct.scores, strict=True)))
    reports = {"all": figures.report().model_dump(), "that_fit": fitting.report().model_dump()}
    return {"seed": seed, **reports} | ({"gap_to_checkpoint": gap} if seed == 0 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--seeds", type=int, default=3, help="each divides the tasks anew")
    parser.add_argument("--trials", type=int, default=4, help="runs of each task; the file has four")
    args = parser.parse_args()
    rows = json.loads((args.data / "tau_bench" / "gpt-4o-airline.json").read_text(encoding="utf-8"))
    rows = [row for row in rows if row["trial"] < args.trials]
    for seed in range(args.seeds):
        print(json.dumps(held_out(rows, seed, args)), flush=True)


if __name__ == "__main__":
    main()
