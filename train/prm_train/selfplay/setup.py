"""All that a self-play run is given. Each rank gets a copy."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from prm.policies.base import SamplingConfig
from prm.records import Problem
from prm.scorers.base import ScorerConfig
from prm.scorers.named import open_scorer, open_successor
from prm.scoring import Aggregate, Items, Scores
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
    connect: Callable[
        [], AbstractContextManager[Any]
    ]  # to a scorer, which has `swap` if it takes new checkpoints
    models_dir: Path | None = None  # where it takes new checkpoints from
    pid: int | None = None  # if it is the run's own, which nothing would start again


class ServiceNeeds(NamedTuple):
    gpus: int  # whole ones, for all replicas
    cluster: str | None = None  # the Ray that it takes them from, if not a private one


class Placement(NamedTuple):
    """GPUs of this machine, as CUDA_VISIBLE_DEVICES names them. All are empty where there are none."""

    gpus: tuple[str, ...] = ()  # what the ranks see; they use the first ones
    service: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()
    held: bool = False  # the user's Ray has chosen `gpus`, so they are not those that this process sees


class LocalService(AbstractContextManager["LocalService"]):
    """A PRM in this process, in a client's place."""

    def __init__(self, checkpoint: Path, models_dir: Path, config: ScorerConfig | None = None) -> None:
        self._models_dir, self._config = models_dir, config or ScorerConfig()
        self.scorer = open_scorer(checkpoint, self._config)

    def score(self, items: Items, aggregate: Aggregate, model_version: str | None) -> Scores:
        return self.scorer.score(items, aggregate, model_version=model_version)

    def swap(self, name: str) -> str:
        self.scorer = open_successor(self._models_dir / name, self._config)
        return self.scorer.info().model_version

    def __exit__(self, *_: object) -> None:
        del self.scorer


@dataclass(frozen=True)
class SelfPlaySetup:
    policy: str
    problems: Sequence[Problem]
    config: SelfPlayConfig
    sampling: SamplingConfig
    prm: OwnPRM | None = None  # without one, the rewards are those of whatever is in service
    verifier: VerifierConfig = field(default_factory=VerifierConfig)
    validation: Sequence[Problem] = ()
    placement: Placement = field(default_factory=Placement)
