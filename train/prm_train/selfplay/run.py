"""One self-play run from start to end: claim the folder, reach the service, and play on every rank."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import writing
from prm.policies.named import policy_identity
from prm.records import columns_digest, digest
from prm.runtime.resuming import require_outside
from prm.samples import Solver
from prm.settings import is_local, is_url
from prm.tasks import identity
from prm.tasks.verifier import Verifier
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.fit import advising
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.ranks import run_on_ranks
from prm_train.selfplay.config import RETRAINING
from prm_train.selfplay.loop import SelfPlay
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup
from prm_train.selfplay.retraining import divide
from prm_train.selfplay.rewards import RewardSource
from prm_train.selfplay.samplers import open_sampler
from prm_train.selfplay.setup import SelfPlaySetup, Service

log = logging.getLogger(__name__)


def play_rounds(
    plan: SelfPlaySetup, job: Job, service: Callable[[], AbstractContextManager[Service | None]]
) -> dict[str, Any]:
    """Play, or go on playing, and return the summary. The policy is in `job.out / "policy"`."""
    plan, job = _checked(plan, job.out), replace(job, out=job.out.absolute())
    folder, settings = TrainingFolder(job.out), _settings(plan, job.seed)
    with folder.open():
        folder.amend({key: settings[key] for key in ("train", *RETRAINING)})
        folder.begin(settings, job)
        if folder.already_finished():
            log.warning("%s already holds this run.", job.out)
        else:
            with service() as running:
                # Sampling on Ray changes its process's environment and signals.
                summary = run_on_ranks(
                    partial(_play, plan, job, running), plan.config.nproc, plan.config.on_ray
                )
            with writing(job.out):
                folder.finish(summary)
        return dict(folder.record["summary"])


def _play(plan: SelfPlaySetup, job: Job, service: Service | None) -> dict[str, Any]:
    folder, ranks = TrainingFolder(job.out), RankGroup(PolicyTrainer(plan, job.seed))
    with closing(ranks.member.engine), advising(folder):
        if ranks.member.engine.rank:
            ranks.follow()
            return {}
        with (
            service.connect() if service else nullcontext() as client,
            Verifier(plan.verifier) as verifier,
            open_sampler(plan, ranks, folder.state / "adapters", folder.record["id"]) as sampler,
        ):
            version, pid = plan.prm.version if plan.prm else None, service.pid if service else None
            rewards = RewardSource(client, version, plan.config.patience_seconds, pid)
            solver = Solver(sampler, verifier, plan.sampling.split)
            summary = SelfPlay(
                plan, job, ranks, solver, rewards, service.models_dir if service else None
            ).run()
        ranks.dismiss()
    return summary


def _checked(plan: SelfPlaySetup, out: Path) -> SelfPlaySetup:
    config = settled(plan.config, plan.config.nproc)
    if is_url(plan.policy):
        raise InputError(
            "The policy is trained, so give its folder or Hub name. A URL is selfplay.sampler_url."
        )
    require_outside(out, plan.policy, plan.prm and plan.prm.checkpoint)
    Verifier(plan.verifier).check(*plan.problems, *plan.validation)
    trained = set(map(identity, plan.problems)) if plan.validation else set()
    held_out = [problem for problem in plan.validation if identity(problem) not in trained]
    if copies := len(plan.validation) - len(held_out):
        log.warning(
            "%d validation problems are also trained on, so held-out accuracy leaves them out.", copies
        )
    plan = replace(plan, validation=held_out)
    answered = sum(problem.verifiable for problem in plan.problems)
    if any(one.reads == "nothing" for one in config.advantages) and not answered:
        raise InputError("The advantages `outcome` and `rft` need problems with answers.")
    if not answered:
        log.warning("No problem has an answer, so nothing checks the PRM's rewards against the truth.")
    if plan.prm is None or not answered:
        if config.retrains:
            log.warning("The PRM stays as it is: retraining needs its folder, and problems with answers.")
        config = config.model_copy(update={"retrain_updates": 0})
    elif config.retrains:
        divide(plan.problems, plan.prm.training.validation)
        training = plan.prm.training.model_copy(update={"lr": config.retrain_lr} if config.retrain_lr else {})
        settled(training, max(config.nproc, plan.prm.training.nproc))
    policy = str(Path(plan.policy).absolute()) if is_local(plan.policy) else plan.policy
    return replace(plan, policy=policy, config=config)


def _settings(plan: SelfPlaySetup, seed: int) -> dict[str, Any]:
    """All that decides the weights."""
    config, prm = plan.config, plan.prm
    return config.fingerprint() | {
        "kind": "selfplay",
        "ranks": config.nproc if config.zero else None,  # ZeRO saves its state in one part for each
        "policy": policy_identity(plan.policy, plan.sampling),
        "prm": prm.version if prm else "a service's",
        "problem_set": digest(plan.problems),
        "columns": columns_digest([*plan.problems, *plan.validation]),
        "replay_set": prm.replay.digest if prm else digest(()),
        "validation_set": digest(plan.validation),
        "sampling": plan.sampling.model_copy(update={"precision": "auto"}).fingerprint(),
        "train": prm.training.model_copy(update={"model": None}).fingerprint() if prm else None,
        "verifier": plan.verifier.fingerprint(),
        "seed": seed,
    }
