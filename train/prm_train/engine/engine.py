"""The one DeepSpeed loop. Every objective takes its updates here."""

import logging
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import nn

from prm.errors import Diverged, InputError, PRMError
from prm.io.files import read_text
from prm.model.backbone import Backbone
from prm.model.loading import default_device
from prm.model.precision import DTYPES, PRECISIONS, weight_dtype
from prm.model.shards import Whole, is_sharded, whole
from prm.model.spreading import free_bytes
from prm_kernels import TreePlan
from prm_train.config import EngineConfig
from prm_train.data.batches import micro_batches
from prm_train.engine.deepspeed_json import deepspeed_json
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.memory import ACTIVATIONS_SHARE, activations
from prm_train.engine.onednn import fastest_products
from prm_train.engine.ranks import from_every_rank, highest, join_ranks
from prm_train.engine.sharding import on_first_rank_reading
from prm_train.objectives.base import E, Example, Objective, T

log = logging.getLogger(__name__)

C = TypeVar("C", bound=EngineConfig)
_PRECISION_FILE = "precision"


def training_dtype(config: EngineConfig, model: str | Path) -> torch.dtype:
    return weight_dtype(config.precision, default_device(), model)


def as_begun(config: C, folder: TrainingFolder) -> C:
    """A run that resumes keeps its precision, though `auto` may choose another on this machine."""
    if config.precision != "auto" or not (saved := folder.latest("update")):
        return config
    if (path := saved.path / _PRECISION_FILE).exists():
        return config.but(precision=read_text(path))
    return config.but(precision="fp32") if default_device().type == "cpu" else config  # an earlier release's


class Engine(Generic[E]):
    """Every rank makes the same calls with the same whole batches, and computes its share of them."""

    def __init__(self, objective: Objective[E], config: EngineConfig, updates: int) -> None:
        self._deepspeed = join_ranks()
        self.objective, self.config, self.updates = objective, config, updates
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.updates_done = 0
        backbones = [module for module in objective.modules() if isinstance(module, Backbone)]
        self._backbone = backbones[0]
        if (device := default_device()).type != "cpu":
            torch.cuda.reset_peak_memory_stats()
            objective.to(device)
            for backbone in backbones:
                backbone.verify()  # attention and the kernels take other paths here
        self._precision = (
            PRECISIONS[self._backbone.model.dtype] if config.precision == "auto" else config.precision
        )
        self._products = fastest_products(self._backbone.model)
        _disable_dropout(objective)
        self._checkpoints, self._token_bytes = False, activations(self._backbone.model).kept
        if any(map(is_sharded, objective.parameters())):  # DeepSpeed then casts none
            for weight in objective.parameters():
                weight.data = weight.data.to(DTYPES[self._precision])
        self._engine = self._start()
        self._engine.train()

    def update(self, batch: Sequence[E]) -> dict[str, float]:
        """One optimiser step, and its metrics."""
        start, totals, device = time.perf_counter(), self.objective.totals(batch), self._engine.device
        sums = {"computed_tokens": torch.zeros((), device=device)}
        for numbers, plan, busy in self._plans(batch):
            self._fit_memory(plan)
            with self._products():
                losses = self._engine(
                    partial(self.objective.losses, plan, [batch[i] for i in numbers], totals)
                )
                self._engine.backward(
                    losses["loss"] * busy * self.world
                )  # DeepSpeed averages; we want the sum
            for name, share in (losses | {"computed_tokens": sum(self._backbone.costs(plan))}).items():
                sums[name] = sums.get(name, 0) + torch.as_tensor(share, device=device).detach() * busy
        values = torch.stack(list(sums.values()))
        if self.world > 1:
            dist.all_reduce(values)
        row = dict(zip(sums, values.tolist(), strict=True)) | {"lr": self._engine.get_lr()[0]}
        self._require_finite("loss", row["loss"])
        self._engine.step()
        # In fp16 an overflow is how the loss scale is found, and DeepSpeed skips that step.
        if self._engine.was_step_applied() or not self._engine.fp16_enabled():
            norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else math.nan
            row["grad_norm"] = math.nan if norm < 0 else float(norm)  # ZeRO reports a NaN as -1
            self._require_finite("gradient's norm", row["grad_norm"])
        self.updates_done += 1
        tokens = sum(len(segment) for example in batch for trace in example.traces for segment in trace)
        computed = round(row.pop("computed_tokens"))
        return row | {
            "tokens": tokens,
            "computed_tokens": computed,
            "saved_tokens": tokens - computed,
            "tokens_per_second": round(tokens / (time.perf_counter() - start), 1),
            "memory_mb": _memory() // 2**20,
        }

    @torch.no_grad()
    def read(self, batch: Sequence[Example], reading: Callable[[TreePlan], list[T]]) -> list[T]:
        """What `reading` gives for each trace, on every rank. Nothing is learned."""
        mine: dict[int, T] = {}
        self._engine.eval()
        for numbers, plan, busy in self._plans(batch):
            with self._products():
                results = self._engine(partial(reading, plan))
            mine.update(zip(numbers, results, strict=True) if busy else ())
        self._engine.train()
        merged = {number: result for part in from_every_rank(mine) for number, result in part.items()}
        return [merged[number] for number in range(len(batch))]

    @torch.no_grad()
    def loss(self, batch: Sequence[E]) -> float:
        """Under the weights as they are now, on every rank. Nothing is learned."""
        totals, mine = self.objective.totals(batch), 0.0
        self._engine.eval()
        for numbers, plan, busy in self._plans(batch):
            losses = self._engine(partial(self.objective.losses, plan, [batch[i] for i in numbers], totals))
            mine += losses["loss"].item() * busy
        self._engine.train()
        return sum(from_every_rank(mine))

    def save_state(self, folder: Path) -> None:
        """Trained weights, optimiser and schedule; each rank writes its own part."""
        self._engine.save_checkpoint(str(folder), "ranks", save_latest=False, exclude_frozen_parameters=True)
        if self.rank == 0:
            (folder / _PRECISION_FILE).write_text(self._precision)

    def load_state(self, folder: Path) -> None:
        try:
            # DeepSpeed reads the path as a pattern, in which a name such as run[1] would not find itself.
            with tempfile.TemporaryDirectory() as plain:
                (link := Path(plain, "state")).symlink_to(folder.absolute())
                loaded, _ = self._engine.load_checkpoint(str(link), "ranks", load_module_strict=False)
            assert loaded, "its files are missing"
        except Exception as error:  # of zip, pickle or DeepSpeed
            raise PRMError(f"Cannot resume from {folder}: {error}. Remove it to start afresh.") from None
        self.updates_done = self._engine.global_steps

    def write(self, work: Callable[[Whole], None]) -> None:
        """Rank 0 does `work`, which is given the way to read weights. Every rank must call it."""
        self._drop_prefetched()
        on_first_rank_reading(list(filter(is_sharded, self.objective.parameters())), work)

    @torch.no_grad()
    def copy_weights(self, source: nn.Module, target: nn.Module) -> None:
        """Bring an unsharded copy of a module in training up to date."""
        copies = (
            theirs
            for theirs, ours in zip(target.parameters(), source.parameters(), strict=True)
            if ours.requires_grad
        )
        for ours, theirs in zip(self.trained_weights(source), copies, strict=True):
            theirs.copy_(ours)

    def trained_weights(self, module: nn.Module) -> Iterator[torch.Tensor]:
        """Each is whole until the next is taken. Every rank must take them all."""
        self._drop_prefetched()
        for weight in module.parameters():
            if weight.requires_grad:
                with whole([weight]):
                    yield weight

    def close(self) -> None:
        """DeepSpeed's hooks would otherwise keep the model and its optimiser alive for good."""
        self._engine.destroy()

    def _drop_prefetched(self) -> None:
        """After a pass without gradients, ZeRO-3 is still fetching weights for a backward one."""
        if self.config.zero == 3:
            self._engine.empty_partition_cache()

    def _plans(self, batch: Sequence[Example]) -> Iterator[tuple[list[int], TreePlan, bool]]:
        """This rank's micro-batches. Ranks must run the same modules equally often, so some only act busy."""
        lengths = [max(sum(map(len, trace)) for trace in example.traces) for example in batch]
        # A trace that needs the padded path must not take the others there.
        long = [length > self._backbone.family.rope_limit for length in lengths]
        for kind in dict.fromkeys(long):
            own = [number for number in range(len(batch)) if long[number] == kind]
            divide = partial(self._backbone.batches, [batch[i].segments for i in own])
            groups = micro_batches(divide, self.config.micro_batch_tokens, self.world)
            for first in range(0, len(groups), self.world):
                busy = first + self.rank < len(groups)
                numbers = (
                    [own[i] for i in groups[first + self.rank]]
                    if busy
                    else [min(own, key=lengths.__getitem__)]
                )
                yield (
                    numbers,
                    TreePlan([t for i in numbers for t in batch[i].traces], self._engine.device),
                    busy,
                )

    def _fit_memory(self, plan: TreePlan) -> None:
        """Turns gradient checkpointing on, for good. ZeRO-3's ranks must do that together."""
        model, wanted = self._backbone.model, self.config.gradient_checkpointing
        if self._checkpoints or not wanted or not any(weight.requires_grad for weight in model.parameters()):
            return
        if wanted == "auto":
            tokens = len(plan) if self._backbone.takes_tree(plan.longest) else plan.longest * len(plan.paths)
            tight = tokens * self._token_bytes > ACTIVATIONS_SHARE * self._free_bytes()
            if not (highest(tight)[0] if self.config.zero == 3 else tight):
                return
            log.warning("Gradient checkpointing is on, since the activations would take too much memory.")
        self._checkpoints = True
        model.activation_checkpointing_enable()

    def _free_bytes(self) -> float:
        if self._engine.device.type == "cuda":
            return free_bytes(self._engine.device)
        return psutil.virtual_memory().available / self.world

    def _start(self) -> Any:
        config = self.config
        settings = deepspeed_json(config, self._precision, self.updates)
        if default_device().type == "cpu":  # it has no streams
            settings["zero_optimization"].setdefault("overlap_comm", False)
        adam = partial(torch.optim.AdamW, lr=config.lr, weight_decay=config.weight_decay, fused=True)
        factor = partial(lr_factor, config, updates=self.updates)
        schedule = partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=factor)
        try:
            engine, *_ = self._deepspeed.initialize(
                model=self.objective,
                model_parameters=[p for p in self.objective.parameters() if p.requires_grad],
                optimizer=None if "optimizer" in settings else adam,
                lr_scheduler=None if "scheduler" in settings else schedule,
                config=settings,
            )
        except torch.OutOfMemoryError:
            raise
        except (ValueError, AssertionError, TypeError, AttributeError, RuntimeError) as error:
            raise InputError(f"DeepSpeed refuses {config.deepspeed or 'these settings'}: {error}") from None

        if config.zero == 0:
            engine.basic_optimizer.state.clear()  # in half precision it has counted a step without gradients
        return engine

    def _require_finite(self, name: str, value: float) -> None:
        if not math.isfinite(value):
            raise Diverged(
                f"The {name} is {value} at update {self.updates_done + 1}: training has diverged. "
                "Try a lower lr."
            )


def lr_factor(config: EngineConfig, done: int, updates: int) -> float:
    """A linear warm-up; then constant, a cosine down to a tenth, or a line down to zero."""
    warmup = round(config.warmup * updates)
    if done < warmup:
        return (done + 1) / warmup
    gone = (done - warmup) / max(1, updates - warmup)
    return {"constant": 1.0, "cosine": 0.55 + 0.45 * math.cos(math.pi * gone), "linear": 1 - gone}[
        config.schedule
    ]


def _disable_dropout(model: nn.Module) -> None:
    """With it, an update would depend on how a batch is divided, and a policy would not be what sampled."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if ("dropout" in name or name == "layerdrop") and isinstance(value, float):
                setattr(module, name, 0.0)


def _memory() -> int:
    """The peak on this rank's GPU, or else what its process holds."""
    return (
        torch.cuda.max_memory_allocated() if torch.cuda.is_available() else psutil.Process().memory_info().rss
    )
