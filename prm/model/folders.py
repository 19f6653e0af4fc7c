"""Finding and identifying model folders, without loading torch."""

import hashlib
import json
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from pydantic import ValidationError

from prm.data.files import read_text
from prm.errors import InputError, describe
from prm.model.config import CHECKPOINT_FORMAT_VERSION, ModelSpec

SPEC_FILE = "prm.json"
HEAD_FILE = "head.safetensors"
ADAPTER_FOLDER = "adapter"


def is_local(name: str | Path) -> bool:
    """Whether a name means a path, even a mistyped one, and so must not be sent to the Hub."""
    path = Path(name)
    if isinstance(name, Path) or path.exists() or name.startswith((".", "/", "~")) or len(path.parts) > 2:
        return True
    return len(path.parts) == 2 and path.parent.is_dir()


def check_model_name(name: str | Path) -> None:
    """Refuse at once a name that cannot lead to weights."""
    if "://" in str(name):
        raise InputError(f"{name} is a URL, but the model's weights are needed: give a folder or a Hub name.")
    if is_local(name) and not Path(name).is_dir():
        raise InputError(f"There is no model folder at {name}.")


def find_checkpoint(name: str | Path) -> Path:
    """The folder of a local checkpoint, or of one downloaded from the Hub."""
    check_model_name(name)
    if is_local(name):
        return Path(name)
    try:
        return Path(
            snapshot_download(
                str(name), allow_patterns=["*.json", "metrics.jsonl", "*.safetensors", "*.jinja", "*.txt"]
            )
        )
    except Exception as error:  # the Hub client's failures share no base class
        raise InputError(f"{name} is not a folder, and fetching it from the Hub failed: {error}") from None


def holds_prm(name: str | Path) -> bool:
    """Whether a name means a PRM checkpoint and not a plain language model."""
    check_model_name(name)
    if is_local(name):
        return (Path(name) / SPEC_FILE).exists()
    try:
        hf_hub_download(str(name), SPEC_FILE)
    except Exception:  # if the Hub is at fault, loading the model will say so
        return False
    return True


def read_spec(folder: Path) -> ModelSpec:
    path = folder / SPEC_FILE
    if not path.is_file():
        raise InputError(f"{folder} is not a PRM checkpoint: it has no {SPEC_FILE}.")
    try:
        values = json.loads(read_text(path))
        if values["format_version"] > CHECKPOINT_FORMAT_VERSION:
            raise InputError(
                f"{path} has the newer format_version {values['format_version']}: upgrade stepwise-prm."
            )
        return ModelSpec.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a JSON object with a format_version.") from None


def content_hash(folder: Path) -> str:
    """A checkpoint's `model_version`: it covers weights, tokeniser and settings, not the folder's name."""
    digest = hashlib.sha256()
    for path in sorted([*folder.glob("*"), *folder.glob(f"{ADAPTER_FOLDER}/*")]):
        if path.suffix in (".json", ".safetensors", ".txt", ".jinja", ".bin"):
            with path.open("rb") as file:
                digest.update(path.relative_to(folder).as_posix().encode())
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
