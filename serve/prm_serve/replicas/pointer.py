"""The record of which checkpoint is in service. Ray's head keeps it, so it outlives any replica."""

import json
from dataclasses import asdict, dataclass


@dataclass(frozen=True)
class Source:
    """Where a checkpoint is. Its `version` and `revision` are known once it has been loaded."""

    model: str
    version: str | None = None
    revision: str | None = None  # on the Hub
    first: bool = False  # the one that the service was started with
    given: str | None = None  # as the user named it


@dataclass(frozen=True)
class Pointer:
    key: str
    start: Source

    def read(self) -> Source:
        from ray.experimental import internal_kv

        stored = internal_kv._internal_kv_get(self.key, namespace="prm")
        return Source(**json.loads(stored)) if stored else self.start

    def write(self, source: Source) -> None:
        from ray.experimental import internal_kv

        internal_kv._internal_kv_put(self.key, json.dumps(asdict(source)), namespace="prm")
