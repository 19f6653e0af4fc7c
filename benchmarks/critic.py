"""Training a critic on the toy task, through the commands: `prm critique`, `prm train`, `prm eval`.

The teacher is a program behind a chat API. It checks each step, and is careless on purpose, so that there are
critiques to throw away. The traces are the generator's solutions, half of them with a slip put in.
"""

import argparse
import random
from pathlib import Path

from runs import prm
from timing import header, row
from toy_critic import labelled, make_student, teacher

from prm import Critic, Failed
from prm.evaluation.first_error import first_error_metrics
from prm.io.files import write_records
from prm.tasks import arithmetic


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--traces", type=int, default=8000)
    parser.add_argument("--updates", type=int, default=1500)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    labels, test, critiques = (args.out / f"{name}.jsonl" for name in ("labels", "test", "critiques"))
    untrained, trained, rng = args.out / "untrained", args.out / "trained", random.Random(args.seed)
    traces = [labelled(problem, rng) for problem in arithmetic.generate(args.traces + 400, args.seed)]
    args.out.mkdir(parents=True)
    write_records(labels, traces[400:])
    write_records(test, traces[:400])

    with teacher() as name:
        print(prm("critique", "--model", name, "--data", labels, "--out", critiques, "--seed", args.seed))
        found = {
            f"The teacher, --votes {votes}": prm("eval", "--model", name, "--data", test, "--votes", votes)
            for votes in (1, 8)
        }
    make_student(critiques, untrained, args.seed)
    tuning = ["train.lr=3e-3", "train.batch_size=16", "--max-steps", args.updates, "--seed", args.seed]
    prm("train", "--objective", "sft", "--data", critiques, "--model", untrained, "--out", trained, *tuning)
    found["The student, trained"] = prm("eval", "--model", f"critic:{trained}", "--data", test)

    header("Critic", "First-error F1", "95% interval", "Flawed", "Clean", "No verdict")
    for title, figures in found.items():
        steps = figures["first_error"]
        shares = (f"{steps[key]:.1%}" for key in ("flawed_accuracy", "clean_accuracy"))
        interval = "{:.2f} to {:.2f}".format(*steps["intervals"]["f1"])
        row(title, f"{steps['f1']:.3f}", interval, *shares, f"{steps['unscored']} of 400")
    # `prm eval` gives no figures for a critic that can never be read, so its results are counted here.
    with Critic(untrained, votes=1) as critic:
        results = critic.score(traces[:400])
    predicted = [-1 if isinstance(one, Failed) else one.first_error for one in results]
    blind = first_error_metrics(predicted, [one.first_error for one in traces[:400]])
    shares = (f"{share:.1%}" for share in (blind.flawed_accuracy, blind.clean_accuracy))
    row("The student, untrained", f"{blind.f1:.3f}", "", *shares, f"{predicted.count(-1)} of 400")


if __name__ == "__main__":
    main()
