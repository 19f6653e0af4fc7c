"""A policy in training."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from prm.io.files import follow_umask
from prm.model.backbone import Backbone
from prm.model.loading import (
    default_device,
    load_language_model,
)
from prm.policies.base import SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.tokens import PolicyCodec
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine, training_dtype

log = logging.getLogger(__name__)


class TrainedPolicy:
    """The model that is updated and, given `sampling`, a plain unsharded copy of it to sample from.

    A `reference` is the model as it began: one more copy, or with LoRA the same model without its adapter.
    """

    def __init__(
        self,
        name: str | Path,
        config: EngineConfig,
        seed: int,
        sampling: SamplingConfig | None,
        reference: bool = False,
    ) -> None:
        self.model, self.tokenizer = load_language_model(name, training_dtype(config, name))
        self.codec = PolicyCodec.of(
            self.model, self.tokenizer, sampling.chat_template_kwargs if sampling else None
        )
        if self.codec.ends:  # so that plain transformers, and any server, stops where we taught it to
            self.model.generation_config.eos_token_id = self.codec.ends
        torch.manual_seed(seed)
        self._adapter = None
        if config.lora:
            from prm.model.lora import add_lora, is_untrained  # peft takes seconds to import

            if head := any(is_untrained(self.model, end) for end in self.codec.ends[:1]):
                end = self.tokenizer.convert_ids_to_tokens(self.codec.ends[0])
                log.warning(
                    "The model has never learned to write %s, so its output layer gets an adapter too.", end
                )
            self._adapter = add_lora(self.model, config.lora, head)
        self._sampler = None
        if sampling:
            self._sampler = LocalPolicy(
                copy.deepcopy(self.model).to(default_device()), self.tokenizer, sampling
            )
        self._first = None
        if reference and not config.lora:
            self._first = Backbone(copy.deepcopy(self.model).to(default_device()).eval())
        self.backbone = Backbone(self.model)

    @property
    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    @contextmanager
    def reading(self, reference: bool) -> Iterator[Backbone]:
        if reference and self._adapter:
            from peft.helpers import rescale_adapter_scale

            # Turning the adapter off would skip modules that ZeRO-3 expects to run.
            with rescale_adapter_scale(self.model, 0):
                yield self.backbone
        else:
            assert self._first or not reference, "built without a reference"
            yield self._first if self._first and reference else self.backbone

    @property
    def sampler(self) -> LocalPolicy:
        assert self._sampler, "built without sampling settings"
        return self._sampler

    def refresh_sampler(self, engine: Engine[Any]) -> None:
        engine.copy_weights(self.model, self.sampler.model)
        self.sampler.forget()

    def rest_sampler(self) -> None:
        """Give its cache's memory to training."""
        if self._sampler:
            self._sampler.cache.clear()

    def save_adapter(self, folder: Path) -> None:
        assert self._adapter, "built without LoRA"
        self._adapter.save_pretrained(str(folder), save_embedding_layers=False)
        follow_umask(folder)

    def save(self, folder: Path) -> None:
        """Write an ordinary transformers folder. An adapter is merged into the saved weights."""
        self.backbone.release()
        if self._adapter is None:
            self.model.save_pretrained(folder)
        else:
            from prm.model.lora import save_merged

            save_merged(self._adapter, folder)
        self.tokenizer.save_pretrained(folder)
        follow_umask(folder)
