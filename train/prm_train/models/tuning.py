"""What SFT and DPO share: a policy that is tuned on given responses."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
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
from prm.records import Problem, is_step
from prm.text import forms
from prm.text.messages import Message, Prompt, as_messages
from prm_kernels import Context, Segments
from prm_train.config import EngineConfig
from prm_train.engine.fit import Check
from prm_train.engine.training import C, S, Training
from prm_train.models.policy import TrainedPolicy

# A character that no text holds.
_CUT = "\ue000"


def policy_skeleton(name: str | Path, config: EngineConfig) -> PreTrainedModel:
    """Without values, and marked as it will train."""
    freeze_unused(skeleton := load_skeleton(name))
    if config.lora:
        from prm.model.lora import add_lora  # peft takes seconds to import

        add_lora(skeleton, config.lora)
    return skeleton


@dataclass(frozen=True)
class ReplyEncoder:
    """Gives the ids that the policy would have sampled. `what` names the texts in an error."""

    codec: PolicyCodec
    limit: int  # tokens

    def __call__(self, prompt: Prompt, responses: Sequence[str], what: str) -> list[list[int]]:
        """The prompt's segment, and one for each response."""
        start = self.codec.prompt_ids(prompt)
        segments = [self.codec.reply_ids(prompt, text) for text in responses]
        self._require_fit(len(start) + max(map(len, segments)), what)
        return [start, *segments]

    def taught(self, problem: Problem, answer_apart: bool, what: str) -> Segments:
        """Its prefill is context. A system prompt's lines are cut off, for the tree to share."""
        start, reply = self(problem.prompt, [text := problem.worked], what)

        def tokens_before(place: int) -> int:
            """Found in the whole reply, since a template may write that otherwise than its start alone."""
            marked = self.codec.reply_ids(problem.prompt, text[:place] + _CUT + text[place:]) if place else []
            return len(list(takewhile(bool, map(eq, marked, reply[:-1]))))

        given = tokens_before(len(problem.prefill or ""))
        reasoned = max(given, tokens_before(forms.parse(text).answer_start) if answer_apart else 0)
        first, *lines = self.codec.lines(tuple(start))
        context = map(Context, [*lines, reply[:given]])
        return [first, *filter(None, [*context, reply[given:reasoned], reply[reasoned:]])]

    def turns(self, prompt: Prompt, messages: Sequence[Message], what: str) -> Sequence[Segments]:
        """An agent's run, in which only the assistant's messages are steps."""
        turns = []
        for place in (place for place, one in enumerate(messages) if is_step(one)):
            before = [*as_messages(prompt), *messages[:place]]
            turns.append((self.codec.prompt_ids(before), self.codec.turn_ids(before, messages[place])))
            self._require_fit(sum(map(len, turns[-1])), what)
        return self.codec.joined(turns)

    def _require_fit(self, length: int, what: str) -> None:
        if length > self.limit:
            raise InputError(
                f"{what} have {length} tokens; the model reads {self.limit} at most. Shorten or remove that "
                "row."
            )


class PolicyTuning(Training[C, S]):
    policy: TrainedPolicy

    def __init__(self, model: str | Path, config: C, sampling: SamplingConfig | None = None) -> None:
        super().__init__(model, config)
        self.sampling = sampling or SamplingConfig()

    def settings(self) -> dict[str, Any]:
        return self.sampling.fingerprint("chat_template_kwargs")

    def encoder(self) -> ReplyEncoder:
        skeleton = load_skeleton(self.model)
        codec = PolicyCodec.of(skeleton, load_tokenizer(self.model), self.sampling.chat_template_kwargs)
        return ReplyEncoder(codec, context_length(skeleton))

    def skeleton(self) -> nn.Module:
        return policy_skeleton(self.model, self.config)

    def save(self, folder: Path, check: Check, whole: Whole) -> None:
        self.policy.save(folder, whole)
