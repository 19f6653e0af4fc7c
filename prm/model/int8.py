"""Linear layers in 8-bit integers, for scoring on a CPU."""

import math

import torch
from torch import Tensor, nn

from prm.errors import InputError
from prm.model.products import ReadOnlyLinear, convert


def quantize(model: nn.Module, join: bool) -> None:
    if not torch.backends.mkldnn.is_available():
        raise InputError("Precision int8 needs a torch built with oneDNN, and this one is not. Use fp32.")
    if not convert(model, Int8Linear, lambda _: True, join):
        raise InputError(
            f"Precision int8 finds no linear layer to convert in {type(model).__name__}. Use fp32."
        )


class Int8Linear(ReadOnlyLinear):
    """One scale for each output and one for each token, so that no token is rounded by its neighbours' range.

    Inputs and weights are both rotated first. That leaves their product as it is, and spreads the few huge
    features that would otherwise take up a token's whole range.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._bias, self._rotation = bias, _hadamard(math.gcd(weight.shape[1], 16))
        weight = self._rotate(weight)
        # Seven bits: without VNNI, the CPU adds two products in 16 bits, which eight would overflow.
        self._scales = weight.abs().amax(1).clamp(min=1e-12) / 63
        self._zeros = torch.zeros(len(self._scales), dtype=torch.long)
        integers = (weight / self._scales[:, None]).round().to(torch.int8)
        self._packed = torch.ops.onednn.qlinear_prepack(integers, None)
        # Inputs have 128 added, to be unsigned. oneDNN would work out what that adds anew at each call.
        self._offsets = -128 * integers.sum(1) * self._scales

    def forward(self, states: Tensor) -> Tensor:
        states = self._rotate(states)
        scales = (
            torch.maximum(states.amax(-1, True), states.amin(-1, True).neg_()).clamp_(min=1e-12).div_(127)
        )
        integers = states.div_(scales).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(128)
        output = torch.ops.onednn.qlinear_pointwise.default(
            integers, 1.0, 0, self._packed, self._scales, self._zeros, self._offsets,
            1.0, 0, torch.float32, "none", [], "",
        ).mul_(scales)  # fmt: skip
        return output if self._bias is None else output.add_(self._bias)

    def _rotate(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self._rotation)) @ self._rotation).view(rows.shape)


def _hadamard(size: int) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(size)
