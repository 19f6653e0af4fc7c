"""A language model run over a prefix tree."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, PreTrainedModel

from prm_kernels import TreePlan, step_logprobs, tree_attention

log = logging.getLogger(__name__)

TREE_ATTENTION = "prm_tree"
# Tested against the plain forward pass. Others can be wrong without raising, as ALiBi models are.
TREE_MODEL_TYPES = {"llama", "mistral", "qwen2", "qwen3"}


@dataclass(frozen=True)
class Logprobs:
    """Of the steps' tokens, trace after trace; prompts are left out."""

    tokens: Tensor
    steps: Tensor


class Backbone(nn.Module):
    """Takes the tree path where that is known to be exact, and a plain padded one elsewhere.

    It owns the model's attention setting: sample from another copy of the model.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._ordinary = model.config._attn_implementation
        self._window = getattr(model.config, "sliding_window", None)
        self._warned = False
        obstacle = self._obstacle()
        self.uses_tree = obstacle is None
        if obstacle:
            log.warning("Using padded batches, not prefix trees: %s.", obstacle)

    def forward(
        self, plan: TreePlan, logprobs: bool = False, temperature: float = 1.0
    ) -> tuple[Tensor, Logprobs | None]:
        """The final, normalised state of each flat token, and log-probabilities if asked for."""
        if self.shares(plan):
            return self._tree(plan, logprobs, temperature)
        if self.uses_tree and not self._warned:
            self._warned = True
            log.warning("Using padded batches for traces longer than the sliding window of %d.", self._window)
        return self._padded(plan, logprobs, temperature)

    def shares(self, plan: TreePlan) -> bool:
        """Whether this batch takes the tree path."""
        return self.uses_tree and (self._window is None or plan.longest <= self._window)

    def _tree(self, plan: TreePlan, logprobs: bool, temperature: float) -> tuple[Tensor, Logprobs | None]:
        self._attend_with(TREE_ATTENTION)
        hidden = self.model.base_model(
            input_ids=plan.input_ids[None], position_ids=plan.position_ids[None], use_cache=False, plan=plan
        ).last_hidden_state[0]
        if not logprobs:
            return hidden, None
        steps = plan.step_nodes()
        nodes = {node: number for number, node in enumerate(dict.fromkeys(steps))}
        tokens = plan.tokens(nodes)
        head = self.model.get_output_embeddings()
        distinct = step_logprobs(
            hidden,
            head.weight,
            plan.index([plan.predecessors[token] for token in tokens]),
            plan.input_ids[plan.index(tokens)],
            plan.offsets(len(plan.spans[node]) for node in nodes),
            bias=head.bias,
            temperature=temperature,
        )
        place = {token: number for number, token in enumerate(tokens)}
        return hidden, Logprobs(
            distinct.tokens.index_select(0, plan.index([place[token] for token in plan.tokens(steps)])),
            distinct.steps.index_select(0, plan.index([nodes[node] for node in steps])),
        )

    def _padded(self, plan: TreePlan, logprobs: bool, temperature: float) -> tuple[Tensor, Logprobs | None]:
        self._attend_with(self._ordinary)
        rows = [plan.index(plan.tokens(path)) for path in plan.paths]
        flat = pad_sequence(rows, batch_first=True, padding_value=-1)
        real, ids = flat >= 0, plan.input_ids[flat]
        output = self.model(
            input_ids=ids,
            attention_mask=real.long(),
            use_cache=False,
            output_hidden_states=True,
            logits_to_keep=0 if logprobs else 1,
        )
        # A shared token was computed once for each trace; any copy will do.
        cells = torch.arange(flat.numel(), device=plan.device).view_as(flat)[real]
        first = cells.new_zeros(len(plan)).scatter_reduce(0, flat[real], cells, "amin", include_self=False)
        hidden = output.hidden_states[-1].flatten(0, 1)[first]
        if not logprobs:
            return hidden, None
        prompts = plan.index([len(plan.spans[path[0]]) for path in plan.paths])
        wanted = (real & (torch.arange(flat.shape[1], device=plan.device) >= prompts[:, None]))[:, 1:]
        distribution = (output.logits[:, :-1][wanted].float() / temperature).log_softmax(-1)
        tokens = distribution.gather(1, ids[:, 1:][wanted][:, None])[:, 0]
        lengths = plan.index([len(plan.spans[node]) for node in plan.step_nodes()])
        steps = tokens.new_zeros(len(lengths)).index_add(0, torch.repeat_interleave(lengths), tokens)
        return hidden, Logprobs(tokens, steps)

    def _attend_with(self, implementation: str) -> None:
        if self.model.config._attn_implementation != implementation:
            self.model.set_attn_implementation(implementation)

    def _obstacle(self) -> str | None:
        config = self.model.config
        if config.model_type not in TREE_MODEL_TYPES:
            return f"the model type {config.model_type!r} has not been tested with them"
        if (config.rope_parameters or {}).get("rope_type") in ("dynamic", "longrope"):
            return "the model's rotary embedding depends on the sequence's length"
        return None if self._passes_probe() else "they did not reproduce the model's own output"

    @torch.no_grad()
    def _passes_probe(self) -> bool:
        plan = TreePlan([[(1, 2), (3,), (4,)], [(1, 2), (5, 3)], [(2,), (4,)]], self.model.device)
        training = self.model.training
        self.model.eval()
        (hidden, ours), (expected, theirs) = self._tree(plan, True, 1.0), self._padded(plan, True, 1.0)
        self.model.train(training)
        assert ours and theirs
        tolerance = 1e-3 if hidden.dtype == torch.float32 else 5e-2
        pairs = ((hidden, expected), (ours.tokens, theirs.tokens))
        return all((a - b).norm() <= tolerance * b.norm() for a, b in pairs)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    plan: TreePlan | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    if plan is None:
        # Transformers builds no mask for this attention, so going on would be silently wrong.
        raise RuntimeError("This model is set to prefix-tree attention, but was called without a plan.")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return tree_attention(query, key, value, plan, scaling, dropout)[None], None


AttentionInterface.register(TREE_ATTENTION, _attention)
