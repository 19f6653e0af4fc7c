"""Flags that are short for recipe keys, and the overrides that a command line makes."""

import re
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace, _ActionsContainer
from typing import Any, get_args

from prm.errors import InputError
from prm.model.config import Precision, PublicFamily
from prm_cli.help import SETTINGS
from prm_recipes.recipe import OBJECTIVE_SECTIONS, Recipe
from prm_recipes.recipe_files import parse_overrides

# A flag stored under this prefix is short for the recipe key that follows it.
_KEY = "key:"

# A parser, or a group of its flags.
Flags = _ActionsContainer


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
        raise InputError("--column has the same name before `=` twice. Give each of our names only once.")
    trained, read = OBJECTIVE_SECTIONS[getattr(args, "objective", "prm")], args.sections
    given = [
        (re.sub(r"^train\b", trained, key), value) for key, value in parse_overrides(rest) + flags + columns
    ]
    read = [trained if section == "train" else section for section in read]
    for key, _ in given:
        if (section := key.partition(".")[0]) in Recipe.model_fields and section not in read:
            raise InputError(
                f"This command does not use {key}. It reads only {', '.join(read)}; --settings lists them."
            )
    return given


def shortcut(
    parser: Flags,
    flag: str,
    key: str,
    metavar: str | None = None,
    purpose: str = "",
    note: str = "",
    **more: Any,
) -> None:
    """A flag for a recipe key. Its help is that setting's own, unless this command has another `purpose`."""
    setting = SETTINGS[key]
    unset = purpose or setting.default in ("", "null", "[]", "false")  # the text then says what happens
    ending = f"(setting: {key})" if unset else f"(default: {setting.default}; setting: {key})"
    # A reviewer or a teacher is a section, and its name is its `model`.
    dest = _KEY + key + ".model" * (key in ("label.reviewer", "safety.teacher"))
    text = " ".join(filter(None, [purpose or setting.meaning, note, ending])).replace("%", "%%")
    more |= {"type": int} if metavar == "N" else {}
    parser.add_argument(flag, dest=dest, metavar=metavar, help=text, **more)


def model_flags(parser: ArgumentParser, section: str) -> None:
    group = parser.add_argument_group("loading the PRM")
    shortcut(group, "--device", f"{section}.device", "DEVICE")
    shortcut(group, "--precision", f"{section}.precision", choices=get_args(Precision))
    shortcut(group, "--family", f"{section}.family", choices=get_args(PublicFamily))
    shortcut(group, "--votes", "scorer.critic.votes", "N")


def judge_flags(parser: Flags) -> None:
    note = "Repeat the flag for each judge."
    shortcut(parser, "--judge", "safety.judges", "MODEL", note=note, action="append")
    shortcut(parser, "--spec", "safety.spec", "SPEC")


def data_flags(parser: ArgumentParser) -> None:
    def column(text: str) -> tuple[str, str]:
        ours, _, theirs = text.partition("=")
        if not (ours and theirs):
            raise ArgumentTypeError("write our name and then yours, as in prompt=question")
        return ours, theirs

    group = parser.add_argument_group("reading files")
    purpose = (
        "Read one of your file's columns under our name for it, as in `--column prompt=task`. Repeat the "
        "flag for more columns. By default the usual names are recognised. (setting: data.columns)"
    )
    group.add_argument(
        "--column", type=column, action="append", default=[], metavar="OURS=YOURS", help=purpose
    )
    shortcut(group, "--skip-bad-rows", "data.skip_bad_rows", action="store_const", const=True)
