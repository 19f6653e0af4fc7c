"""Finding and identifying model folders, without loading torch."""

import hashlib
import json
import pickletools
import re
import zipfile
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from prm.errors import InputError, describe
from prm.io.files import read_text
from prm.model.config import CHECKPOINT_FORMAT_VERSION, ModelSpec
from prm.settings import is_critic, is_local, is_url

SPEC_FILE = "prm.json"
HEAD_FILE = "head.safetensors"
ADAPTER_FOLDER = "adapter"
REFERENCE_FOLDER = "reference"  # of an implicit PRM
# Of the training that writes a checkpoint: its settings and summary, and what it resumes from.
TRAINING_FILE = "training.json"
STATE_FOLDER = "state"
# An exported model's config.json holds its spec under this key.
EXPORT_KEY = "stepwise_prm"

_TRL_SETTINGS = "training_args.bin"
_SMALL_FILES = ["*.json", "metrics.jsonl", "README.md", "*.jinja", "*.txt", "*.model", _TRL_SETTINGS]
# Of those, the ones that a model is not the same without. transformers never fetches a README.
_NEEDED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", SPEC_FILE]
_NEEDED_FILES += [TRAINING_FILE, "seen_problems.txt", f"{ADAPTER_FOLDER}/*.json"]
_SAFETENSORS = ["model*.safetensors", "model.safetensors.index.json", HEAD_FILE, "adapter*.safetensors"]
_SAFETENSORS += [f"{REFERENCE_FOLDER}/*"]
_PICKLES = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
# Notes and results that a user keeps in a model's folder do not make it another model.
_PART_OF_A_MODEL = re.compile(
    r".*\.(?:safetensors|bin|model|jinja)"
    r"|.*(?:config|token|vocab|merges|index|template|tekken).*\.(?:json|txt)|prm\.json|seen_problems\.txt"
)


def check_model_name(name: str | Path) -> None:
    """Refuse at once a name that cannot lead to weights."""
    if is_critic(name):
        raise InputError(
            f"{name} is a critic, which only scores, but the model's weights are needed here. Give a folder "
            "or a Hub name without `critic:`. To score with it in Python, use `prm.Critic`."
        )
    if is_url(name):
        raise InputError(f"{name} is a URL, but the model's weights are needed: give a folder or a Hub name.")
    if is_local(name) and not Path(name).is_dir():
        raise InputError(f"There is no model folder at {name}.")


def with_revision(name: str | Path) -> tuple[str, str | None]:
    """A Hub name may end in `@revision`."""
    repository, _, revision = str(name).partition("@")
    return (str(name), None) if is_local(name) else (repository, revision or None)


def model_identity(name: str | Path) -> str:
    """The same for the same weights: a folder's hash, or a Hub name with its commit."""
    folder = find_checkpoint(name, weights=False)
    return content_hash(folder) if is_local(name) else f"{with_revision(name)[0]}@{folder.name}"


def find_checkpoint(name: str | Path, weights: bool = True, revision: str | None = None) -> Path:
    """The folder of a local checkpoint, or of one downloaded from the Hub."""
    check_model_name(name)
    if is_local(name):
        return Path(name)
    # Settings import this module, and must load without the Hub's client.
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, pinned = with_revision(name)

    def snapshot(patterns: list[str]) -> Path:
        unwanted = ["*checkpoint*/*"]  # trainers push their intermediate checkpoints too
        return Path(
            snapshot_download(
                repository, revision=revision or pinned, allow_patterns=patterns, ignore_patterns=unwanted
            )
        )

    def download(wanted: list[str], needed: list[str]) -> Path:
        try:
            return snapshot([*_SMALL_FILES, *wanted])
        except LocalEntryNotFoundError:  # offline, where the cache may hold only what transformers fetched
            folder = snapshot(needed := [*_NEEDED_FILES, *needed])
            config = read_config(folder)
            of_trl = "ForTokenClassification" in str(config.get("architectures")) and EXPORT_KEY not in config
            return snapshot([*needed, _TRL_SETTINGS]) if of_trl else folder

    try:
        if not weights:
            return download([], [])
        folder = download(["*.safetensors"], _SAFETENSORS)
        return folder if any(folder.glob("*.safetensors")) else download(_PICKLES, _PICKLES)
    except Exception as error:  # the Hub client's failures share no base class
        raise InputError(f"{name} is not a folder, and fetching it from the Hub failed: {error}") from None


def read_config(folder: Path) -> dict[str, Any]:
    """A transformers folder's config.json; empty if it has none."""
    return _read_object(folder / "config.json") if (folder / "config.json").is_file() else {}


def read_spec(folder: Path) -> ModelSpec | None:
    """The spec of a checkpoint that this project trained or exported."""
    if (path := folder / SPEC_FILE).is_file():
        values = _read_object(path)
    elif (values := read_config(folder).get(EXPORT_KEY, {})) != {}:
        path = folder / "config.json"
    else:
        return None
    try:
        if values["format_version"] > CHECKPOINT_FORMAT_VERSION:
            raise InputError(
                f"{path} has the newer format_version {values['format_version']}: upgrade stepwise-prm."
            )
        return ModelSpec.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}") from None
    except (KeyError, TypeError):
        raise InputError(f"{path} is not a JSON object with a format_version.") from None


def trl_separator(folder: Path) -> str | None:
    """TRL keeps its `step_separator` in a pickle. That is read here as a list of values, and never run."""
    if not (path := folder / _TRL_SETTINGS).is_file():
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        kept: dict[object, object] = {}
        last: object = None
        for code, value, _ in pickletools.genops(data):
            if code.name.endswith("PUT"):
                kept[value] = last
                continue
            value = kept.get(value) if code.name.endswith("GET") else value
            if last == "step_separator":
                return value if isinstance(value, str) else None
            last = value
    except (OSError, ValueError, StopIteration, zipfile.BadZipFile):
        raise InputError(
            f"Cannot read the step separator from {path}. Set `separator` to the text that ended each step "
            "in training."
        ) from None
    return None


def _read_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(path))
    except ValueError as error:
        raise InputError(f"{path} is not a JSON object: {error}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a JSON object.")
    return values


def content_hash(folder: Path, settings: str = "") -> str:
    """A checkpoint's `model_version`: it covers weights, tokeniser and settings, not the folder's name."""
    digest = hashlib.sha256(settings.encode())
    patterns = "*", f"{ADAPTER_FOLDER}/*", f"{REFERENCE_FOLDER}/*"
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        if _PART_OF_A_MODEL.fullmatch(path.name) and path.is_file():
            with path.open("rb") as file:
                digest.update(path.relative_to(folder).as_posix().encode())
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
