"""A recipe: every stage's settings."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import chain, filterfalse
from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field, model_validator

from prm.errors import InputError
from prm.labelling.config import LabelSettings
from prm.records import Problem
from prm.searching.config import SearchSettings
from prm.settings import Address, Settings
from prm.tasks.safety import invented
from prm.tasks.safety.config import SafetyConfig
from prm.tasks.safety.prompts import Variant
from prm_serve.config import ServeConfig
from prm_train.config import WarmStartConfig
from prm_train.selfplay.setup import Placement, Service, ServiceNeeds
from prm_train.settings import TrainingSettings

log = logging.getLogger(__name__)

# The generated problems, and the policy that is made for them.
ARITHMETIC, SHOP, TINY = "arithmetic", "shop", "tiny"
INVENTED: dict[str | None, invented.Requests] = {"invented": invented.EASY, "invented-hard": invented.HARD}

StudyMethod = Literal[
    Variant, "sft_plain", "sft", "dpo", "backtrack", "recompose", "verification",
    "rft", "outcome_rl", "reward_model_rl", "latent", "process", "recovery", "separate_rewards",
]  # fmt: skip
# Where the settings of each `prm train --objective` are.
OBJECTIVE_SECTIONS = {"prm": "train", "sft": "warm_start", "dpo": "dpo"}
PROMPTING: tuple[Variant, ...] = get_args(Variant)


class ProblemsConfig(Settings):
    source: Address | None = Field(
        None, description=f"a file, a Hub data set, `{ARITHMETIC}`, `{SHOP}`, `invented` or `invented-hard`"
    )
    examples: int = Field(1, ge=1, description="for the warm start, of each problem that a solver can play")
    max_chars: int | None = Field(None, ge=1, description="keep problems this short, solution included")
    train: int | None = Field(None, ge=1, description="by default all that are left")
    validation: int = Field(0, ge=0, description="held out to stop the warm start")
    test: int = Field(100, ge=1, description="held out for the summary")
    test_ranks: tuple[int, int] | None = Field(None, description="test on these, both ends included")
    # If `source` is a folder, these three are names inside it.
    train_file: Address | None = None
    test_file: Address | None = Field(None, description="in place of problems that are held out")
    pairs_file: Address | None = Field(None, description="for `dpo`; by default the policy's own samples")
    plain_column: str | None = Field(None, description="for `sft_plain`; by default the traces' answers")

    def in_test(self, problem: Problem) -> bool:
        first, last = self.test_ranks or (1, 0)
        return problem.rank is not None and first <= problem.rank <= last


class PretrainingConfig(WarmStartConfig):
    """Of the tiny policy, on the invented requests."""

    lr: float = Field(2e-3, gt=0)
    max_steps: int = Field(500, ge=1)


class StudyConfig(SafetyConfig):
    methods: list[StudyMethod] = Field([], description="with any, `prm run` compares these")
    demonstrations: int | None = Field(None, ge=1, description="distil only the first so many problems")
    published: dict[str, dict[StudyMethod, float]] = Field({}, description="means to show beside ours")
    locator: Address | None = Field(
        None, description="finds a trace's mistake: `judge`, or a PRM; by default one that the run trains"
    )
    tuning: WarmStartConfig | None = Field(
        None, description="of backtrack, recompose and verification, where they differ from `warm_start`"
    )
    pretraining: PretrainingConfig = PretrainingConfig()


class TinyConfig(Settings):
    """The size of the policy that `policy: tiny` makes."""

    layers: int = Field(3, ge=1)
    width: int = Field(64, ge=8, multiple_of=8)


class EvaluateConfig(Settings):
    n: int = Field(8, ge=1)
    baseline: bool = Field(True, description="beside self-play, train on correct samples alone")


class Recipe(LabelSettings, SearchSettings, TrainingSettings):
    """`prm run` skips `warm_start` and `selfplay` if the recipe does not name them."""

    threads: int | None = Field(None, ge=1)
    problems: ProblemsConfig = ProblemsConfig()
    tiny: TinyConfig = TinyConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    serve: ServeConfig = ServeConfig()
    safety: StudyConfig = Field(default_factory=StudyConfig)

    @model_validator(mode="after")
    def _no_needless_rollouts(self) -> Self:
        implicit = self.train.head is not None and self.train.head.kind == "implicit"
        if implicit:
            self.__dict__["label"] = self.label.for_implicit()  # a validator cannot return a copy
        return self

    def suiting(self, problem: Problem) -> Self:
        """With steps cut as the problem's task has them, unless the recipe says otherwise."""
        sampling = self.sampling_for(problem)
        return self if sampling.split == self.sampling.split else self.but(sampling=sampling)

    def for_training(self, problems: Iterable[Problem]) -> Iterator[Problem]:
        kept = filterfalse(self.problems.in_test, problems)
        if (first := next(kept, None)) is None:
            raise InputError(
                "Every puzzle is in the recipe's problems.test_ranks, and those are never trained on."
            )
        return chain([first], kept)

    def for_testing(self, problems: list[Problem]) -> list[Problem]:
        """Those of the test ranks, if there are any."""
        if 0 < len(test := list(filter(self.problems.in_test, problems))) < len(problems):
            log.warning(
                "Taking the %d of %d puzzles that are in problems.test_ranks.", len(test), len(problems)
            )
        return test or problems

    @property
    def tuning(self) -> WarmStartConfig:
        """`safety.tuning`, with the `warm_start` settings that it does not give itself."""
        own = (self.safety.tuning or WarmStartConfig()).given()
        inherited = (self.warm_start or WarmStartConfig()).given()
        # The policy has reached that target already, and a length of its own must not be cut short.
        left_out = "target_accuracy", *["epochs", "max_steps"] * bool(own.keys() & {"epochs", "max_steps"})
        return WarmStartConfig(**{name: one for name, one in inherited.items() if name not in left_out} | own)

    @property
    def service_needs(self) -> ServiceNeeds | None:
        from prm.cluster.gpus import gpus_needed  # it needs an extra

        service, needs = self.service, super().service_needs
        return needs and ServiceNeeds(
            needs.gpus * gpus_needed(service.max_replicas, service.gpus), service.cluster
        )

    def start_service(
        self, checkpoint: Path, out: Path, placement: Placement
    ) -> AbstractContextManager[Service]:
        from prm_recipes.ray_service import served  # it needs the `serve` extra

        return served(checkpoint, self.service, out, ",".join(placement.service))

    @property
    def service(self) -> ServeConfig:
        """`serve`, with the `scorer`, `sampling` and `search` settings that it does not give itself."""
        inherited = self.scorer.model_fields_set - self.serve.model_fields_set
        sections = {
            "critic": self.scorer.critic.but(**self.serve.critic.given()),
            "sampling": self.sampling.but(**self.serve.sampling.given()),
            "search": self.search.but(**self.serve.search.given()),
        }
        return self.serve.but(**{name: getattr(self.scorer, name) for name in inherited} | sections)
