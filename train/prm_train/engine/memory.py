"""What training holds in memory, reckoned from a model's shapes. `benchmarks/large_models.py` counts it."""

from typing import Any, NamedTuple, Self

from torch import nn
from transformers import PreTrainedModel

from prm.model.cache import GPU_SHARE
from prm.model.families import ATTENTION, blocks_of
from prm_train.config import EngineConfig
from prm_train.engine.deepspeed_json import BUCKET_WEIGHTS

# Of the free memory. With more, `gradient_checkpointing=auto` turns on.
ACTIVATIONS_SHARE = 0.5
_GATHERED_WEIGHTS = 10**9  # the most that ZeRO-3 keeps whole, by default


class Activations(NamedTuple):
    """Bytes for each token of a micro-batch, at the peak."""

    kept: int
    checkpointed: int


def activations(model: Any, width: int | None = None) -> Activations:
    """`width` is the bytes of a weight, by default the model's own."""
    config, width = model.config.get_text_config(), width or model.dtype.itemsize

    def setting(*names: str) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), 0)

    hidden, layers, heads = config.hidden_size, config.num_hidden_layers, setting("num_attention_heads") or 1
    queries = heads * (setting("head_dim") or hidden // heads)
    keys = queries * (setting("num_key_value_heads") or heads) // heads
    experts = setting("num_experts_per_tok")
    inner = (experts and setting("moe_intermediate_size")) or setting("intermediate_size") or 4 * hidden
    inner = inner * (experts or 1) + setting("shared_expert_intermediate_size")
    block = next(iter(blocks_of(model)), model)
    # A norm keeps its input in fp32, and its output too if its gain trains.
    norms = sum(
        (4 + width * any(gain.requires_grad for gain in module.parameters()))
        * ((queries + keys) // 2 if name.endswith(("q_norm", "k_norm")) else hidden)
        for name, module in block.named_modules()
        if "Norm" in type(module).__name__
    )
    layer = norms + width * (2 * hidden + 3 * queries + 2 * keys + 4 * inner + 2 * experts * hidden)
    # Transformers' own gated delta rule keeps some twenty copies of its values, in fp32.
    linear = 80 * setting("linear_num_value_heads") * setting("linear_value_head_dim")
    recurrent = sum(kind not in ATTENTION for kind in getattr(config, "layer_types", None) or ())
    more = (linear or layer) * bool(recurrent)
    backward = width * 2 * inner + 8 * hidden
    if not any(weight.requires_grad for weight in model.parameters()):
        return Activations(*[width * 3 * inner + 8 * hidden] * 2)
    return Activations(
        layers * layer + recurrent * more + backward, layers * width * hidden + layer + more + backward
    )


class Sizes(NamedTuple):
    """Of a training. The first three count weights."""

    total: int
    trained: int
    largest: int  # of one layer
    width: int  # bytes of a weight
    each_token: Activations
    references: int = 0  # frozen copies
    samplers: int = 0  # copies that no stage shares out
    learners: int = 1  # copies that train, one after another

    @classmethod
    def of(cls, model: nn.Module, width: int, **copies: int) -> Self:
        """`model` needs shapes and `requires_grad`, but no values."""
        counts = [(weight.numel(), weight.requires_grad) for weight in model.parameters()]
        language_model = next(part for part in model.modules() if isinstance(part, PreTrainedModel))
        total, trained = sum(n for n, _ in counts), sum(n for n, trains in counts if trains)
        return cls(total, trained, max(counts)[0], width, activations(language_model, width), **copies)


class Estimate(NamedTuple):
    """Bytes on each rank's device, where they are at their peak together."""

    weights: float
    optimizer: float  # with the gradients, and the weights in fp32
    activations: float
    cache: float  # of a sampler
    checkpoints: bool
    retraining: float = 0  # what self-play's PRM takes beyond the activations

    @property
    def peak(self) -> float:
        return sum(self[:4]) + self.retraining


def estimate(sizes: Sizes, config: EngineConfig, ranks: int, tokens: int, capacity: float) -> Estimate:
    """For micro-batches of so many `tokens`, on a device of `capacity` bytes."""
    width, trained, stage = sizes.width, sizes.trained, config.zero
    own = trained / ranks if stage else trained
    weights: float = width * sizes.total * (sizes.learners + sizes.references)
    # Adam's two moments, and a copy of the weights unless the model's own serve.
    states = own * (8 if width == 4 and stage in (0, 3) else 12)
    gradients = 4 * own if stage >= 2 else width * trained
    # A step widens or joins the gradients. A pass holds some weights and gradients whole.
    stepping, passing = own * (4, width, width, 4)[stage], float(width * min(trained, sizes.largest))
    if stage:
        gradients += width * min(trained, BUCKET_WEIGHTS)
    if stage == 3:
        passing += min(weights, width * _GATHERED_WEIGHTS)
        weights = 0 if config.offload == "all" else weights / ranks
    if config.offload != "none":
        states, stepping, gradients = 0, 0, gradients - 4 * own * (stage >= 2)
    states, gradients = states * sizes.learners, gradients * sizes.learners
    weights += width * sizes.total * sizes.samplers
    free = max(0, capacity - weights - states - gradients)
    tight = tokens * sizes.each_token.kept > ACTIVATIONS_SHARE * free
    checkpoints = tight if config.gradient_checkpointing == "auto" else bool(config.gradient_checkpointing)
    passing += tokens * sizes.each_token[checkpoints]
    return Estimate(
        weights, states + gradients + max(0, stepping - passing), passing, GPU_SHARE * free * sizes.samplers,
        checkpoints,
    )  # fmt: skip
