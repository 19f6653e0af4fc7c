"""What our own forward pass must know of a model, beside its layers.

The usual names in a config give most of it. `FAMILIES` is for what they do not give, and a probe at load
checks the result, so any other model needs no entry.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

ATTENTION = {"full_attention", "sliding_attention"}


class Traits(NamedTuple):
    windows: tuple[int | None, ...]  # for each layer, the most keys that a token sees
    other_layers: frozenset[str]  # kinds that mix tokens in some other way
    logit_scale: float
    softcap: float | None  # of the logits
    rope_limit: int  # past so many tokens, the rotary embedding changes with the sequence's length
    llama_layers: bool = False  # `llama_layers.py` computes what its layers do
    calls_layers: bool = False  # it never reads a linear layer's weights itself, so they can be packed


def usual(config: Any) -> Traits:
    def setting(name: str) -> Any:
        return getattr(config, name, None)

    context, window = setting("max_position_embeddings") or sys.maxsize, setting("sliding_window")
    kinds = setting("layer_types") or ["sliding_attention"] * (setting("num_hidden_layers") or 0)
    rope = setting("rope_parameters") or {}
    limits = [
        one.get("original_max_position_embeddings", 0) if one["rope_type"] == "longrope" else context
        for one in (rope, *rope.values())
        if isinstance(one, dict) and one.get("rope_type") in ("dynamic", "longrope")
    ]
    return Traits(
        windows=tuple(bounded(window, config) if kind == "sliding_attention" else None for kind in kinds),
        other_layers=frozenset(kinds) - ATTENTION,
        logit_scale=(setting("logit_scale") or 1.0) / (setting("logits_scaling") or 1.0),
        softcap=setting("final_logit_softcapping"),
        rope_limit=min(limits, default=sys.maxsize),
    )


def bounded(window: int | None, config: Any) -> int | None:
    """A window that spans the whole context is none."""
    context = getattr(config, "max_position_embeddings", None) or sys.maxsize
    return window if window and window < context else None


def plain_layers(config: Any) -> Traits:
    return usual(config)._replace(calls_layers=True)


def like_llama(config: Any) -> Traits:
    return plain_layers(config)._replace(llama_layers=config.hidden_act == "silu")


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    **dict.fromkeys(["mistral", "qwen2", "qwen3"], like_llama),
    **dict.fromkeys(
        ["gemma", "gemma3", "gemma3_text", "gpt2", "granite", "olmo2", "olmo3", "phi3"], plain_layers
    ),
    # Some of its configs name a window, which its layers ignore.
    "llama": lambda config: like_llama(config)._replace(windows=(None,) * config.num_hidden_layers),
}


def family_of(config: Any) -> Traits:
    return FAMILIES.get(config.model_type, usual)(config.get_text_config())


def language_part(model: Any) -> nn.Module:
    """The layers that text passes through, without any vision tower or the output layer."""
    return getattr(model.base_model, "language_model", model.base_model)


def blocks_of(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    lists = (one for one in language_part(model).modules() if isinstance(one, nn.ModuleList))
    return next((one for one in lists if len(one) == count), nn.ModuleList())


def freeze_unused(model: Any) -> None:
    """The weights that no text reaches, such as a vision tower's."""
    for weight in {*model.base_model.parameters()} - {*language_part(model).parameters()}:
        weight.requires_grad_(False)
