"""The one DeepSpeed loop. Every objective takes its updates here."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic

import torch
import torch.distributed as dist
from torch import nn

from prm.errors import PRMError
from prm.model.backbone import Backbone
from prm_kernels import TreePlan
from prm_train.config import EngineConfig
from prm_train.objectives.base import E, Objective
from prm_train.ranks import join_ranks


class Engine(Generic[E]):
    def __init__(self, objective: Objective[E], config: EngineConfig, updates: int) -> None:
        self._deepspeed = join_ranks()
        self.objective = objective
        self.config = config
        self._backbone = next(module for module in objective.modules() if isinstance(module, Backbone))
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.updates_done = 0
        optimizer = torch.optim.AdamW(
            [parameter for parameter in objective.parameters() if parameter.requires_grad],
            lr=config.lr,
            weight_decay=config.weight_decay,
            fused=True,
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: lr_factor(config, done, updates))
        self._engine, *_ = self._deepspeed.initialize(
            model=objective, optimizer=optimizer, lr_scheduler=schedule, config=_deepspeed_config(config)
        )
        self._engine.train()

    def update(self, batch: Sequence[E]) -> dict[str, float]:
        """One optimiser step. Every rank passes the same whole batch, and computes its share of it."""
        totals = self.objective.totals(batch)
        lengths = [sum(map(len, example.segments)) for example in batch]
        budget = min(self.config.micro_batch_tokens, math.ceil(sum(lengths) / self.world))
        groups = list(self._backbone.batches([example.segments for example in batch], budget))
        sums = torch.zeros(2, device=self._engine.device)
        for first in range(0, len(groups), self.world):
            # Ranks must run the same modules equally often, so one with nothing to do runs at weight zero.
            busy = first + self.rank < len(groups)
            examples = [batch[i] for i in groups[first + self.rank]] if busy else batch[:1]
            plan = TreePlan([example.segments for example in examples], self._engine.device)
            plan.longest = max(lengths)  # it decides between tree and padding, and ranks must agree
            loss = self._engine(plan, examples, totals) * busy
            self._engine.backward(loss * self.world)  # DeepSpeed averages over ranks; we want the sum
            sums[0] += loss.detach()
            sums[1] += sum(self._backbone.costs(plan)) * busy
        if self.world > 1:
            dist.all_reduce(sums)
        total_loss, computed = sums.tolist()
        if not math.isfinite(total_loss):
            raise PRMError(f"The loss is {total_loss} at update {self.updates_done + 1}. Try a lower lr.")
        lr = self._engine.get_lr()[0]
        self._engine.step()
        self.updates_done += 1
        return {"loss": total_loss, "lr": lr, "tokens": sum(lengths), "computed_tokens": int(computed)}

    @contextmanager
    def whole_weights(self) -> Iterator[None]:
        """Within the block, weights that ZeRO-3 has sharded can be read. Every rank must enter it."""
        parameters = list(self.objective.parameters())
        with self._deepspeed.zero.GatheredParameters(parameters, enabled=self.config.zero == 3):
            yield

    @torch.no_grad()
    def copy_weights(self, source: nn.Module, target: nn.Module) -> None:
        """Bring an unsharded copy of a module in training up to date."""
        with self.whole_weights():
            for theirs, ours in zip(target.parameters(), source.parameters(), strict=True):
                if ours.requires_grad:
                    theirs.copy_(ours)

    def close(self) -> None:
        """DeepSpeed's hooks would otherwise keep the model and its optimiser alive for good."""
        self._engine.destroy()


def lr_factor(config: EngineConfig, done: int, updates: int) -> float:
    """A linear warm-up, then constant or a cosine down to a tenth."""
    warmup = round(config.warmup * updates)
    if done < warmup:
        return (done + 1) / warmup
    if config.schedule == "constant":
        return 1.0
    return 0.55 + 0.45 * math.cos(math.pi * (done - warmup) / max(1, updates - warmup))


def _deepspeed_config(config: EngineConfig) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": config.zero}
    if config.zero:
        # The default buckets reserve 2 GB whatever the model's size.
        zero |= {"reduce_bucket_size": 2**24, "allgather_bucket_size": 2**24}
    if config.zero == 3:
        zero |= {"stage3_param_persistence_threshold": 0, "overlap_comm": False}
    return {
        "train_micro_batch_size_per_gpu": 1,
        # The number of micro-batches follows the tokens, so each step() ends one accumulation.
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip_norm,
        "zero_optimization": zero,
    }
