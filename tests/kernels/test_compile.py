"""Every kernel compiles for real GPUs and fits them. No GPU is needed.

Run as a script, this file calls every op on CPU tensors with each launch turned into `triton.compile` for a
`GPUTarget`, so what is compiled has exactly the types, constants and options that a real call gives it.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("triton") is None, reason="Triton is not installed (it has no macOS build)"
)

# An A100, an H100, an RTX 5090 and an MI300: Triton's target, and the shared memory that one block may use.
GPUS = {
    "sm_80": (("cuda", 80, 32), 163 * 1024),
    "sm_90": (("cuda", 90, 32), 227 * 1024),
    "sm_120": (("cuda", 120, 32), 99 * 1024),
    "gfx942": (("hip", "gfx942", 64), 64 * 1024),
}
SPILLED_BYTES = 256  # a thread; blocks that are too large for the registers spill far more
KERNELS = {
    "score_kernel",
    "score_grad_kernel",
    "partial_lse_kernel",
    "step_sum_kernel",
    "logit_grad_kernel",
    "add_product_kernel",
    "paged_kernel",
}
# name: dtype, hidden size, vocabulary, aggregate, whether the optional arguments are given
MODELS = {
    "bf16": (torch.bfloat16, 8192, 4099, "min", True),
    "fp16": (torch.float16, 64, 151_936, "mean", False),
    "fp32": (torch.float32, 577, 30, "product", False),
}


@pytest.fixture(scope="module", params=GPUS)
def report(request):
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # which only a debugger reads
    command = [sys.executable, __file__, request.param]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return request.param, json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("model", MODELS)
def test_every_kernel_compiles_and_fits(report, model):
    gpu, models = report
    assert {kernel["name"] for kernel in models[model]["kernels"]} == KERNELS
    for kernel in models[model]["kernels"]:
        assert kernel["shared"] <= GPUS[gpu][1], kernel
        assert kernel["spilled"] <= SPILLED_BYTES, kernel


def test_only_half_precision_takes_rounded_matrix_products(report):
    _, models = report
    assert not any(kernel["tensor_cores"] for kernel in models["fp32"]["kernels"])
    fast = {kernel["name"] for kernel in models["bf16"]["kernels"] if kernel["tensor_cores"]}
    assert fast == {"partial_lse_kernel", "logit_grad_kernel", "add_product_kernel", "paged_kernel"}


@pytest.mark.parametrize("model", MODELS)
def test_a_new_batch_compiles_nothing(report, model):
    assert report[1][model]["recompiled"] == []


def call_every_op(count, dtype, width, vocab, aggregate, options):
    from prm_kernels import SlotTable, paged_attention, step_logprobs, step_scores

    def leaf(*shape):
        return torch.empty(shape, dtype=dtype, requires_grad=True)

    hidden = leaf(count, width)
    index = torch.zeros(2 * count, dtype=torch.int64)[count:]  # aligned only for an even count
    offsets = torch.arange(count + 1)
    extra = (
        {"norm_weight": leaf(width), "shift": leaf(count), "targets": torch.ones(count)} if options else {}
    )
    scores = step_scores(hidden, index, offsets, leaf(width), leaf(1), aggregate=aggregate, **extra)
    scores.rewards.sum().backward()
    extra = {"bias": leaf(vocab), "softcap": 30.0} if options else {}
    step_logprobs(hidden, leaf(vocab, width), index, index, offsets, **extra).steps.sum().backward()
    # The heads of Qwen2.5-7B, Gemma and SmolLM2, reading many tokens and then decoding one.
    for heads, kv_heads, dim in [(28, 4, 128), (8, 1, 256), (9, 3, 64)]:
        for tokens in (count + 1, 1):
            table = SlotTable(torch.zeros(tokens, dtype=torch.int32), *torch.tensor([[tokens]] * 2))
            extra = {"window": 128, "sinks": leaf(heads)} if dim == 64 else {}
            paged_attention(leaf(tokens, heads, dim), leaf(count, 2, kv_heads, dim), table, **extra)


def describe(kernel):
    import triton

    facts = {"name": kernel.name, "shared": kernel.metadata.shared}
    if assembly := kernel.asm.get("amdgcn"):
        spilled = int(re.search(r"\.private_segment_fixed_size: (\d+)", assembly)[1])
        return facts | {
            "spilled": spilled,
            "tensor_cores": bool(re.search(r"v_mfma\w+(16|xf32)\b", assembly)),
        }
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        usage = subprocess.check_output(command, text=True)
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return facts | {"spilled": spilled, "tensor_cores": "mma." in kernel.asm["ptx"]}


def compile_models(target, models):
    import triton
    from triton.backends.compiler import GPUTarget

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget(*target),
            get_benchmarker=lambda: lambda launch, quantiles: launch() or [1.0] * len(quantiles),
        )
    )
    run, compiled, report = triton.JITFunction.run, {}, {}

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch("prm_kernels.attention.paged.choose_backend", return_value="triton"),
        mock.patch("prm_kernels.ops.scores.choose_backend", return_value="triton"),
        mock.patch("prm_kernels.ops.logprobs.choose_backend", return_value="triton"),
    ):
        for name, model in models.items():
            compiled.clear()
            call_every_op(512, *model)  # enough tokens to try every block shape
            first = dict(compiled)
            for count in (1, 131, 777):
                call_every_op(count, *model)
            report[name] = {
                "kernels": [describe(kernel) for kernel in first.values()],
                "recompiled": [kernel.name for key, kernel in compiled.items() if key not in first],
            }
    return report


if __name__ == "__main__":
    print(json.dumps(compile_models(GPUS[sys.argv[1]][0], MODELS)))
