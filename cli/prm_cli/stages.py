"""What every kind of run shares: its folder, its summary, and stages that are done only once."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prm.data import invented
from prm.errors import PRMError
from prm.labelling.run import label_to_file
from prm.labelling.workers import LABEL_PACE, SAMPLING_PACE
from prm.model.tiny import tiny_policy, word_tokenizer
from prm.policies.base import SERVER_PACE
from prm_cli.problems import Splits
from prm_cli.recipe import INVENTED, TINY, Recipe
from prm_cli.run_folder import RUN_FORMAT_VERSION, open_run
from prm_train.course import PACE as TRAINING_PACE
from prm_train.selfplay.config import PACE as SELFPLAY_PACE

_ASKED_PACE = {"server": SERVER_PACE, "batch_size": True}
# These change how fast a stage runs, and not what it makes.
PACE: dict[str, Any] = {
    "sampling": SAMPLING_PACE,
    "label": LABEL_PACE | {"judge": _ASKED_PACE},
    "scorer": {"batch_tokens", "cache_mb", "device"},
    "warm_start": TRAINING_PACE,
    "dpo": TRAINING_PACE,
    "train": TRAINING_PACE,
    "selfplay": SELFPLAY_PACE,
    "safety": {"teacher": _ASKED_PACE, "pretraining": TRAINING_PACE},
}


class Stages:
    def __init__(self, recipe: Recipe, problems: Splits, out: Path) -> None:
        self.recipe, self.problems, self.out = recipe, problems, out
        self.title = f"The run {out.resolve().name}"
        self.summary: dict[str, Any] = {
            "format_version": RUN_FORMAT_VERSION,
            "recipe": recipe.model_dump(mode="json", exclude={"safety": {"cache"}}),
            "problems": {name: len(getattr(problems, name)) for name in ("train", "validation", "test")},
            "seconds": 0,
        }
        # The problems count by content: their file may move, or change where it is.
        self._always = self._settings(dict.fromkeys(("seed", "policy", "sampling"), True)) | {
            "problems": problems.digest(),
            "verifier": recipe.verification.fingerprint(),
        }

    @contextmanager
    def open(self) -> Iterator[None]:
        with open_run(self.out) as self._folder:
            yield

    def stage(
        self, name: str, keys: Mapping[str, Any], output: str | None, work: Callable[[], dict[str, Any]]
    ) -> str:
        """`keys` are those of the recipe that it is first to use. Returns the path of its output."""
        self.summary[name] = self._folder.stage(name, self._always | self._settings(keys), output, work)
        self.summary["seconds"] = round(self.summary["seconds"] + self.summary[name]["seconds"], 1)
        return str(self.out / (output or ""))

    @contextmanager
    def first_policy(self) -> Iterator[str]:
        """The recipe's. A tiny one is made here, untrained."""
        if self.recipe.policy != TINY:
            yield str(self.recipe.policy)
            return
        words = word_tokenizer(invented.phrases()) if self.recipe.problems.source == INVENTED else None
        with tempfile.TemporaryDirectory() as scratch:
            for part in tiny_policy(self.recipe.seed, tokenizer=words):
                part.save_pretrained(scratch)
            yield scratch

    def label(self, policy: str | Path) -> dict[str, Any]:
        summary = label_to_file(self.problems.train, self.recipe.labelling(policy), self.out / "labels.jsonl")
        if summary.remaining_problems:
            raise PRMError("The run stops here. To train on the labels so far, give them to `prm train`.")
        return summary.model_dump()

    def _settings(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        return self.recipe.model_dump(mode="json", include=dict(keys), exclude=PACE)
