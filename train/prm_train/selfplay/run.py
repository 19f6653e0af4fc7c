"""One self-play run from start to end: claim the folder, reach the service, and play on every rank."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import writing
from prm.model.folders import TRAINING_FILE
from prm.policies.named import policy_identity
from prm.records import columns_digest, digest
from prm.runtime.resuming import require_outside
from prm.settings import is_local, is_url
from prm.solvers import solver_for
from prm.tasks import identity
from prm.tasks.verifier import Verifier
from prm.text.steps import split_name
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.engine import as_begun
from prm_train.engine.fit import advising
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.ranks import count_ranks, on_first_rank, run_on_ranks
from prm_train.engine.training import require_shared
from prm_train.selfplay.config import RETRAINING, SelfPlayConfig
from prm_train.selfplay.loop import SelfPlay
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup
from prm_train.selfplay.retraining import divide
from prm_train.selfplay.rewards import RewardSource
from prm_train.selfplay.samplers import open_sampler
from prm_train.selfplay.setup import SelfPlaySetup, Service

log = logging.getLogger(__name__)


def play_rounds(
    setup: SelfPlaySetup, job: Job, service: Callable[[], AbstractContextManager[Service | None]]
) -> dict[str, Any]:
    """Play, or go on playing, and return the summary. The policy is in `job.out / "policy"`.

    Under a launcher every rank calls this, and only the first holds the folder and the service.
    """
    setup, job = _checked(setup, job.out), replace(job, out=job.out.absolute())
    summary = None
    with ExitStack() as holding:
        if config := on_first_rank(lambda: _begin(setup, job, holding)):
            require_shared(job.out / TRAINING_FILE, job.out)
            with ExitStack() as serving:
                running: list[Service | None] = [None]
                on_first_rank(lambda: running.append(serving.enter_context(service())))
                work = partial(_play, replace(setup, config=config), job, running[-1])
                gpus = ",".join(setup.placement.gpus) if setup.placement.held else None
                # Sampling on Ray changes its process's environment and signals.
                summary = run_on_ranks(work, config.nproc, config.on_ray, gpus)
        return on_first_rank(lambda: _finish(setup, job, summary))


def _begin(setup: SelfPlaySetup, job: Job, stack: ExitStack) -> SelfPlayConfig | None:
    """Claims the folder, and gives the settings to go on with; None if the run has finished."""
    folder, settings = TrainingFolder(job.out), _settings(setup, job.seed)
    stack.enter_context(folder.open())
    folder.amend({key: settings[key] for key in ("train", *RETRAINING)})
    folder.begin(settings, job)
    if folder.already_finished():
        log.warning("%s already holds this run, so there is nothing to do.", job.out)
        return None
    return as_begun(setup.config, folder)


def _finish(setup: SelfPlaySetup, job: Job, played: dict[str, Any] | None) -> dict[str, Any]:
    folder = TrainingFolder(job.out)
    if played is not None:
        with writing(job.out):
            folder.finish(played)
    summary = dict(folder.record["summary"])
    method = f"self-play, with the advantage `{setup.config.advantage}`"
    for path in filter(Path.is_dir, (job.out / "policy", job.out / "last-policy")):
        job.describe(path, method, setup.policy, split=split_name(setup.sampling.split), figures=summary)
    return summary


def _play(setup: SelfPlaySetup, job: Job, service: Service | None) -> dict[str, Any]:
    folder, ranks = TrainingFolder(job.out), RankGroup(PolicyTrainer(setup, job.seed))
    with closing(ranks.member), advising(folder):
        if ranks.member.engine.rank:
            ranks.follow()
            return {}
        with (
            ranks.leading(),
            service.connect() if service else nullcontext() as client,
            Verifier(setup.verifier) as verifier,
            open_sampler(setup, ranks, folder.state / "adapters", folder.record["id"]) as sampler,
        ):
            version, pid = setup.prm.version if setup.prm else None, service.pid if service else None
            rewards = RewardSource(client, version, setup.config.patience_seconds, pid)
            solver = solver_for(sampler, verifier, setup.sampling)
            summary = SelfPlay(
                setup, job, ranks, solver, rewards, service.models_dir if service else None
            ).run()
    return summary


def _checked(setup: SelfPlaySetup, out: Path) -> SelfPlaySetup:
    config = settled(setup.config, ranks := count_ranks(setup.config.nproc))
    if prime := config.prime_training:
        settled(prime, ranks)
    if is_url(setup.policy):
        raise InputError(
            "Self-play trains the policy, so give its folder or Hub name, and not a URL. To sample from a "
            "vLLM server, set selfplay.sampler_url."
        )
    if setup.verifier.is_environment and (prime or config.objective == "dpo" or config.answer_advantage):
        raise InputError(
            "An agent is trained turn by turn, so dpo, PRIME and selfplay.answer_advantage cannot be used "
            "with an `environment=`."
        )
    require_outside(out, setup.policy, setup.prm and setup.prm.checkpoint)
    Verifier(setup.verifier).check(*setup.problems, *setup.validation)
    trained = set(map(identity, setup.problems)) if setup.validation else set()
    held_out = [problem for problem in setup.validation if identity(problem) not in trained]
    if copies := len(setup.validation) - len(held_out):
        log.warning(
            "%d validation problems are also trained on, so held-out accuracy leaves them out.", copies
        )
    setup = replace(setup, validation=held_out)
    answered = sum(problem.verifiable for problem in setup.problems)
    if any(one.reads == "nothing" for one in config.advantages) and not answered:
        raise InputError(f"The advantage `{config.advantage}` needs problems with answers.")
    if not answered:
        log.warning("No problem has an answer, so nothing checks the PRM's rewards against the truth.")
    if setup.prm is None or not answered:
        if config.retrains:
            log.warning(
                "The PRM is not retrained: retraining needs the PRM's folder, and problems with answers."
            )
        config = config.but(retrain_updates=0)
    elif config.retrains:
        divide(setup.problems, setup.prm.training.validation)
        training = setup.prm.training.model_copy(
            update={"lr": config.retrain_lr} if config.retrain_lr else {}
        )
        settled(training, max(ranks, setup.prm.training.nproc))
    policy = str(Path(setup.policy).absolute()) if is_local(setup.policy) else setup.policy
    return replace(setup, policy=policy, config=config)


def _settings(setup: SelfPlaySetup, seed: int) -> dict[str, Any]:
    """All that decides the weights."""
    config, prm = setup.config, setup.prm
    return config.fingerprint() | {
        "kind": "selfplay",
        "ranks": count_ranks(config.nproc) if config.zero else None,  # ZeRO saves one part for each
        "policy": policy_identity(setup.policy, setup.sampling),
        "prm": prm.version if prm else "a service's",
        "problem_set": digest(setup.problems),
        "columns": columns_digest([*setup.problems, *setup.validation]),
        "replay_set": prm.replay.digest if prm else digest(()),
        "validation_set": digest(setup.validation),
        "sampling": setup.sampling.but(precision="auto").fingerprint(),
        "train": prm.training.but(model=None).fingerprint() if prm else None,
        "verifier": setup.verifier.fingerprint(),
        "seed": seed,
    }
