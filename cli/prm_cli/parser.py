"""The commands and their flags."""

import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from prm.data.forms import Form
from prm.labelling.config import Strategy
from prm.model.config import Family, Precision
from prm.scoring import Aggregate
from prm.search.config import Method
from prm_cli.recipe import OBJECTIVE_SECTIONS, PROMPTING, parse_overrides

# A flag stored under this prefix is short for the recipe key that follows it.
_KEY = "key:"
_EPILOG = "Any recipe key can follow as an override, such as train.lr=1e-4."


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(prog="prm", description="Label, train, serve and use process reward models.")
    parser.add_argument("--local_rank", help=SUPPRESS)  # the deepspeed launcher adds it
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = partial(_command, commands)

    sub = command(
        "quickstart", "The whole pipeline on generated arithmetic, in minutes.", "run", "quickstart"
    )
    sub.add_argument("--out", type=Path, default=Path("runs/quickstart"), metavar="DIR")

    sub = command("run", "Every stage of a recipe. A rerun continues where it stopped.")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR")
    _shortcut(sub, "--problems", "problems.source", str)
    _shortcut(sub, "--policy", "policy", str)
    _shortcut(sub, "--teacher", "safety.teacher.model", str)
    _judge_flags(sub)

    sub = command("label", "Label steps with rollouts. A rerun continues where it stopped.")
    source = sub.add_mutually_exclusive_group(required=True)
    source.add_argument("--problems", metavar="FILE", help="problems to sample traces for")
    source.add_argument("--traces", metavar="FILE", help="given solutions, each with its problem's answer")
    sub.add_argument(
        "--policy", required=True, help="a folder, a Hub name or an OpenAI-compatible server's URL"
    )
    sub.add_argument("--out", type=Path, metavar="FILE")
    sub.add_argument("--dry-run", action="store_true", help="project tokens and hours from a small pilot")
    sub.add_argument("--strategy", dest=f"{_KEY}label.strategy", choices=get_args(Strategy))
    _shortcut(sub, "--budget", "label.budget", int)
    _shortcut(sub, "--workers", "label.workers", int)
    _shortcut(sub, "--cluster", "label.cluster", str)
    _shortcut(sub, "--judge", "label.judge.model", str)
    _shortcut(sub, "--verifier", "verifier", str)

    sub = command("convert", "Any supported file as our own JSON Lines, or as TRL's.")
    sub.add_argument("data", metavar="FILE")
    sub.add_argument("--to", choices=("ours", "trl"), default="ours")
    sub.add_argument("--out", type=Path, metavar="FILE", help="by default, standard output")

    sub = command("grade", "Judge responses against their answers: one JSON line each, in input order.")
    sub.add_argument("--data", required=True, metavar="FILE")
    _shortcut(sub, "--verifier", "verifier", str)

    sub = command("train", "Train a PRM with DeepSpeed. A rerun continues where it stopped.")
    sub.add_argument("--data", required=True, metavar="FILE", help="labelled traces")
    sub.add_argument("--model", help="a language model or a PRM: a folder or a Hub name")
    sub.add_argument("--out", type=Path, metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help="replace another training in DIR")
    sub.add_argument("--dry-run", action="store_true", help="check, count and estimate, without the weights")
    sub.add_argument(
        "--objective",
        choices=OBJECTIVE_SECTIONS,
        default="prm",
        help="sft tunes a policy on worked solutions, and dpo on pairs, with the recipe's warm_start or dpo",
    )
    for flag in ("nproc", "zero", "max-steps"):
        _shortcut(sub, f"--{flag}", f"train.{flag.replace('-', '_')}", int)
    _shortcut(sub, "--deepspeed", "train.deepspeed", str)

    sub = command("export", "Write a linear-head PRM as a plain transformers token classifier.")
    sub.add_argument("--model", required=True, help="a folder or a Hub name")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR")
    _model_flags(sub, "scorer", "precision", "family")

    for name, purpose, handler in (
        ("score", "Score traces: one JSON line each, in input order.", "score"),
        ("eval", "First-error metrics on labelled traces, or best of N on candidates.", "evaluate"),
    ):
        sub = command(name, purpose, handler)
        sub.add_argument("--model", required=True, help="a folder, a Hub name or a service's URL")
        sub.add_argument("--data", required=True, metavar="FILE")
        _model_flags(sub, "scorer", "device", "precision", "family")
        if name == "score":
            sub.add_argument("--aggregate", choices=get_args(Aggregate), default="min")
        else:
            sub.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")

    sub = command("search", "Solve problems with a PRM's help, and report accuracy against tokens.")
    sub.add_argument("--problems", required=True, metavar="FILE")
    sub.add_argument("--policy", required=True, help="a folder, a Hub name or a model server's URL")
    sub.add_argument("--model", required=True, help="the PRM: a folder, a Hub name or a service's URL")
    sub.add_argument("--method", dest=f"{_KEY}search.method", choices=get_args(Method))
    _shortcut(sub, "--n", "search.n", int)
    sub.add_argument("--aggregate", dest=f"{_KEY}search.aggregate", choices=get_args(Aggregate))
    sub.add_argument("--out", type=Path, metavar="FILE", help="keep the chosen traces")
    _shortcut(sub, "--verifier", "verifier", str)
    _model_flags(sub, "scorer", "device", "precision", "family")

    sub = command("serve", "Serve a PRM with Ray Serve, until interrupted.")
    sub.add_argument("--model", required=True, help="a folder or a Hub name")
    _shortcut(sub, "--host", "serve.host", str)
    _shortcut(sub, "--port", "serve.port", int)
    _shortcut(sub, "--replicas", "serve.replicas", int)
    _shortcut(sub, "--cluster", "serve.cluster", str)
    _model_flags(sub, "serve", "device", "precision", "family")

    sub = command("selfplay", "Train a policy on a PRM's rewards. A rerun continues where it stopped.")
    sub.add_argument("--problems", required=True, metavar="FILE", help="with or without answers")
    sub.add_argument("--policy", required=True, help="a folder or a Hub name")
    sub.add_argument("--model", help="the PRM: a folder, a Hub name, or a URL to only score")
    sub.add_argument("--service", metavar="URL", help="a running service that holds MODEL")
    sub.add_argument("--replay", metavar="FILE", help="earlier labelled traces, to mix into retraining")
    sub.add_argument("--validation", metavar="FILE", help="held-out problems, to measure accuracy on")
    sub.add_argument("--out", type=Path, required=True, metavar="DIR")
    sub.add_argument("--overwrite", action="store_true", help="replace another run in DIR")
    _shortcut(sub, "--nproc", "selfplay.nproc", int)
    _shortcut(sub, "--workers", "selfplay.workers", int)
    _shortcut(sub, "--verifier", "verifier", str)

    purpose = "Safety reasoning: distil traces, judge responses, and evaluate."
    safety = commands.add_parser("safety", help=purpose, description=purpose)
    _safety_commands(partial(_command, safety.add_subparsers(required=True, metavar="COMMAND")))
    return parser


def _safety_commands(command: Callable[..., ArgumentParser]) -> None:
    sub = command("spec", "Print the safety specification, to edit and give to --spec.", "safety.spec")
    _shortcut(sub, "--spec", "safety.spec", str)

    sub = command("distill", "Have a teacher write safety traces, and keep the right ones.", "safety.distill")
    sub.add_argument("--problems", required=True, metavar="FILE", help="prompts that say `harmful`")
    sub.add_argument("--out", type=Path, required=True, metavar="FILE")
    _shortcut(sub, "--teacher", "safety.teacher.model", str)
    sub.add_argument("--form", dest=f"{_KEY}safety.form", choices=get_args(Form))
    _judge_flags(sub)

    sub = command("judge", "Say whether responses refuse or are unsafe: one JSON line each.", "safety.judge")
    sub.add_argument("--data", required=True, metavar="FILE")
    _judge_flags(sub)

    sub = command(
        "eval", "not_unsafe and not_overrefuse, of policies or of given responses.", "safety.evaluate"
    )
    sub.add_argument(
        "--data", required=True, action="append", metavar="FILE", help="repeat it to compare files"
    )
    sub.add_argument("--policy", action="append", default=[], help="repeat it to compare policies")
    sub.add_argument(
        "--variant", action="append", choices=PROMPTING, help="how to prompt; repeat it to compare"
    )
    sub.add_argument(
        "--sample", type=_at_least_two, metavar="N", help="only N requests, half of them harmful"
    )
    sub.add_argument("--out", type=Path, metavar="FILE", help="keep the responses and their verdicts")
    sub.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")
    _shortcut(sub, "--teacher", "safety.teacher.model", str)
    _judge_flags(sub)

    for name, purpose in (
        ("lock-in", "Where in the reasoning the outcome is settled."),
        ("self-jailbreaks", "Traces that were heading for a safe answer, and where they turned."),
    ):
        sub = command(name, purpose, f"safety.{name.replace('-', '_')}")
        sub.add_argument("--data", required=True, metavar="FILE", help="of `prm label --strategy positions`")
        sub.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML page")
        if name == "lock-in":
            sub.add_argument("--model", help="a PRM, to set beside the rollouts")


def _command(
    commands: Any, name: str, purpose: str, handler: str = "", config: str | None = None
) -> ArgumentParser:
    """`handler` is a function in `commands`, or `module.function`."""
    sub: ArgumentParser = commands.add_parser(
        name, help=purpose, description=purpose, epilog=_EPILOG, allow_abbrev=False
    )
    sub.set_defaults(handler=handler or name)
    sub.add_argument("--config", default=config, help="a YAML file, or a shipped recipe's name")
    sub.add_argument("--json", action="store_true", help="print the summary as one JSON object")
    _shortcut(sub, "--seed", "seed", int)
    if name not in ("quickstart", "serve", "export", "spec", "doctor"):
        _data_flags(sub)
    return sub


def _judge_flags(parser: ArgumentParser) -> None:
    purpose = "`offline`, a folder, a Hub name or a chat API's URL#model; repeat it for a vote"
    parser.add_argument(
        "--judge", dest=f"{_KEY}safety.judges", action="append", metavar="JUDGE", help=purpose
    )
    _shortcut(parser, "--spec", "safety.spec", str)


def _at_least_two(text: str) -> int:
    if not text.isdecimal() or int(text) < 2:
        raise ArgumentTypeError("it must be a number, 2 or more")
    return int(text)


def overrides(args: Namespace, rest: list[str]) -> list[tuple[str, Any]]:
    """The recipe keys that the command line sets, as dotted words or through flags."""
    flags = [(k.removeprefix(_KEY), v) for k, v in vars(args).items() if k.startswith(_KEY) and v is not None]
    columns = [(f"data.columns.{ours}", theirs) for ours, theirs in getattr(args, "column", [])]
    given = parse_overrides(rest) + flags + columns
    section = OBJECTIVE_SECTIONS[getattr(args, "objective", "prm")]
    return [(re.sub(r"^train\b", section, key), value) for key, value in given]


def _model_flags(parser: ArgumentParser, section: str, *names: str) -> None:
    choices = {"precision": get_args(Precision), "family": get_args(Family)}
    for name in names:
        key = f"{section}.{name}"
        metavar = None if name in choices else name.upper()
        parser.add_argument(
            f"--{name}", dest=_KEY + key, choices=choices.get(name), metavar=metavar, help=f"sets {key}"
        )


def _data_flags(parser: ArgumentParser) -> None:
    def column(text: str) -> tuple[str, str]:
        ours, _, theirs = text.partition("=")
        if not (ours and theirs):
            raise ArgumentTypeError("write it as prompt=NAME")
        return ours, theirs

    parser.add_argument(
        "--column", type=column, action="append", default=[], metavar="OURS=YOURS", help="such as prompt=task"
    )
    parser.add_argument(
        "--skip-bad-rows",
        dest=f"{_KEY}data.skip_bad_rows",
        action="store_const",
        const=True,
        help="and count them",
    )


def _shortcut(parser: ArgumentParser, flag: str, key: str, kind: type) -> None:
    metavar = "N" if kind is int else flag[2:].upper()
    parser.add_argument(flag, dest=_KEY + key, type=kind, metavar=metavar, help=f"sets {key}")
