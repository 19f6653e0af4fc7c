"""One rank's part of the policy in training. Every rank makes each of these calls."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor

from prm.errors import Diverged, OneSided
from prm.io.files import writing
from prm.model.backbone import Backbone
from prm.policies.base import Completion, Request
from prm.records import Trace
from prm_kernels import TreePlan
from prm_train.config import TrainConfig
from prm_train.engine.engine import Engine
from prm_train.engine.job import Job
from prm_train.engine.ranks import from_every_rank
from prm_train.models.policy import TrainedPolicy
from prm_train.objectives.base import Example, Objective
from prm_train.objectives.dpo import DPOObjective, as_read
from prm_train.objectives.policy_gradient import PolicyGradientObjective
from prm_train.objectives.prime import Graded, PrimeObjective
from prm_train.on_steps import TrainSummary
from prm_train.reward_model import prm_training
from prm_train.selfplay.setup import SelfPlaySetup

log = logging.getLogger(__name__)


class PolicyTrainer:
    def __init__(self, setup: SelfPlaySetup, seed: int) -> None:
        config, self._temperature = setup.config, setup.sampling.temperature
        sampling = None if config.on_ray or config.sampler_url else setup.sampling
        dpo = config.objective == "dpo"
        self.policy = TrainedPolicy(setup.policy, config, seed, sampling, reference=dpo or config.kl > 0)
        objective: Objective[Any] = (
            DPOObjective(
                self.policy.backbone, as_read, config.dpo_beta, config.dpo_lm_loss_weight, self._temperature
            )
            if dpo
            else PolicyGradientObjective(
                self.policy.backbone, config.clip_ratio, self._temperature, config.kl
            )
        )
        self.engine = Engine(objective, config, config.rounds * config.updates * config.passes)
        self.engines: dict[str, Engine[Any]] = {"": self.engine}  # by their states' folders
        if training := config.prime_training:
            self._prm = TrainedPolicy(setup.policy, training, seed, None).backbone
            learning = PrimeObjective(self._prm, config.prime.beta, self._temperature)
            self.engines["prm"] = Engine(learning, training, config.rounds * config.updates)

    def close(self) -> None:
        for engine in self.engines.values():
            engine.close()

    def refresh_sampler(self) -> None:
        self.policy.refresh_sampler(self.engine)

    def generate(self, requests: Sequence[Request]) -> list[list[Completion]]:
        world = self.engine.world
        parts = from_every_rank(self.policy.sampler.generate(requests[self.engine.rank :: world]))
        return [parts[number % world][number // world] for number in range(len(requests))]

    def logprobs(self, traces: Sequence[Example], reference: bool, raw: bool = False) -> list[list[float]]:
        """Of each token after the prompt, under the policy as it is or as it began. `raw` is untempered."""
        temperature = 1.0 if raw else self._temperature

        def reading(plan: TreePlan) -> list[list[float]]:
            with self.policy.reading(reference) as backbone:
                return _token_logprobs(backbone, temperature, plan)

        return self.engine.read(traces, reading)

    def prm_logprobs(self, traces: Sequence[Example]) -> list[list[float]]:
        """The same under PRIME's PRM."""
        return self.engines["prm"].read(traces, partial(_token_logprobs, self._prm, self._temperature))

    def update_prm(self, batch: Sequence[Graded]) -> float:
        self.policy.rest_sampler()
        return self.engines["prm"].update(batch)["loss"]

    def update(self, batch: Sequence[Example]) -> dict[str, float]:
        self.policy.rest_sampler()
        row = self.engine.update(batch)
        # The loss was that of the weights before this step, and the step may be the last.
        shortest = min(
            (trace for one in batch for trace in one.traces), key=lambda trace: sum(map(len, trace))
        )
        if not all(map(math.isfinite, self.logprobs([Example(shortest)], reference=False)[0])):
            raise Diverged(
                f"Training has diverged: after update {self.engine.updates_done}, the policy's "
                "probabilities are not numbers. Try a lower lr."
            )
        return row

    def weights(self) -> list[Tensor]:
        weights = self.engine.trained_weights(self.policy.model)
        return [weight.detach().to("cpu", copy=True) for weight in weights if self.engine.rank == 0]

    def save_adapter(self, folder: Path) -> None:
        self.engine.write(writing(folder)(partial(self.policy.save_adapter, folder)))

    def save_policy(self, folder: Path) -> None:
        self.engine.write(writing(folder)(partial(self.policy.save, folder)))

    def save_state(self, folder: Path) -> None:
        with writing(folder):
            for name, engine in self.engines.items():
                engine.save_state(folder / name)

    def load_state(self, folder: Path) -> None:
        for name, engine in self.engines.items():
            engine.load_state(folder / name)

    def train_prm(
        self, start: Path, traces: Sequence[Trace], config: TrainConfig, job: Job
    ) -> TrainSummary | None:
        try:
            return prm_training(start, config).train(traces, job)
        except (Diverged, OneSided) as error:
            log.warning("The retrained PRM is not used. %s", error)
            return None


def _token_logprobs(backbone: Backbone, temperature: float, plan: TreePlan) -> list[list[float]]:
    values = iter(backbone(plan, logprobs=True, temperature=temperature)[1].tokens.tolist())
    return [list(islice(values, sum(lengths))) for lengths in plan.step_lengths()]
