"""A PRM on disk: a transformers folder, plus `prm.json`, `head.safetensors` and perhaps `adapter/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import PreTrainedTokenizerBase

from prm.errors import InputError
from prm.io.files import follow_umask, write_json
from prm.model.config import CHECKPOINT_FORMAT_VERSION, ImportConfig, ModelSpec
from prm.model.detection import require_prm
from prm.model.folders import ADAPTER_FOLDER, HEAD_FILE, REFERENCE_FOLDER, SPEC_FILE, read_spec
from prm.model.heads.linear import Head
from prm.model.loading import load_language_model, require_finite
from prm.model.public import load_public
from prm.model.reward_model import RewardModel
from prm.model.saving import plain_weights, save_weights
from prm.model.shards import Whole, whole


@dataclass
class Checkpoint:
    model: RewardModel
    tokenizer: PreTrainedTokenizerBase
    spec: ModelSpec
    adapter: Any = None  # peft's handle, if the backbone holds an adapter
    stored_dtype: torch.dtype | None = None  # a narrower one that holds a frozen backbone exactly

    def __post_init__(self) -> None:
        if self.model.probe:
            self.model.probe.bind(self.tokenizer)

    @classmethod
    def load(
        cls, folder: Path, dtype: torch.dtype | str = torch.float32, source: ImportConfig | None = None
    ) -> Self:
        """One of ours, or of a public family."""
        source = source or ImportConfig()
        if family := require_prm(folder, source):
            model, tokenizer, spec = load_public(folder, family, source, dtype)
            require_finite(model.head, folder)
            return cls(model, tokenizer, spec)
        own = read_spec(folder)
        assert own
        language_model, tokenizer = load_language_model(folder, dtype)
        reference = None
        if own.stores_reference:
            reference = load_language_model(folder / REFERENCE_FOLDER, dtype)[0]
        try:
            adapter = None
            if own.adapter:
                from prm.model.lora import load_lora  # peft takes seconds to import

                adapter = load_lora(language_model, folder / ADAPTER_FOLDER)
            model = RewardModel(language_model, own.head, reference)
            model.head.load_state_dict(model.head.migrated(load_file(folder / HEAD_FILE), own.format_version))
        except (OSError, RuntimeError, ValueError, SafetensorError) as error:
            raise InputError(f"The head or adapter in {folder} is missing or damaged: {error}") from None
        require_finite(model if adapter else model.head, folder)
        return cls(model, tokenizer, own, adapter)

    def save(self, folder: Path, whole: Whole = whole, head: Head | None = None) -> None:
        """An adapter goes beside its untouched base, so that the folder depends on nothing else.

        `head` stands in for the model's own.
        """
        model = self.model.backbone.model
        save_weights(model, plain_weights(model), folder, whole, self.stored_dtype)
        if self.adapter is not None:
            from prm.model.lora import save_adapter

            save_adapter(self.adapter, folder / ADAPTER_FOLDER, whole)
        self.tokenizer.save_pretrained(folder)
        reference = self.model.reference.model if self.spec.head.reference and self.model.reference else None
        if reference:
            save_weights(reference, plain_weights(reference), folder / REFERENCE_FOLDER, whole)
            self.tokenizer.save_pretrained(folder / REFERENCE_FOLDER)
        head = head or self.model.head
        # ZeRO keeps parameters as views of one buffer, which safetensors refuses.
        with whole(head.parameters()):
            weights = {key: value.float().clone() for key, value in head.state_dict().items()}
        save_file(weights, folder / HEAD_FILE)
        spec = self.spec.but(
            format_version=CHECKPOINT_FORMAT_VERSION,
            adapter=self.adapter is not None,
            stores_reference=reference is not None,
        )
        write_json(folder / SPEC_FILE, spec.model_dump())
        follow_umask(folder)

    def merge_adapter(self) -> None:
        """Unless the model without it is the reference."""
        if self.adapter is not None and (self.model.reference or not self.spec.head.reference):
            from prm.model.lora import merge

            merge(self.adapter)
            self.adapter = None
