"""Writing a model's weights a few blocks at a time, so that nothing need hold them all."""

import copy
import re
import tempfile
from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from prm.io.files import write_json
from prm.model.folders import read_config
from prm.model.shards import Whole, size_of, whole

FILE_BYTES = 2**31


class Stored(NamedTuple):
    key: str
    sources: list[Tensor]  # the weight, and whatever else `value` reads
    value: Callable[[], Tensor]


def plain_weights(model: PreTrainedModel, tied: bool = True) -> list[Stored]:
    """Without any adapter's. Of `tied` weights, only the first is listed."""
    found: dict[object, Stored] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        if ".lora_" not in name:
            found.setdefault(id(weight) if tied else name, Stored(bare(name), [weight], weight.detach))
    return list(found.values())


@torch.no_grad()
def narrowest_dtype(model: PreTrainedModel) -> torch.dtype | None:
    """Of weights in fp32: a half precision that holds them exactly, as the one that they came from does."""
    fitting = [torch.bfloat16, torch.float16]
    for one in plain_weights(model):
        with whole(one.sources):
            fitting = [dtype for dtype in fitting if one.sources[0].to(dtype).float().equal(one.sources[0])]
    return next(iter(fitting), None)


def bare(name: str) -> str:
    return name.replace(".base_layer", "")


@torch.no_grad()
def save_weights(
    model: PreTrainedModel,
    weights: list[Stored],
    folder: Path,
    whole: Whole,
    dtype: torch.dtype | None = None,
) -> None:
    """An ordinary transformers folder, by default in the model's own precision."""
    parts, files = list(_parts(weights)), dict[str, str]()
    model = _twin(model)
    folder.mkdir(parents=True, exist_ok=True)
    for number, part in enumerate(parts, 1):
        with whole(source for one in part for source in one.sources):
            values = {one.key: _copied(one.value(), dtype) for one in part}
        name = f"model-{number:05}-of-{len(parts):05}.safetensors" if parts[1:] else "model.safetensors"
        # Transformers gives the weights their stored names and forms, and writes the configs.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            model.save_pretrained(scratch, state_dict=values)
            for path in list(Path(scratch).iterdir()):
                path.replace(folder / (name if path.suffix == ".safetensors" else path.name))
        del values
        with safe_open(folder / name, "pt") as file:
            files |= dict.fromkeys(file.keys(), name)
    if parts[1:]:
        size = sum((folder / name).stat().st_size for name in {*files.values()})
        write_json(
            folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files}
        )
    if dtype:
        write_json(folder / "config.json", read_config(folder) | {"dtype": str(dtype).removeprefix("torch.")})


def _twin(model: PreTrainedModel) -> PreTrainedModel:
    """Without values. It names weights as the config says, whatever renamings the model was loaded with."""
    with torch.device("meta"):
        twin = AutoModelForCausalLM.from_config(copy.deepcopy(model.config), dtype=model.dtype)
    twin.generation_config = model.generation_config
    return twin


def _copied(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    return value.to("cpu", dtype if dtype and value.is_floating_point() else value.dtype, copy=True)


def _parts(weights: list[Stored]) -> Iterator[list[Stored]]:
    """A block stays in one file, since its weights may be stored joined."""
    part, size = list[Stored](), 0
    for _, group in groupby(weights, lambda one: re.sub(r"(\.\d+)\..*", r"\1", one.key)):
        block = list(group)
        added = sum(size_of(one.sources[0]) * one.sources[0].itemsize for one in block)
        if part and size + added > FILE_BYTES:
            yield part
            part, size = [], 0
        part, size = part + block, size + added
    yield part
