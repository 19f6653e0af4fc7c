"""`prm doctor`: what is installed, which paths each device takes, and whether the fast ones are right."""

import json
import math
import os
import platform
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prm.errors import PRMError
from prm_cli.extras import EXTRAS, version
from prm_recipes.report.labels import relabelled

if TYPE_CHECKING:
    import torch


def examine() -> dict[str, Any]:
    """Plain JSON values. `faults` is empty if all that is installed works."""
    names = ["stepwise-prm", *(name for names in EXTRAS.values() for name in names), "triton"]
    versions = {"system": platform.platform(), "python": platform.python_version()} | {
        name: version(name) for name in names
    }
    missing = {extra: [name for name in names if not versions[name]] for extra, names in EXTRAS.items()}
    devices, training, faults = list[dict[str, Any]](), list[dict[str, Any]](), []
    if versions["torch"]:
        try:
            with tempfile.TemporaryDirectory() as folder:
                devices, training = _run(Path(folder), missing, versions)
        except Exception as error:  # of a broken build or driver
            faults.append(f"torch does not work: {_cause(error)}")
    checks = [(f" on {device['device']}", check) for device in devices for check in device["checks"]]
    for where, check in [*checks, *(("", check) for check in training)]:
        faults += [f"{check['name']}{where}: {check['fault']}"] if check["fault"] else []
    return {
        "versions": versions,
        "missing": {extra: names for extra, names in missing.items() if names},
        "devices": devices,
        "training": training,
        "faults": faults,
    }


def show(findings: dict[str, Any], as_json: bool = False) -> None:
    """Print them, and then raise if there are faults."""
    if as_json:
        print(json.dumps(findings))
    else:
        facts = _facts(findings)  # plain lines, which a bug report takes whole
        print("\n".join(f"{name:{max(map(len, facts))}}  {value}" for name, value in facts.items()))
    if findings["faults"]:
        raise PRMError("; ".join(findings["faults"]))


def _facts(findings: dict[str, Any]) -> dict[str, str]:
    facts = {name: number for name, number in findings["versions"].items() if number}
    for extra, names in findings["missing"].items():
        optional = " (optional; it builds only with CUDA)" if extra == "flash" else ""
        facts[f"[{extra}]"] = f"lacks {', '.join(names)}: pip install 'stepwise-prm[{extra}]'{optional}"
    for device in findings["devices"]:
        facts[device["device"]] = (
            f"{device['name']}: {device['precision']}, {device['attention']} attention, "
            f"{device['kernels']} kernels"
        )
        facts |= {
            f"{device['device']} {relabelled(check['name'])}": _verdict(check) for check in device["checks"]
        }
    return facts | {check["name"]: _verdict(check) for check in findings["training"]}


def _verdict(check: dict[str, Any]) -> str:
    return str(check["fault"] or f"agrees with its reference (relative error {check['error']:.1e})")


def _run(
    folder: Path, missing: dict[str, list[str]], versions: dict[str, Any]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The devices with their checks, and the checks of training."""
    import torch

    versions |= {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    if missing["train"]:
        return _devices(None), []
    from prm_recipes.tiny import tiny_policy
    from prm_train.selfcheck import TOLERANCES, training_errors

    for part in tiny_policy(0, layers=2, width=256):
        part.save_pretrained(folder)
    devices, stages = _devices(folder), [0, 2, 3]
    ranks, precision = len(devices[1:]) or 1, devices[-1]["precision"]
    errors = cache(partial(training_errors, folder, ranks, precision, stages))
    where = f"{ranks} GPU{'s' * (ranks > 1)}" if devices[1:] else "the CPU"
    return devices, [
        _check(
            f"ZeRO-{stage} in {precision} on {where}",
            partial(lambda n: errors()[n], n),
            TOLERANCES[precision],
        )
        for n, stage in enumerate(stages)
    ]


def _devices(model: Path | None) -> list[dict[str, Any]]:
    import torch

    devices = [_device(torch.device("cpu"), f"{platform.machine()}, {os.cpu_count()} cores", ["fp32"], model)]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        with torch.cuda.device(index):
            card = torch.cuda.get_device_properties(index)
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            precisions = ["bf16", "fp16", "fp32"] if has_bf16 else ["fp32", "fp16"]
            name = f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB"
            devices.append(_device(torch.device("cuda", index), name, precisions, model))
    return devices


def _device(device: "torch.device", name: str, precisions: list[str], model: Path | None) -> dict[str, Any]:
    """The first precision is the one that `auto` takes."""
    import torch

    from prm_kernels import attention_path, selfcheck
    from prm_kernels.ops.dispatch import choose_backend

    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    checks = [
        _check(f"{part} in {precision}", measure, selfcheck.TOLERANCES[dtypes[precision]])
        for precision in precisions
        for part, measure in selfcheck.comparisons(device, dtypes[precision]).items()
    ]
    usual = precisions[0]
    if model:
        from prm_train.selfcheck import TOLERANCES, sampler_error

        checks.append(
            _check(
                f"sampler in {usual}", partial(sampler_error, model, str(device), usual), TOLERANCES[usual]
            )
        )
    return {
        "device": str(device),
        "name": name,
        "precision": usual,
        "attention": attention_path(device, dtypes[usual], selfcheck.HEAD_SIZE),
        "kernels": choose_backend("auto", device, "step_logprobs", dtypes[usual]),
        "checks": checks,
    }


def _check(name: str, measure: Callable[[], float], tolerance: float) -> dict[str, Any]:
    try:
        error = measure()
        fault = None if error <= tolerance else f"a relative error of {error:.1e}, above {tolerance:.0e}"
    except Exception as failure:  # of a compiler, a driver or a library; they share no base class
        error, fault = math.nan, _cause(failure)
    return {"name": name, "error": error if math.isfinite(error) else None, "fault": fault}


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
