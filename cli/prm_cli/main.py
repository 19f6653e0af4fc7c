"""The entry point: arguments in; a summary or one error message out."""

import gc
import json
import os
import signal
import sys
from argparse import Namespace
from importlib import import_module
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from rich.console import Console

from prm.errors import InputError, NotWritten, PRMError, without_keys
from prm.runtime.progress import show_logs
from prm.runtime.resuming import require_outside
from prm_cli import extras
from prm_cli.flags import overrides
from prm_cli.output import as_flags, drop_output, printing
from prm_cli.parser import build_parser
from prm_cli.unused import require_used
from prm_recipes.recipe_files import load_recipe
from prm_train.engine.launch import launched_ranks, leads


def main(argv: list[str] | None = None) -> int:
    args, rest = build_parser().parse_known_args(argv)
    _hide_keys()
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
        drop_output()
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
    if args.handler == "run" and launched_ranks() > 1:
        raise InputError(
            "Only `prm train` and `prm selfplay` run under a launcher such as torchrun or srun. Start `prm "
            "run` as one process, and set train.nproc or selfplay.nproc to the number of GPUs."
        )
    quiet = args.handler in ("train", "selfplay") and not leads()
    show_logs(quiet, as_flags)
    recipe = load_recipe(args.config, typed := overrides(args, rest))
    require_used([key for key, _ in typed], args, recipe)
    if recipe.wandb_project and "wandb_project" in args.sections:
        extras.require("wandb")
    if recipe.threads:
        os.environ["OMP_NUM_THREADS"] = str(recipe.threads)  # torch reads it at import, which is yet to come
    if args.handler in ("train", "selfplay") and args.out:
        require_outside(args.out, args.config)
    try:
        summary = getattr(import_module("prm_cli.commands"), args.handler)(args, recipe)
    except NotWritten as error:
        _print(error.summary, args)
        raise
    if summary is not None and not quiet:
        _print(summary.model_dump(mode="json") if isinstance(summary, BaseModel) else summary, args)
        if args.handler == "run" and not args.json:
            print(f"\nEverything is in {args.out}; the figures are in {args.out / 'summary.json'}.")


def _print(summary: dict[str, Any], args: Namespace) -> None:
    with printing():
        if args.json:
            print(json.dumps(summary), flush=True)
            return
        from prm_cli.terminal import REPORTS, plain_report

        # In a file or a pipe, a wide table need not fold.
        console = Console(width=None if sys.stdout.isatty() else 160)
        console.print(REPORTS.get(args.handler, plain_report)(summary))


def _hide_keys() -> None:
    """wandb uploads the command line. A key may be in a URL, or among a server's `extra` fields."""
    sys.argv[1:] = [
        "***"
        if ".extra" in word.partition("=")[0]
        or "extra:" in word
        or '"extra"' in word
        or (".extra" in before and "=" not in before)
        else without_keys(word)
        for before, word in pairwise(sys.argv)
    ]


def _fail(message: str, status: int) -> int:
    print(f"prm: {as_flags(without_keys(message))}", file=sys.stderr)
    return status
