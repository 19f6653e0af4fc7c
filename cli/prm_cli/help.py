"""The recipe's settings with their descriptions, for `--help`, `--settings` and the reference pages."""

import json
import re
import shutil
import textwrap
from argparse import Action, ArgumentParser, HelpFormatter, Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from prm.settings import Settings
from prm_cli.output import drop_output, print_lines
from prm_recipes.recipe import Recipe


@dataclass(frozen=True)
class Setting:
    key: str  # dotted, from the top of the recipe
    field: FieldInfo

    @property
    def meaning(self) -> str:
        return " ".join((self.field.description or "").split())

    @property
    def default(self) -> str:
        """As a recipe would spell it. It is empty for a required setting, and for a section that is on."""
        if self.field.is_required():
            return ""
        value = self.field.get_default(call_default_factory=True)
        if isinstance(value, Settings):
            return ""
        return re.sub(r"e-0(?=\d)", "e-", json.dumps(value).replace('"', ""))

    @property
    def section(self) -> type[Settings] | None:
        """The class of the settings under this key, if there are any."""
        kinds: list[Any] = [self.field.annotation, *get_args(self.field.annotation)]
        return next((kind for kind in kinds if Settings in getattr(kind, "__mro__", ())), None)

    def children(self) -> list["Setting"]:
        prefix = self.key + "[]" * (get_origin(self.field.annotation) is list)
        fields = self.section.model_fields if self.section else {}
        return [Setting(f"{prefix}.{name}", field) for name, field in fields.items()]

    def walk(self) -> Iterator["Setting"]:
        yield self
        for child in self.children():
            yield from child.walk()


SETTINGS = {one.key: one for top in Recipe.model_fields.items() for one in Setting(*top).walk()}


class ListSettings(Action):
    """Prints the settings that a command reads, or those under one key, and exits as `--help` does."""

    def __call__(self, parser: ArgumentParser, args: Namespace, key: Any, flag: str | None = None) -> None:
        sections = parser.get_default("sections")
        if key and key not in SETTINGS:
            parser.error(f"there is no setting {key}. This command reads {', '.join(sections)}.")
        settings = [one for top in ([key] if key else sections) for one in SETTINGS[top].walk()]
        try:
            print_lines(map(_entry, settings))
        except BrokenPipeError:
            drop_output()
        parser.exit()


def _entry(setting: Setting) -> str:
    width = max(40, min(100, shutil.get_terminal_size().columns - 2))
    meaning = textwrap.indent(textwrap.fill(setting.meaning, width - 4, break_on_hyphens=False), "    ")
    return f"{setting.key}{f'={setting.default}' if setting.default else ''}\n{meaning}"


class Paragraphs(HelpFormatter):
    """Wraps each paragraph by itself, and leaves one with indented lines, such as examples, as it is."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "\n\n".join(
            part if "\n  " in part else textwrap.fill(part, width, break_on_hyphens=False)
            for part in text.split("\n\n")
        )

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # a flag's name stays whole


class ShortUsage(Paragraphs):
    """A usage line with only the required flags. An error repeats it, and all of them would bury that."""

    def add_usage(self, usage: str | None, actions: Any, groups: Any, prefix: str | None = None) -> None:
        needed = [one for one in actions if one.required or any(one in g._group_actions for g in groups)]
        rest = [Action([], name, nargs="*") for name in ("FLAG", "KEY=VALUE")]
        super().add_usage(usage, needed + rest, groups, prefix)
