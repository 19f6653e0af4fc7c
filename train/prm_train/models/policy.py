"""A policy in training."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.io.files import follow_umask
from prm.model.backbone import Backbone
from prm.model.families import freeze_unused
from prm.model.folders import find_checkpoint
from prm.model.loading import default_device, is_nested, load_language_model
from prm.model.saving import plain_weights, save_weights
from prm.model.shards import Whole
from prm.policies.base import SamplingConfig
from prm.policies.local import LocalPolicy
from prm.policies.tokens import PolicyCodec
from prm_train.config import EngineConfig
from prm_train.engine.engine import Engine, training_dtype
from prm_train.engine.sharding import loading_shards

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
        self._name, self._config, self._seed = name, config, seed
        self.model, self.tokenizer = self._load(sharded=True)
        self.codec = PolicyCodec.of(
            self.model, self.tokenizer, sampling.chat_template_kwargs if sampling else None
        )
        if self.codec.ends:  # so that plain transformers, and any server, stops where we taught it to
            self.model.generation_config.eos_token_id = self.codec.ends
        self._adapter = self._adapt(self.model)
        self._sampler = None
        if sampling:
            twin = self._load(sharded=False)[0]
            self._adapt(twin)
            self._sampler = LocalPolicy(twin.to(default_device()), self.tokenizer, sampling)
        self.backbone = Backbone(self.model)
        self._first = None
        if reference and not config.lora:
            first = self._load(sharded=True)[0].requires_grad_(False)
            self._first = Backbone(first.to(default_device()).eval())
            if config.zero == 3:  # only the engine's own modules are gathered as they run
                self.backbone.add_module("reference", self._first)

    def _load(self, sharded: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
        dtype = training_dtype(self._config, self._name)
        with loading_shards(self._config, dtype) if sharded else nullcontext():
            return load_language_model(self._name, dtype)

    def _adapt(self, model: PreTrainedModel) -> Any:
        freeze_unused(model)
        torch.manual_seed(self._seed)
        if not self._config.lora:
            return None
        from prm.model.lora import add_lora, is_untrained  # peft takes seconds to import

        head = any(is_untrained(model, end) for end in self.codec.ends[:1])
        if head and model is self.model:
            end = self.tokenizer.convert_ids_to_tokens(self.codec.ends[0])
            log.warning(
                "The model has never learned to write its end token %s, so its output layer gets a LoRA "
                "adapter too.",
                end,
            )
        return add_lora(model, self._config.lora, head)

    @property
    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.model.parameters() if parameter.requires_grad]

    @property
    def has_reference(self) -> bool:
        return bool(self._adapter or self._first)

    @contextmanager
    def reading(self, reference: bool) -> Iterator[Backbone]:
        if reference and self._adapter:
            from prm.model.lora import adapter_off

            with adapter_off(self.model):
                yield self.backbone
        else:
            assert self.has_reference or not reference, "built without a reference"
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

    def save_adapter(self, folder: Path, whole: Whole) -> None:
        """For a server that holds the model which this one started from."""
        from prm.model.lora import save_adapter

        save_adapter(self._adapter, folder, whole, is_nested(self._name))
        follow_umask(folder)

    def save(self, folder: Path, whole: Whole) -> None:
        """Write an ordinary transformers folder. An adapter is merged into the saved weights."""
        self.backbone.release()
        if self._adapter is None:
            save_weights(self.model, plain_weights(self.model), folder, whole)
        else:
            from prm.model.lora import save_merged

            save_merged(self._adapter, folder, whole)
        self.tokenizer.save_pretrained(folder)
        if self.model.config.get_text_config() is not self.model.config:  # a server needs these for its tower
            for path in find_checkpoint(self._name, weights=False).glob("*processor_config.json"):
                shutil.copyfile(path, folder / path.name)
        follow_umask(folder)
