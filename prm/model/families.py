"""The model types that can run over a prefix tree. A new one is a line in `FAMILIES`.

Any other takes the padded path, since it could be wrong without raising, as ALiBi models are.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Traits(NamedTuple):
    """What our own forward pass must know of a model, beside its layers."""

    window: int | None  # of sliding attention
    logit_scale: float
    softcap: float | None  # of the logits
    length_dependent: bool  # its rotary embedding changes with the sequence's length
    llama_layers: bool = False  # `llama_layers.py` computes what its layers do


def usual(config: Any) -> Traits:
    """From the names that most of transformers' configs use."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [one.get("rope_type") for one in (rope, *rope.values()) if isinstance(one, dict)]
    window, softcap = (getattr(config, name, None) for name in ("sliding_window", "final_logit_softcapping"))
    return Traits(window, 1.0, softcap, "dynamic" in kinds or "longrope" in kinds)


def like_llama(config: Any) -> Traits:
    return usual(config)._replace(llama_layers=config.hidden_act == "silu")


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], like_llama),
    **dict.fromkeys(["gemma", "gemma3_text", "gpt2"], usual),
    "granite": lambda config: usual(config)._replace(logit_scale=1 / config.logits_scaling),
}


def family_of(config: Any) -> Traits:
    return FAMILIES.get(config.model_type, usual)(config)
