"""A checkpoint's record of the problems that it was fitted on: hashes, and not their text."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from prm.io.files import read_text

SEEN_FILE = "seen_problems.txt"


def read_seen(folder: Path) -> set[str] | None:
    return set(read_text(folder / SEEN_FILE).split()) if (folder / SEEN_FILE).exists() else None


def write_seen(folder: Path, keys: Iterable[str]) -> None:
    numbers = np.unique(np.fromiter((int(key, 16) for key in keys), np.uint64))  # a tenth of a set's memory
    with (folder / SEEN_FILE).open("w", encoding="utf-8") as file:
        file.writelines(f"{number:016x}\n" for number in numbers)
