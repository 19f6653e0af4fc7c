"""The entry point: arguments in; a summary or one error message out."""

import gc
import json
import os
import signal
import sys
from argparse import Namespace
from importlib import import_module

from rich.console import Console

from prm.errors import InputError, PRMError
from prm.progress import show_logs
from prm_cli import extras
from prm_cli.flags import overrides
from prm_cli.parser import build_parser
from prm_cli.recipe_files import load_recipe
from prm_train.launch import launched_ranks, leads


def main(argv: list[str] | None = None) -> int:
    args, rest = build_parser().parse_known_args(argv)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # At Python's default of 700, collections slow the import of torch and transformers.
    gc.set_threshold(max(gc.get_threshold()[0], 50_000))
    # Unwinding the stack is what stops child processes and removes half-written files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        _run(args, rest)
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush fails again
        return 128 + signal.SIGPIPE
    except (PRMError, OSError) as error:
        return _fail(f"error: {error}", 1)
    except ModuleNotFoundError as error:
        if advice := extras.advice(error):
            return _fail(f"error: {advice}", 2)
        raise
    except KeyboardInterrupt:
        return _fail("interrupted", 130)
    return 0


def _run(args: Namespace, rest: list[str]) -> None:
    if args.handler in ("run", "selfplay") and launched_ranks() > 1:
        raise InputError("Only `prm train` runs under a launcher. Here, set train.nproc or selfplay.nproc.")
    quiet = args.handler == "train" and not leads()
    show_logs(quiet)
    recipe = load_recipe(args.config, overrides(args, rest))
    if recipe.wandb_project and "wandb_project" in args.sections:
        extras.require("wandb")
    if recipe.threads:
        os.environ["OMP_NUM_THREADS"] = str(recipe.threads)  # torch reads it at import, which is yet to come
    module, _, name = args.handler.rpartition(".")
    summary = getattr(import_module(f"prm_cli.{module or 'commands'}"), name)(args, recipe)
    if summary is None or quiet:
        return
    if args.json:
        print(json.dumps(summary))
        return
    from prm_cli.report.terminal import REPORTS, plain_report

    # In a file or a pipe, a wide table need not fold.
    Console(width=None if sys.stdout.isatty() else 160).print(
        REPORTS.get(args.handler, plain_report)(summary)
    )
    if args.handler == "run":
        print(f"\nEverything is in {args.out}; the figures are in {args.out / 'summary.json'}.")


def _fail(message: str, status: int) -> int:
    print(f"prm: {message}", file=sys.stderr)
    return status
