"""Inference through layers that are built as Llama's are, in under half of transformers' operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from prm.model.products import joined_product, product, products

# One layer's attention, from its number, queries, [tokens, 2, kv heads, dim] keys and values, `scale`
# and `window`.
AttendPaged = Callable[..., Tensor]
# For some layers, counted from 1: the states that they have put out, as [tokens, width], pass after pass.
Taps = dict[int, list[Tensor]]


def final_states(
    model: Any, ids: Tensor, positions: Tensor, attend: AttendPaged, windows: Sequence[int | None],
    rows: Tensor | None, taps: Taps,
) -> Tensor:  # fmt: skip
    """Of a base model. With `rows`, the last layer's feed-forward part runs on those tokens alone."""
    states = model.embed_tokens(ids)
    cos, sin = (part[0, :, None] for part in model.rotary_emb(states, positions[None]))
    sin[..., : sin.shape[-1] // 2].neg_()  # so that a roll does for transformers' rotation by halves
    heads, kv_heads = model.config.num_attention_heads, model.config.num_key_value_heads
    for number, layer in enumerate(model.layers):
        attention, mlp, dim = layer.self_attn, layer.mlp, layer.self_attn.head_dim
        if (device := layer.input_layernorm.weight.device) != states.device:  # the model spans several
            states, cos, sin = (part.to(device) for part in (states, cos, sin))
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        joined = joined_product(projections, _norm(layer.input_layernorm, states)).unflatten(1, (-1, dim))
        turned = joined[:, : heads + kv_heads]
        if hasattr(attention, "q_norm"):
            for part, norm in zip(
                turned.split([heads, kv_heads], 1), (attention.q_norm, attention.k_norm), strict=True
            ):
                part.copy_(_norm(norm, part))
        rolled = turned.roll(dim // 2, 2)
        turned.mul_(cos).addcmul_(rolled, sin)
        query, memory = joined[:, :heads], joined[:, heads:].unflatten(1, (2, -1))
        mixed = attend(number, query, memory, scale=attention.scaling, window=windows[number])
        if rows is not None and number == len(model.layers) - 1:
            rows = rows.to(device)
            states, mixed = states.index_select(0, rows), mixed.index_select(0, rows)
        states = product(attention.o_proj, mixed.flatten(1)).add_(states)
        gate, up = products((mlp.gate_proj, mlp.up_proj), _norm(layer.post_attention_layernorm, states))
        states = product(mlp.down_proj, F.silu(gate).mul_(up)).add_(states)
        if number + 1 in taps:
            taps[number + 1].append(states.to(ids.device))
    return _norm(model.norm, states.to(ids.device))


def _norm(norm: Any, states: Tensor) -> Tensor:
    return F.rms_norm(states, norm.weight.shape, norm.weight, norm.variance_epsilon)
