"""Putting a reward model on its device, in the precision that it will score in."""

from pathlib import Path

import torch

from prm.errors import InputError
from prm.model.backbone import Backbone
from prm.model.config import Precision
from prm.model.int8 import quantize
from prm.model.loading import stored_dtype
from prm.model.products import PackedLinear, convert
from prm.model.reward_model import RewardModel
from prm.model.spreading import devices_for, spread
from prm_kernels import TreePlan
from prm_kernels.hardware import has_bf16

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def weight_dtype(precision: Precision, device: torch.device, model: str | Path) -> torch.dtype:
    """What to load the weights in. A CPU does not round a model that was stored in fp32."""
    if precision == "auto":
        halved = has_bf16(device) and (device.type != "cpu" or stored_dtype(model) == "bfloat16")
        precision = "bf16" if halved else "fp32"
    return DTYPES.get(precision, torch.float32)


def place(model: RewardModel, device: torch.device, precision: Precision, named: str | None = None) -> None:
    """The backbone was loaded in `weight_dtype`, and the head stays in fp32. `named` is the user's device."""
    if precision == "int8":
        if device.type != "cpu":
            raise InputError(f"Precision int8 is for the CPU, but the device is {device}. Use bf16 there.")
        for backbone in model.backbones:
            quantize(backbone.model.base_model, _joins(backbone))
            _unmap(backbone)
        try:
            with torch.no_grad():
                model(TreePlan([[(1,), (2,)]]))
        except AttributeError:
            name = type(model.backbone.model).__name__
            raise InputError(
                f"Precision int8 does not suit {name}, whose code reads its layers' weights directly. Use "
                "fp32 or bf16."
            ) from None
    devices = devices_for(model, device, named)
    model.head.to(device)
    for backbone in model.backbones:
        spread(backbone.model, devices)
        if device.type != "cpu":
            backbone.verify()  # attention and the kernels take other paths here
        pack_weights(backbone, backbone.model.base_model)


def pack_weights(backbone: Backbone, part: torch.nn.Module) -> None:
    """Of a model that will never train."""
    packable = backbone.uses_tree and backbone.family.calls_layers
    if packable and convert(part, PackedLinear, PackedLinear.suits, _joins(backbone)):
        # Once glibc has freed a block of this size, it reuses smaller ones, and no longer maps each afresh.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        _unmap(backbone)


def _unmap(backbone: Backbone) -> None:
    """The weights that were not converted would keep their whole file in memory."""
    for weight in backbone.parameters():
        weight.data = weight.data.clone()


def _joins(backbone: Backbone) -> bool:
    """Transformers' own layers would compute a joined product once for each of its parts."""
    return backbone.uses_tree and backbone.family.llama_layers
