"""The reference pages and the help, which both come from the descriptions in the code."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from pydantic import Field

from prm_cli.flags import overrides
from prm_cli.help import SETTINGS, Setting
from prm_cli.main import main
from prm_cli.parser import build_parser
from prm_cli.unused import require_used
from prm_recipes.recipe_files import load_recipe, parse_overrides, shipped_recipes

FOLDER = Path(__file__).parents[1] / "docs" / "reference"


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(FOLDER / "generate.py"))


def printed(capsys, *words, status=0):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(list(words))
    return "".join(capsys.readouterr())


def test_the_pages_are_up_to_date(generator):
    """The generator raises for any flag, setting, route or field that has no description."""
    for name, text in generator["pages"]().items():
        assert (FOLDER / name).read_text(encoding="utf-8") == text, "Run python docs/reference/generate.py."


def test_a_setting_without_a_description_is_refused(generator, monkeypatch):
    monkeypatch.setitem(SETTINGS, "threads", Setting("threads", Field(1)))
    with pytest.raises(ValueError, match="threads has no description"):
        generator["pages"]()


def test_every_description_is_in_sentences():
    assert [key for key, one in SETTINGS.items() if not re.fullmatch(r"[A-Z`].*\.", one.meaning)] == []


def test_a_printed_default_can_be_typed():
    for key, one in SETTINGS.items():
        if one.default and not one.section and key.startswith(("label.", "sampling.", "train.", "serve.")):
            if any(part in key for part in (".reviewer.", ".autoscale.")):  # these have a required key
                continue
            value = load_recipe(None, parse_overrides([f"{key}={one.default}"]))
            for name in key.split("."):
                value = getattr(value, name)
            assert value == one.field.default, key


def test_every_command_has_help_and_examples_that_parse(generator, capsys):
    for command, _ in generator["commands"](build_parser()):
        examples = re.findall(r"^  (prm [^>\n]*)", printed(capsys, *command.prog.split()[1:], "--help"), re.M)
        assert examples and all(example.startswith(command.prog) for example in examples)
        for example in examples:
            args, rest = build_parser().parse_known_args(shlex.split(example)[1:])
            recipe = load_recipe(args.config, typed := overrides(args, rest))
            require_used([key for key, _ in typed], args, recipe)


def test_a_command_lists_its_settings(capsys):
    listed = printed(capsys, "label", "--settings")
    assert "\nlabel.rollouts=8\n    The most rollouts" in listed and "\ntrain." not in listed
    listed = printed(capsys, "train", "--settings", "train.lora")
    assert "\ntrain.lora.rank=16\n" in listed and "train.lr" not in listed
    assert "no setting lora" in printed(capsys, "train", "--settings", "lora", status=2)


def test_every_shipped_recipe_is_in_the_docs():
    page = (FOLDER.parent / "commands.md").read_text(encoding="utf-8")
    assert [name for name in shipped_recipes() if f"`{name}`" not in page] == []
