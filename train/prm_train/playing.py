"""Self-play: a policy trains on a PRM's rewards, and the PRM on the policy's new traces."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError, without_keys
from prm.io.readers import Reader
from prm.io.rows import Data
from prm.model.config import ImportConfig, ModelSpec
from prm.model.detection import find_prm, model_version
from prm.model.folders import TRAINING_FILE, check_model_name, find_checkpoint, read_spec
from prm.model.heads import head_class
from prm.records import Problem, Trace
from prm.results import Written
from prm.runtime.resuming import require_outside
from prm.scorers.base import ScorerConfig
from prm.scorers.calls import ADMIN_KEY_VARIABLE
from prm.scorers.client import Client
from prm.scorers.critic.scorer import Critic
from prm.scorers.named import Model, is_name, open_scorer, scorer_folder
from prm.scoring import ModelInfo
from prm.settings import as_name, is_critic, is_url
from prm_train.config import TrainConfig
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job, MemoryPlan
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.replay import Replay, open_replay
from prm_train.selfplay.setup import OwnPRM, Placement, SelfPlaySetup, Service, ServiceNeeds
from prm_train.settings import TrainingSettings

log = logging.getLogger(__name__)


class SelfPlaySummary(Written, extra="allow"):
    """Its path is that of the best policy."""

    advantage: str
    rounds: list[dict[str, Any]]
    alarms: list[dict[str, Any]]
    kept: dict[str, Any] | None = None
    policy_samples: int
    policy_tokens: int
    label_tokens: int


def self_play(
    problems: Data,
    *,
    out: str | Path | None = None,
    model: Model | None = None,
    validation: Data | None = None,
    replay: Data | None = None,
    service: str | None = None,
    overwrite: bool = False,
    dry_run: bool = False,
    config: TrainingSettings | None = None,
    **settings: Any,
) -> SelfPlaySummary | MemoryPlan:
    """Train a `policy` on the step rewards of the PRM `model`. The same call goes on after a stop.

    `replay` holds earlier labelled traces, to retrain the PRM on. `service` is a URL that serves it.
    Without a `model`, the verifier gives the rewards.
    """
    config = TrainingSettings.of(config, settings, "selfplay", "sampling", "train", "scorer")
    if model is None and not service:
        config = config.but(selfplay=(config.selfplay or SelfPlayConfig()).without_prm())
    job, reader = config.job("Self-play", out, overwrite, dry_run, data=problems), config.reader(problems)
    files = config.train.deepspeed, config.train.carry_to, (config.selfplay or config.train).deepspeed
    if not dry_run:
        require_outside(job.out, validation, replay, *files)
    trained = list(config.for_training(reader.questions()))
    if dry_run:
        return _plan(config, model, trained).model_copy(update={"skipped_rows": reader.skipped})
    held_out = [] if validation is None else list(config.reader(validation).problems())
    earlier = () if replay is None else Reader(replay, config.data.but(columns={})).traces()
    summary = play(config, job, model, trained, held_out, earlier, service)
    summary.skipped_rows = reader.skipped
    return summary


def _plan(config: TrainingSettings, model: Model | None, problems: Sequence[Problem]) -> MemoryPlan:
    from prm_train.selfplay.dry_run import plan_play

    playing, prm = config.selfplay or SelfPlayConfig(), None
    named = model if is_name(model) else model and scorer_folder(model)
    if named and not is_url(named) and not is_critic(named) and playing.retrains:
        folder = find_checkpoint(as_name(named), weights=False)
        prm = folder, _retraining(folder, config)
    turns = 1 if config.environment is None else config.sampling.max_turns
    sampling = config.sampling.but(max_new_tokens=turns * config.sampling.max_new_tokens)
    return plan_play(config.require_policy(), problems, playing, sampling, prm)


def play(
    config: TrainingSettings,
    job: Job,
    model: Model | None,
    problems: Sequence[Problem],
    validation: Sequence[Problem],
    earlier: Iterable[Trace] = (),
    url: str | None = None,
) -> SelfPlaySummary:
    """Finds where the rewards come from, and plays."""
    # torch is imported only once the input has been read.
    from prm_train.engine.ranks import on_first_rank
    from prm_train.selfplay.placement import placed
    from prm_train.selfplay.run import play_rounds

    playing, policy = config.selfplay or SelfPlayConfig(), config.require_policy()
    if config.environment is not None:
        playing = playing.for_agents()
    if model is None and (playing.needs_prm or playing.recovery.share or url):
        raise InputError(
            "Self-play needs a PRM. Give `model=MODEL`. Only the advantages outcome, rft, prime and "
            "prime_rloo need no PRM, and only without selfplay.recovery."
        )
    named = model if is_name(model) else model and scorer_folder(model)
    if isinstance(loaded := getattr(model, "config", None), ScorerConfig):
        config = config.but(scorer=loaded)  # its weights are loaded again, as it has them
    critic = is_critic(named) or isinstance(model, Critic)
    if critic and playing.retrains:
        if "retrain_updates" in playing.model_fields_set:
            log.warning("A critic is not retrained, so selfplay.retrain_updates has no effect.")
        playing = playing.but(retrain_updates=0)
    if (critic or is_url(named)) and url:
        raise InputError("With `service=`, `model=` must be the folder of the PRM that the service holds.")
    if not is_url(policy):
        check_model_name(policy)
    given = {"policy": policy, "model": named and without_keys(os.fspath(named))}
    named = None if critic else named  # it has neither a PRM's weights nor a service
    setup = SelfPlaySetup(policy, problems, playing, config.sampling, None, config.verification, validation)
    service: Callable[[], AbstractContextManager[Service | None]] = nullcontext
    with ExitStack() as stack:

        def prepare() -> dict[str, Any]:
            """Under a launcher, only the first rank reads the PRM and reaches its service."""
            nonlocal service
            replay = stack.enter_context(open_replay(earlier))
            prm = _own_prm(as_name(named), replay, config) if named and not is_url(named) else None
            address = str(named) if is_url(named) else url
            running, served = _given_service(address, model, prm, config, job)
            needs = None if running else config.service_needs if prm else ServiceNeeds(0)
            settings, placement = playing, Placement()
            if job.overwrite or "summary" not in TrainingFolder(job.out).record:
                retraining = prm.training.nproc if prm and playing.retrains else 1
                nproc = retraining if playing.nproc == 1 else playing.nproc
                settings, placement = stack.enter_context(placed(playing, nproc, needs))
            if running:
                service = partial(nullcontext, running)
            elif prm:
                service = partial(config.start_service, prm.checkpoint, job.out, placement)
            spec = (prm and read_spec(prm.checkpoint)) or ModelSpec()
            rule, judges_end = (
                (served.split, served.judges_end) if served else (spec.split, spec.template.end)
            )
            if not judges_end and playing.needs_prm:
                log.warning("This PRM does not judge where a response ends, so it may reward stopping early.")
            sampling = config.sampling_for(problems[0], rule, *replay.splits)
            return {"config": settings, "sampling": sampling, "prm": prm, "placement": placement}

        setup = replace(setup, **on_first_rank(prepare))
        summary = play_rounds(setup, replace(job, given=given | job.given), service)
    return SelfPlaySummary(**summary, path=job.out.absolute() / "policy")


def _given_service(
    url: str | None, model: Model | None, prm: OwnPRM | None, config: TrainingSettings, job: Job
) -> tuple[Service, ModelInfo] | tuple[None, None]:
    """The user's own service or scorer, if the rewards come from one, and what it holds."""
    if url:
        swaps = prm is not None and (config.selfplay or SelfPlayConfig()).retrains
        running, served = _users_service(url, config, swaps)
        if prm and served.model_version != prm.version and not (job.out / TRAINING_FILE).exists():
            raise InputError(
                f"The service does not hold this run's PRM, but {served.name}. Serve this run's PRM, or "
                "leave out `service=`."
            )
        return running, served
    if model and not prm:
        scorer = open_scorer(model, config.service)
        return Service(partial(nullcontext, scorer)), scorer.info()
    return None, None


def _own_prm(model: str | Path, replay: Replay, config: TrainingSettings) -> OwnPRM:
    service = config.service
    checkpoint = find_prm(model, service)
    training = _retraining(checkpoint, config)
    return OwnPRM(checkpoint, model_version(checkpoint, service), training, replay, service)


def _retraining(checkpoint: Path, config: TrainingSettings) -> TrainConfig:
    trained = TrainingFolder(checkpoint).record.get("settings", {})
    head = head_class((read_spec(checkpoint) or ModelSpec()).head.kind)
    if not head.needs_logprobs or trained.get("loss") == "pairwise":
        trained.pop("lm_loss_weight", None)  # format version 1 stored it even where it did nothing
    training = config.train.continuing(trained)
    return training.model_copy(update=config.service.model_dump(include=set(ImportConfig.model_fields)))


def _users_service(url: str, config: TrainingSettings, swaps: bool) -> tuple[Service, ModelInfo]:
    key, folder = os.environ.get(ADMIN_KEY_VARIABLE), getattr(config.service, "models_dir", None)
    if swaps and not (key and folder and os.access(folder, os.W_OK)):
        raise InputError(
            f"Self-play retrains the PRM and swaps it into the service. For that, set {ADMIN_KEY_VARIABLE} "
            "and serve.models_dir to the service's own values, and make the folder writable. To turn "
            "retraining off, set selfplay.retrain_updates=0."
        )
    connect = partial(Client, url, admin_key=key)
    with connect() as client:  # a wrong address is a mistake, and no outage to wait out
        return Service(connect, folder), client.info()
