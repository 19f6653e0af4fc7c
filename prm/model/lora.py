"""LoRA adapters, through peft."""

import json
import warnings
from pathlib import Path

import peft
import torch
from peft.tuners.lora import LoraLayer
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from prm.errors import InputError
from prm.io.files import read_text, write_json
from prm.model.config import LoraConfig
from prm.model.folders import read_config


def add_lora(model: PreTrainedModel, config: LoraConfig, head: bool = False) -> peft.PeftModel:
    """Put a fresh adapter into `model` and freeze the rest. The result is a handle to save or merge it.

    With `head`, the output layer is among its targets.
    """
    targets = config.targets
    if head:
        layers = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        output = [name for name, layer in layers.items() if layer is model.get_output_embeddings()]
        targets = (
            sorted({name.rpartition(".")[2] for name in layers})
            if targets == "all-linear"
            else [*targets, *output]
        )
    settings = peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=targets)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # we untie them when we merge
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"Cannot add the LoRA adapter: {error}") from None


@torch.no_grad()
def is_untrained(model: PreTrainedModel, token: int) -> bool:
    """Tokens that training never saw have nearly equal output rows, so no state tells them apart."""
    rows = model.get_output_embeddings().weight
    likeness = torch.cat(
        [torch.cosine_similarity(part.float(), rows[token].float()) for part in rows.split(8192)]
    )
    return int((likeness > 0.99).sum()) != 1


def merge(adapter: peft.PeftModel) -> None:
    model = adapter.get_base_model()
    if _adapts_tied_weights(model):
        output = model.get_output_embeddings()
        output = output.get_base_layer() if isinstance(output, LoraLayer) else output
        output.weight = torch.nn.Parameter(output.weight.detach().clone())
        model.config.tie_word_embeddings = False
    adapter.merge_and_unload().requires_grad_(True)


def _adapts_tied_weights(model: PreTrainedModel) -> bool:
    """Such an adapter is for one of the two layers, and must not be added to both."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return layers[0].weight is layers[1].weight and any(isinstance(layer, LoraLayer) for layer in layers)


def load_lora(model: PreTrainedModel, folder: Path) -> peft.PeftModel:
    # peft would take a missing file for a Hub name, or unpickle a .bin in its place.
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        if not (folder / name).is_file():
            raise InputError(f"The adapter's {folder / name} is missing.")
    return peft.PeftModel.from_pretrained(
        model, str(folder), is_trainable=True, strict_adapter_check="error", torch_device="cpu"
    )


def blank_lora(model: PreTrainedModel, folder: Path) -> peft.PeftModel:
    """An adapter of the shape of the one in `folder`."""
    settings = peft.LoraConfig.from_pretrained(str(folder))
    settings.inference_mode = False
    return peft.get_peft_model(model, settings)


def save_with_base(adapter: peft.PeftModel, folder: Path, adapter_folder: Path) -> None:
    """Save the untouched base beside the adapter, so that the folder depends on nothing else."""
    base = peft.get_base_model_state_dict(adapter)
    adapter.get_base_model().save_pretrained(folder, state_dict=base)
    adapter.save_pretrained(adapter_folder, save_embedding_layers=False)
    (adapter_folder / "README.md").unlink(missing_ok=True)
    # It would name a path of this machine, and the folder may be shared.
    config = adapter_folder / "adapter_config.json"
    write_json(config, json.loads(read_text(config)) | {"base_model_name_or_path": None})


@torch.no_grad()
def save_merged(adapter: peft.PeftModel, folder: Path) -> None:
    """Save plain weights with the adapter added in, and leave the model as it is, to train on.

    The sums are in fp32, since half precision would round much of the adapter away.
    """
    model, weights = adapter.get_base_model(), peft.get_base_model_state_dict(adapter)
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            key = f"{name}.weight"
            weights[key] = weights[key].cpu().float() + layer.get_delta_weight(adapter.active_adapter).cpu()
    model.save_pretrained(folder, state_dict=weights)
    untied = {"tie_word_embeddings": False} if _adapts_tied_weights(model) else {}
    # Loading follows the config's dtype, which is the model's.
    write_json(folder / "config.json", read_config(folder) | {"dtype": "float32"} | untied)
