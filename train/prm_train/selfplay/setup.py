"""All that a self-play run is given. Each rank gets a copy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prm.model.config import ScorerConfig
from prm.policies.base import SamplingConfig
from prm.records import Problem
from prm.scorers.client import Client
from prm.tasks.verifier import VerifierConfig
from prm_train.config import TrainConfig
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.replay import Replay


@dataclass(frozen=True)
class OwnPRM:
    """The checkpoint that the service starts from, and how to retrain it."""

    checkpoint: Path
    version: str
    training: TrainConfig
    replay: Replay = field(default_factory=Replay)  # what it was trained on
    scoring: ScorerConfig = field(default_factory=ScorerConfig)  # as the service does


@dataclass(frozen=True)
class Service:
    connect: Callable[[], Client]
    models_dir: Path | None = None  # where it takes new checkpoints from
    pid: int | None = None  # if it is the run's own, which nothing would start again


@dataclass(frozen=True)
class SelfPlaySetup:
    policy: str
    problems: Sequence[Problem]
    config: SelfPlayConfig
    sampling: SamplingConfig
    prm: OwnPRM | None = None  # without one, the rewards are those of whatever is in service
    verifier: VerifierConfig = field(default_factory=VerifierConfig)
    validation: Sequence[Problem] = ()
