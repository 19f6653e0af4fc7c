"""Putting a reward model on its device, in the precision that it will score in."""

import torch

from prm.errors import InputError
from prm.model.config import Precision
from prm.model.reward_model import RewardModel
from prm_kernels import TreePlan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}


def weight_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """What to load the weights in."""
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp32"
    return DTYPES.get(precision, torch.float32)


def place(model: RewardModel, device: torch.device, precision: Precision) -> None:
    """The backbone was loaded in `weight_dtype`, and the head stays in fp32."""
    if precision == "int8":
        if device.type != "cpu":
            raise InputError(f"Precision int8 is for the CPU, but the device is {device}. Use bf16 there.")
        from prm.model.int8 import quantize

        language_model = model.backbone.model
        quantize(language_model.base_model)
        try:
            with torch.no_grad():
                model(TreePlan([[(1,), (2,)]]))
        except AttributeError:
            name = type(language_model).__name__
            raise InputError(
                f"Precision int8 does not suit {name}, which reads its layers' weights."
            ) from None
    model.to(device)
    if device.type != "cpu":
        model.backbone.verify()  # attention and the kernels take other paths here
