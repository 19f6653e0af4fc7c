"""Linear layers in 8-bit integers, for scoring on a CPU."""

import math

import torch
from torch import Tensor, nn

from prm.errors import InputError


def quantize(model: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        raise InputError("Precision int8 needs a torch built with oneDNN, and this one is not. Use fp32.")
    layers = [(name, layer) for name, layer in model.named_modules() if type(layer) is nn.Linear]
    if not layers:
        raise InputError(
            f"Precision int8 finds no linear layer to convert in {type(model).__name__}. Use fp32."
        )
    for name, layer in layers:
        model.set_submodule(name, Int8Linear(layer))


class Int8Linear(nn.Module):
    """One scale for each output and one for each token, so that no token is rounded by its neighbours' range.

    Inputs and weights are both rotated first. That leaves their product as it is, and spreads the few huge
    features that would otherwise take up a token's whole range.
    """

    @torch.no_grad()
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.bias = layer.bias
        self._rotation = _hadamard(math.gcd(layer.in_features, 16))
        weight = self._rotate(layer.weight)
        # Seven bits: without VNNI, the CPU adds two products in 16 bits, which eight would overflow.
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        self._zeros = torch.zeros(len(self._scales), dtype=torch.long)
        integers = (weight / self._scales[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)

    def forward(self, states: Tensor) -> Tensor:
        states = self._rotate(states)
        scales = states.abs().amax(-1, keepdim=True).clamp_(min=1e-12) / 127
        integers = states.div_(scales).add_(128.5).to(torch.uint8)
        output = torch.ops.onednn.qlinear_pointwise(
            integers,
            1.0,
            128,
            self._packed,
            self._scales,
            self._zeros,
            None,
            1.0,
            0,
            torch.float32,
            "none",
            [],
            "",
        ).mul_(scales)
        return output if self.bias is None else output.add_(self.bias)

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self._rotation)) @ self._rotation).view(rows.shape)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(size)
