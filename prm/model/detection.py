"""Telling which kind of PRM a folder holds, without loading torch."""

import re
from pathlib import Path
from typing import get_args

from prm.errors import InputError
from prm.model.config import ImportConfig, PublicFamily
from prm.model.folders import (
    EXPORT_KEY,
    HEAD_FILE,
    SPEC_FILE,
    STATE_FOLDER,
    TRAINING_FILE,
    content_hash,
    find_checkpoint,
    model_identity,
    read_config,
    read_spec,
)

_ARCHITECTURES: dict[PublicFamily, str] = {
    "qwen": "Qwen2ForProcessRewardModel",
    "skywork": "Qwen2For(Prm|Reward)Model",
    "trl": r"\w+ForTokenClassification",
}
# These are laid out as any language model is, so only their names tell.
_NAMES: dict[PublicFamily, str] = {
    "math-shepherd": r"math[-_]shepherd.*prm",
    "rlhflow": r"llama-?3\.1-8b-prm|rlhflow.*prm",
    "eurus": r"eurusprm",
}


def find_prm(name: str | Path, source: ImportConfig, revision: str | None = None) -> Path:
    """The folder of a PRM. What is not one is refused before its weights are downloaded."""
    require_prm(find_checkpoint(name, weights=False, revision=revision), source)
    return find_checkpoint(name, revision=revision)


def holds_prm(folder: Path, source: ImportConfig) -> bool:
    """Whether a folder holds a PRM, whole or not, and not a plain language model."""
    return bool(source.family or _detect(folder)) or any(
        (folder / f).exists() for f in (SPEC_FILE, HEAD_FILE)
    )


def require_prm(folder: Path, source: ImportConfig) -> PublicFamily | None:
    """The public family of a folder's PRM, or None if it is in our own layout."""
    if read_spec(folder):
        if source.family or source.separator or source.reference:
            raise InputError(
                f"{folder} records its own template for its input, so it takes no `family`, `separator` or "
                "`reference`. Leave them out."
            )
        return "trl" if EXPORT_KEY in read_config(folder) and not (folder / SPEC_FILE).exists() else None
    if (folder / TRAINING_FILE).exists() and (folder / STATE_FOLDER).exists():
        best = [f" Its best checkpoint so far is {path}." for path in (folder / STATE_FOLDER).glob("best-*")]
        raise InputError(
            f"The training in {folder} has not finished. Run its command again to resume "
            f"it.{''.join(best[:1])}"
        )
    if (folder / HEAD_FILE).exists() or not (config := read_config(folder)):
        adapter = (folder / "adapter_config.json").exists()
        cause = "it is only an adapter; merge it into its base model" if adapter else f"it has no {SPEC_FILE}"
        raise InputError(f"{folder} is not a PRM checkpoint: {cause}.")
    family = source.family or _detect(folder)
    if family is None:
        raise InputError(
            f"{folder} is not a PRM checkpoint of a known layout: it has no {SPEC_FILE}, and its "
            f"architecture is {config.get('architectures')}. If it is a language model, train a PRM from it "
            "with `prm train`, or have it judge steps as critic:MODEL. If it is a public PRM under another "
            f"name, set `family` to one of {', '.join(get_args(PublicFamily))}."
        )
    if source.separator and family != "trl":
        raise InputError(
            f"`separator` is for TRL's checkpoints, but {folder} is of the {family} family. Leave it out."
        )
    if source.reference and family != "eurus":
        raise InputError(
            f"`reference` is for EurusPRM, but {folder} is of the {family} family. Leave it out."
        )
    return family


def model_version(folder: Path, source: ImportConfig) -> str:
    """The same weights give other scores when they are read as another family."""
    reference = model_identity(source.reference) if source.reference else ""
    return content_hash(folder, (require_prm(folder, source) or "") + (source.separator or "") + reference)


def _detect(folder: Path) -> PublicFamily | None:
    architectures, path = str(read_config(folder).get("architectures")), folder.absolute()
    name = path.parent.parent.name if path.parent.name == "snapshots" else path.name  # the Hub's cache
    for family, pattern in _ARCHITECTURES.items():
        if re.search(rf"\b{pattern}\b", architectures):
            return family
    return next((family for family, pattern in _NAMES.items() if re.search(pattern, name.lower())), None)
