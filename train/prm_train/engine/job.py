"""What one piece of training is called, where it goes, and what it reports."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prm.io.files import writing
from prm.results import Result, Written


@dataclass(frozen=True)
class Job:
    title: str
    out: Path
    seed: int = 0
    wandb_project: str | None = None
    overwrite: bool = False  # replace another run in `out`
    keep_finished: bool = False  # but not this very run, if it has finished
    given: dict[str, Any] = field(default_factory=dict)  # for wandb: the settings as the user gave them

    def describe(self, folder: Path, method: str, base: str | Path, **more: Any) -> None:
        """Write the model card of what it has made."""
        from prm.model.card import Origin, write_card  # settings import this module, and load without numpy

        data = [name for key, name in self.given.items() if key.startswith(("data", "problems"))]
        with writing(folder):
            write_card(folder, Origin.of(method, base, data, **more))


class FitSummary(Written):
    examples: int
    updates: int
    kept_update: int  # the one whose weights were written
    final_loss: float  # the mean of the last tenth of the updates
    tokens: int
    computed_tokens: int


class MemoryPlan(Result):
    ranks: int
    zero: int
    parameters: int
    trained_parameters: int
    gradient_checkpointing: bool
    memory_estimate_gib: dict[str, float]
    device_gib: float
    fits: bool
    advice: list[str]  # changes with which it would fit
    skipped_rows: int = 0


class TrainingPlan(MemoryPlan, extra="allow"):
    """What a dry run found, beside the counts that the training's summary would have."""

    examples: int
    problems: int
    tokens_in_an_epoch: int
    longest_example: int
    updates: int
    precision: str
