"""The user's own functions: importing one by name, and knowing it by its code.

Labels from two versions of a verifier must never be mixed.
"""

import ast
import hashlib
import inspect
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

from prm.errors import InputError

# Where a method, a property or a decorator keeps its function.
_WRAPPED = "__self__", "__func__", "__wrapped__", "fget"


def load_code(given: Any) -> Any:
    """What `module:name` stands for. Anything else is returned as it is."""
    if not isinstance(given, str):
        return given
    module, _, name = given.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a file here hides no installed package
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        raise InputError(f"Cannot import {given}: {error!r}") from None


def code_name(given: Any) -> str:
    return given if isinstance(given, str) else getattr(given, "__qualname__", type(given).__qualname__)


def code_digest(given: Any) -> str:
    """Of a name, it covers the module's file. Of an object, the code and constants that it reaches."""
    if load_code(given) is not given:
        return _source_digest(given.partition(":")[0])
    modules = "__main__", getattr(getattr(given, "func", given), "__module__", None)
    return hashlib.sha256(repr(list(_parts(given, modules, []))).encode()).hexdigest()[:16]


def _parts(value: Any, modules: Collection[str | None], seen: list[Any]) -> Iterator[object]:
    """Lists and dicts are left out, since they hold caches and logs more often than rules."""
    inner: Iterable[Any] = ()
    if isinstance(value, str | bytes | int | float | re.Pattern | None):
        yield value
    elif isinstance(value, tuple | frozenset):
        inner = value if isinstance(value, tuple) else sorted(value, key=repr)
    elif isinstance(value, CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, partial):
        inner = value.func, value.args, *value.keywords.items()
    elif not any(value is one for one in seen):
        seen.append(value)
        inner = _reached(value) if getattr(value, "__module__", "") in modules else []
        if not (inspect.isclass(value) or inspect.ismodule(value) or inspect.isbuiltin(value)):
            inner = [*inner, *(getattr(value, name) for name in _WRAPPED if hasattr(value, name))]
    for one in inner:
        yield from _parts(one, modules, seen)


def _reached(value: Any) -> list[Any]:
    """A function's code and all that it names; or an object's attributes and class."""
    if not inspect.isfunction(value):
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        own = [
            part
            for name, part in getattr(value, "__dict__", {}).items()
            if callable(part) or name[:2] != "__"
        ]
        return [*own, *slots, *getattr(value, "__bases__", [type(value)])]
    codes, names = [value.__code__], set[str]()
    for code in codes:  # with those of its comprehensions and inner functions
        codes += [one for one in code.co_consts if isinstance(one, CodeType)]
        names.update(code.co_names)
    near = [*inspect.getclosurevars(value).nonlocals.values(), *map(value.__globals__.get, sorted(names))]
    return [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *near]


def _source_digest(module: str) -> str:
    """Of an imported module's file, and of all that it imports from beside it."""
    if not (name := getattr(sys.modules[module], "__file__", None)):
        return module
    first = Path(name)
    root = first.parents[module.count(".") + (first.stem == "__init__")]
    if str(root) in (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")):
        within = root / module.partition(".")[0]  # of an installed package, only its own files
    else:
        within = root
    found, waiting = set[Path](), {first}
    while waiting:
        found.add(path := waiting.pop())
        waiting |= {one for one in _imported(path, root) if one.is_relative_to(within)} - found
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in sorted(found))).hexdigest()[:16]


def _imported(path: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        if isinstance(node, ast.Import):
            start, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            start = path.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            place = start
            for part in filter(None, name.split(".")):
                place /= part
                yield from filter(Path.is_file, (place.with_name(f"{part}.py"), place / "__init__.py"))
