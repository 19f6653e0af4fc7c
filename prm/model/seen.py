"""A checkpoint's record of the problems that it was fitted on: hashes, and not their text."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from prm.data.files import read_text
from prm.data.records import Prompt, as_messages

SEEN_FILE = "seen_problems.txt"


def problem_key(prompt: Prompt) -> str:
    """The same for copies that differ in case, spacing, quotation marks or system message."""
    text = "".join(message.content for message in as_messages(prompt) if message.role != "system")
    plain = re.sub("[\\s'\"\u2018\u2019\u201c\u201d]", "", text).casefold()
    return hashlib.blake2b(plain.encode(errors="replace"), digest_size=8).hexdigest()


def read_seen(folder: Path) -> set[str] | None:
    return set(read_text(folder / SEEN_FILE).split()) if (folder / SEEN_FILE).exists() else None


def write_seen(folder: Path, keys: Iterable[str]) -> None:
    numbers = np.unique(np.fromiter((int(key, 16) for key in keys), np.uint64))  # a tenth of a set's memory
    with (folder / SEEN_FILE).open("w", encoding="utf-8") as file:
        file.writelines(f"{number:016x}\n" for number in numbers)
