"""The stages that both `prm run` and the single commands use."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from prm.client import Client
from prm.data.files import require_new, write_records
from prm.data.records import Problem, Trace
from prm.errors import InputError, PRMError
from prm.labelling.shepherd import Labeller
from prm.model.folders import check_model_name, find_checkpoint, read_spec
from prm.policies.local import LocalPolicy
from prm.policies.samples import Solver
from prm.progress import console, progress
from prm.settings import derive_seed
from prm.verifiers.math import MathVerifier
from prm_cli.recipe import Recipe
from prm_train.config import SelfPlayConfig
from prm_train.fit import Job

CUT_OFF_WARNING = 0.25


def job(recipe: Recipe, title: str, out: Path) -> Job:
    return Job(title, out, derive_seed(recipe.seed, title), recipe.wandb_project)


@contextmanager
def solving(policy: str | Path, recipe: Recipe) -> Iterator[Solver]:
    with MathVerifier() as verifier:
        yield Solver(LocalPolicy.load(policy, recipe.sampling), verifier, recipe.sampling.split)


def labeller(solver: Solver, recipe: Recipe) -> Labeller:
    return Labeller(solver, recipe.label, derive_seed(recipe.seed, "label"))


def write_labels(source: Labeller, traces: Iterator[Trace], out: Path) -> dict[str, Any]:
    def checked() -> Iterator[Trace]:
        yield from traces
        if not source.summary.traces:
            counts = ", ".join(f"{count} {name}" for name, count in source.summary.samples.items())
            raise PRMError(
                f"No trace could be labelled; the samples were {counts}. Cut-off ones need a higher "
                "sampling.max_new_tokens, and label.skip_unsolved drops problems with no correct one."
            )

    write_records(out, checked())
    for name, counts in (("samples", source.summary.samples), ("rollouts", source.summary.rollouts)):
        if counts["cut_off"] > CUT_OFF_WARNING * (total := sum(counts.values())):
            console.print(
                f"{counts['cut_off']} of {total} {name} were cut off. Raise sampling.max_new_tokens."
            )
    return source.summary.model_dump()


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
    checkpoint = find_checkpoint(model)
    if other := {read_spec(checkpoint).split, *(trace.split for trace in replay)} - {recipe.sampling.split}:
        raise InputError(
            f"sampling.split is {recipe.sampling.split}, but the PRM or its traces use {other.pop()}."
        )
    config = recipe.selfplay or SelfPlayConfig()
    # Nobody else needs to find this service, so by default it does not compete for a known port.
    port = recipe.serve.port if "port" in recipe.serve.model_fields_set else 0
    serve = recipe.service.model_copy(update={"models_dir": out, "port": port})
    out.mkdir(exist_ok=True)
    with ExitStack() as stack:
        with progress("Serve", 1) as bar:
            service = stack.enter_context(background_service(checkpoint, serve))
            bar.advance(note=service.url)
        client = stack.enter_context(Client(service.url, admin_key=service.admin_key))
        prm = ServedPRM(client, checkpoint, recipe.train, replay)
        verifier = stack.enter_context(MathVerifier())
        rounds = SelfPlay(
            policy, problems, verifier, prm, config, recipe.sampling, job(recipe, "Self-play", out)
        ).run()
    return {"advantage": config.advantage, "rounds": [summary.model_dump() for summary in rounds]}
