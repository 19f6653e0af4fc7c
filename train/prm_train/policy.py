"""A policy in training."""

import copy
from pathlib import Path
from typing import Any

import torch

from prm.model.backbone import Backbone
from prm.model.loading import default_device, load_language_model
from prm.policies.base import SamplingConfig
from prm.policies.local import LocalPolicy
from prm_train.config import EngineConfig
from prm_train.engine import Engine, training_dtype


class TrainedPolicy:
    """The model that is updated and, given `sampling`, a plain unsharded copy of it to sample from."""

    def __init__(
        self, name: str | Path, config: EngineConfig, seed: int, sampling: SamplingConfig | None
    ) -> None:
        self.model, self.tokenizer = load_language_model(name, training_dtype(config))
        torch.manual_seed(seed)
        self._adapter = None
        if config.lora:
            from prm.model.lora import add_lora  # peft takes seconds to import

            self._adapter = add_lora(self.model, config.lora)
        self._sampler = None
        if sampling:
            self._sampler = LocalPolicy(
                copy.deepcopy(self.model).to(default_device()), self.tokenizer, sampling
            )
        self.backbone = Backbone(self.model)

    @property
    def sampler(self) -> LocalPolicy:
        assert self._sampler, "built without sampling settings"
        return self._sampler

    def refresh_sampler(self, engine: Engine[Any]) -> None:
        engine.copy_weights(self.model, self.sampler.model)

    def save(self, folder: Path) -> None:
        """Write an ordinary transformers folder. An adapter is merged into the saved weights."""
        self.backbone.release()
        if self._adapter is None:
            self.model.save_pretrained(folder)
        else:
            from prm.model.lora import save_merged

            save_merged(self._adapter, folder)
        self.tokenizer.save_pretrained(folder)
