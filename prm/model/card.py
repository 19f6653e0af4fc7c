"""The model card of a checkpoint, which also makes its folder ready for `hf upload`."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel

from prm.io.files import atomic
from prm.io.rows import hub_name
from prm.model.folders import EXPORT_KEY, SPEC_FILE, read_config, read_spec, with_revision
from prm.model.seen import SEEN_FILE
from prm.settings import is_local

log = logging.getLogger(__name__)

CARD_FILE, IGNORE_FILE = "README.md", ".gitignore"
_SEAL = re.compile(r"<!-- Once edited, this card is never replaced\. (\w+) -->\n\Z")

_PRM = """\
It gives each step of a solution a score from 0 to 1. A step under {threshold:.4g} counts as wrong.
`prm.Scorer.load` and `prm serve`, of the package stepwise-prm, read this folder as it is.
"""
_LOADING = """\
```python
import prm

scorer = prm.Scorer.load({name})  # this folder, or its name on the Hub
print(scorer.score([{{"prompt": "7 + 5 - 3", "steps": ["7 + 5 = 12", "12 - 3 = 8"]}}])[0])
```
"""
_POLICY = "An ordinary language model, which `AutoModelForCausalLM` loads.\n"


class Origin(BaseModel):
    """How a checkpoint was made. It names no path of the trainer's machine."""

    method: str
    base_model: str | None = None  # on the Hub; of a local one, that which its own card names
    local_base: str | None = None
    datasets: list[str] = []  # on the Hub
    files: list[str] = []
    split: str | None = None  # a PRM's own is in its spec
    figures: dict[str, Any] = {}

    @classmethod
    def of(cls, method: str, base: str | Path, data: Iterable[str], **more: Any) -> Self:
        origin = cls(method=method, **more)
        if is_local(base):
            origin.local_base = Path(base).resolve().name
            origin.base_model = earlier.base_model if (earlier := read_origin(Path(base))) else None
        else:
            origin.base_model = with_revision(base)[0]
        for source in data:
            if hub := hub_name(source):
                origin.datasets.append(hub[1])
            else:
                origin.files.append(Path(source).name)
        return origin


def read_origin(folder: Path) -> Origin | None:
    """None where the card is not one of ours."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        header = re.split(r"(?m)^---$", (folder / CARD_FILE).read_text(encoding="utf-8"))[1]
        return Origin.model_validate(yaml.safe_load(header)[EXPORT_KEY])
    return None


def write_card(folder: Path, origin: Origin, usage: str = "") -> None:
    """A card that the user has written or edited stays. `usage` replaces our own example."""
    if (folder / SEEN_FILE).exists() and not (folder / IGNORE_FILE).exists():
        # The Hub obeys this file. Short prompts can be guessed from their hashes.
        (folder / IGNORE_FILE).write_text(f"{SEEN_FILE}\n", encoding="utf-8")
    text, path = _card(folder, origin, folder.resolve().name, usage), folder / CARD_FILE
    if path.exists():
        old = path.read_text(encoding="utf-8", errors="replace")
        if not (seal := _SEAL.search(old)) or seal[1] != _digest(own := old[: seal.start()]):
            log.warning(
                "%s has been edited, so it is left as it is. Check that it still describes the model.", path
            )
            return
        if own == text:
            return
    for leftover in folder.glob(f".{CARD_FILE}.*.partial"):  # of a kill
        leftover.unlink()
    with atomic(path) as draft:
        seal_line = f"<!-- Once edited, this card is never replaced. {_digest(text)} -->\n"
        draft.write_text(text + seal_line, encoding="utf-8")


def _card(folder: Path, origin: Origin, name: str, usage: str) -> str:
    spec = read_spec(folder)
    header = {
        "library_name": "stepwise-prm" if (folder / SPEC_FILE).exists() else "transformers",
        "pipeline_tag": "token-classification" if spec else "text-generation",
        "tags": [*["process-reward-model"] * bool(spec), "stepwise-prm"],
        "base_model": origin.base_model,
        "datasets": origin.datasets,
        EXPORT_KEY: origin.model_dump(mode="json", exclude_defaults=True),
    }
    base = [_code(origin.base_model)] if origin.base_model else []
    base += [f"the local folder {_code(origin.local_base)}"] if origin.local_base else []
    split = spec.split if spec else origin.split
    facts = {
        "Base model": ", by way of ".join(base),
        "Architecture": _code(read_config(folder).get("model_type")),
        "Head": spec and _code(spec.head.kind) + (f", on layer {spec.head.layer}" if spec.head.layer else ""),
        "Made by": origin.method,
        "Data": ", ".join(map(_code, origin.datasets + origin.files)) or "not recorded",
        "Steps are cut by the rule": split and _code(split),
    }
    filled = {key: value for key, value in header.items() if value}
    parts = [
        f"---\n{yaml.safe_dump(filled, sort_keys=False)}---\n",
        f"# {'A process reward model' if spec else 'A policy'}\n",
        _PRM.format(threshold=spec.threshold) if spec else _POLICY,
        usage or (_LOADING.format(name=json.dumps(name)) if spec else ""),
        "## Origin\n\n" + "".join(f"- {key}: {value}\n" for key, value in facts.items() if value),
    ]
    if rows := "".join(f"| {_code(key)} | {value} |\n" for key, value in _flat(origin.figures)):
        note = "Validation is on held-out problems of the same data, against its own kind of labels."
        parts.append(f"## Figures\n\n{note}\n\n| Figure | Value |\n|---|---|\n{rows}")
    return "\n".join(filter(None, parts)) + "\n"


def _flat(figures: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in figures.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", f"{value:.4g}" if isinstance(value, float) else f"{value:,}"


def _code(text: object) -> str:
    """So that a user's text stays text."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
