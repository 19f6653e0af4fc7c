"""LoRA adapters, through peft."""

import json
import warnings
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import peft
import torch
from peft.helpers import rescale_adapter_scale
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from prm.errors import InputError
from prm.io.files import read_text, write_json
from prm.model.config import LoraConfig
from prm.model.families import blocks_of, language_part
from prm.model.folders import read_config
from prm.model.saving import Stored, bare, plain_weights, save_weights
from prm.model.shards import Whole, whole

_LINEAR = torch.nn.Linear | Conv1D


def add_lora(model: PreTrainedModel, config: LoraConfig, head: bool = False) -> peft.PeftModel:
    """Put a fresh adapter into `model` and freeze the rest. The result is a handle to save or merge it.

    With `head`, the output layer is among its targets.
    """
    targets: str | list[str] = config.targets
    text, output = {*language_part(model).modules()}, model.get_output_embeddings()
    names = {layer: name for name, layer in model.named_modules()}
    if targets == "all-linear":
        # peft's own choice would take in a vision tower, and every expert and router.
        layers = [name for layer, name in names.items() if layer in text and isinstance(layer, _LINEAR)]
        moe = any(name.endswith(".experts") for name in names.values())  # a shared one's names are theirs too
        targets = sorted({name.rpartition(".")[2] for name in layers if not (moe and ".mlp." in name)})
    targets = [*targets, *[names[output]] * head]
    if config.layers:
        text -= {*blocks_of(model)[: -config.layers].modules()}
    others = [name for layer, name in names.items() if layer not in text and layer is not output]
    excluded = [name for name in others if name.rpartition(".")[2] in targets] or None
    settings = peft.LoraConfig(
        r=config.rank, lora_alpha=config.alpha, target_modules=targets, exclude_modules=excluded
    )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # we untie them when we merge
            return peft.get_peft_model(model, settings)
    except ValueError as error:
        raise InputError(f"Cannot add the LoRA adapter: {error}") from None


@torch.no_grad()
def is_untrained(model: PreTrainedModel, token: int) -> bool:
    """Tokens that training never saw have nearly equal output rows, so no state tells them apart."""
    with whole([rows := model.get_output_embeddings().weight]):
        likeness = torch.cat(
            [torch.cosine_similarity(part.float(), rows[token].float()) for part in rows.split(8192)]
        )
    return int((likeness > 0.995).sum()) != 1  # the trained one of SmolLM2-135M-Instruct comes to 0.991


def adapter_off(model: PreTrainedModel) -> AbstractContextManager[None]:
    """By its scale, since peft's own switch would skip modules that ZeRO-3 expects to run."""
    off: AbstractContextManager[None] = rescale_adapter_scale(model, 0)
    return off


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


def save_adapter(adapter: peft.PeftModel, folder: Path, whole: Whole, nested: bool = False) -> None:
    """With `nested`, for a server that holds the larger model which this one was loaded out of."""
    with whole(weight for name, weight in adapter.named_parameters() if ".lora_" in name):
        adapter.save_pretrained(str(folder), save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    # It would name a path of this machine, and the folder may be shared.
    config = folder / "adapter_config.json"
    write_json(config, json.loads(read_text(config)) | {"base_model_name_or_path": None})
    model = adapter.get_base_model()
    if nested and language_part(model) is model.base_model:
        inner, path = f"base_model.model.{model.base_model_prefix}.", folder / "adapter_model.safetensors"
        weights = {k.replace(inner, f"{inner}language_model."): v.clone() for k, v in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})


def save_merged(adapter: peft.PeftModel, folder: Path, whole: Whole) -> None:
    """Save plain weights with the adapter added in, and leave the model as it is, to train on."""
    model, layers = adapter.get_base_model(), dict[str, list[LoraLayer]]()
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            layers.setdefault(f"{bare(name)}.{getattr(layer, 'parameter_name', 'weight')}", []).append(layer)

    def merged(one: Stored) -> Tensor:
        base = one.value()
        change = sum(layer.get_delta_weight(adapter.active_adapter).float() for layer in layers[one.key])
        return rounded_at_random(base.float() + change, base.dtype)

    untied = _adapts_tied_weights(model)
    weights = [
        Stored(one.key, [*one.sources, *layers[one.key][0].parameters()], partial(merged, one))
        if one.key in layers
        else one
        for one in plain_weights(model, tied=not untied)
    ]
    save_weights(model, weights, folder, whole)
    if untied:
        config = read_config(folder)
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = False
        write_json(folder / "config.json", config)


def rounded_at_random(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Up or down, so that the mean is kept. To the nearest, an adapter's small changes would all be lost."""
    if (near := values.to(dtype)) is values:
        return near
    error = values - near.float()
    far = near.nextafter(torch.where(error > 0, torch.inf, -torch.inf).to(dtype))
    draws = torch.rand(
        values.shape, generator=torch.Generator(values.device).manual_seed(0), device=values.device
    )
    return far.where(draws * (far.float() - near.float()).abs() < error.abs(), near)
