"""A PRM on disk: a transformers folder, plus `prm.json`, `head.safetensors` and perhaps `adapter/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerBase

from prm.data.files import write_json
from prm.errors import InputError
from prm.model.config import ModelSpec
from prm.model.folders import ADAPTER_FOLDER, HEAD_FILE, SPEC_FILE, read_spec
from prm.model.loading import load_language_model
from prm.model.reward_model import RewardModel


@dataclass
class Checkpoint:
    model: RewardModel
    tokenizer: PreTrainedTokenizerBase
    spec: ModelSpec
    adapter: Any = None  # peft's handle, if the backbone holds an adapter

    @classmethod
    def load(cls, folder: Path) -> Self:
        spec = read_spec(folder)
        language_model, tokenizer = load_language_model(folder)
        try:
            adapter = None
            if spec.adapter:
                from prm.model.lora import load_lora  # peft takes seconds to import

                adapter = load_lora(language_model, folder / ADAPTER_FOLDER)
            model = RewardModel(language_model, spec.head)
            model.head.load_state_dict(load_file(folder / HEAD_FILE))
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise InputError(f"The head or adapter in {folder} is missing or damaged: {error}") from None
        return cls(model, tokenizer, spec, adapter)

    def save(self, folder: Path) -> None:
        if self.adapter is None:
            self.model.backbone.model.save_pretrained(folder)
        else:
            from prm.model.lora import save_with_base

            save_with_base(self.adapter, folder, folder / ADAPTER_FOLDER)
        self.tokenizer.save_pretrained(folder)
        # ZeRO keeps parameters as views of one buffer, which safetensors refuses.
        save_file(
            {key: value.clone() for key, value in self.model.head.state_dict().items()}, folder / HEAD_FILE
        )
        spec = self.spec.model_copy(update={"adapter": self.adapter is not None})
        write_json(folder / SPEC_FILE, spec.model_dump())

    def merge_adapter(self) -> None:
        if self.adapter is not None:
            self.adapter.merge_and_unload().requires_grad_(True)
            self.adapter = None
