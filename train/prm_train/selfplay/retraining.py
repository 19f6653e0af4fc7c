"""The end of a round: label the new policy's traces, retrain the PRM, and compare it with the old one."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

from prm.errors import InputError
from prm.io.files import remove, write_records
from prm.labelling.labeller import Labelled, Labeller, NumberedProblem
from prm.labelling.summary import LabelSummary
from prm.model.card import CARD_FILE, IGNORE_FILE
from prm.model.config import ImportConfig
from prm.records import Problem, Trace
from prm.runtime.progress import progress
from prm.samples import Sample, Solver
from prm.scorers.base import StepScorer
from prm.scorers.local import Scorer
from prm.scoring import Item, Scored
from prm.settings import derive_seed
from prm.stats import auroc
from prm_train.config import TrainConfig
from prm_train.data.store import KEYS, problem_number
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.ranks import count_ranks
from prm_train.models.reward_model import head_kind
from prm_train.on_steps import TrainSummary
from prm_train.selfplay.episodes import Rewarded, pull_rewards
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup
from prm_train.selfplay.rewards import RewardSource
from prm_train.selfplay.setup import SelfPlaySetup

_AS_SERVED = {"device", "precision", "micro_batch_tokens"}


class Comparison(BaseModel):
    """Of the two PRMs, on the labelled steps of held-out traces. More is better."""

    measure: Literal["auroc", "negative_brier"]
    steps: int
    old: float
    new: float


class Renewal(BaseModel):
    labels: LabelSummary
    retraining: TrainSummary | None = None  # None if the round gave too few labelled traces, or it diverged
    comparison: Comparison | None = None
    model_version: str | None = None  # of the new PRM, if it was no worse


def divide(problems: Sequence[Problem], share: float) -> tuple[list[Problem], list[Problem], float]:
    """The problems with answers: those to label and those held out; and the `validation` that parts them.

    Training holds out the lowest numbers too, so the first PRM has most likely not seen those either.
    """
    numbered = {problem_number(problem.prompt): problem for problem in problems if problem.verifiable}
    if len(keys := sorted(numbered)) < 2:
        raise InputError(
            "Retraining the PRM needs two problems with answers, or more. To turn it off, set "
            "selfplay.retrain_updates=0."
        )
    cut = min(max(1, round((share or 0.1) * len(keys))), len(keys) - 1)
    ordered = [numbered[key] for key in keys]
    return ordered[cut:], ordered[:cut], (keys[cut - 1] + keys[cut]) / 2 / KEYS


def dispute(group: Sequence[Rewarded]) -> float:
    """How far the PRM is from the verifier, on the trace where they differ most."""
    judged = [(member.sample.credit, member.result) for member in group]
    return max((abs(right - result.reward) for right, result in judged if result), default=0)


def compare(traces: Sequence[Trace], old: RewardSource, new: StepScorer) -> Comparison | None:
    """By how they rank steps and ends; or, if all steps have one label, by their squared error."""
    items = [Item.of(trace, finished=True) for trace in traces]
    rows: list[tuple[float, float, float]] = []
    for trace, a, b in zip(traces, old.score(items), new.score(items), strict=True):
        if isinstance(a, Scored):
            if not isinstance(b, Scored):
                return None
            steps = zip(trace.labels, a.scores, b.scores, strict=True)
            rows += [(label, x, y) for label, x, y in steps if label is not None]
            if trace.correct is not None and a.end is not None and b.end is not None:
                rows.append((trace.correct, a.end, b.end))
    if not rows:
        return None
    right, *both = np.array(rows, dtype=float).T
    before, after = (auroc(scores, right) for scores in both)
    if before is not None and after is not None:
        return Comparison(measure="auroc", steps=len(rows), old=before, new=after)
    before, after = (-float(np.mean((scores - right) ** 2)) for scores in both)
    return Comparison(measure="negative_brier", steps=len(rows), old=before, new=after)


class Retrainer:
    def __init__(
        self,
        setup: SelfPlaySetup,
        job: Job,
        solver: Solver,
        served: RewardSource,
        ranks: RankGroup[PolicyTrainer],
    ) -> None:
        assert setup.prm
        self._setup, self._prm, self._config, self._job = setup, setup.prm, setup.config, job
        self._solver, self._served, self._crew = solver, served, ranks
        self._open, self._held_out, self._validation = divide(setup.problems, setup.prm.training.validation)

    def renew(self, number: int, checkpoint: Path) -> Renewal:
        """Writes `labels-N.jsonl` and `prm-N`. `checkpoint` is the one in service."""
        label, rng = self._config.label, random.Random(self._seed("draw", number))
        head = head_kind(checkpoint, self._training(checkpoint).but(head=None))
        label = label.for_implicit() if head == "implicit" else label
        problems, held_out = (
            rng.sample(pool, min(count, len(pool)))
            for pool, count in ((self._open, label.problems), (self._held_out, label.held_out))
        )
        labeller = Labeller(self._solver, label, self._seed("label", number))
        most = math.ceil(label.share * len(problems))
        with progress("Label", most + len(held_out)) as bar:
            disputed = self._most_disputed(problems, number)
            fresh = self._label(labeller, disputed[:most], 0, label.budget, bar.advance)
            groups = self._solver.solve(held_out, label.samples, self._seed("held out", number))
            tests = self._label(labeller, groups, len(disputed), None, bar.advance)
            bar.stop_early()
        passed_over = sum(sample.completion.tokens for group in disputed[len(fresh) :] for sample in group)
        labels = sum((result.summary for result in fresh + tests), LabelSummary(generated_tokens=passed_over))
        traces, test_traces = ([t for result in part for t in result.traces] for part in (fresh, tests))
        if not (traces and test_traces):
            return Renewal(labels=labels)
        folder = TrainingFolder(self._job.out)
        write_records(folder.draft, traces + test_traces)
        folder.place(folder.draft, f"labels-{number}.jsonl")
        earlier = [path for n in range(1, number) if (path := folder.path / f"labels-{n}.jsonl").exists()]
        replay = self._prm.replay.draw(round(self._config.replay_ratio * len(traces)), rng, earlier)
        out = folder.state / f"prm-{number}"
        job = replace(
            self._job,
            title="Retrain PRM",
            out=out,
            seed=self._seed("fit", number),
            overwrite=True,
        )
        # A probe is fitted to all that it is given.
        data = traces + replay + ([] if head == "probe" else test_traces)
        summary = self._crew.do(PolicyTrainer.train_prm, checkpoint, data, self._training(checkpoint), job)
        if summary is None:
            remove(out)
            return Renewal(labels=labels)
        for name in (CARD_FILE, IGNORE_FILE):  # the user may edit these, so no record lists them
            (out / name).unlink(missing_ok=True)
        folder.place(out, out.name)
        replace(job, given={"data": f"labels-{number}.jsonl"}).describe(
            folder.path / out.name, "retraining in self-play", checkpoint, figures=summary.model_dump()
        )
        candidate = Scorer.load(
            folder.path / out.name, cache_mb=0, **self._prm.scoring.model_dump(include=_AS_SERVED)
        )
        found = compare(test_traces, self._served, candidate)
        version = candidate.model_version if found and found.new >= found.old else None
        return Renewal(labels=labels, retraining=summary, comparison=found, model_version=version)

    def _most_disputed(self, problems: Sequence[Problem], number: int) -> list[list[Sample]]:
        groups = self._solver.solve(problems, self._config.label.samples, self._seed("traces", number))
        rewarded = sorted(pull_rewards(groups, [0] * len(groups), self._served), key=dispute, reverse=True)
        return [[member.sample for member in group] for group in rewarded]

    def _label(
        self,
        labeller: Labeller,
        groups: list[list[Sample]],
        first: int,
        budget: int | None,
        done: Callable[[int], None],
    ) -> list[Labelled]:
        size = max(1, self._setup.sampling.fewest_at_once // self._config.label.samples)
        size = min(size, math.ceil(len(groups) / 8)) if budget else size  # or one chunk could spend it all
        results: list[Labelled] = []
        for start in range(0, len(groups), size):
            if budget and sum(result.summary.generated_tokens for result in results) >= budget:
                break
            chunk = groups[start : start + size]
            tasks = [
                NumberedProblem(number=first + start + i, problem=group[0].problem)
                for i, group in enumerate(chunk)
            ]
            results += labeller.label(tasks, chunk)
            done(len(chunk))
        return results

    def _training(self, checkpoint: Path) -> TrainConfig:
        training = self._config.sharing_ranks(self._prm.training)
        changes: dict[str, object] = {
            "max_steps": self._config.retrain_updates,
            "epochs": None,
            "head": training.head if training.head and training.head.reference is not None else None,
            # The held-out traces set its threshold and temperature, and do not choose its weights.
            "keep": "last",
            "validation": self._validation,
            "max_validation": KEYS,
            "nproc": training.nproc if count_ranks(self._config.nproc) == 1 else self._config.nproc,
        }
        if self._config.retrain_lr:
            changes["lr"] = self._config.retrain_lr
        if checkpoint != self._prm.checkpoint:
            changes |= dict.fromkeys(ImportConfig.model_fields)  # one that we trained records them
        return training.model_copy(update=changes)

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self._job.seed, *purpose)
