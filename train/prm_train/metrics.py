"""Training metrics: JSON Lines always, wandb when asked."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from prm.errors import InputError

Log = Callable[[Mapping[str, float]], None]


@contextmanager
def metrics_log(folder: Path, name: str, wandb_project: str | None) -> Iterator[Log]:
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        file = stack.enter_context((folder / "metrics.jsonl").open("w", encoding="utf-8"))
        run = None
        if wandb_project:
            import wandb

            # Its crash reports would go to an address that the user never gave.
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            try:
                run = stack.enter_context(wandb.init(project=wandb_project, name=name, reinit="create_new"))
            except wandb.Error as error:
                raise InputError(f"wandb_project is set, but wandb did not start: {error}") from None

        def log(values: Mapping[str, float]) -> None:
            print(json.dumps(values), file=file, flush=True)
            if run:
                run.log(dict(values))

        yield log
