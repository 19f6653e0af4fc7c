import math
import subprocess
import sys

import pytest
import torch

from prm_kernels.ops import StepScores, dispatch, step_scores

AGGREGATES = ["min", "product", "last", "mean"]
OPTIONS = ("norm_weight", "shift", "targets", "loss_weights")


def make(counts=(3, 0, 1, 5), width=37, dtype=torch.float32, options=OPTIONS, strided=False, **settings):
    generator = torch.Generator().manual_seed(1)
    steps = sum(counts)

    def leaf(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(dtype)

    tensors = {
        "hidden": leaf(6, width, scale=2.0),
        "positions": torch.randint(5, (steps,), generator=generator),  # rows repeat, and one is never read
        "offsets": torch.tensor([0, *counts]).cumsum(0),
        "weight": leaf(width, scale=width**-0.5),
        "bias": leaf(1),
        "norm_weight": leaf(width),
        "shift": leaf(steps),
        "targets": torch.rand(steps, generator=generator),
        "loss_weights": torch.rand(steps, generator=generator) * (torch.arange(steps) % 3 != 1),
    }
    tensors = {name: value for name, value in tensors.items() if name in options or name not in OPTIONS}
    if strided:
        tensors = {name: torch.stack([value, value * 0], -1)[..., 0] for name, value in tensors.items()}
    for name in tensors.keys() & {"hidden", "weight", "bias", "norm_weight", "shift"}:
        tensors[name].requires_grad_()
    return tensors | settings


def plain(
    hidden, positions, offsets, weight, bias, norm_weight=None, eps=1e-6, shift=None, temperature=1.0,
    aggregate="min", targets=None, loss_weights=None,
):  # fmt: skip
    """The definition, in float64, a trace at a time."""
    rows = hidden.double()[positions]
    if norm_weight is not None:
        rows = torch.nn.functional.rms_norm(rows, rows.shape[1:], norm_weight.double(), eps)
    logits = (rows * weight.double()).sum(1) + bias.double() + (0 if shift is None else shift.double())
    logits = logits / temperature
    scores = 1 / (1 + (-logits).exp())
    reduce = {"min": torch.amin, "product": torch.prod, "mean": torch.mean, "last": lambda x: x[-1]}[
        aggregate
    ]
    traces = scores.split(offsets.diff().tolist())
    rewards = torch.stack([reduce(trace) if len(trace) else trace.sum() + math.nan for trace in traces])
    loss = None
    if targets is not None:
        entropies = -targets * scores.log() - (1 - targets.double()) * (1 - scores).log()
        loss = (entropies if loss_weights is None else entropies * loss_weights).sum()
    return StepScores(logits, scores, rewards, loss)


CASES = {
    **{name: {"aggregate": name, "temperature": 0.7, "eps": 0.1} for name in AGGREGATES},
    **{f"bare-{name}": {"aggregate": name, "options": (), "counts": (0, 9, 2, 0)} for name in AGGREGATES},
    **{f"no-steps-{name}": {"aggregate": name, "counts": (0, 0)} for name in AGGREGATES},
    "tied-minimum": {"counts": (14, 12), "options": ("norm_weight",)},
    "unweighted": {"options": ("targets",)},
    "strided": {"strided": True},
    "narrow": {"width": 1, "eps": 0.5},
    "wide": {"width": 8192},
    "odd-wide": {"width": 4099},
    "bf16": {"dtype": torch.bfloat16, "counts": (20, 30)},
    "fp16": {"dtype": torch.float16, "aggregate": "product"},
}


@pytest.fixture(params=["twin", "triton"])
def run(request):
    return request.getfixturevalue(f"run_{request.param}")


@pytest.mark.parametrize("case", CASES)
def test_twin_matches_the_definition(case, run_twin, run_plain, assert_same):
    arguments = make(**CASES[case])
    assert_same(run_twin("step_scores", arguments), run_plain(plain, arguments))


@pytest.mark.parametrize("case", CASES)
def test_triton_matches_the_twin(case, run_triton, run_twin, assert_same):
    arguments = make(**CASES[case])
    assert_same(run_triton("step_scores", arguments), run_twin("step_scores", arguments))


def test_more_steps_than_any_block_holds(run_triton, run_twin, assert_same):
    arguments = make(counts=(3, 130), width=32, aggregate="mean")
    actual = run_triton("step_scores", arguments, constants={"SEARCH": 128})
    assert_same(actual, run_twin("step_scores", arguments))


@pytest.mark.parametrize("output", StepScores._fields)
def test_each_output_alone_carries_gradients(output, run, run_plain, assert_same):
    assert_same(run("step_scores", make(), [output]), run_plain(plain, make(), [output]))


def test_fp32_head_on_frozen_bf16_states(run, run_plain, assert_same):
    arguments = make()
    arguments["hidden"] = arguments["hidden"].detach().bfloat16()
    assert_same(run("step_scores", arguments), run_plain(plain, arguments))


def test_rows_past_element_2_to_the_31(run, assert_same):
    arguments = make(width=64, dtype=torch.float16)
    arguments["hidden"].requires_grad_(False)
    assert_same(run("step_scores", arguments, mode="far"), run("step_scores", arguments))


@pytest.mark.parametrize("options", [OPTIONS, ()])
def test_torch_compile_takes_it_whole_and_once(options, run, assert_same):
    arguments = make(options=options)
    assert_same(run("step_scores", arguments, mode="compiled"), run("step_scores", arguments))


def test_few_repeated_rows_of_many_add_up_before_rounding(run, run_plain, assert_same):
    arguments = make(counts=(20, 30), dtype=torch.bfloat16)
    arguments["hidden"] = arguments["hidden"].detach().repeat(40, 1).requires_grad_()
    assert_same(run("step_scores", arguments), run_plain(plain, arguments))


def test_no_traces(run):
    result = run("step_scores", make(counts=()))
    assert result["rewards"].shape == (0,)
    assert result["loss"] == 0
    assert not result["d_weight"].any()


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_an_empty_or_nan_trace_gets_a_nan_reward(aggregate, run):
    arguments = make(counts=(2, 0, 3), aggregate=aggregate)
    arguments["shift"].data[-1] = math.nan
    assert run("step_scores", arguments)["rewards"].isnan().tolist() == [False, True, True]


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_saturated_logits_stay_finite(aggregate, run):
    result = run("step_scores", make(counts=(4, 5), aggregate=aggregate, temperature=1e-3))
    assert result["logits"].abs().max() > 200
    assert all(value.isfinite().all() for value in result.values())


def test_a_masked_target_may_hold_anything(run, assert_same):
    arguments = make()
    arguments["targets"][arguments["loss_weights"] == 0] = math.nan
    assert_same(run("step_scores", arguments), run("step_scores", make()), tolerance=1e-6)


def test_autocast_changes_nothing(run_twin, assert_same):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = run_twin("step_scores", make())
    assert_same(result, run_twin("step_scores", make()), tolerance=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 6, 37)}, r"hidden must have shape \[T, H\]"),
        ({"weight": torch.zeros(1, 37)}, r"weight must have shape \[37\], got \[1, 37\]"),
        ({"weight": torch.zeros(37, device="meta")}, "weight must be on cpu"),
        ({"shift": torch.zeros(8)}, "shift must have shape"),
        ({"positions": torch.zeros(9, dtype=torch.int32)}, "positions must have dtype"),
        ({"positions": torch.full((9,), 6)}, "positions must lie in"),
        ({"positions": torch.full((9,), -1)}, "positions must lie in"),
        ({"offsets": torch.tensor([0, 8])}, "offsets must"),
        ({"offsets": torch.tensor([1, 9])}, "offsets must"),
        ({"offsets": torch.tensor([0, 5, 4, 9])}, "offsets must"),
        ({"offsets": torch.zeros(0, dtype=torch.int64)}, "offsets must"),
        ({"targets": torch.full((9,), -100.0)}, "targets must lie in"),
        ({"targets": None}, "loss_weights needs targets"),
        ({"temperature": 0}, "temperature must be positive"),
        ({"aggregate": "max"}, "aggregate must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        step_scores(**make() | change)


@pytest.mark.parametrize(
    ("device", "installed", "capability", "trial", "chosen"),
    [
        ("cuda", True, (8, 0), True, "triton"),
        ("cuda", True, (12, 0), True, "triton"),
        ("cuda", True, (7, 5), True, "torch"),
        ("cuda", True, (9, 0), False, "torch"),
        ("cuda", False, (9, 0), True, "torch"),
        ("cpu", True, (9, 0), True, "torch"),
    ],
)
def test_auto_backend(device, installed, capability, trial, chosen, monkeypatch):
    monkeypatch.setattr(dispatch, "_triton_imports", lambda: installed)
    monkeypatch.setattr(dispatch, "triton_suits", dispatch.triton_suits.__wrapped__)
    monkeypatch.setattr(dispatch, "passes", lambda *_: trial)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert dispatch.choose_backend("auto", torch.device(device), "step_scores", torch.float32) == chosen


def test_a_triton_that_cannot_launch_leaves_the_work_to_the_twin(monkeypatch, caplog):
    monkeypatch.setattr(dispatch, "triton_suits", lambda _: True)
    monkeypatch.setattr(dispatch, "interpreting", lambda: False)
    monkeypatch.setattr(dispatch, "passes", dispatch.passes.__wrapped__)
    arguments = make()
    assert torch.equal(step_scores(**arguments).scores, step_scores(**arguments, backend="torch").scores)
    assert "step_scores failed its trial on cpu" in caplog.text


def test_without_triton_the_twin_runs_and_asking_for_triton_is_an_error():
    script = """
import sys, torch
sys.modules["triton"] = None
from prm_kernels.ops import step_scores
arguments = torch.ones(1, 2), torch.tensor([0]), torch.tensor([0, 1]), torch.ones(2), torch.ones(1)
print(step_scores(*arguments).logits.item())
step_scores(*arguments, backend="triton")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "3.0\n"
    assert "ValueError: backend='triton' needs the triton package" in result.stderr
