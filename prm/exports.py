"""A package's public names, imported when they are first used.

The bare install lacks torch, and the forward pass must import without pydantic.
"""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def on_demand(
    package: str, file: str, extra: str
) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Its `__all__`, `__getattr__` and `__dir__`, from the imports that it lists for type checkers."""
    lines = re.findall(r"^    from (\S+) import (.+)$", Path(file).read_text(encoding="utf-8"), re.MULTILINE)
    modules = {name: module for module, names in lines for name in names.split(", ")}

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            return getattr(import_module(modules[name]), name)
        except ModuleNotFoundError as error:
            advice = f"{package}.{name} needs {error.name}: pip install 'stepwise-prm[{extra}]'"
            raise ModuleNotFoundError(advice, name=error.name) from None

    return sorted(modules), find, lambda: sorted(modules)
