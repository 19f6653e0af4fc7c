"""DeepSpeed's configuration: from our settings and the user's own file. Importing this needs no torch."""

import json
import logging
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from prm.errors import InputError, describe
from prm.io.files import read_text
from prm_train.config import EngineConfig, FitConfig

log = logging.getLogger(__name__)

C = TypeVar("C", bound=EngineConfig)
Json = dict[str, Any]

BUCKET_WEIGHTS = 2**24  # DeepSpeed's own buckets reserve 2 GB, whatever the model's size
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_SECTIONS = ("zero_optimization", "bf16", "fp16", "optimizer", "scheduler")
_IMPOSSIBLE = {
    "managed_gradient_accumulation": "the number of micro-batches follows the tokens",
    "activation_checkpointing": "transformers' layers do not read it; set gradient_checkpointing=true",
    **dict.fromkeys(
        ("tensor_parallel", "pipeline", "sequence_parallel_size", "elasticity"),
        "ranks here only share out the batch",
    ),
}


def settled(config: C, ranks: int) -> C:
    """The settings, with what the user's file says of them. Where both speak, they must agree."""
    if config.deepspeed:
        values, conflicts = _read(config.deepspeed), []
        stated = _stated(values, ranks if isinstance(config, FitConfig) else None)
        for ours, (theirs, value) in stated.items():
            if ours in config.model_fields_set and getattr(config, ours) not in (value, "auto"):
                conflicts.append(f"{ours} is {getattr(config, ours)}, but its {theirs} makes it {value}")
        if config.precision == "fp16" and _at(values, "fp16.enabled") is False:
            conflicts.append("precision is fp16, but its fp16.enabled is false")
        if config.offload == "all" and _at(values, "zero_optimization.offload_param.device") == "none":
            conflicts.append("offload is all, but its offload_param.device is none")
        if "scheduler" in values:
            given = {"warmup", "schedule"} & config.model_fields_set
            if "warmup_num_steps" not in values["scheduler"].get("params", {}):
                given -= {"warmup"}
            conflicts += [f"{key} is set, but it has its own scheduler" for key in sorted(given)]
        conflicts += [
            f"its {key} cannot apply: {why}" for key, why in _IMPOSSIBLE.items() if _on(values, key)
        ]
        if _at(values, "zero_optimization.overlap_comm") and stated.get("zero", ("", config.zero))[1] in (
            0,
            1,
        ):
            conflicts.append("its overlap_comm needs ZeRO stage 2 or 3 here")
        if conflicts:
            raise InputError(f"The settings conflict with {config.deepspeed}: {'; '.join(conflicts)}.")
        merged = config.model_dump(exclude_unset=True) | {ours: value for ours, (_, value) in stated.items()}
        try:
            config = type(config).model_validate(merged)
        except ValidationError as error:
            raise InputError(f"{config.deepspeed} gives a bad value: {describe(error)}") from None
        if unused := [
            key for key in _BATCH_KEYS if key in values and key != stated.get("batch_size", [""])[0]
        ]:
            log.warning(
                "The DeepSpeed file's %s is ignored. The setting micro_batch_tokens decides how a batch is "
                "divided.",
                " or ".join(unused),
            )
    if config.precision == "fp16" and not config.zero:
        # At stage 0, DeepSpeed divides the gradients by a loss scale that it never applied.
        config = config.model_copy(update={"zero": 1})
    if config.zero < (needed := {"none": 0, "optimizer": 1, "all": 3}[config.offload]):
        raise InputError(
            f"offload={config.offload} needs ZeRO stage {needed}, but zero is {config.zero}. Set "
            f"zero={needed}."
        )
    return config


def deepspeed_json(config: EngineConfig, precision: str, updates: int) -> Json:
    """For settled settings. Without an `optimizer` or a `scheduler` in it, the engine brings its own."""
    zero: Json = {}
    if config.zero:
        zero |= {"reduce_bucket_size": BUCKET_WEIGHTS, "allgather_bucket_size": BUCKET_WEIGHTS}
    if config.zero == 3:
        zero["stage3_param_persistence_threshold"] = 0
    if config.offload != "none":
        zero["offload_optimizer"] = {"device": "cpu"}
    if config.offload == "all":
        zero["offload_param"] = {"device": "cpu"}
    values: Json = {
        "zero_optimization": zero,
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16"},
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
    }
    if precision == "bf16" and config.zero >= 2:
        values["data_types"] = {"grad_accum_dtype": "fp32"}
    theirs = _read(config.deepspeed) if config.deepspeed else {}
    if "optimizer" in theirs:
        values["optimizer"] = {"params": {"lr": config.lr, "weight_decay": config.weight_decay}}
        if theirs["optimizer"]["type"].lower() in ("adam", "adamw"):
            theirs["optimizer"]["params"] = _for_torch_adam(theirs["optimizer"].get("params", {}))
    if (kind := theirs.get("scheduler", {}).get("type", "")).startswith("Warmup"):
        lengths = {"warmup_num_steps": max(1, round(config.warmup * updates))}
        lengths |= {} if kind == "WarmupLR" else {"total_num_steps": updates}
        values["scheduler"] = {"params": lengths | ({} if "Cosine" in kind else {"warmup_max_lr": config.lr})}
    values = _merged(values, {key: value for key, value in theirs.items() if key not in _BATCH_KEYS})
    return _merged(values, {"zero_optimization": {"stage": config.zero}}) | {
        "train_micro_batch_size_per_gpu": 1,
        # Each step() ends one accumulation, however many micro-batches it had.
        "managed_gradient_accumulation": False,
        "gradient_clipping": config.clip_norm or 1e30,  # the norm is measured only on the way to clipping
    }


def _for_torch_adam(params: Json) -> Json:
    """DeepSpeed's own Adam is compiled at first use, with nvcc, so it runs only where a file needs it."""
    if not params.get("torch_adam", params.get("bias_correction", True)):
        return params
    usual = {key: value for key, value in params.items() if key not in ("bias_correction", "set_grad_none")}
    return {"torch_adam": True, "fused": not params.get("foreach")} | usual


def _stated(values: Json, ranks: int | None) -> dict[str, tuple[str, Any]]:
    """Our settings that the file decides: for each, its own key and the value."""
    stated: dict[str, tuple[str, Any]] = {}
    for ours, theirs in {
        "zero": "zero_optimization.stage",
        "clip_norm": "gradient_clipping",
        "lr": "optimizer.params.lr",
        "weight_decay": "optimizer.params.weight_decay",
    }.items():
        if (value := _at(values, theirs)) is not None:
            stated[ours] = theirs, value
    if (peak := _at(values, "scheduler.params.warmup_max_lr")) is not None:
        stated["lr"] = "scheduler.params.warmup_max_lr", peak
    half = {name: _at(values, f"{name}.enabled") for name in ("bf16", "fp16")}
    if enabled := [name for name in half if half[name]]:
        stated["precision"] = f"{enabled[0]}.enabled", enabled[0]
    elif half["bf16"] is False:
        stated["precision"] = "bf16.enabled", "fp32"
    for part, level in (("offload_optimizer", "optimizer"), ("offload_param", "all")):
        key = f"zero_optimization.{part}.device"
        if (device := _at(values, key)) not in (None, "none"):
            stated["offload"] = key, level
        elif device and level == "optimizer":
            stated["offload"] = key, "none"
    total, micro, accumulated = (values.get(key) for key in _BATCH_KEYS)
    if ranks and total is not None:
        stated["batch_size"] = _BATCH_KEYS[0], total
    elif ranks and isinstance(micro, int) and isinstance(accumulated, int):
        stated["batch_size"] = f"{_BATCH_KEYS[1]} x {_BATCH_KEYS[2]} x ranks", micro * accumulated * ranks
    return stated


def _read(path: str) -> Json:
    """`auto` leaves a value to us, as it does with transformers' trainer."""
    try:
        values = json.loads(read_text(Path(path)), object_pairs_hook=_without_auto)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold a JSON object.")
    if "bfloat16" in values:
        values["bf16"] = values.pop("bfloat16")
    known = [*_SECTIONS, *_BATCH_KEYS, "gradient_clipping"]
    for key, value in values.items():
        if key in _SECTIONS and not (isinstance(value, dict) and isinstance(value.get("params", {}), dict)):
            raise InputError(f"In {path}, {key} and its params must be JSON objects.")
        if key in ("optimizer", "scheduler") and not isinstance(value.get("type"), str):
            raise InputError(f"In {path}, {key} has no type.")
        if key not in known and (meant := get_close_matches(key, known, 1, 0.85)):
            raise InputError(f"DeepSpeed would ignore {key!r} in {path}. Did you mean {meant[0]}?")
    return values


def _without_auto(items: list[tuple[str, Any]]) -> Json:
    if len(dict(items)) < len(items):
        raise ValueError("a key is there twice")
    return {key: value for key, value in items if value != "auto"}


def _on(values: Json, key: str) -> bool:
    value = values.get(key)
    return any(value.values()) if isinstance(value, dict) else value is True or value not in (None, 0, 1)


def _at(values: Any, path: str) -> Any:
    for key in path.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def _merged(base: Json, over: Json) -> Json:
    both = [key for key in over if isinstance(over[key], dict) and isinstance(base.get(key), dict)]
    return base | over | {key: _merged(base[key], over[key]) for key in both}
