"""A language model run over a prefix tree."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from prm.model.families import blocks_of, family_of
from prm.model.llama_layers import Taps, final_states
from prm.model.padded import padded_batches, padded_forward
from prm.model.pool import Pool
from prm.model.products import product
from prm.model.states import Logprobs, States
from prm.model.verification import probing
from prm_kernels import (
    Segments,
    SlotTable,
    StepLogprobs,
    TreePlan,
    pack,
    paged_attention,
    step_logprobs,
    tree_attention,
)
from prm_kernels.cores import share_cores
from prm_kernels.ops.layout import upload

log = logging.getLogger(__name__)

TREE_ATTENTION = "prm_tree"
# Larger states leave a CPU's cache, and their memory is mapped afresh for every operator.
CPU_PASS_TOKENS, CPU_PASS_VALUES = 512, 2**19

# One layer's attention: its number; query, key and value as [tokens, heads, dim]; `scale`, `window`, `sinks`.
Attend = Callable[..., Tensor]


class Backbone(nn.Module):
    """Takes the tree path where that is known to be exact, and a plain padded one elsewhere.

    It leaves the model set to whichever attention it used last: call `release` before using the model itself.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._ordinary, self.family = model.config._attn_implementation, family_of(model.config)
        self._warned = False
        self.uses_tree = self.fuses = True
        self.token_bytes = 0  # of keys and values, once the probe has seen them on the tree path
        self.on_layer: Callable[[], None] | None = None  # for `infer`, which passes the layers' hooks by
        self._taps: Taps = {}
        self.verify()

    def verify(self) -> None:
        """Choose the path. Call it again after a move to another device or precision."""
        with probing(self) as probe:
            unfused = probe.fused_logprobs()
            obstacle = unfused or probe.tree()
        if unfused and self.fuses:
            log.warning(
                "Using the model's own logits, not fused log-probabilities, which takes more memory: %s.",
                unfused,
            )
        if obstacle and self.uses_tree:
            log.warning("Using padded batches, not prefix trees, which is slower: %s.", obstacle)
        self.fuses, self.uses_tree = not unfused, not obstacle

    def forward(
        self, plan: TreePlan, logprobs: bool = False, temperature: float = 1.0
    ) -> tuple[States, Logprobs | None]:
        share_cores()
        if self.takes_tree(plan.longest):
            return self.over_tree(plan, logprobs, temperature)
        if self.uses_tree and not self._warned:
            self._warned = True
            log.warning(
                "Using padded batches for traces of over %d tokens, which is slower. The model's rotary "
                "embedding changes at that length.",
                self.family.rope_limit,
            )
        return self._padded(plan, logprobs, temperature, plan.longest > self.family.rope_limit)

    def takes_tree(self, longest: int) -> bool:
        """Whether a batch whose longest trace has so many tokens takes the tree path."""
        return self.uses_tree and longest <= self.family.rope_limit

    def batches(self, traces: Sequence[Segments], budget: int) -> Iterator[list[int]]:
        """Groups of at most `budget` tokens to compute, on the path that the longest trace takes."""
        if self.takes_tree(longest := max((sum(map(len, trace)) for trace in traces), default=0)):
            return pack(traces, budget)
        return padded_batches(traces, 1 if longest > self.family.rope_limit else budget)

    def costs(self, plan: TreePlan) -> list[int]:
        """The tokens computed for each trace. A shared segment is charged to the first that needs it."""
        costs: list[int] = []
        charged: set[int] = set()
        for path in plan.paths:
            costs.append(sum(len(plan.spans[node]) for node in path if node not in charged))
            if self.takes_tree(plan.longest):
                charged.update(path)
        return costs

    def infer(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        pool: Pool,
        table: SlotTable,
        rows: Tensor | None = None,
    ) -> Tensor:
        """The final states of the table's queries, or of some `rows` in rising order.

        Their keys and values go into `pool`, so a CPU can take them a part at a time.
        """
        most = max(CPU_PASS_TOKENS, CPU_PASS_VALUES // self.model.config.get_text_config().hidden_size)
        if input_ids.device.type != "cpu" or table.shared or len(input_ids) <= most:
            return self._infer(input_ids, position_ids, pool, table, rows)
        parts, count = [], -(-len(input_ids) // most)
        for start, stop in pairwise(len(input_ids) * number // count for number in range(count + 1)):
            own = None if rows is None else rows[(start <= rows) & (rows < stop)] - start
            parts.append(
                self._infer(
                    input_ids[start:stop], position_ids[start:stop], pool, table.part(start, stop), own
                )
            )
        return torch.cat(parts)

    def _infer(
        self, input_ids: Tensor, position_ids: Tensor, pool: Pool, table: SlotTable, rows: Tensor | None
    ) -> Tensor:
        slots = cache(partial(upload, table.own_slots()))

        def attend(layer: int, q: Tensor, kv: Tensor, **how: Any) -> Tensor:
            share_cores()
            if self.on_layer:
                self.on_layer()
            return paged_attention(q, pool.write(layer, slots(q.device), kv), table, **how)

        if self.family.llama_layers:
            model, windows = self.model.base_model, self.family.windows
            return final_states(model, input_ids, position_ids, attend, windows, rows, self._taps)
        hidden = self._run(
            input_ids, position_ids, lambda n, q, k, v, **how: attend(n, q, torch.stack([k, v], 1), **how)
        )
        return hidden if rows is None else hidden.index_select(0, rows)

    def _run(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        """The final, normalised states of a flat sequence, with `attend` as every layer's attention."""
        self._attend_with(TREE_ATTENTION)
        inputs = {"input_ids": input_ids[None], "position_ids": position_ids[None]}
        return self.model.base_model(**inputs, use_cache=False, attend=attend).last_hidden_state[0]

    @contextmanager
    def tapping(self, layers: Sequence[int]) -> Iterator[list[list[Tensor]]]:
        """For each layer, a list that fills with its states. They count from 1, and 0 is the last."""
        blocks = blocks_of(self.model) if layers else nn.ModuleList()

        def keep(kept: list[Tensor], _: object, __: object, output: Any) -> None:
            kept.append(
                (output[0] if isinstance(output, tuple) else output).flatten(0, 1).to(self.model.device)
            )

        with ExitStack() as stack:
            self._taps.update({layer or len(blocks): [] for layer in layers})
            stack.callback(self._taps.clear)
            for layer, kept in self._taps.items():
                stack.enter_context(blocks[layer - 1].register_forward_hook(partial(keep, kept)))
            yield list(self._taps.values())

    def row_by_row(self, plan: TreePlan) -> tuple[States, Logprobs | None]:
        """With log-probabilities, and one trace after another, so that nothing is shared or padded."""
        return self._padded(plan, True, 1.0, row_by_row=True)

    def logits(self, hidden: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Of the whole vocabulary, or of these tokens alone."""
        head = self.model.get_output_embeddings()
        if tokens is None:
            logits = product(head, hidden).float()
        else:
            logits = hidden.float() @ head.weight[tokens].float().T
            logits = logits if head.bias is None else logits + head.bias[tokens]
        scale, cap = self.family.logit_scale, self.family.softcap
        logits = logits if scale == 1 else logits * scale
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def logprobs(
        self, plan: TreePlan, hidden: Tensor, nodes: Sequence[int], temperature: float = 1.0
    ) -> StepLogprobs:
        """Of the tokens of these nodes, none of which may be a prompt or known."""
        tokens = plan.tokens(nodes)
        positions = plan.index([plan.predecessors[token] for token in tokens])
        offsets = plan.offsets(len(plan.spans[node]) for node in nodes)
        return self.fused_logprobs(
            hidden, positions, plan.input_ids[plan.index(tokens)], offsets, temperature
        )

    def fused_logprobs(
        self, hidden: Tensor, positions: Tensor, targets: Tensor, offsets: Tensor, temperature: float
    ) -> StepLogprobs:
        head = self.model.get_output_embeddings()
        weight = head.weight
        for adapter in getattr(head, "active_adapters", ()):  # the kernel does not run peft's layer
            weight = weight + head.get_delta_weight(adapter).to(weight.dtype)
        return step_logprobs(
            hidden,
            weight,
            positions,
            targets,
            offsets,
            bias=head.bias,
            scale=self.family.logit_scale,
            softcap=self.family.softcap,
            temperature=temperature,
            check_values=False,
        )

    def release(self) -> None:
        """Give the model its own attention back."""
        self._attend_with(self._ordinary)

    def over_tree(
        self, plan: TreePlan, logprobs: bool, temperature: float, calls: list[Any] | None = None
    ) -> tuple[States, Logprobs | None]:
        """`calls` fills with the number and the window of each layer that attends."""

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, **how: Any) -> Tensor:
            if calls is not None:
                calls.append((layer, how["window"]))
            share_cores()
            return tree_attention(q, k, v, plan, **how)

        hidden = self._run(plan.input_ids, plan.position_ids, attend)
        steps = plan.step_nodes()
        states = States(hidden, plan.index([plan.ends[node] for node in steps]), plan.step_lengths())
        if not logprobs:
            return states, None
        nodes = {node: number for number, node in enumerate(dict.fromkeys(steps))}
        distinct = self.logprobs(plan, hidden, list(nodes), temperature)
        place = {token: number for number, token in enumerate(plan.tokens(nodes))}
        return states, Logprobs(
            distinct.tokens.index_select(0, plan.index([place[token] for token in plan.tokens(steps)])),
            distinct.steps.index_select(0, plan.index([nodes[node] for node in steps])),
        )

    def _padded(
        self, plan: TreePlan, logprobs: bool, temperature: float, row_by_row: bool
    ) -> tuple[States, Logprobs | None]:
        self.release()
        fused = self.fused_logprobs if self.fuses else None
        return padded_forward(self.model, plan, logprobs, temperature, row_by_row, fused)

    def _attend_with(self, implementation: str) -> None:
        if self.model.config._attn_implementation != implementation:
            self.model.set_attn_implementation(implementation)


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        # Transformers builds no mask for this attention, so going on would be silently wrong.
        raise RuntimeError("This model is set to prefix-tree attention, but was called without a plan.")
    for name, given in (others | {"mask": attention_mask}).items():
        if given is not None and name != "position_ids" and (name == "softcap" or torch.is_tensor(given)):
            raise NotImplementedError(f"the model's attention takes a {name}")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return attend(module.layer_idx, query, key, value, scale=scaling, window=sliding_window, sinks=s_aux)[
        None
    ], None


AttentionInterface.register(TREE_ATTENTION, _attention)
