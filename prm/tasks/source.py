"""Knowing the user's own verifier by its code, so that labels from two versions of it are never mixed."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path


def source_digest(module: str) -> str:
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
