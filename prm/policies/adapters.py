"""A policy in training, sampled by a vLLM server that holds its base model and is given each new adapter."""

import logging
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from prm.errors import ServiceError
from prm.io.files import remove
from prm.policies.base import Completion, Request, SamplingConfig
from prm.policies.dialects import DIALECTS
from prm.policies.server import ServerPolicy

log = logging.getLogger(__name__)


class AdapterServer(ServerPolicy):
    """Adapters go through `folder`, which the server must see at the same path."""

    def __init__(self, url: str, config: SamplingConfig, base: str, folder: Path, run: str) -> None:
        self._folder, self._prefix = folder.absolute(), f"selfplay-{run}-"
        server = config.server.but(model=self._prefix, tokenizer=base)
        super().__init__(url, config.but(server=server))
        assert self._prompter.codec
        self._base, self._codec = base, self._prompter.codec

    def push(self, save: Callable[[Path], None]) -> None:
        """Each adapter has a new name and path, so that nothing cached under an older one is used."""
        if self.model == self._prefix:
            self._check_base()
        self._unload()
        self.model = self._prefix + secrets.token_hex(4)
        save(self._folder / self.model)
        self._load()

    def generate(
        self,
        requests: Sequence[Request],
        done: Callable[[int], None] | None = None,
        keep: Callable[[int, list[Completion]], None] | None = None,
    ) -> list[list[Completion]]:
        try:
            groups = super().generate(requests, done, keep)
        except ServiceError as error:
            if error.status != 404:
                raise
            self._load()  # a server that has restarted has forgotten it
            groups = super().generate(requests, done, keep)
        return [[self._from_ids(r, c) for c in group] for r, group in zip(requests, groups, strict=True)]

    def close(self) -> None:
        if self.model != self._prefix:
            self._api.retries = 0
            with suppress(ServiceError):
                self._unload()
        super().close()

    def _prompt(self, request: Request) -> tuple[dict[str, Any], bool]:
        fields, thinking = super()._prompt(request)
        ids = self._codec.input_ids(request.prompt, request.prefix)
        own = {"prompt": ids, "return_token_ids": True, "logprobs": 1}
        return fields | DIALECTS["vllm"].plain_sampling | own, thinking

    def _from_ids(self, request: Request, completion: Completion) -> Completion:
        if not (ids := completion.token_ids):
            if completion.text or completion.finish_reason == "stop":
                raise ServiceError(
                    f"{self._api.name} gave no token_ids. Self-play needs a version of vLLM that supports "
                    "return_token_ids."
                )
            return completion
        if len(completion.logprobs or ()) != len(ids):
            _warn_of_no_logprobs(self._api.name)
            completion = replace(completion, logprobs=None)
        before = self._codec.input_ids(request.prompt, request.prefix)
        text = self._codec.continuation(before if request.prefix else [], ids)
        message = self._codec.template.read(request.prompt, request.prefix + text)
        return replace(completion, text=text, message=message, prompt_ids=before, tokens=len(ids))

    def _check_base(self) -> None:
        roots = self._run(self._api.listed("root"))
        if roots and Path(self._base).name not in {Path(root).name for root in roots}:
            log.warning(
                "%s holds %s, but the policy is %s. Check that they have the same weights.",
                self._api.name,
                roots[0],
                self._base,
            )

    def _load(self) -> None:
        body = {"lora_name": self.model, "lora_path": str(self._folder / self.model)}
        try:
            self._run(self._api.call("load_lora_adapter", body, parse=False))
        except ServiceError as error:
            if error.status and self.model in self._run(self._api.listed("id")):
                return  # an earlier try got through
            raise ServiceError(
                f"{error} Start vLLM with --enable-lora, a --max-lora-rank that is high enough, and "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True. It must also be able to read {self._folder}.",
                error.status,
            ) from None

    def _unload(self) -> None:
        """Those of this run, even if it was killed."""
        for name in self._run(self._api.listed("id")):
            if name.startswith(self._prefix):
                self._run(self._api.call("unload_lora_adapter", {"lora_name": name}, parse=False))
        remove(self._folder)


@cache
def _warn_of_no_logprobs(server: str) -> None:
    log.warning("%s gives no log-probabilities, so nothing checks that it samples from this policy.", server)
