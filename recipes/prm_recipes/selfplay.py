"""Self-play as `prm selfplay` and `prm run` start it: with a service of its own, or the user's."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import InputError, PRMError, without_keys
from prm.model.config import ImportConfig, ModelSpec
from prm.model.detection import find_prm, model_version
from prm.model.folders import TRAINING_FILE, check_model_name, read_spec
from prm.records import Problem, Trace
from prm.runtime.progress import progress
from prm.scorers.client import Client
from prm.scoring import ModelInfo
from prm.settings import is_url
from prm_cli.output import keeping
from prm_cli.terminal import selfplay_facts
from prm_recipes.recipe import Recipe
from prm_recipes.report.page import write_report
from prm_recipes.report.verdict import selfplay_verdict
from prm_serve.routes.keys import ADMIN_KEY_VARIABLE
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.metrics import METRICS_FILE
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.replay import Replay, open_replay
from prm_train.selfplay.setup import OwnPRM, SelfPlaySetup, Service

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Players:
    policy: str
    model: str | None  # the PRM: a folder, a Hub name, or the URL of a service
    problems: Sequence[Problem]
    validation: Sequence[Problem] = ()
    replay: Iterable[Trace] = ()  # read once
    service: str | None = None  # the URL of one that already serves `model`


def play(players: Players, recipe: Recipe, job: Job) -> dict[str, Any]:
    given = {"policy": players.policy, "model": players.model and without_keys(players.model)}
    with open_replay(players.replay) as replay:
        return _play(players, replay, recipe, replace(job, given=given | job.given))


def _play(players: Players, replay: Replay, recipe: Recipe, job: Job) -> dict[str, Any]:
    from prm_train.selfplay.run import self_play

    config, by_url = recipe.selfplay or SelfPlayConfig(), is_url(players.model)
    if players.model is None and (config.needs_prm or config.recovery.share or players.service):
        raise InputError(
            "Give --model MODEL. Only selfplay.advantage=outcome or rft, without recovery, needs no PRM."
        )
    if by_url and players.service:
        raise InputError("With --service, --model is the folder of the PRM that it serves.")
    if not is_url(players.policy):
        check_model_name(players.policy)
    prm = _own_prm(players.model, replay, recipe) if players.model and not by_url else None
    if url := players.model if by_url else players.service:
        running, served = _users_service(url, recipe, swaps=prm is not None and config.retrains)
        if prm and served.model_version != prm.version and not (job.out / TRAINING_FILE).exists():
            raise InputError(f"The service does not hold this run's PRM, but {served.name}.")
        rule, judges_end = served.split, served.judges_end
        service: Any = partial(nullcontext, running)
    elif prm is None:
        rule, judges_end, service = "auto", True, nullcontext
    else:
        spec = read_spec(prm.checkpoint) or ModelSpec()
        rule, judges_end = spec.split, bool(spec.template.end)
        service = partial(_own_service, prm.checkpoint, recipe, job.out)
    if not judges_end and config.needs_prm:
        log.warning("This PRM does not judge where a response ends, so it may pay for stopping early.")
    usual = recipe.suiting(players.problems[0]).sampling.split
    sampling = recipe.sampling.cutting_as(rule, *replay.splits, otherwise=usual)
    plan = SelfPlaySetup(
        players.policy, players.problems, config, sampling, prm, recipe.verification, players.validation
    )
    report = partial(write_report, job.out / "report.html", f"Self-play in {job.out.resolve().name}")
    try:
        summary = self_play(plan, job, service)
    except PRMError as error:
        if not isinstance(error, InputError) and (job.out / METRICS_FILE).exists():
            with suppress(OSError, PRMError):
                report({"Stopped": str(error)}, {}, {"Self-play": job.out}, ["Self-play did not finish."])
        raise
    with keeping(summary):
        report(selfplay_facts(summary), {}, {"Self-play": job.out}, selfplay_verdict(summary))
    return summary


def _own_prm(model: str, replay: Replay, recipe: Recipe) -> OwnPRM:
    service = recipe.service
    checkpoint = find_prm(model, service)
    trained = TrainingFolder(checkpoint).record.get("settings", {})
    if (read_spec(checkpoint) or ModelSpec()).head.kind != "likelihood" or trained.get("loss") == "pairwise":
        trained.pop("lm_loss_weight", None)  # format version 1 stored it even where it did nothing
    training = recipe.train.continuing(trained)
    training = training.model_copy(update=service.model_dump(include=set(ImportConfig.model_fields)))
    return OwnPRM(checkpoint, model_version(checkpoint, service), training, replay, service)


def _users_service(url: str, recipe: Recipe, swaps: bool) -> tuple[Service, ModelInfo]:
    key, folder = os.environ.get(ADMIN_KEY_VARIABLE), recipe.serve.models_dir
    if swaps and not (key and folder and os.access(folder, os.W_OK)):
        raise InputError(
            f"To swap retrained PRMs in, set {ADMIN_KEY_VARIABLE} and serve.models_dir as that service has "
            "them; the folder must be writable. To do without, set selfplay.retrain_updates=0."
        )
    connect = partial(Client, url, admin_key=key)
    with connect() as client:  # a wrong address is a mistake, and no outage to wait out
        return Service(connect, folder), client.info()


@contextmanager
def _own_service(checkpoint: Path, recipe: Recipe, out: Path) -> Iterator[Service]:
    from prm_serve.background import background_service

    # Nobody else needs to find this service, so by default it does not compete for a known port.
    port = recipe.serve.port if "port" in recipe.serve.model_fields_set else 0
    config = recipe.service.model_copy(update={"models_dir": out, "port": port, "drain_seconds": 0})
    with ExitStack() as stack:
        with progress("Serve", 1) as bar:
            service = stack.enter_context(background_service(checkpoint, config))
            bar.advance(note=service.url)
        # Few retries, so that the run soon sees it if the service has died.
        yield Service(partial(Client, service.url, admin_key=service.admin_key, retries=1), out, service.pid)
