"""The scoring service as a run depends on it: it may be away for a while, and come back with an old model."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from prm.cluster.processes import is_running
from prm.errors import InputError, PRMError, Unavailable, VersionGone
from prm.scoring import Aggregate, Items, Scores

log = logging.getLogger(__name__)

T = TypeVar("T")

PAUSE_SECONDS = 2


class RewardSource:
    """With a `version`, every score is of that model. Without, each call is of the one then in service."""

    def __init__(self, client: Any, version: str | None, patience: float, pid: int | None = None) -> None:
        """`client` is what `Service.connect` gave. `pid` is that of a service which is the run's own."""
        self._client, self._pinned, self._patience = client, version, patience
        self.connected = client is not None  # outcome rewards need no service
        self._name: str | None = None
        self.version = version  # of the last call
        self._pid = pid

    def score(self, items: Items, aggregate: Aggregate = "min") -> Scores:
        items = list(items)

        def call() -> Scores:
            try:
                return self._client.score(items, aggregate, model_version=self._pinned)
            except VersionGone:
                if self._pinned and not self._name:
                    raise InputError(
                        f"The service does not hold this run's PRM, version {self._pinned}. Serve that one."
                    ) from None
                self._swap()
                return self._client.score(items, aggregate, model_version=self._pinned)

        scores = self._patiently(call)
        if self.version not in (None, scores.model_version):
            log.warning("The service has changed its model to %s.", scores.model_version)
        self.version = scores.model_version
        return scores

    def serve(self, checkpoint: Path, version: str, models_dir: Path, run: str) -> None:
        """From now on, this checkpoint."""
        self._name, self._pinned, self.version = checkpoint.name, version, version
        if checkpoint.parent.resolve() != models_dir.resolve():
            self._name = f"selfplay-{run}-{checkpoint.name}"
            (models_dir / self._name).unlink(missing_ok=True)
            (models_dir / self._name).symlink_to(checkpoint.absolute())
            log.warning("Swapping %s into the service, where it stays after the run.", checkpoint)
        self._patiently(self._swap)

    def _swap(self) -> None:
        if self._name and self._client.swap(self._name) != self._pinned:
            raise PRMError(f"{self._name} is no longer the PRM that this run made. Restore it.")

    def _patiently(self, call: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return call()
            except Unavailable as error:
                if self._pid and not is_running(self._pid):
                    raise Unavailable("The scoring service has died.") from None
                if deadline is None:
                    deadline = time.monotonic() + self._patience
                    log.warning("%s Waiting up to %g seconds for it.", error, self._patience)
                if time.monotonic() >= deadline:
                    raise
                time.sleep(PAUSE_SECONDS)
