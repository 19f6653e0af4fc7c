"""What SFT and DPO share: a policy that is tuned on given responses."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from prm.errors import InputError
from prm.model.families import freeze_unused
from prm.model.loading import context_length, load_skeleton, load_tokenizer
from prm.model.shards import Whole
from prm.policies.base import SamplingConfig
from prm.policies.tokens import PolicyCodec
from prm.text.messages import Prompt
from prm_train.config import EngineConfig
from prm_train.engine.fit import Check
from prm_train.engine.training import C, S, Training
from prm_train.models.policy import TrainedPolicy


def policy_skeleton(name: str | Path, config: EngineConfig) -> PreTrainedModel:
    """Without values, and marked as it will train."""
    freeze_unused(skeleton := load_skeleton(name))
    if config.lora:
        from prm.model.lora import add_lora  # peft takes seconds to import

        add_lora(skeleton, config.lora)
    return skeleton


class PolicyTuning(Training[C, S]):
    policy: TrainedPolicy

    def __init__(self, model: str | Path, config: C, sampling: SamplingConfig | None = None) -> None:
        super().__init__(model, config)
        self.sampling = sampling or SamplingConfig()

    def settings(self) -> dict[str, Any]:
        return self.sampling.fingerprint("chat_template_kwargs")

    def encoder(self) -> Callable[[Prompt, Sequence[str], str], list[list[int]]]:
        """From a prompt and responses to their segments: the ids that the policy would have sampled."""
        skeleton = load_skeleton(self.model)
        codec = PolicyCodec.of(skeleton, load_tokenizer(self.model), self.sampling.chat_template_kwargs)
        limit = context_length(skeleton)

        def encode(prompt: Prompt, responses: Sequence[str], what: str) -> list[list[int]]:
            start, segments = codec.prompt_ids(prompt), [codec.reply_ids(prompt, text) for text in responses]
            if (length := len(start) + max(map(len, segments))) > limit:
                raise InputError(f"{what} have {length} tokens; the model reads {limit}.")
            return [start, *segments]

        return encode

    def skeleton(self) -> nn.Module:
        return policy_skeleton(self.model, self.config)

    def save(self, folder: Path, check: Check, whole: Whole) -> None:
        self.policy.save(folder, whole)
