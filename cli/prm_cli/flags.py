"""Flags that are short for recipe keys, and the overrides that a command line makes."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from typing import Any, get_args

from prm.errors import InputError
from prm.model.config import Precision, PublicFamily
from prm_recipes.recipe import OBJECTIVE_SECTIONS, Recipe
from prm_recipes.recipe_files import parse_overrides

# A flag stored under this prefix is short for the recipe key that follows it.
_KEY = "key:"


class Once(Action):
    """Stores a flag's value. Of two, argparse would keep the last in silence."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None) -> None:
        given = vars(args).setdefault("given", {})
        # As usual, a later setting or output replaces an earlier one. Only an input would be lost.
        if given.setdefault(self.dest, value) != value and self.type is not int and flag != "--out":
            advice = " For several files, name their folder or a pattern." * (self.metavar == "FILE")
            parser.error(f"{flag} is given twice, and takes one value.{advice}")
        setattr(args, self.dest, value)


def overrides(args: Namespace, rest: list[str]) -> list[tuple[str, Any]]:
    """The recipe keys that the command line sets, as dotted words or through flags."""
    flags = [(k.removeprefix(_KEY), v) for k, v in vars(args).items() if k.startswith(_KEY) and v is not None]
    columns = [(f"data.columns.{ours}", theirs) for ours, theirs in getattr(args, "column", [])]
    if len(set(columns)) > len(dict(columns)):
        raise InputError("--column names two of your columns for one of ours. Give each of ours once.")
    trained, read = OBJECTIVE_SECTIONS[getattr(args, "objective", "prm")], args.sections
    given = [
        (re.sub(r"^train\b", trained, key), value) for key, value in parse_overrides(rest) + flags + columns
    ]
    read = [trained if section == "train" else section for section in read]
    for key, _ in given:
        if (section := key.partition(".")[0]) in Recipe.model_fields and section not in read:
            raise InputError(f"This command does not use {key}. Its settings are {', '.join(read)}.")
    return given


def shortcut(
    parser: ArgumentParser, flag: str, key: str, kind: type = str, purpose: str = "", **more: Any
) -> None:
    metavar = None if "choices" in more else "N" if kind is int else flag[2:].upper()
    parser.add_argument(
        flag, dest=_KEY + key, type=kind, metavar=metavar, help=purpose or f"sets {key}", **more
    )


def model_flags(parser: ArgumentParser, section: str) -> None:
    shortcut(parser, "--device", f"{section}.device")
    shortcut(parser, "--precision", f"{section}.precision", choices=get_args(Precision))
    shortcut(parser, "--family", f"{section}.family", choices=get_args(PublicFamily))
    shortcut(parser, "--votes", "scorer.critic.votes", int, purpose="a critic's replies for each verdict")


def judge_flags(parser: ArgumentParser) -> None:
    purpose = "of safety: `offline`, a folder, a Hub name or a chat API's URL#model; repeat it for a vote"
    shortcut(parser, "--judge", "safety.judges", purpose=purpose, action="append")
    shortcut(parser, "--spec", "safety.spec", purpose="a safety specification in place of ours")


def data_flags(parser: ArgumentParser) -> None:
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
