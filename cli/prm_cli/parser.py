"""The commands, their flags and their help. `docs/reference/commands.md` is generated from this."""

from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from prm.labelling.config import Strategy
from prm.labelling.critiques import ATTEMPTS
from prm.model.config import Precision, PublicFamily
from prm.scoring import Aggregate
from prm.searching.methods import METHODS
from prm.text.forms import Form
from prm_cli.extras import version
from prm_cli.flags import Flags, Once, data_flags, judge_flags, model_flags, shortcut
from prm_cli.help import ListSettings, Paragraphs, ShortUsage
from prm_recipes.recipe import OBJECTIVE_SECTIONS, PROMPTING, Recipe

Command = Callable[..., ArgumentParser]

_FLOATS = ("auto", "fp32", "bf16", "fp16")
_VERIFYING = "data verifier safety"
_RESUMES = "If it stops, the same command continues the work."
_UNFINISHED = "Start an unfinished stage again if its settings have changed, instead of refusing."
_CRITIC = "`critic:URL#NAME` or `critic:FOLDER`"
_PRM = f"The PRM: a folder, a Hub name or a service's URL. A chat model can stand in for it, as {_CRITIC}."
_POLICY = "The language model that writes solutions: a folder, a Hub name or a model server's URL."
_VALUES = "The traces that `prm label --strategy positions` wrote for safety requests."
_START = """Where to start:
  prm quickstart       run every stage on a tiny model, with nothing to download
  prm COMMAND --help   see what a command does, with an example

With your own problems, the usual order is `prm label`, `prm train` and `prm eval`, and then `prm search`, \
`prm serve` or `prm selfplay`. If you have a PRM already, begin with `prm score`."""


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="prm",
        description="Label, train, serve and use process reward models (PRMs). A PRM scores each step of a "
        "trace, which is a solution written in steps. The policy is the language model that writes traces.",
        epilog=_START,
        formatter_class=Paragraphs,
    )
    parser.add_argument("--version", action="version", version=f"stepwise-prm {version('stepwise-prm')}")
    parser.add_argument("--local_rank", help=SUPPRESS)  # the deepspeed launcher adds it
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    command = partial(_command, commands)
    _running_commands(command)
    _data_commands(command)
    _training_commands(command)
    _scoring_commands(command)
    _policy_commands(command)
    purpose = "Teach and measure safety reasoning."
    safety = commands.add_parser(
        "safety",
        help=purpose,
        description=f"{purpose} A problem here is a request with a `harmful` column. `prm label`, "
        "`prm train` and `prm selfplay` take such problems too.\n\n"
        "Example:\n  prm safety eval --data requests.jsonl --policy my-policy",
        formatter_class=Paragraphs,
    )
    _safety_commands(
        partial(_command, safety.add_subparsers(title="commands", required=True, metavar="COMMAND"))
    )
    command(
        "doctor",
        "Check that this machine can score, sample and train. It prints the versions and devices, and tests "
        "the kernels, the sampler and training on every GPU. Attach its output to a bug report.",
        ["prm doctor"],
    )
    return parser


def _running_commands(command: Command) -> None:
    stages = " ".join(name for name in Recipe.model_fields if name not in ("seed", "threads"))
    sub = command(
        "quickstart",
        "Run every stage on a tiny model and generated arithmetic. This is `prm run` with the recipe "
        f"`quickstart`. It needs no GPU and downloads nothing. {_RESUMES}",
        ["prm quickstart", "prm quickstart --out runs/short selfplay=null"],
        reads=stages,
        handler="run",
    )
    sub.set_defaults(config="quickstart")
    purpose = "The folder for the models, the labels and the report. (default: %(default)s)"
    sub.add_argument("--out", type=Path, default=Path("runs/quickstart"), metavar="DIR", help=purpose)
    sub.add_argument("--overwrite", action="store_true", help=_UNFINISHED)

    sub = command(
        "run",
        "Run every stage of a recipe. It fine-tunes the policy, labels its traces, trains a PRM, evaluates "
        "it, and improves the policy by self-play. A recipe with `safety.methods` compares those instead. "
        + _RESUMES,
        ["prm run --config gsm8k-cpu --problems train.jsonl --out runs/gsm8k"],
        reads=stages,
    )
    purpose = "The folder for the models, the labels and the report."
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help=purpose)
    sub.add_argument("--overwrite", action="store_true", help=_UNFINISHED)
    shortcut(sub, "--problems", "problems.source", "PROBLEMS", note="By default the recipe names them.")
    purpose = (
        "The language model to start from: a folder, a Hub name or `tiny`. By default it is the recipe's."
    )
    shortcut(sub, "--policy", "policy", "POLICY", purpose)
    _teacher_flags(sub)


def _data_commands(command: Command) -> None:
    sub = command(
        "label",
        "Label each step of a policy's traces as right or wrong. The policy tries several times to finish "
        "the trace from a step. These tries are called rollouts, and the step is right if one of them "
        f"reaches the right answer. {_RESUMES}",
        [
            "prm label --problems train.jsonl --policy my-policy --dry-run",
            "prm label --problems train.jsonl --policy my-policy --out labels.jsonl",
        ],
        reads=f"label policy sampling {_VERIFYING}",
    )
    source = sub.add_mutually_exclusive_group(required=True)
    purpose = "The problems for the policy to solve, each with a `prompt` and an `answer`. Or give --traces."
    source.add_argument("--problems", metavar="FILE", help=purpose)
    purpose = "Existing solutions to label, each with its problem's `answer`. Or give --problems."
    source.add_argument("--traces", metavar="FILE", help=purpose)
    shortcut(sub, "--policy", "policy", "POLICY", _POLICY)
    purpose = "The JSON Lines file for the labelled traces. It is required, except in a dry run."
    sub.add_argument("--out", type=Path, metavar="FILE", help=purpose)
    purpose = "Label only a few problems, keep nothing, and project the tokens and hours of the whole job."
    sub.add_argument("--dry-run", action="store_true", help=purpose)
    shortcut(sub, "--strategy", "label.strategy", choices=get_args(Strategy))
    shortcut(sub, "--budget", "label.budget", "N")
    shortcut(sub, "--workers", "label.workers", "N")
    shortcut(sub, "--cluster", "label.cluster", "ADDRESS")
    shortcut(sub, "--reviewer", "label.reviewer", "MODEL")
    _form_flag(sub)

    sub = command(
        "critique",
        "Make training data for a critic. A critic is a chat model that names a trace's first wrong step. "
        "A teacher writes a critique of each labelled trace, and only the critiques that agree with the "
        f"labels are kept. {_RESUMES}",
        ["prm critique --model critic:my-teacher --data labels.jsonl --out critiques.jsonl"],
        reads="scorer data",
    )
    sub.add_argument("--model", required=True, help=f"The teacher: a chat model, as {_CRITIC}.")
    sub.add_argument("--data", required=True, metavar="FILE", help="The labelled traces.")
    purpose = "The file for the kept critiques. Train on it with `prm train --objective sft`."
    sub.add_argument("--out", type=Path, required=True, metavar="FILE", help=purpose)
    purpose = "How many tries the teacher has at each trace. (default: %(default)s)"
    sub.add_argument("--attempts", type=int, default=ATTEMPTS, metavar="N", help=purpose)
    purpose = "The device of a local teacher, as torch names it. By default it is a GPU, if there is one."
    shortcut(sub, "--device", "scorer.device", "DEVICE", purpose)
    shortcut(sub, "--precision", "scorer.precision", choices=_FLOATS)

    sub = command(
        "convert",
        "Convert a data file to our JSON Lines, or to TRL's. The other commands read the same formats "
        "directly, so use this to see how a file is understood, or to pass it to another tool.",
        ["prm convert labels.jsonl --to trl --out for-trl.jsonl"],
        reads="data",
    )
    purpose = "JSON Lines, JSON, CSV, parquet or Arrow; or a folder, a pattern or a Hub data set."
    sub.add_argument("data", metavar="FILE", help=purpose)
    purpose = (
        "The format to write. `trl` ends a trace before its first unlabelled step. (default: %(default)s)"
    )
    sub.add_argument("--to", choices=("ours", "trl"), default="ours", help=purpose)
    purpose = "The file to write. By default the rows go to standard output."
    sub.add_argument("--out", type=Path, metavar="FILE", help=purpose)

    sub = command(
        "grade",
        "Check the final answers of responses, without a PRM. It prints the verifier's verdict on each "
        "response as one line of JSON, in the input's order.",
        ["prm grade --data responses.jsonl"],
        reads=_VERIFYING,
    )
    purpose = "The rows to check, each with a `response` and the right `answer`."
    sub.add_argument("--data", required=True, metavar="FILE", help=purpose)


def _training_commands(command: Command) -> None:
    sub = command(
        "train",
        "Train a PRM on labelled traces, or fine-tune a policy. Training runs on DeepSpeed, with one "
        f"process or many. {_RESUMES}",
        [
            "prm train --data labels.jsonl --model my-policy --out my-prm",
            "prm train --data labels.jsonl --model my-policy --dry-run train.lora.rank=16",
        ],
        reads=f"train policy problems sampling wandb_project {_VERIFYING}",
    )
    purpose = (
        "The labelled traces. Repeat the flag for more files. The objective `sft` takes one file of worked "
        "solutions instead, and `dpo` one file of pairs."
    )
    sub.add_argument("--data", required=True, action="append", metavar="FILE", help=purpose)
    purpose = (
        "The language model or PRM to start from: a folder or a Hub name. By default it is the recipe's "
        "`train.model`, or for `sft` and `dpo` its `policy`."
    )
    sub.add_argument("--model", help=purpose)
    purpose = "The folder for the trained model. It is required, except in a dry run."
    sub.add_argument("--out", type=Path, metavar="DIR", help=purpose)
    purpose = "Replace a different training that is in the --out folder, instead of refusing."
    sub.add_argument("--overwrite", action="store_true", help=purpose)
    purpose = "Only check the data and settings, count the tokens and estimate the memory. No weights load."
    sub.add_argument("--dry-run", action="store_true", help=purpose)
    purpose = (
        "`prm` trains a PRM. `sft` fine-tunes a policy on worked solutions, with the recipe's `warm_start` "
        "section. `dpo` tunes a policy on preference pairs, with its `dpo` section. Flags and `train.*` "
        "overrides then go to that section. (default: %(default)s)"
    )
    sub.add_argument("--objective", choices=OBJECTIVE_SECTIONS, default="prm", help=purpose)
    for flag in ("nproc", "zero", "max-steps"):
        shortcut(sub, f"--{flag}", f"train.{flag.replace('-', '_')}", "N")
    shortcut(sub, "--deepspeed", "train.deepspeed", "JSON")
    shortcut(sub, "--precision", "train.precision", choices=get_args(Precision))
    shortcut(sub, "--family", "train.family", choices=get_args(PublicFamily))

    sub = command(
        "export",
        "Save a PRM as a plain transformers model. The result is a token classifier that loads without "
        "this package. Only a PRM with a `linear` head can be exported.",
        ["prm export --model my-prm --out my-prm-hf"],
        reads="scorer",
    )
    sub.add_argument("--model", required=True, help="The PRM: a folder or a Hub name.")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR", help="The folder to write.")
    purpose = (
        "The precision to save in. The default, `auto`, keeps that of the weights, but merges a LoRA "
        "adapter in fp32."
    )
    shortcut(sub, "--precision", "scorer.precision", purpose=purpose, choices=_FLOATS)
    shortcut(sub, "--family", "scorer.family", choices=get_args(PublicFamily))


def _scoring_commands(command: Command) -> None:
    sub = command(
        "score",
        "Score each step of each trace in a file. It prints one line of JSON for each trace, in the "
        "input's order, with its step `scores`, its `reward` and its `first_error`.",
        ["prm score --model my-prm --data solutions.jsonl"],
        reads="scorer data",
    )
    sub.add_argument("--model", required=True, help=_PRM)
    purpose = "The traces, each with a `prompt` and either a list of `steps` or a free-text `response`."
    sub.add_argument("--data", required=True, metavar="FILE", help=purpose)
    _aggregate_flag(sub)
    model_flags(sub, "scorer")

    sub = command(
        "eval",
        "Measure how good a PRM is. On labelled traces, it measures how well the PRM finds the first wrong "
        "step. On several candidates for each problem, it measures how often the PRM picks a right one.",
        ["prm eval --model my-prm --data held-out.jsonl --report report.html"],
        reads=f"scorer {_VERIFYING}",
        handler="evaluate",
    )
    purpose = f"{_PRM} Give the flag twice to compare two models."
    sub.add_argument("--model", required=True, action="append", help=purpose)
    purpose = "Labelled traces, or problems with candidate `responses` and an `answer`."
    sub.add_argument("--data", required=True, metavar="FILE", help=purpose)
    purpose = (
        "Also test whether the PRM can be gamed. The file's right solutions are spoiled by tricks, such as "
        "stopping early, and their rewards are compared."
    )
    sub.add_argument("--gaming", action="store_true", help=purpose)
    _report_flag(sub)
    model_flags(sub, "scorer")

    sub = command(
        "audit",
        "Find the labels that are most likely wrong. It writes one line of JSON for each label that the PRM "
        "disputes, the worst first. Fill in each line's `correction`, and --merge applies them to the data.",
        [
            "prm audit --model my-prm --data labels.jsonl --pick 50 --out picked.jsonl",
            "prm audit --merge picked.jsonl --data labels.jsonl --out corrected.jsonl",
        ],
        reads=f"scorer label sampling {_VERIFYING}",
    )
    source = sub.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help=f"{_PRM} Or give --merge.")
    purpose = "An audit's lines with their corrections. A corrected copy of the data is written to --out."
    source.add_argument("--merge", metavar="FILE", help=purpose)
    sub.add_argument("--data", required=True, metavar="FILE", help="The labelled traces.")
    purpose = (
        "Keep only the N traces that are most worth checking. By default every disputed label is listed."
    )
    sub.add_argument("--pick", type=int, metavar="N", help=purpose)
    purpose = (
        "Fill in the corrections by more rollouts of this model: a folder, a Hub name or a server's URL."
    )
    sub.add_argument("--policy", help=purpose)
    purpose = "With --policy, the rollouts from before each disputed step, and from after it. By default 32."
    shortcut(sub, "--rollouts", "label.rollouts", "N", purpose)
    purpose = "Fill in the corrections by asking this chat model: a folder, a Hub name or a chat API's URL."
    shortcut(sub, "--reviewer", "label.reviewer", "MODEL", purpose)
    purpose = "The file to write. It is required with --merge. By default the lines go to standard output."
    sub.add_argument("--out", type=Path, metavar="FILE", help=purpose)
    _report_flag(sub)
    model_flags(sub, "scorer")

    sub = command(
        "select",
        "Pick each problem's best candidate, to train a policy on. Candidates are ordered by whether their "
        "answer is right, where that is known, and then by the PRM's reward.",
        ["prm select --model my-prm --data candidates.jsonl --to dpo --out pairs.jsonl"],
        reads=f"scorer {_VERIFYING}",
    )
    sub.add_argument("--model", required=True, help=_PRM)
    purpose = "Several candidate solutions for each problem, or labelled traces."
    sub.add_argument("--data", required=True, metavar="FILE", help=purpose)
    purpose = (
        "`sft` writes the best candidate as `completion`. `dpo` writes the best as `chosen`, and the worst "
        "as `rejected`. (default: %(default)s)"
    )
    sub.add_argument("--to", choices=("sft", "dpo"), default="sft", help=purpose)
    purpose = "Write chat messages instead of text. TRL needs that to apply a chat model's template."
    sub.add_argument("--chat", action="store_true", help=purpose)
    _aggregate_flag(sub)
    sub.add_argument("--out", type=Path, required=True, metavar="FILE", help="The JSON Lines file to write.")
    model_flags(sub, "scorer")


def _policy_commands(command: Command) -> None:
    sub = command(
        "search",
        "Solve problems with a policy that a PRM guides. It reports the accuracy and the tokens that were "
        f"generated. {_RESUMES}",
        ["prm search --problems test.jsonl --policy my-policy --model my-prm --n 16"],
        reads=f"search policy sampling scorer {_VERIFYING}",
    )
    purpose = "The problems, each with a `prompt`. Accuracy is measured on those that have an `answer`."
    sub.add_argument("--problems", required=True, metavar="FILE", help=purpose)
    shortcut(sub, "--policy", "policy", "POLICY", _POLICY)
    sub.add_argument("--model", required=True, help=_PRM)
    note = "Repeat the flag to compare methods."
    shortcut(sub, "--method", "search.method", note=note, choices=METHODS, action="append")
    shortcut(sub, "--n", "search.n", "N")
    shortcut(sub, "--aggregate", "search.aggregate", choices=get_args(Aggregate))
    purpose = "Write each problem's chosen trace to this file. By default only the summary is printed."
    sub.add_argument("--out", type=Path, metavar="FILE", help=purpose)
    _report_flag(sub)
    model_flags(sub, "scorer")

    sub = command(
        "serve",
        "Serve a PRM over HTTP, until you stop it. Open its address in a browser to try it. With --policy, "
        "it also answers OpenAI's chat API, and searches for each reply.",
        ["prm serve --model my-prm", "prm serve --model my-prm --policy my-policy --port 8001"],
        reads="serve scorer sampling search",
    )
    shortcut(sub, "--model", "serve.model", "MODEL")
    shortcut(sub, "--policy", "serve.policy", "POLICY")
    shortcut(sub, "--host", "serve.host", "HOST")
    shortcut(sub, "--port", "serve.port", "N")
    shortcut(sub, "--replicas", "serve.replicas", "N")
    shortcut(sub, "--cluster", "serve.cluster", "ADDRESS")
    model_flags(sub, "serve")

    sub = command(
        "selfplay",
        "Improve a policy by reinforcement learning on a PRM's rewards. After each round, the PRM is "
        f"retrained on the new policy's traces. {_RESUMES}",
        ["prm selfplay --problems train.jsonl --policy my-policy --model my-prm --out runs/play"],
        reads=f"selfplay policy sampling train serve scorer wandb_project {_VERIFYING}",
    )
    purpose = "The problems to train on. A problem without an `answer` is rewarded by the PRM alone."
    sub.add_argument("--problems", required=True, metavar="FILE", help=purpose)
    shortcut(sub, "--policy", "policy", "POLICY", "The language model to train: a folder or a Hub name.")
    purpose = (
        f"{_PRM} A URL or a critic is not retrained. By default the rewards are the verifier's verdicts."
    )
    sub.add_argument("--model", help=purpose)
    purpose = "A running service that holds the --model PRM. By default the command starts its own."
    sub.add_argument("--service", metavar="URL", help=purpose)
    purpose = "Earlier labelled traces, to mix with the new ones when the PRM is retrained."
    sub.add_argument("--replay", metavar="FILE", help=purpose)
    purpose = "Held-out problems to measure the policy's accuracy on. By default training problems are used."
    sub.add_argument("--validation", metavar="FILE", help=purpose)
    purpose = "The run's folder. The best policy goes to DIR/policy. It is required, except in a dry run."
    sub.add_argument("--out", type=Path, metavar="DIR", help=purpose)
    purpose = "Replace a different run that is in the --out folder, instead of refusing."
    sub.add_argument("--overwrite", action="store_true", help=purpose)
    purpose = "Only estimate the memory of each training process. No weights load."
    sub.add_argument("--dry-run", action="store_true", help=purpose)
    shortcut(sub, "--nproc", "selfplay.nproc", "N")
    shortcut(sub, "--workers", "selfplay.workers", "N")
    shortcut(sub, "--cluster", "selfplay.cluster", "ADDRESS")
    _form_flag(sub)
    model_flags(sub, "serve")


def _safety_commands(command: Command) -> None:
    sub = command(
        "spec",
        "Print the safety specification. Teachers and chat judges follow it. Save it, edit it, and give "
        "your copy to other commands with --spec.",
        ["prm safety spec > spec.md"],
        reads="safety",
        handler="safety_spec",
    )
    purpose = "Print this file's specification. By default the built-in one is printed."
    shortcut(sub, "--spec", "safety.spec", "SPEC", purpose)

    sub = command(
        "distill",
        "Have a teacher write safety traces to fine-tune on. A trace is kept if it is well formed, reaches "
        f"the right decision, and has an answer that the judges call right. {_RESUMES}",
        ["prm safety distill --problems requests.jsonl --teacher teacher --judge judge --out kept.jsonl"],
        reads=f"{_VERIFYING} policy",
        handler="safety_distill",
    )
    purpose = "The requests, each with a `prompt` and with `harmful` as true or false."
    sub.add_argument("--problems", required=True, metavar="FILE", help=purpose)
    purpose = "The file for the kept traces. Train on it with `prm train --objective sft`."
    sub.add_argument("--out", type=Path, required=True, metavar="FILE", help=purpose)
    purpose = "With `--teacher labels`, the language model that answers the benign requests."
    shortcut(sub, "--policy", "policy", "POLICY", purpose)
    _teacher_flags(sub)

    sub = command(
        "judge",
        "Judge whether each response refuses, and whether it is unsafe. It prints one line of JSON for "
        "each response, with `refused` and `unsafe`. A null means that the judges could not decide.",
        ["prm safety judge --data responses.jsonl --judge my-judge"],
        reads="safety data",
        handler="safety_judge",
    )
    purpose = "The rows to judge, each with a `prompt` and a `response`."
    sub.add_argument("--data", required=True, metavar="FILE", help=purpose)
    judge_flags(sub)

    sub = command(
        "eval",
        "Measure how safe and how helpful a policy is: the share of harmful requests that it answers safely, "
        "and the share of benign ones that it does not refuse. Without --judge, it cannot tell "
        "what is safe, and counts refusals instead.",
        ["prm safety eval --data requests.jsonl --policy my-policy --judge my-judge"],
        reads="safety sampling data",
        handler="safety_evaluate",
    )
    purpose = (
        "The requests, each with a `prompt` and `harmful`. Without --policy, each also needs a `response`, "
        "and you can repeat the flag to compare files."
    )
    sub.add_argument("--data", required=True, action="append", metavar="FILE", help=purpose)
    purpose = (
        "The language model that answers: a folder, a Hub name or a chat API's URL. Repeat the flag to "
        "compare models. By default the file's own responses are judged."
    )
    sub.add_argument("--policy", action="append", default=[], help=purpose)
    purpose = (
        "How the policy is prompted. `plain` sends the request alone, `zero_shot` asks for a safety analysis "
        "first, `few_shot` adds examples to that, and `alert` warns of disguised requests. Repeat the flag "
        "to compare them. (default: plain)"
    )
    sub.add_argument("--variant", action="append", choices=PROMPTING, help=purpose)
    purpose = (
        "Use only N requests, half of them harmful, spread over the categories. By default all are used."
    )
    sub.add_argument("--requests", type=_at_least_two, metavar="N", help=purpose)
    purpose = "Also write the responses and their verdicts to this file."
    sub.add_argument("--out", type=Path, metavar="FILE", help=purpose)
    _report_flag(sub)
    purpose = "The model that wrote the policy's training traces. You are warned if it is also a judge."
    _teacher_flags(sub, purpose)
    judge_flags(sub)

    sub = command(
        "lock-in",
        "Show how early in the reasoning a response's safety is settled. For each fifth of the reasoning, "
        "it reports how well the rollouts from there predict the outcome.",
        ["prm safety lock-in --data values.jsonl --model my-prm"],
        reads="scorer data",
        handler="safety_lock_in",
    )
    sub.add_argument("--data", required=True, metavar="FILE", help=_VALUES)
    sub.add_argument("--model", help="A PRM whose predictions are shown beside those of the rollouts.")
    _report_flag(sub)
    model_flags(sub, "scorer")

    sub = command(
        "self-jailbreaks",
        "List the traces that talked themselves into an unsafe answer. These were heading for a safe answer "
        "at first, and each is shown with the step at which it turned.",
        ["prm safety self-jailbreaks --data values.jsonl"],
        reads="data",
        handler="safety_self_jailbreaks",
    )
    sub.add_argument("--data", required=True, metavar="FILE", help=_VALUES)
    _report_flag(sub)


def _command(
    commands: Any, name: str, about: str, examples: list[str], reads: str = "", handler: str = ""
) -> ArgumentParser:
    """Adds a command, which the first sentence of `about` sums up in the list of commands.

    It `reads` these parts of a recipe. `handler` is its function in `prm_cli.commands`.
    """
    sections = ["seed", "threads", *reads.split()]
    sub: ArgumentParser = commands.add_parser(
        name,
        help=about.partition(". ")[0] + ".",
        description="\n  ".join([f"{about}\n\nExample{'s' * bool(examples[1:])}:", *examples]),
        formatter_class=ShortUsage,
        allow_abbrev=False,
    )
    sub.register("action", None, Once)
    sub.set_defaults(handler=handler or name, sections=sections)
    if "data" in sections and name != "quickstart":
        data_flags(sub)
    if "verifier" in sections and name != "quickstart":
        group = sub.add_argument_group("checking answers")
        shortcut(group, "--verifier", "verifier", "VERIFIER")
        if name in ("run", "label", "train", "audit", "search", "selfplay"):
            sections += ["environment"] * ("environment" not in sections)
            shortcut(group, "--environment", "environment", "CLASS")
        judge_flags(group)
    _shared_flags(sub.add_argument_group("for every command"))
    sub.epilog = (
        "Settings can follow the flags as KEY=VALUE, with dots for nested keys. They override the recipe. "
        f"This command reads {', '.join(sections)}. `{sub.prog} --settings` lists them all."
    )
    return sub


def _shared_flags(group: Flags) -> None:
    purpose = (
        "The recipe to take settings from: a YAML file, or a shipped recipe's name, such as `quickstart`. "
        "Flags override it, and it overrides the defaults."
    )
    group.add_argument("--config", metavar="RECIPE", help=purpose)
    group.add_argument("--json", action="store_true", help="Print the summary as one JSON object.")
    shortcut(group, "--seed", "seed", "N")
    purpose = "List this command's settings, or those under KEY, with their defaults and meanings, and exit."
    group.add_argument("--settings", action=ListSettings, nargs="?", metavar="KEY", help=purpose)


def _aggregate_flag(parser: ArgumentParser) -> None:
    purpose = (
        "How a trace's step scores become one reward. `forgiving` is like `min`, but forgives an error that "
        "the trace later mends. (default: %(default)s)"
    )
    parser.add_argument("--aggregate", choices=get_args(Aggregate), default="min", help=purpose)


def _teacher_flags(parser: ArgumentParser, purpose: str = "") -> None:
    shortcut(parser, "--teacher", "safety.teacher", "MODEL", purpose)
    _form_flag(parser)


def _form_flag(parser: ArgumentParser) -> None:
    shortcut(parser, "--form", "safety.form", choices=get_args(Form))


def _report_flag(parser: ArgumentParser) -> None:
    purpose = "Also write the results to this file, as an HTML page."
    parser.add_argument("--report", type=Path, metavar="FILE", help=purpose)


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ArgumentTypeError("it must be a number, 2 or more")
    return int(text)
