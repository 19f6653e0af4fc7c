"""A recipe out of a YAML file and dotted overrides."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from prm.errors import InputError, describe
from prm.io.files import read_text
from prm.settings import overridden
from prm_recipes.recipe import Recipe


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(name: str | None, overrides: Iterable[tuple[str, Any]] = ()) -> Recipe:
    """A YAML file, or a shipped recipe by its name, with these dotted keys changed."""
    try:
        return Recipe.model_validate(overridden(_read(name) if name else {}, overrides))
    except ValidationError as error:
        raise InputError(f"Bad settings: {describe(error)}.{_hint(error)}") from None


def _hint(error: ValidationError) -> str:
    """What was probably meant by a misspelt or misplaced key."""
    for detail in error.errors():
        *parents, name = map(str, detail["loc"] or [""])
        if parents[:2] == ["data", "columns"] and name == "[key]":
            return (
                " One of those names comes first and your column's second, as in `columns={'prompt': NAME}`."
            )
        if detail["type"] == "extra_forbidden":
            keys = [key for key in _keys(Recipe) if key[: len(parents)] == parents]
            for near in get_close_matches(name, [key[-1] for key in keys], 1, 0.75):
                meant = sorted((key for key in keys if key[-1] == near), key=len)
                shortest = [".".join(key) for key in meant if len(key) == len(meant[0])]
                return f" Did you mean {' or '.join(shortest)}?"
            if known := [key[-1] for key in keys if len(key) == len(parents) + 1]:
                return f" The keys of {'.'.join(parents) or 'a recipe'} are {', '.join(known)}."
    return ""


def _keys(kind: Any) -> Iterator[list[str]]:
    """The path of every setting in a field of this type."""
    for name, field in getattr(kind, "model_fields", {}).items():
        yield [name]
        yield from ([name, *inner] for inner in _keys(field.annotation))
    for member in get_args(kind):
        yield from _keys(member)


def parse_overrides(words: list[str]) -> list[tuple[str, Any]]:
    """`train.lr=1e-4`, `--train.lr=1e-4` and `--train.lr 1e-4` all mean the same. Values are YAML."""
    overrides = []
    remaining = iter(words)
    for word in remaining:
        key, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(remaining, None) if word.startswith("--") else None
        if value is None:
            raise InputError(f"Unknown argument {word!r}. A setting is written as train.lr=1e-4.")
        overrides.append((key.replace("-", "_"), _value(key, value)))
    return overrides


def _value(key: str, text: str) -> Any:
    """YAML would drop the spaces around text, and take a separator such as #### for a comment."""
    value = _parse_yaml(text, f"The value of {key}")
    return text if value == text.strip() or (value is None and text not in ("", "~", "null")) else value


def _read(name: str) -> dict[str, Any]:
    """A recipe may say that it `extends` a shipped one, and give only what differs."""
    values = _own_values(name)
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str) or parent not in (shipped := shipped_recipes()):
        raise InputError(
            f"{name} extends {parent}, which is not a shipped recipe ({', '.join(shipped_recipes())})."
        )
    return _merged(_read(str(shipped[parent])), values)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _own_values(name: str) -> dict[str, Any]:
    shipped = shipped_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name)
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped recipe ({', '.join(shipped)}).")
    values = _parse_yaml(read_text(path), name) or {}
    if not isinstance(values, dict):
        raise InputError(f"{name} must hold `key: value` settings.")
    return values


def _parse_yaml(text: str, what: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{what} is not valid YAML: {error}") from None
