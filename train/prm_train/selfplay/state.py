"""What a self-play run has done so far. With the optimiser's state, it is all that a rerun needs."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, Self

from pydantic import BaseModel

from prm.labelling.summary import LabelSummary
from prm.samples import OUTCOMES
from prm_train.selfplay.checks import Kept
from prm_train.selfplay.recovery import Start
from prm_train.selfplay.retraining import Renewal

Rows = Sequence[Mapping[str, Any]]


class RoundSummary(Renewal):
    updates: int  # fewer than planned if some batches held no signal
    accuracy: float | None  # of this round's whole samples, on problems with answers
    validation_accuracy: float | None
    samples: dict[str, int]
    unused_samples: int  # with a prompt that did not fit, or skipped by `on_cut_off`

    @classmethod
    def of(cls, rows: Rows) -> Self:
        accuracies = [row["accuracy"] for row in rows if "accuracy" in row]
        return cls(
            updates=sum("loss" in row for row in rows),
            accuracy=fmean(accuracies) if accuracies else None,
            validation_accuracy=rows[-1].get("validation_accuracy"),
            samples={outcome: sum(row[outcome] for row in rows) for outcome in OUTCOMES},
            unused_samples=sum(row["unused_samples"] for row in rows),
            labels=LabelSummary(),
        )


class State(BaseModel):
    update: int = 0
    rounds: list[RoundSummary] = []
    queue: list[Start] = []
    alarms: list[dict[str, Any]] = []
    unlogged: dict[str, Any] | None = None  # the last update's metrics, if a stop came before its check
    kept: Kept | None = None  # None if no problem has an answer to measure by

    @property
    def latest_prm(self) -> tuple[int, str] | None:
        """The last round whose PRM was taken, and its version."""
        taken = [(n, one.model_version) for n, one in enumerate(self.rounds, 1) if one.model_version]
        return taken[-1] if taken else None

    def summary(self, advantage: str, rows: Rows) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"rounds", "alarms", "kept"}) | {
            "advantage": advantage,
            "policy_samples": sum(sum(one.samples.values()) for one in self.rounds),
            "policy_tokens": sum(row["generated_tokens"] for row in rows),
            "label_tokens": sum(one.labels.generated_tokens for one in self.rounds),
        }
