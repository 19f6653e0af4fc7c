"""The stages that both `prm run` and the single commands use."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from prm.client import Client
from prm.data.files import require_new
from prm.data.records import Problem, Trace
from prm.errors import InputError
from prm.model.config import ImportConfig, ModelSpec
from prm.model.families import find_prm
from prm.model.folders import check_model_name, read_spec
from prm.progress import progress
from prm.settings import derive_seed
from prm.verifiers.named import open_verifier
from prm_cli.recipe import Recipe
from prm_train.config import SelfPlayConfig
from prm_train.job import Job


def job(recipe: Recipe, title: str, out: Path, overwrite: bool = False) -> Job:
    return Job(title, out, derive_seed(recipe.seed, title), recipe.wandb_project, overwrite)


def self_play(
    policy: str | Path,
    model: str | Path,
    problems: Sequence[Problem],
    replay: Sequence[Trace],
    recipe: Recipe,
    out: Path,
) -> dict[str, Any]:
    """Serve the PRM, play against it, and stop the service however that ends."""
    from prm_serve.background import background_service
    from prm_train.selfplay.loop import SelfPlay, ServedPRM

    require_new(out, folder=True)
    check_model_name(policy)
    checkpoint = find_prm(model, recipe.service)
    spec = read_spec(checkpoint) or ModelSpec()
    if other := {spec.split, *(trace.split for trace in replay)} - {recipe.sampling.split, "auto"}:
        raise InputError(
            f"sampling.split is {recipe.sampling.split}, but the PRM or its traces use {other.pop()}."
        )
    config = recipe.selfplay or SelfPlayConfig()
    # Nobody else needs to find this service, so by default it does not compete for a known port.
    port = recipe.serve.port if "port" in recipe.serve.model_fields_set else 0
    serve = recipe.service.model_copy(update={"models_dir": out, "port": port})
    with ExitStack() as stack:
        verifier = stack.enter_context(open_verifier(recipe.verifier))
        out.mkdir(exist_ok=True)
        with progress("Serve", 1) as bar:
            service = stack.enter_context(background_service(checkpoint, serve))
            bar.advance(note=service.url)
        client = stack.enter_context(Client(service.url, admin_key=service.admin_key))
        source = serve.model_dump(include=set(ImportConfig.model_fields))
        prm = ServedPRM(client, checkpoint, recipe.train.model_copy(update=source), replay)
        rounds = SelfPlay(
            policy, problems, verifier, prm, config, recipe.sampling, job(recipe, "Self-play", out)
        ).run()
    return {"advantage": config.advantage, "rounds": [summary.model_dump() for summary in rounds]}
