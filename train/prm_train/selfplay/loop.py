"""The self-play loop: sample, score, update; relabel, retrain, swap."""

import logging
import random
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from prm.client import Client
from prm.data.files import atomic, write_records
from prm.data.records import Problem, Trace
from prm.labelling.labeller import Labeller, Task
from prm.labelling.summary import LabelSummary
from prm.policies.base import SamplingConfig
from prm.policies.samples import OUTCOMES, Solver, count_outcomes
from prm.progress import progress
from prm.settings import derive_seed
from prm.verifiers.base import Verifier
from prm_train.config import SelfPlayConfig, TrainConfig
from prm_train.deepspeed_json import settled
from prm_train.engine import Engine
from prm_train.job import Job
from prm_train.metrics import Log, metrics_log
from prm_train.objectives.policy_gradient import PolicyGradientObjective
from prm_train.policy import TrainedPolicy
from prm_train.reward_model import TrainSummary, train_prm
from prm_train.selfplay.episodes import episode, group_advantages, pull_rewards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedPRM:
    """A running service whose models folder is the self-play output, and how to retrain what it serves."""

    client: Client
    checkpoint: Path
    training: TrainConfig
    traces: Sequence[Trace] = ()  # what it was trained on, for replay


class RoundSummary(BaseModel):
    updates: int  # fewer than planned if some batches held no signal
    accuracy: float  # of this round's training samples
    samples: dict[str, int]
    unused_samples: int  # cut off, undecided or not scorable
    labels: LabelSummary
    retraining: TrainSummary | None  # None if the round gave no labelled trace
    model_version: str | None  # swapped in at the end of the round


class SelfPlay:
    def __init__(
        self,
        policy: str | Path,
        problems: Sequence[Problem],
        verifier: Verifier,
        prm: ServedPRM,
        config: SelfPlayConfig,
        sampling: SamplingConfig,
        job: Job,
    ) -> None:
        config = settled(config, ranks=1)
        self.problems, self.prm, self.config, self.job = problems, prm, config, job
        self.policy = TrainedPolicy(policy, config, job.seed, sampling)
        self.solver = Solver(self.policy.sampler, verifier, sampling.split)
        objective = PolicyGradientObjective(self.policy.backbone, config.clip_ratio, sampling.temperature)
        self.engine = Engine(objective, config, config.rounds * config.updates)
        self._checkpoint = prm.checkpoint
        self._earlier_traces = list(prm.traces)
        self._rng = random.Random(job.seed)

    def run(self) -> list[RoundSummary]:
        """Play every round. Each leaves its policy in `job.out / "policy"`."""
        with (
            closing(self.engine),
            metrics_log(self.job) as record,
        ):
            return [self._round(number, record) for number in range(1, self.config.rounds + 1)]

    def _round(self, number: int, record: Log) -> RoundSummary:
        rows = []
        with progress(f"Self-play {number}/{self.config.rounds}", self.config.updates) as bar:
            for update in range((number - 1) * self.config.updates, number * self.config.updates):
                rows.append(self._update(update))
                record({"round": number, "update": update + 1, **rows[-1]})
                bar.advance(note=f"accuracy {fmean(row['accuracy'] for row in rows[-10:]):.2f}")
        with self.engine.whole_weights(), atomic(self.job.out / "policy", overwrite=True) as draft:
            self.policy.save(draft)
        traces, labels = self._relabel(number)
        retraining = self._retrain(number, traces) if traces else None
        version = self.prm.client.swap(self._checkpoint.name) if traces else None
        if not traces:
            log.warning("Round %d gave no labelled trace, so the PRM stays as it is.", number)
        return RoundSummary(
            updates=sum("loss" in row for row in rows),
            accuracy=fmean(row["accuracy"] for row in rows),
            samples={outcome: int(sum(row[outcome] for row in rows)) for outcome in OUTCOMES},
            unused_samples=int(sum(row["unused"] for row in rows)),
            labels=labels,
            retraining=retraining,
            model_version=version,
        )

    def _update(self, number: int) -> dict[str, float]:
        config = self.config
        groups = self.solver.solve(
            self._draw(config.problems), config.group_size, self._seed("update", number)
        )
        rewarded = pull_rewards(groups, self.prm.client, config.advantage)

        done = number / max(1, config.rounds * config.updates - 1)
        episodes = [
            episode(member.sample, values, self.policy.sampler.codec, self.solver.split)
            for group in rewarded
            if len(group) > 1
            for member, values in zip(group, group_advantages(group, config.advantage, done), strict=True)
            if any(values)
        ]
        row = self.engine.update(episodes) if episodes else {}
        self.policy.refresh_sampler(self.engine)

        counts = count_outcomes(sample.outcome for group in groups for sample in group)
        rewards = [min(member.scores) for group in rewarded for member in group]
        total = sum(counts.values())
        row |= {**counts, "accuracy": counts["correct"] / total, "unused": total - len(rewards)}
        return row | ({"reward": fmean(rewards)} if rewards else {})

    def _relabel(self, number: int) -> tuple[list[Trace], LabelSummary]:
        labeller = Labeller(self.solver, self.config.label, self._seed("label", number))
        tasks = [Task(number=i, problem=p) for i, p in enumerate(self._draw(self.config.label.problems))]
        size, results = max(1, self.policy.sampler.config.batch_size // self.config.label.samples), []
        with progress("Label", len(tasks)) as bar:
            for start in range(0, len(tasks), size):
                results += labeller.label(chunk := tasks[start : start + size])
                bar.advance(len(chunk))
        traces = [trace for result in results for trace in result.traces]
        write_records(self.job.out / f"labels-{number}.jsonl", traces)
        return traces, sum((result.summary for result in results), LabelSummary())

    def _retrain(self, number: int, traces: list[Trace]) -> TrainSummary:
        count = min(len(self._earlier_traces), round(self.config.replay * len(traces)))
        replay = self._rng.sample(self._earlier_traces, count)
        self._earlier_traces += traces
        training = self.prm.training
        changes: dict[str, object] = {
            "max_steps": self.config.retrain_steps,
            "lr": self.config.retrain_lr or training.lr,
            "epochs": None,
            "head": None,
            "keep": "last",
        }
        job = replace(
            self.job,
            title="Retrain PRM",
            out=self.job.out / f"prm-{number}",
            seed=self._seed("retrain", number),
        )
        if number > 1:
            changes |= {"family": None, "separator": None}  # the first round's checkpoint records them
        summary = train_prm(self._checkpoint, traces + replay, training.model_copy(update=changes), job)
        self._checkpoint = job.out
        return summary

    def _draw(self, count: int) -> list[Problem]:
        return self._rng.sample(self.problems, min(count, len(self.problems)))

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self.job.seed, *purpose)
