"""The files that a folder or a pattern stands for."""

import glob
import json
import logging
import re
from pathlib import Path

from prm.errors import InputError
from prm.io.files import read_text

log = logging.getLogger(__name__)

KINDS = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow")
COMPRESSED = (".gz", ".bz2", ".xz")
_SPLIT = re.compile(r"(?<![a-z])(train|test|val(?:id(?:ation)?)?|dev)(?![a-z])")
_NOT_DATA = re.compile(
    r"dataset_infos?\.json|(?:meta(?:data)?|manifest|config|state)\.json|.*\.(?:md|py|journal)|LICENSE"
)


def shards(source: str | Path) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        return _in_folder(path)
    if path.exists() or not glob.has_magic(str(source)):
        return [path]
    if not (found := [Path(name) for name in glob.glob(str(source), recursive=True) if Path(name).is_file()]):
        raise InputError(f"No file matches {source}.")
    return sorted(found, key=_in_order)


def _in_folder(folder: Path) -> list[Path]:
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():  # `save_to_disk`
        try:
            return [
                folder / one["filename"]
                for one in json.loads(read_text(folder / "state.json"))["_data_files"]
            ]
        except (ValueError, LookupError, TypeError):
            raise InputError(
                f"{folder / 'state.json'} is damaged: it does not list the data files."
            ) from None
    if (folder / "dataset_dict.json").is_file():
        if len(splits := sorted(path for path in folder.iterdir() if path.is_dir())) == 1:
            return _in_folder(splits[0])
        raise InputError(f"{folder} holds several splits. Name one: {', '.join(map(str, splits))}.")
    files = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    files = [
        f for f in files if not (_NOT_DATA.fullmatch(f.name) or any(part[0] in "._" for part in f.parts))
    ]
    files, others = [f for f in files if _kind(f) in KINDS], [str(f) for f in files if _kind(f) not in KINDS]
    if files and others:
        log.warning(
            "In %s, %d files are not read, because of their extensions: %s.",
            folder,
            len(others),
            ", ".join(others[:5]),
        )
    if not files:
        raise InputError(f"{folder} holds no file that ends in {', '.join(KINDS)}.")
    splits_named = {found for file in files for found in _SPLIT.findall(file.as_posix().lower())[:1]}
    for what, names in ("splits", splits_named), ("kinds of file", set(map(_kind, files))):
        if len(names) > 1:
            example = folder / ("**/" * any(len(f.parts) > 1 for f in files) + f"*{min(names)}*")
            raise InputError(
                f"{folder} holds several {what}: {', '.join(sorted(names))}. "
                f"Choose with a pattern, such as '{example}'."
            )
    return sorted((folder / file for file in files), key=_in_order)


def _kind(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _in_order(path: Path) -> list[object]:
    """Part 2 comes before part 10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", str(path)))]
