"""`prm doctor`: what is installed, which paths each device takes, and whether the fast ones are right."""

import json
import math
import os
import platform
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from prm.errors import PRMError
from prm_cli.extras import EXTRAS, version

if TYPE_CHECKING:
    import torch


def examine() -> dict[str, Any]:
    """Plain JSON values. `faults` is empty if all that is installed works."""
    names = ["stepwise-prm", *(name for names in EXTRAS.values() for name in names), "triton"]
    versions = {"python": platform.python_version()} | {name: version(name) for name in names}
    missing = {extra: [name for name in names if not versions[name]] for extra, names in EXTRAS.items()}
    devices, faults = [], []
    if versions["torch"]:
        try:
            devices = _devices()
        except Exception as error:  # of a broken build or driver
            faults.append(f"torch does not work: {_cause(error)}")
    for device in devices:
        faults += [
            f"{check['name']} on {device['device']}: {check['fault']}"
            for check in device["checks"]
            if check["fault"]
        ]
    return {
        "versions": versions,
        "missing": {extra: names for extra, names in missing.items() if names},
        "devices": devices,
        "faults": faults,
    }


def show(findings: dict[str, Any], as_json: bool = False) -> None:
    """Print them, and then raise if there are faults."""
    if as_json:
        print(json.dumps(findings))
    else:
        grid = Table.grid(padding=(0, 2))
        for name, value in _facts(findings).items():
            grid.add_row(Text(name), Text(value))  # as Text, so that brackets are not read as markup
        Console().print(grid)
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
        for check in device["checks"]:
            verdict = check["fault"] or f"agrees, with a relative error of {check['error']:.1e}"
            facts[f"{device['device']} {check['name']}"] = verdict
    return facts


def _devices() -> list[dict[str, Any]]:
    import torch

    devices = [_device(torch.device("cpu"), f"{platform.machine()}, {os.cpu_count()} cores", ["fp32"])]
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        with torch.cuda.device(index):
            card = torch.cuda.get_device_properties(index)
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            precisions = ["bf16", "fp16", "fp32"] if has_bf16 else ["fp32", "fp16"]
            name = f"{card.name}, {card.total_memory / 2**30:.0f} GiB"
            devices.append(_device(torch.device("cuda", index), name, precisions))
    return devices


def _device(device: "torch.device", name: str, precisions: list[str]) -> dict[str, Any]:
    """The first precision is the one that `auto` takes."""
    import torch

    from prm_kernels import attention_path, selfcheck
    from prm_kernels.ops.dispatch import choose_backend

    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    return {
        "device": str(device),
        "name": name,
        "precision": precisions[0],
        "attention": attention_path(device, dtypes[precisions[0]], selfcheck.HEAD_SIZE),
        "kernels": choose_backend("auto", device),
        "checks": [
            _check(f"{part} in {precision}", measure, selfcheck.TOLERANCES[dtypes[precision]])
            for precision in precisions
            for part, measure in selfcheck.comparisons(device, dtypes[precision]).items()
        ],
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
