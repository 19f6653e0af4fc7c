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
    assert result.stdout.count("| ours |") == 5
