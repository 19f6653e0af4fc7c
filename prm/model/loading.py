"""Loading a language model."""

import gc
import logging
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import logging as transformers_logging

from prm.errors import InputError
from prm.model.folders import check_model_name, find_checkpoint, with_revision
from prm.model.shards import whole

# Stages draw their own bars.
transformers_logging.disable_progress_bar()

# DeepSpeed logs to stdout, which is for results, and transformers imports it to save a model.
logging.getLogger("DeepSpeed").addFilter(lambda record: record.levelno >= logging.ERROR)


def find_device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or default_device()).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Cannot use the device {name!r}: {str(error).splitlines()[0]}") from None


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def release_gpu_memory() -> None:
    """Torch keeps what it has freed, where a service or a rank in another process cannot have it."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


def load_language_model(
    name: str | Path, dtype: torch.dtype | str = torch.float32, **changes: object
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A causal language model, from a folder or the Hub, with `changes` to its config."""
    four_bits = _stored_config(name).get("quantization_config", {}).get("quant_method") == "mxfp4"
    if widen := four_bits and is_deepspeed_zero3_enabled():
        changes["config"] = config = AutoConfig.from_pretrained(**_source(name))
        del config.quantization_config
    elif four_bits:
        changes["quantization_config"] = Mxfp4Config(dequantize=True)
    try:
        with torch.random.fork_rng(devices=[]):  # under ZeRO-3, weights are drawn before they are read
            model, report = AutoModelForCausalLM.from_pretrained(
                **_source(name),
                dtype=dtype,
                trust_remote_code=False,
                weights_only=True,
                output_loading_info=True,
                **changes,
            )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers, safetensors and the Hub client share no base class
        raise InputError(f"Cannot load a language model from {name}: {error}") from None
    widened = set[str]()
    if widen:
        from prm.model.four_bits import widen_into_shards

        widened = widen_into_shards(model, find_checkpoint(name))
    if missing := sorted({*report["missing_keys"]} - widened):
        raise InputError(f"{name} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    require_finite(model, name)
    return model, load_tokenizer(name)


def stored_dtype(name: str | Path) -> str | None:
    """As the model's config names it."""
    config = _stored_config(name)
    found = (
        part.get(key) for part in (config, config.get("text_config", {})) for key in ("dtype", "torch_dtype")
    )
    return next(filter(None, found), None)


def is_nested(name: str | Path) -> bool:
    """Whether the language model is stored as a part of a larger one."""
    return "text_config" in _stored_config(name)


def _stored_config(name: str | Path) -> dict[str, Any]:
    """If it cannot be read, loading the model says why."""
    check_model_name(name)
    with suppress(Exception):
        config, _ = PreTrainedConfig.get_config_dict(**_source(name))
        return {key: value for key, value in config.items() if value is not None}
    return {}


def require_finite(model: torch.nn.Module, name: str | Path) -> None:
    for key, weight in model.named_parameters():
        with whole([weight]):
            finite = weight.itemsize == 1 or all(bound.isfinite() for bound in weight.detach().aminmax())
        if not finite:
            raise InputError(f"{name} is damaged, or its training diverged: {key} is not all finite numbers.")


def require_whole(model: torch.nn.Module, name: str | Path) -> None:
    """A copy that broke off can leave a file of the right size, with zeros for the rest."""
    for key, weight in model.named_parameters():
        matrix = weight.dim() == 2 and key.endswith(".weight") and "lora_" not in key
        if matrix and (~weight[:, :64].any(1)).float().mean() > 1 / 3:
            raise InputError(f"{name} is damaged: much of {key} is zeros. Copy or download it again.")


def _source(name: str | Path) -> dict[str, str | None]:
    return dict(zip(("pretrained_model_name_or_path", "revision"), with_revision(name), strict=True))


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    check_model_name(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(**_source(name), trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load a tokeniser from {name}: {error}") from None
    # Without their files, some classes make a vocabulary of special tokens, and read any text as nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise InputError(
            f"Cannot load a tokeniser from {name}: it has no vocabulary, such as tokenizer.json."
        )
    return tokenizer


def load_skeleton(name: str | Path) -> PreTrainedModel:
    """A language model's shapes, without its weights."""
    check_model_name(name)
    try:
        config = AutoConfig.from_pretrained(**_source(name), trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        repository, revision = with_revision(name)
        with suppress(OSError):
            model.generation_config = GenerationConfig.from_pretrained(repository, revision=revision)
        return model
    except Exception as error:
        raise InputError(f"Cannot load a language model from {name}: {error}") from None


def embedding_rows(model: PreTrainedModel) -> int:
    return int(model.config.get_text_config().vocab_size)


def context_length(model: PreTrainedModel) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize)
