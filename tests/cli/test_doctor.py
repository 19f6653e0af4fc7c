import json
import math
import os
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from prm import PRMError
from prm_cli import doctor
from prm_kernels import selfcheck


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_this_machine_is_healthy(capsys):
    findings = doctor.examine()
    doctor.show(findings, as_json=True)
    assert json.loads(capsys.readouterr().out) == findings
    assert findings["versions"]["torch"] == metadata.version("torch") and "model" not in findings["missing"]
    cpu, *gpus = findings["devices"]
    assert (cpu["attention"], cpu["kernels"]) == ("sdpa", "torch")
    assert [check["name"] for check in cpu["checks"]] == ["sdpa in fp32", "sampler in fp32"]
    assert [check["name"][:6] for check in findings["training"]] == ["ZeRO-0", "ZeRO-2", "ZeRO-3"]
    assert len(gpus) == torch.cuda.device_count() and all(gpu["checks"] for gpu in gpus)


def test_a_wrong_sampler_and_a_wrong_update_are_found(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("a GPU's ranks are other processes")
    from prm.policies import decoding
    from prm_train.engine import engine

    advance = decoding.PagedDecoder.advance
    monkeypatch.setattr(
        decoding.PagedDecoder, "advance", lambda own, kept, _: advance(own, kept, [3] * len(kept))
    )
    monkeypatch.setattr(engine, "lr_factor", lambda *_, **__: 0.2)
    found = [fault.split()[0] for fault in doctor.examine()["faults"]]
    assert found == ["sampler", "ZeRO-0", "ZeRO-2", "ZeRO-3"]


def test_the_bare_install_is_told_what_to_add():
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "ray", "numpy"]))
from prm_cli import doctor
doctor.version = {"stepwise-prm": "1"}.get
doctor.show(doctor.examine())
"""
    printed = python(code, COLUMNS="200")
    assert all(f"pip install 'stepwise-prm[{extra}]'" in printed for extra in doctor.EXTRAS)


def test_a_torch_that_does_not_import_is_a_problem(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(PRMError, match="torch does not work: ModuleNotFoundError"):
        doctor.show(doctor.examine())


@pytest.mark.parametrize(
    ("measure", "cause"),
    [(lambda: 0.5, "error of 5.0e-01"), (lambda: math.nan, "error of nan"), (lambda: 1 / 0, "ZeroDivision")],
)
def test_a_mismatch_is_printed_and_then_raised(measure, cause, monkeypatch, capsys):
    monkeypatch.setattr(selfcheck, "comparisons", lambda *_: {"good": lambda: 1e-6, "bad": measure})
    monkeypatch.setattr(doctor, "version", {"torch": "2"}.get)  # so that nothing trains
    findings = doctor.examine()
    json.dumps(findings, allow_nan=False)
    with pytest.raises(PRMError, match=f"^bad in fp32 on cpu: .*{cause}"):
        doctor.show(findings)
    printed = capsys.readouterr().out
    assert "agrees" in printed and cause in printed


def test_the_comparisons_pass_the_kernels_and_catch_a_wrong_gradient():
    pytest.importorskip("triton")
    code = """
import torch
from prm_kernels import selfcheck
from prm_kernels.ops import logprobs_triton
selfcheck.triton_suits = lambda _: True
found = selfcheck.comparisons(torch.device("cpu"), torch.float32)
print(found["step_scores"](), found["step_logprobs"]())
logprobs_triton.backward = lambda *_: None
print(found["step_logprobs"]())
"""
    errors = map(float, python(code, TRITON_INTERPRET="1").split())
    assert [error <= selfcheck.TOLERANCES[torch.float32] for error in errors] == [True, True, False]
