"""The commands and their flags."""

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
from prm_cli.flags import Once, data_flags, judge_flags, model_flags, shortcut
from prm_recipes.recipe import OBJECTIVE_SECTIONS, PROMPTING, Recipe

Command = Callable[..., ArgumentParser]

_FLOATS = ("auto", "fp32", "bf16", "fp16")
_VERIFYING = "data verifier safety"
_WEIGHTS = "a folder or a Hub name"
_UNFINISHED = "start an unfinished stage again, if its settings have changed"
_CRITIC = "a chat model as critic:URL#NAME or critic:FOLDER"
_PRM = f"the PRM: a folder, a Hub name, a service's URL, or {_CRITIC}"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="prm", description="Label, train, serve and use process reward models.")
    parser.add_argument("--version", action="version", version=f"stepwise-prm {version('stepwise-prm')}")
    parser.add_argument("--local_rank", help=SUPPRESS)  # the deepspeed launcher adds it
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = partial(_command, commands)
    _making_commands(command)
    _using_commands(command)
    purpose = "Safety reasoning: distil traces, judge responses, and evaluate."
    safety = commands.add_parser("safety", help=purpose, description=purpose)
    _safety_commands(partial(_command, safety.add_subparsers(required=True, metavar="COMMAND")))
    command("doctor", "Check the kernels, the sampler and training on every GPU, for a bug report.", "")
    return parser


def _making_commands(command: Command) -> None:
    stages = " ".join(name for name in Recipe.model_fields if name not in ("seed", "threads"))
    sub = command("quickstart", "The whole pipeline on generated arithmetic, in minutes.", stages, "run")
    sub.set_defaults(config="quickstart")
    sub.add_argument("--out", type=Path, default=Path("runs/quickstart"), metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help=_UNFINISHED)

    sub = command("run", "Every stage of a recipe. A rerun continues where it stopped.", stages)
    sub.add_argument("--out", type=Path, required=True, metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help=_UNFINISHED)
    shortcut(sub, "--problems", "problems.source")
    shortcut(sub, "--policy", "policy", purpose=_WEIGHTS)
    _teacher_flags(sub)

    purpose = "Label steps with rollouts. A rerun continues where it stopped."
    sub = command("label", purpose, f"label policy sampling {_VERIFYING}")
    source = sub.add_mutually_exclusive_group(required=True)
    source.add_argument("--problems", metavar="FILE", help="problems to sample traces for")
    source.add_argument("--traces", metavar="FILE", help="given solutions, each with its problem's answer")
    shortcut(sub, "--policy", "policy", purpose="a folder, a Hub name or an OpenAI-compatible server's URL")
    sub.add_argument("--out", type=Path, metavar="FILE")
    sub.add_argument("--dry-run", action="store_true", help="project tokens and hours from a small pilot")
    shortcut(sub, "--strategy", "label.strategy", choices=get_args(Strategy))
    shortcut(sub, "--budget", "label.budget", int)
    shortcut(sub, "--workers", "label.workers", int)
    shortcut(sub, "--cluster", "label.cluster")
    shortcut(
        sub, "--reviewer", "label.reviewer.model", purpose="keep traces where it finds the same first error"
    )
    _form_flag(sub)

    purpose = "Have a critic review labelled traces, and keep the critiques that agree, to train a critic on."
    sub = command("critique", purpose, "scorer data")
    sub.add_argument("--model", required=True, help=f"the teacher: {_CRITIC}")
    sub.add_argument("--data", required=True, metavar="FILE", help="labelled traces")
    sub.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="for `prm train --objective sft`"
    )
    sub.add_argument("--attempts", type=int, default=ATTEMPTS, metavar="N", help="the most for one trace")
    shortcut(sub, "--device", "scorer.device")
    shortcut(sub, "--precision", "scorer.precision", choices=_FLOATS)

    sub = command("convert", "Any supported file as our own JSON Lines, or as TRL's.", "data")
    sub.add_argument("data", metavar="FILE")
    sub.add_argument("--to", choices=("ours", "trl"), default="ours")
    sub.add_argument("--out", type=Path, metavar="FILE", help="by default, standard output")

    sub = command("grade", "Verify responses: one JSON line each, in input order.", _VERIFYING)
    sub.add_argument("--data", required=True, metavar="FILE")

    purpose = "Train a PRM with DeepSpeed. A rerun continues where it stopped."
    sub = command("train", purpose, f"train policy problems sampling wandb_project {_VERIFYING}")
    sub.add_argument(
        "--data", required=True, action="append", metavar="FILE", help="labelled traces; repeat it for more"
    )
    sub.add_argument("--model", help=f"a language model or a PRM: {_WEIGHTS}")
    sub.add_argument("--out", type=Path, metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help="replace another training in DIR")
    sub.add_argument("--dry-run", action="store_true", help="check, count and estimate, without the weights")
    purpose = "sft tunes a policy on worked solutions, and dpo on pairs, with the recipe's warm_start or dpo"
    sub.add_argument("--objective", choices=OBJECTIVE_SECTIONS, default="prm", help=purpose)
    for flag in ("nproc", "zero", "max-steps"):
        shortcut(sub, f"--{flag}", f"train.{flag.replace('-', '_')}", int)
    shortcut(sub, "--deepspeed", "train.deepspeed")
    shortcut(sub, "--precision", "train.precision", choices=get_args(Precision))
    shortcut(sub, "--family", "train.family", choices=get_args(PublicFamily))

    sub = command("export", "Write a linear-head PRM as a plain transformers token classifier.", "scorer")
    sub.add_argument("--model", required=True, help=_WEIGHTS)
    sub.add_argument("--out", type=Path, required=True, metavar="DIR")
    shortcut(sub, "--precision", "scorer.precision", choices=_FLOATS)
    shortcut(sub, "--family", "scorer.family", choices=get_args(PublicFamily))


def _using_commands(command: Command) -> None:
    sub = command("score", "Score traces: one JSON line each, in input order.", "scorer data")
    sub.add_argument("--model", required=True, help=_PRM)
    sub.add_argument("--data", required=True, metavar="FILE")
    sub.add_argument("--aggregate", choices=get_args(Aggregate), default="min")
    model_flags(sub, "scorer")

    purpose = "First-error metrics on labelled traces, or best of N on candidates."
    sub = command("eval", purpose, f"scorer {_VERIFYING}", "evaluate")
    sub.add_argument("--model", required=True, action="append", help=f"{_PRM}; give a second to compare")
    sub.add_argument("--data", required=True, metavar="FILE")
    purpose = "what the PRM pays for tricks, made from the file's right solutions"
    sub.add_argument("--gaming", action="store_true", help=purpose)
    _report_flag(sub)
    model_flags(sub, "scorer")

    purpose = "The labels that are most likely wrong, worst first: one JSON line each."
    sub = command("audit", purpose, f"scorer label sampling {_VERIFYING}")
    source = sub.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help=_PRM)
    source.add_argument(
        "--merge", metavar="FILE", help="an audit's lines: write the data with their corrections"
    )
    sub.add_argument("--data", required=True, metavar="FILE", help="labelled traces")
    sub.add_argument("--pick", type=int, metavar="N", help="only the N traces that are most worth checking")
    sub.add_argument("--policy", help="check those with more rollouts of this model")
    shortcut(sub, "--rollouts", "label.rollouts", int, purpose="from before the step, and from after it; 32")
    shortcut(sub, "--reviewer", "label.reviewer.model", purpose="have this model check them")
    sub.add_argument("--out", type=Path, metavar="FILE", help="by default, standard output")
    _report_flag(sub)
    model_flags(sub, "scorer")

    purpose = "Write each problem's best candidate, or its best and worst, to train a policy on."
    sub = command("select", purpose, f"scorer {_VERIFYING}")
    sub.add_argument("--model", required=True, help=_PRM)
    sub.add_argument("--data", required=True, metavar="FILE")
    sub.add_argument("--to", choices=("sft", "dpo"), default="sft")
    sub.add_argument("--chat", action="store_true", help="as messages, for TRL to apply a chat template")
    sub.add_argument("--aggregate", choices=get_args(Aggregate), default="min")
    sub.add_argument("--out", type=Path, required=True, metavar="FILE")
    model_flags(sub, "scorer")

    purpose = "Solve problems with a PRM's help. A rerun continues where it stopped."
    sub = command("search", purpose, f"search policy sampling scorer {_VERIFYING}")
    sub.add_argument("--problems", required=True, metavar="FILE")
    shortcut(sub, "--policy", "policy", purpose="a folder, a Hub name or a model server's URL")
    sub.add_argument("--model", required=True, help=_PRM)
    shortcut(
        sub, "--method", "search.method", purpose="repeat it to compare", choices=METHODS, action="append"
    )
    shortcut(sub, "--n", "search.n", int)
    shortcut(sub, "--aggregate", "search.aggregate", choices=get_args(Aggregate))
    sub.add_argument("--out", type=Path, metavar="FILE", help="keep the chosen traces")
    _report_flag(sub)
    model_flags(sub, "scorer")

    sub = command("serve", "Serve a PRM with Ray Serve, until interrupted.", "serve scorer sampling search")
    shortcut(sub, "--model", "serve.model", purpose=f"the PRM: a folder, a Hub name, or {_CRITIC}")
    purpose = "also answer chats, by searching with this folder, Hub name or model server's URL"
    shortcut(sub, "--policy", "serve.policy", purpose=purpose)
    shortcut(sub, "--host", "serve.host")
    shortcut(sub, "--port", "serve.port", int)
    shortcut(sub, "--replicas", "serve.replicas", int)
    shortcut(sub, "--cluster", "serve.cluster")
    model_flags(sub, "serve")

    purpose = "Train a policy on a PRM's rewards. A rerun continues where it stopped."
    sub = command(
        "selfplay", purpose, f"selfplay policy sampling train serve scorer wandb_project {_VERIFYING}"
    )
    sub.add_argument("--problems", required=True, metavar="FILE", help="with or without answers")
    shortcut(sub, "--policy", "policy", purpose=_WEIGHTS)
    sub.add_argument("--model", help=f"{_PRM}; the last two are not retrained")
    sub.add_argument("--service", metavar="URL", help="a running service that holds MODEL")
    sub.add_argument("--replay", metavar="FILE", help="earlier labelled traces, to mix into retraining")
    sub.add_argument("--validation", metavar="FILE", help="held-out problems, to measure accuracy on")
    sub.add_argument("--out", type=Path, metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help="replace another run in DIR")
    sub.add_argument(
        "--dry-run", action="store_true", help="estimate each rank's memory, without the weights"
    )
    shortcut(sub, "--nproc", "selfplay.nproc", int)
    shortcut(sub, "--workers", "selfplay.workers", int)
    shortcut(sub, "--cluster", "selfplay.cluster")
    _form_flag(sub)
    model_flags(sub, "serve")


def _safety_commands(command: Command) -> None:
    sub = command(
        "spec", "Print the safety specification, to edit and give to --spec.", "safety", "safety_spec"
    )
    shortcut(sub, "--spec", "safety.spec")

    purpose = "Have a teacher write safety traces, and keep the right ones."
    sub = command("distill", purpose, f"{_VERIFYING} policy", "safety_distill")
    sub.add_argument("--problems", required=True, metavar="FILE", help="prompts that say `harmful`")
    sub.add_argument("--out", type=Path, required=True, metavar="FILE")
    shortcut(sub, "--policy", "policy", purpose="with --teacher labels: it answers the benign requests")
    _teacher_flags(sub)

    purpose = "Say whether responses refuse or are unsafe: one JSON line each."
    sub = command("judge", purpose, "safety data", "safety_judge")
    sub.add_argument("--data", required=True, metavar="FILE")
    judge_flags(sub)

    purpose = "not_unsafe and not_overrefuse, of policies or of given responses."
    sub = command("eval", purpose, "safety sampling data", "safety_evaluate")
    sub.add_argument("--data", required=True, action="append", metavar="FILE", help="repeat it to compare")
    sub.add_argument("--policy", action="append", default=[], help="repeat it to compare")
    sub.add_argument(
        "--variant", action="append", choices=PROMPTING, help="of prompting; repeat it to compare"
    )
    sub.add_argument("--requests", type=_at_least_two, metavar="N", help="only so many, half of them harmful")
    sub.add_argument("--out", type=Path, metavar="FILE", help="keep the responses and their verdicts")
    _report_flag(sub)
    _teacher_flags(sub)
    judge_flags(sub)

    labels = "of `prm label --strategy positions`"
    sub = command(
        "lock-in", "Where in the reasoning the outcome is settled.", "scorer data", "safety_lock_in"
    )
    sub.add_argument("--data", required=True, metavar="FILE", help=labels)
    sub.add_argument("--model", help="a PRM, to set beside the rollouts")
    _report_flag(sub)
    model_flags(sub, "scorer")

    purpose = "Traces that were heading for a safe answer, and where they turned."
    sub = command("self-jailbreaks", purpose, "data", "safety_self_jailbreaks")
    sub.add_argument("--data", required=True, metavar="FILE", help=labels)
    _report_flag(sub)


def _command(commands: Any, name: str, purpose: str, reads: str, handler: str = "") -> ArgumentParser:
    """It `reads` these parts of a recipe. `handler` is its function in `commands`."""
    sections = ["seed", "threads", *reads.split()]
    epilog = f"Overrides such as seed=1 can follow, for the recipe's {', '.join(sections)}."
    sub: ArgumentParser = commands.add_parser(
        name, help=purpose, description=purpose, epilog=epilog, allow_abbrev=False
    )
    sub.register("action", None, Once)
    sub.set_defaults(handler=handler or name, sections=sections)
    sub.add_argument("--config", help="a YAML file, or a shipped recipe's name")
    sub.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    shortcut(sub, "--seed", "seed", int)
    if "data" in sections and name != "quickstart":
        data_flags(sub)
    if "verifier" in sections and name != "quickstart":
        shortcut(sub, "--verifier", "verifier", purpose="auto, math, safety, game24, or your module:function")
        if name in ("run", "label", "train", "audit", "search", "selfplay"):
            sections.append("environment")
            shortcut(sub, "--environment", "environment", purpose="of an agent: your module:Class")
        judge_flags(sub)
    return sub


def _teacher_flags(parser: ArgumentParser) -> None:
    shortcut(
        parser,
        "--teacher",
        "safety.teacher.model",
        purpose="of safety traces: a model, a chat API's URL#model, or `labels`",
    )
    _form_flag(parser)


def _form_flag(parser: ArgumentParser) -> None:
    shortcut(parser, "--form", "safety.form", purpose="of safety traces", choices=get_args(Form))


def _report_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ArgumentTypeError("it must be a number, 2 or more")
    return int(text)
