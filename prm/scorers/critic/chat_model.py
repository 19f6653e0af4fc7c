"""The model behind a critic: on a server's chat API, or in this process."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from prm.addresses import Endpoint
from prm.errors import AuthError, InputError, ServiceError, Unavailable
from prm.model.config import ImportConfig
from prm.model.detection import holds_prm
from prm.model.folders import content_hash, find_checkpoint, read_config
from prm.policies.api import RETRIED
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.refusals import REFUSED
from prm.policies.server import ServerPolicy
from prm.records import TEACHERS_KEY
from prm.settings import is_local

UNKNOWN_CONTEXT = 2**31


class ChatModel:
    """Safe to share between threads."""

    name: str
    identity: str  # without any key
    precision: str
    max_tokens = UNKNOWN_CONTEXT

    def reply(self, requests: Sequence[Request]) -> list[list[Completion]]:
        """Each text is the whole reply, with any `prefix` that the model was given."""
        raise NotImplementedError

    def redact(self, text: str) -> str:
        return text

    def close(self) -> None:
        pass


class RemoteModel(ChatModel):
    precision = "remote"

    def __init__(self, url: str, config: SamplingConfig) -> None:
        # A critic that is sure may well say the same in every vote.
        self._policy = ServerPolicy(url, config.but(server=config.server.but(allow_repeats=True)), chat=True)
        self.name, self._takes_greedy = self._policy.model, True
        self.identity = f"{Endpoint.of(url.partition('#')[0], '').url}#{self.name}"
        # In another thread, since a collection may happen in the one that closing waits for.
        weakref.finalize(self, threading.Thread(target=self._policy.close, daemon=True).start).atexit = False

    def reply(self, requests: Sequence[Request]) -> list[list[Completion]]:
        asked = [replace(one, prefix="", greedy=one.greedy and self._takes_greedy) for one in requests]
        try:
            return self._policy.generate(asked)
        except ServiceError as error:
            # Reasoning models take only their own temperature.
            if error.status in REFUSED and "temperature" in str(error) and any(one.greedy for one in asked):
                self._takes_greedy = False
                return self.reply(requests)
            if error.status in (None, *RETRIED):
                raise Unavailable(str(error), error.status) from None
            raise AuthError(str(error), error.status) if error.status in (401, 403) else error from None

    def redact(self, text: str) -> str:
        return self._policy.redact(text)

    def close(self) -> None:
        self._policy.close()


class LocalModel(ChatModel):
    def __init__(self, name: str | Path, config: SamplingConfig) -> None:
        from prm.model.loading import context_length  # a server needs no torch here
        from prm.model.precision import PRECISIONS
        from prm.policies.local import LocalPolicy

        if holds_prm(find_checkpoint(name, weights=False), ImportConfig()):
            raise InputError(f"{name} is a PRM, not a chat model. Give it without `critic:`.")
        self._policy, self._lock = LocalPolicy.load(folder := find_checkpoint(name), config), threading.Lock()
        self.name, self.identity = local_name(name), content_hash(folder)
        self.precision = PRECISIONS[self._policy.model.dtype]
        self.max_tokens = min(context_length(self._policy.model), UNKNOWN_CONTEXT)

    def reply(self, requests: Sequence[Request]) -> list[list[Completion]]:
        with self._lock:
            groups = self._policy.generate(requests)
        return [
            [replace(one, text=request.prefix + one.text) for one in group]
            for request, group in zip(requests, groups, strict=True)
        ]


def local_name(name: str | Path) -> str:
    """A folder of the Hub's cache is called as its repository is."""
    path = Path(name).absolute()
    if path.parent.name == "snapshots":
        return path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return path.name if is_local(name) else str(name)


def tuned_here(name: str | Path) -> bool:
    """Whether `prm train` has taught it a teacher's replies."""
    return TEACHERS_KEY in read_config(find_checkpoint(name, weights=False))
