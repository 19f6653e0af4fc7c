"""Training metrics: JSON Lines always, wandb when asked."""

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import writing
from prm_train.engine.job import Job

METRICS_FILE = "metrics.jsonl"

Log = Callable[[Mapping[str, Any]], None]


@contextmanager
def metrics_log(job: Job, kept: int = 0, record: Mapping[str, Any] | None = None) -> Iterator[Log]:
    """Goes on after the first `kept` rows. A training's `record` gives wandb its settings and its run."""
    path = job.out / METRICS_FILE
    with ExitStack() as stack:
        with writing(path):
            job.out.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab+", buffering=0))
            with path.open("rb") as earlier:
                file.truncate(sum(len(line) for _, line in zip(range(kept), earlier, strict=False)))
        run = stack.enter_context(_wandb(job, record or {})) if job.wandb_project else None

        def log(values: Mapping[str, Any]) -> None:
            with writing(path):
                line = f"{json.dumps(values)}\n".encode()
                while line:  # a full disk first shows as a short write
                    line = line[file.write(line) :]
            if run:
                run.log(dict(values))

        yield log


def read_metrics(folder: Path) -> Iterator[dict[str, Any]]:
    with (folder / METRICS_FILE).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _wandb(job: Job, record: Mapping[str, Any]) -> Any:
    import wandb

    # Its crash reports would go to an address that the user never gave.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        run = wandb.init(
            project=job.wandb_project,
            name=f"{job.given.get('out', job.out.name)}: {job.title}",
            config=record.get("settings", {}) | job.given,
            allow_val_change=True,
            id=record.get("id") or secrets.token_hex(4),
            resume="allow",
            reinit="create_new",
        )
    except wandb.Error as error:
        raise InputError(f"wandb_project is set, but wandb did not start: {error}") from None
    run.define_metric("*", step_metric="update")  # a resumed run repeats some
    return run
