"""Runs an op on either backend and collects its outputs and gradients.

Triton decides between compiling and interpreting when it is first imported, which another test may already
have done. So Triton calls go to a child process, which is this file run as a script.
"""

import contextlib
import importlib
import importlib.util
import os
import pickle
import subprocess
import sys
import traceback
from unittest import mock

import pytest
import torch

from prm_kernels import SlotTable, ops, paged_attention


def differentiate(function, arguments, through=None):
    """Outputs by name, and as `d_<name>` the gradients of a fixed random mix of the outputs in `through`."""
    leaves = {name: value for name, value in arguments.items() if getattr(value, "requires_grad", False)}
    outputs = {name: value for name, value in function(**arguments)._asdict().items() if value is not None}
    generator = torch.Generator().manual_seed(0)
    mixed = [outputs[name] for name in through or outputs]
    # Every other element, because upstream gradients are often strided.
    upstream = [torch.randn(*value.shape, 2, generator=generator).to(value)[..., 0] for value in mixed]
    grads = torch.autograd.grad(mixed, list(leaves.values()), upstream, materialize_grads=True)
    outputs |= {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: value.detach().cpu() for name, value in outputs.items()}


def run_op(backend, op, arguments, through=None, constants=None, mode=None):
    """`constants` replaces tile sizes in the backend's module, so that a small input spans several tiles."""
    if op == "paged_attention":
        return run_attention(backend, *arguments)
    if backend == "triton" and torch.cuda.is_available():
        arguments = {
            name: on_gpu(value) if torch.is_tensor(value) else value for name, value in arguments.items()
        }
    module = importlib.import_module(f"prm_kernels.ops.{op.removeprefix('step_')}_{backend}")
    function, arguments = getattr(ops, op), {**arguments, "backend": backend}
    if mode == "far":
        arguments |= far_rows(arguments["hidden"], arguments["positions"])
    if mode == "compiled":
        function = compiled_on_another_batch(function, arguments)
    with (
        mock.patch.multiple(module, **constants) if constants else contextlib.nullcontext(),
        torch.compiler.set_stance("fail_on_recompile") if mode == "compiled" else contextlib.nullcontext(),
    ):
        return differentiate(function, arguments, through)


def run_attention(backend, query, memory, tables, scale, window=None, sinks=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # Strided, as a model's queries are.
    query = torch.cat([query, query], 1).to(device)[:, : query.shape[1]]
    options = {"window": window, "sinks": None if sinks is None else sinks.to(device)}
    return paged_attention(query, memory.to(device), SlotTable(*tables), scale, backend, **options).cpu()


def on_gpu(tensor):
    """With its strides, which `cuda()` would drop."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda")
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def far_rows(hidden, positions):
    """The same rows, behind 2^31 elements that are never touched and so take no memory on a CPU."""
    skipped = 2**31 // hidden.shape[1]
    huge = hidden.new_empty(skipped + len(hidden), hidden.shape[1])
    huge[skipped:] = hidden
    return {"hidden": huge, "positions": positions + skipped}


def compiled_on_another_batch(function, arguments):
    torch.compiler.reset()
    # Inductor needs a C++ compiler on a CPU, and slows the tests; the GPU benchmark runs it.
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    larger = {
        name: torch.cat([value] * 5).detach().requires_grad_(value.requires_grad)
        for name, value in arguments.items()
        if name in ("hidden", "positions", "targets", "shift", "loss_weights")
    }
    larger["offsets"] = torch.cat([arguments["offsets"], arguments["offsets"][-1:].repeat(2) * 5])
    differentiate(compiled, arguments | larger)
    return compiled


@pytest.fixture(scope="session")
def run_plain():
    return differentiate


@pytest.fixture(scope="session")
def run_twin():
    return lambda *args, **kwargs: run_op("torch", *args, **kwargs)


@pytest.fixture(scope="session")
def run_triton():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed (it has no macOS build)")
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:

        def on_triton(*args, **kwargs):
            pickle.dump((args, kwargs), child.stdin)
            child.stdin.flush()
            reply = pickle.load(child.stdout)
            if isinstance(reply, str):
                pytest.fail(reply, pytrace=False)
            return reply

        yield on_triton
        # A forked process may hold the pipe open, so do not rely on end of input.
        child.kill()


@pytest.fixture(scope="session")
def assert_same():
    def check(actual, expected, tolerance=1e-5, gradients=None):
        """Within `tolerance` of each tensor's largest value, plus one rounding in its own dtype."""
        assert actual.keys() == expected.keys()
        for name, value in actual.items():
            wanted = expected[name].double()
            assert name.startswith("d_") or value.dtype == torch.float32
            size = wanted.nan_to_num(0, 0, 0).abs().max().item() if wanted.numel() else 0
            torch.testing.assert_close(
                value.double(),
                wanted,
                atol=(gradients if gradients and name.startswith("d_") else tolerance) * size + 1e-7,
                rtol=torch.finfo(value.dtype).eps,
                equal_nan=True,
                msg=lambda message, name=name: f"{name}: {message}",
            )

    return check


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a stray print must not land among the replies
    while sys.stdin.buffer.peek(1):
        args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            reply = run_op("triton", *args, **kwargs)
        except Exception:
            reply = traceback.format_exc()
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
