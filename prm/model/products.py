"""A linear layer's product by the quickest route, for inference."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prm_kernels.hardware import has_onednn, is_emulated, mkl_is_held_back, onednn_product

# With fewer weights than this, a call to oneDNN costs more than it gains.
LARGE = 2**16
# Up to so many tokens, MKL is up to twice as quick with the weights on the left.
FEW_TOKENS = 32
# Layers that read the same input.
SIBLINGS = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


class ReadOnlyLinear(nn.Module):
    def state_dict(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("These weights were converted for inference. Load the model again to save it.")


class PackedLinear(ReadOnlyLinear):
    """Its weights lie as the CPU's products read them."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 256), bias

    def forward(self, states: Tensor) -> Tensor:
        return onednn_product(states, self._packed, self._bias)

    @staticmethod
    def suits(weight: Tensor) -> bool:
        native = weight.dtype != torch.float16 and not is_emulated(weight.dtype, weight.device)
        return weight.device.type == "cpu" and weight.numel() >= LARGE and native and has_onednn()


class Columns(nn.Module):
    """One of the layers that were joined into `whole`."""

    def __init__(self, whole: nn.Module, columns: slice) -> None:
        super().__init__()
        self.whole, self.columns = whole, columns

    def forward(self, states: Tensor) -> Tensor:
        return self.whole(states)[..., self.columns]


@torch.no_grad()
def convert(
    model: nn.Module,
    kind: Callable[[Tensor, Tensor | None], nn.Module],
    suits: Callable[[Tensor], bool],
    join: bool,
) -> int:
    """Replace linear layers by `kind`, each freeing its weights as it goes. Returns how many."""
    count = 0
    # An adapter's own matrices stay as they are.
    for parent in [
        m for name, m in model.named_modules() if type(m) is not nn.Linear and "lora_" not in name
    ]:
        own = [name for name, child in parent.named_children() if type(child) is nn.Linear]
        groups: list[Sequence[str]] = [names for names in SIBLINGS if join and set(names) <= set(own)]
        for names in groups + [[name] for name in own if not any(name in group for group in groups)]:
            layers = [getattr(parent, name) for name in names]
            if not suits(layers[0].weight):
                continue
            bound_onednn_caches()
            weight = torch.cat([one.weight for one in layers]) if layers[1:] else layers[0].weight.detach()
            whole = kind(weight, None if layers[0].bias is None else torch.cat([one.bias for one in layers]))
            start, count = 0, count + len(names)
            for name, layer in zip(names, layers, strict=True):
                columns = slice(start, start := start + layer.out_features)
                setattr(parent, name, Columns(whole, columns) if layers[1:] else whole)
    return count


def joined_product(layers: Sequence[nn.Module], states: Tensor) -> Tensor:
    """Of one of `SIBLINGS`, side by side."""
    if isinstance(layers[0], Columns):
        return layers[0].whole(states)
    return torch.cat(products(layers, states), 1)


def products(layers: Sequence[nn.Module], states: Tensor) -> list[Tensor]:
    """Of one of `SIBLINGS`, apart."""
    if isinstance(layers[0], Columns):
        whole = layers[0].whole(states)
        return [whole[:, layer.columns] for layer in layers]
    return [product(layer, states) for layer in layers]


def product(layer: nn.Module, states: Tensor) -> Tensor:
    """`states` is [tokens, width]."""
    if type(layer) is nn.Linear:
        return _linear(states, layer.weight, layer.bias)
    if not (adapters := _plain_adapters(layer)):
        return layer(states)
    # peft's own layer takes twice the operators.
    output = product(layer.get_submodule("base_layer"), states)
    for down, up, scale in adapters:
        if down.dtype == states.dtype:
            output.addmm_(F.linear(states, down), up.T, alpha=scale)
        else:
            output.add_(F.linear(F.linear(states.to(down.dtype), down), up), alpha=scale)
    return output


def bound_onednn_caches() -> None:
    """It keeps code for each shape that it meets, by default some 750 MB. Call this before its first use."""
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "64")


def _linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.device.type != "cpu" or weight.numel() < LARGE:
        return F.linear(states, weight, bias)
    if is_emulated(weight.dtype, weight.device):
        # In parts that stay in the processor's cache.
        wide, parts = states.float(), weight.split(max(64, 2**20 // weight.shape[1]))
        output = torch.cat([F.linear(wide, part.float()) for part in parts], -1)
    elif weight.dtype == torch.float32 and mkl_is_held_back():
        return onednn_product(states, weight, bias)
    elif weight.dtype == torch.float32 and len(states) <= FEW_TOKENS:
        output = (weight @ states.T).T.contiguous()
    else:
        return F.linear(states, weight, bias)
    return (output if bias is None else output.add_(bias)).to(states.dtype)


def _plain_adapters(layer: Any) -> list[tuple[Tensor, Tensor, float]]:
    """A peft LoRA layer's matrices and scales, if it does no more than add their product."""
    if not hasattr(layer, "lora_A") or layer.merged or layer.disable_adapters or layer.lora_variant:
        return []
    if any(layer.lora_bias.values()):
        return []
    return [(layer.lora_A[n].weight, layer.lora_B[n].weight, layer.scaling[n]) for n in layer.active_adapters]
