"""Measuring the policy by the verifier as it trains, so that the best one is kept."""

import math
import random
import shutil
from pathlib import Path

from pydantic import BaseModel, computed_field

from prm.io.files import writing
from prm.model.card import CARD_FILE
from prm.model.folders import TRAINING_FILE, find_checkpoint
from prm.samples import Solver, accuracy
from prm_train.engine.metrics import METRICS_FILE
from prm_train.selfplay.setup import SelfPlaySetup

# In one check, unless there are more held-out problems than this, or a round itself has fewer samples.
SAMPLES = 512


class Kept(BaseModel):
    """The policy that is saved, beside the first and the latest."""

    update: int
    accuracy: float
    first_accuracy: float
    last_update: int
    last_accuracy: float
    samples: int  # behind each accuracy
    held_out: bool  # or else measured on problems that are trained on

    @computed_field  # type: ignore[prop-decorator]
    @property
    def noise(self) -> float:
        """Two standard errors of a difference between accuracies near the kept one."""
        share = (self.accuracy * self.samples + 1) / (self.samples + 2)
        return 2 * math.sqrt(2 * share * (1 - share) / self.samples)

    @property
    def has_fallen(self) -> bool:
        return self.last_accuracy < self.accuracy - self.noise

    def describe(self) -> str:
        kept = f"after update {self.update}" if self.update else "that it began with"
        return (
            f"{'Held-out accuracy' if self.held_out else 'Accuracy'} fell from {self.accuracy:.1%} to "
            f"{self.last_accuracy:.1%} at update {self.last_update}, so the policy {kept} is kept."
        )


class Checker:
    """On the held-out problems; without any, on some of those that are trained on and have answers."""

    def __init__(self, setup: SelfPlaySetup, solver: Solver, seed: int) -> None:
        config, answered = setup.config, [problem for problem in setup.problems if problem.verifiable]
        budget = min(SAMPLES, config.updates * config.problems * config.group_size)
        self.problems = setup.validation or random.Random(seed).sample(answered, min(len(answered), budget))
        self._each = max(1, budget // max(1, len(self.problems)))
        self._solver, self._seed, self._held_out = solver, seed, bool(setup.validation)

    def check(self, update: int, kept: Kept | None) -> Kept:
        """Every check draws the same random numbers, so that they differ by the policy alone."""
        found = accuracy(self._solver.solve(self.problems, self._each, self._seed))
        now = Kept(
            update=update,
            accuracy=found,
            first_accuracy=kept.first_accuracy if kept else found,
            last_update=update,
            last_accuracy=found,
            samples=self._each * len(self.problems),
            held_out=self._held_out,
        )
        # Training is thrown away whole only if it has done harm beyond chance.
        if kept and found < kept.accuracy - (0 if kept.update else kept.noise):
            return now.model_copy(update={"update": kept.update, "accuracy": kept.accuracy})
        return now


def copy_policy(name: str, out: Path) -> None:
    """For a run whose best policy is the one that it began with."""
    with writing(out):
        out.mkdir()
        for path in find_checkpoint(name).iterdir():
            if path.is_file() and path.name not in (TRAINING_FILE, METRICS_FILE, CARD_FILE):
                shutil.copyfile(path, out / path.name)
