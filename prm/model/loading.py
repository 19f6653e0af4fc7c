"""Loading a language model."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging as transformers_logging

from prm.errors import InputError
from prm.model.folders import check_model_name

# Stages draw their own bars.
transformers_logging.disable_progress_bar()


def default_device() -> torch.device:
    return (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def load_language_model(name: str | Path) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A causal language model in fp32, from a folder or the Hub. It runs no remote code."""
    check_model_name(name)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers, safetensors and the Hub client share no base class
        raise InputError(f"Cannot load a language model from {name}: {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{name} lacks {len(missing)} of its model's weights, such as {missing[0]}.")
    return model, load_tokenizer(name)


def load_tokenizer(name: str | Path) -> PreTrainedTokenizerBase:
    check_model_name(name)
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load a tokeniser from {name}: {error}") from None


def context_length(model: PreTrainedModel) -> int:
    return int(getattr(model.config, "max_position_embeddings", None) or sys.maxsize)
