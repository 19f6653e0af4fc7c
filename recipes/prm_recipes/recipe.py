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
    source: Address | None = None
    """The problems of a run: a file, a folder or a Hub data set. `arithmetic`, `shop`, `invented` and
    `invented-hard` are generated instead. Equal prompts count once."""
    examples: int = Field(1, ge=1)
    """How many warm-start examples are made of each problem. In the Game of 24, a solver writes each one
    anew."""
    max_chars: int | None = Field(None, ge=1)
    """Keep only the problems with at most this many characters, solution included. By default all are kept.
    """
    train: int | None = Field(None, ge=1)
    """How many problems to train on. By default it is all that are not held out. Generated problems need a
    number."""
    validation: int = Field(0, ge=0)
    """How many problems are held out to stop the warm start and to measure self-play as it goes. `prm train
    --objective sft` takes them from the start of its file."""
    test: int = Field(100, ge=1)
    """How many problems are held out for the run's final figures."""
    test_ranks: tuple[int, int] | None = None
    """Test on the puzzles whose `rank` lies in this range, both ends included, such as `[901, 1000]`."""
    train_file: Address | None = None
    """If `source` is a folder, the name of the file in it that holds the training problems."""
    test_file: Address | None = None
    """A file of test problems, to use instead of holding some out. All of it is used, unless you set `test`.
    Its prompts are never trained on. If `source` is a folder, the file is found by name inside it."""
    pairs_file: Address | None = None
    """A file of preference pairs for the safety method `dpo`. If `source` is a folder, the file is found by
    name inside it. By default the pairs are made of the policy's own samples."""
    plain_column: str | None = None
    """The column of answers that the safety method `sft_plain` trains on. No judge checks them. By default it
    trains on the final answers of the traces."""

    def in_test(self, problem: Problem) -> bool:
        first, last = self.test_ranks or (1, 0)
        return problem.rank is not None and first <= problem.rank <= last


class PretrainingConfig(WarmStartConfig):
    """The first training of the tiny policy, on the invented requests."""

    lr: float = Field(2e-3, gt=0)
    """The peak learning rate of AdamW."""
    max_steps: int = Field(500, ge=1)
    """The most updates to make."""


class StudyConfig(SafetyConfig):
    methods: list[StudyMethod] = []
    """The safety methods that `prm run` trains and compares. With none, it runs the usual stages instead."""
    demonstrations: int | None = Field(None, ge=1)
    """Distil only this many problems, from the start. It also limits the wrong responses that `backtrack`,
    `recompose` and `verification` learn from. By default there is no limit."""
    published: dict[str, dict[StudyMethod, float]] = {}
    """Published means to show beside the run's own, by model and then by method, such as `{Mistral-7B: {sft:
    0.883}}`."""
    locator: Address | None = None
    """What finds the first bad step of a wrong trace, for `backtrack` and `recompose`. Name a PRM, or give
    `judge` to ask the first chat judge. By default the run labels traces and trains a PRM for it."""
    tuning: WarmStartConfig | None = None
    """The fine-tuning settings of `backtrack`, `recompose` and `verification`, where they differ from
    `warm_start`. The warm start's `target_accuracy` does not apply."""
    pretraining: PretrainingConfig = PretrainingConfig()
    """How the `tiny` policy is first trained on the invented requests, before any method."""


class TinyConfig(Settings):
    """The size of the policy that `policy: tiny` makes."""

    layers: int = Field(3, ge=1)
    """The number of layers."""
    width: int = Field(64, ge=8, multiple_of=8)
    """The hidden size."""


class EvaluateConfig(Settings):
    n: int = Field(8, ge=1)
    """How many samples are drawn for each test problem. It is also the size of the run's beam search."""
    baseline: bool = True
    """Beside self-play, also train a policy on correct samples alone, to compare with."""


class Recipe(LabelSettings, SearchSettings, TrainingSettings):
    """`prm run` skips `warm_start` and `selfplay` if the recipe does not name them."""

    threads: int | None = Field(None, ge=1)
    """How many CPU threads torch uses. By default torch chooses. On Linux, idle threads stop spinning while
    other programs want the cores."""
    problems: ProblemsConfig = ProblemsConfig()
    """Where `prm run` gets its problems, and how it divides them into training, validation and test problems.
    """
    tiny: TinyConfig = TinyConfig()
    """The size of the untrained model that `policy: tiny` makes."""
    evaluate: EvaluateConfig = EvaluateConfig()
    """How `prm run` evaluates on its test problems."""
    serve: ServeConfig = ServeConfig()
    """The service that `prm serve` starts, and that self-play starts for its PRM. A setting that `scorer` has
    too is taken from there, unless you give it here."""
    safety: StudyConfig = Field(default_factory=StudyConfig)
    """Safety reasoning: its judges and teacher, its evaluation, and the methods that `prm run` compares."""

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
            raise InputError("No puzzle is left to train on: all are in the recipe's problems.test_ranks.")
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
