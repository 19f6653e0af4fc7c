"""The model that a PRM's training starts from: a language model, one of our PRMs or a public one."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from prm.errors import InputError
from prm.model.backbone import Backbone
from prm.model.checkpoint import Checkpoint
from prm.model.config import HeadConfig, ModelSpec, Template
from prm.model.conventions import as_sampled, public_spec
from prm.model.detection import holds_prm, require_prm
from prm.model.encoder import Encoder
from prm.model.families import freeze_unused
from prm.model.folders import ADAPTER_FOLDER, find_checkpoint, read_spec
from prm.model.heads import head_class
from prm.model.loading import (
    context_length,
    embedding_rows,
    load_language_model,
    load_skeleton,
    load_tokenizer,
)
from prm.model.reward_model import RewardModel
from prm.model.saving import narrowest_dtype
from prm.policies.tokens import PolicyCodec
from prm.text.messages import TEMPLATE_DATE
from prm_train.config import TrainConfig
from prm_train.engine.engine import training_dtype
from prm_train.engine.sharding import loading_shards

_STEP_LOSSES = "hard", "soft", "pairwise", "outcome"
_LOSSES = {"probe": ("hard", "soft"), "implicit": ("outcome", "dpo")}


@dataclass(frozen=True)
class Skeleton:
    """All that can be known without the weights."""

    folder: Path
    spec: ModelSpec
    encoder: Encoder
    model: PreTrainedModel

    @classmethod
    def of(cls, model: str | Path, config: TrainConfig) -> Self:
        folder = find_checkpoint(model, weights=False)
        is_prm = holds_prm(folder, config)
        family = require_prm(folder, config) if is_prm else None
        skeleton, tokenizer = load_skeleton(folder), load_tokenizer(folder)
        if family:
            spec = public_spec(folder, family, config.separator, tokenizer)
        elif config.separator:
            raise InputError(f"train.separator is for TRL's checkpoints, and {model} is not one.")
        elif config.reference:
            raise InputError(f"train.reference is for EurusPRM, and {model} is not one.")
        else:
            spec = read_spec(folder) or ModelSpec(head=config.head or HeadConfig())
        implicit = spec.head.kind == "implicit"
        if implicit:  # each training chooses anew
            spec = spec.but(head=spec.head.but(reference=config.head and config.head.reference))
        if config.head not in (None, spec.head, spec.head.but(layer=None)):
            raise InputError(
                f"train.head is ({config.head}), but {model} has ({spec.head}). Leave train.head unset, or "
                "start from a language model."
            )
        likelihood, probe = spec.head.kind == "likelihood", spec.head.kind == "probe"
        unused = {
            "head.layer": not probe and spec.head.layer,
            "budget": not probe and config.budget,
            "states": not probe and config.states,
            "precision=int8": not probe and config.precision == "int8",
            "lora": probe and config.lora,
            f"loss={config.loss}": config.loss not in _LOSSES.get(spec.head.kind, _STEP_LOSSES),
            "head.reference": not implicit and spec.head.reference is not None,
            "beta": not implicit and config.beta,
            "carry_to": implicit and config.carry_to,
            "keep=best_f1": implicit and config.keep == "best_f1",
            "head_only": implicit and config.head_only,
            "after_error": implicit and config.after_error,
            "head.logprob": not likelihood and spec.head.logprob != "sum",
            "lm_loss_weight": config.lm_loss_weight != 1
            and (not (likelihood or implicit) or config.loss == "pairwise"),
        }
        for key in filter(unused.get, unused):
            raise InputError(f"train.{key} has no effect with this head and loss. Leave it at its default.")
        if probe and not is_prm:
            spec = spec.but(template=_as_chat(tokenizer))
        if implicit and not is_prm:
            ends = PolicyCodec.of(skeleton, tokenizer, None).ends
            spec = spec.but(template=as_sampled(tokenizer, "\n", *tokenizer.convert_ids_to_tokens(ends[:1])))
        # The pairwise loss learns only an order, which cannot tell whether a response is complete.
        end = "" if config.loss == "pairwise" else spec.template.end or tokenizer.eos_token or ""
        template = spec.template.but(end=end)
        return cls(folder, spec, Encoder(tokenizer, template, embedding_rows(skeleton)), skeleton)

    def limit(self, config: TrainConfig) -> int:
        context = context_length(self.model)
        return min(context, config.max_tokens or context)

    def parameters(self, config: TrainConfig) -> torch.nn.Module:
        """Without values, and marked as they will train."""
        adapter = None
        if self.spec.adapter:
            from prm.model.lora import blank_lora  # peft takes seconds to import

            adapter = blank_lora(self.model, self.folder / ADAPTER_FOLDER)
        choose_weights(self.model, adapter, self.spec, config)
        with torch.device("meta"):
            head = head_class(self.spec.head.kind)(
                self.spec.head, self.model.get_output_embeddings().in_features
            )
        return torch.nn.ModuleList([self.model, head])


def head_kind(model: str | Path, config: TrainConfig) -> str:
    """As the settings ask, or else as the checkpoint has it."""
    if config.head:
        return config.head.kind
    folder = find_checkpoint(model, weights=False)
    if spec := read_spec(folder):
        return spec.head.kind
    return "implicit" if holds_prm(folder, config) and require_prm(folder, config) == "eurus" else "linear"


def _as_chat(tokenizer: PreTrainedTokenizerBase) -> Template:
    """A frozen model cannot get used to another form than its own."""
    texts, slot = [], "\ue000"
    # An empty system message keeps a default one out, which would be read again for every problem.
    for system in ([], [{"role": "system", "content": ""}]) if tokenizer.chat_template else ():
        with suppress(TemplateError):
            chat = [*system, {"role": "user", "content": slot}]
            texts.append(
                str(
                    tokenizer.apply_chat_template(
                        chat, tokenize=False, add_generation_prompt=True, strftime_now=TEMPLATE_DATE.strftime
                    )
                )
            )
    start, found, end = min(texts, key=len, default="").partition(slot)
    return Template(leading=False, prompt_start=start, prompt_end=end) if found else Template()


def load_reward_model(model: str | Path, spec: ModelSpec, config: TrainConfig, seed: int) -> Checkpoint:
    dtype = training_dtype(config, model)
    torch.manual_seed(seed)
    with loading_shards(config, dtype):
        if holds_prm(find_checkpoint(model, weights=False), config):
            checkpoint = Checkpoint.load(find_checkpoint(model), dtype, config)
            checkpoint.spec = spec
        else:
            language_model, tokenizer = load_language_model(model, dtype)
            checkpoint = Checkpoint(RewardModel(language_model, spec.head), tokenizer, spec)
        if spec.head.kind == "implicit" and not (
            checkpoint.model.reference or checkpoint.adapter or config.lora
        ):
            checkpoint.model.reference = Backbone(load_language_model(model, dtype)[0].requires_grad_(False))
    checkpoint.adapter = choose_weights(checkpoint.model.backbone.model, checkpoint.adapter, spec, config)
    if dtype == torch.float32 and (checkpoint.adapter or config.head_only):
        checkpoint.stored_dtype = narrowest_dtype(checkpoint.model.backbone.model)
    return checkpoint


def choose_weights(model: PreTrainedModel, adapter: Any, spec: ModelSpec, config: TrainConfig) -> Any:
    """Freeze what does not train. Returns the adapter, old or new."""
    if config.lora and adapter is None:
        from prm.model.lora import add_lora

        adapter = add_lora(model, config.lora)
    elif config.lora:
        own = adapter.active_peft_config
        if config.lora.rank != own.r:
            raise InputError(
                f"train.lora.rank is {config.lora.rank}, but the model's adapter has rank {own.r}. To "
                f"continue that adapter, set train.lora.rank={own.r}."
            )
        if "alpha" in config.lora.model_fields_set and config.lora.alpha != own.lora_alpha:
            raise InputError(
                f"train.lora.alpha is {config.lora.alpha:g}, but the model's adapter has "
                f"{own.lora_alpha:g}. Leave it unset to continue that adapter."
            )
        if isinstance(config.lora.targets, list) and set(config.lora.targets) != set(own.target_modules):
            raise InputError(
                "train.lora.targets differ from those of the model's adapter. Leave them unset to continue "
                "that adapter."
            )
    output = model.get_output_embeddings()
    freeze_unused(model)
    if config.head_only:
        model.requires_grad_(False)
    elif (
        not head_class(spec.head.kind).needs_logprobs
        and output.weight is not model.get_input_embeddings().weight
    ):
        output.requires_grad_(False)  # unused, so it needs no optimiser state
    return adapter
