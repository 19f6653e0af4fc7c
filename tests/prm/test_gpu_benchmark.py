import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_the_gpu_benchmark_rehearses_with_only_torch_triton_and_transformers():
    pytest.importorskip("triton")
    absent = ["accelerate", "deepspeed", "flash_attn", "peft", "pydantic", "ray"]
    code = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({absent}))
sys.path[0], sys.argv = {str(SCRIPT.parent)!r}, ["gpu.py", "--rehearse"]
runpy.run_path({str(SCRIPT)!r}, run_name="__main__")
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("| ours |") == 7 and result.stdout.count("| triton |") == 2


def test_small_calls_on_a_pretend_gpu_take_few_operators_and_one_sync():
    """The bounds are half of what transformers' own layers take."""
    pytest.importorskip("triton")
    result = subprocess.run([sys.executable, SCRIPT.with_name("launches.py")], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {counts["syncs"] for calls in report.values() for counts in calls.values()} == {1}
    most = {"one more step": 612, "a decoded token": 964, "a decoded token, LoRA": 1552}
    assert all(28 * 10 < report["triton"][call]["operators"] <= most[call] for call in most), report
