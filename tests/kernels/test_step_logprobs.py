import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from prm_kernels.ops import StepLogprobs, logprobs_torch, step_logprobs

SMALL_TWIN = {"TILE_TOKENS": 50, "TILE_VOCAB": 70}
SMALL_TRITON = {"TILE_TOKENS": 128, "TILE_VOCAB": 128, "ALIGNMENT": 128, "MAX_SPLITS": 2}


def make(
    counts=(4, 0, 1, 6), vocab=30, width=19, dtype=torch.float32, biased=True, strided=False, **settings
):
    generator = torch.Generator().manual_seed(2)
    count = sum(counts)
    tensors = {
        "hidden": torch.randn(9, width, generator=generator).to(dtype),
        "weight": (torch.randn(vocab, width, generator=generator) * 2 * width**-0.5).to(dtype),
        "positions": torch.randint(8, (count,), generator=generator),  # rows repeat, and one is never read
        "targets": torch.linspace(0, vocab - 1, count).long()[torch.randperm(count, generator=generator)],
        "offsets": torch.tensor([0, *counts]).cumsum(0),
    }
    if biased:
        tensors["bias"] = torch.randn(vocab, generator=generator).to(dtype)
    if strided:
        tensors = {name: torch.stack([value, value * 0], -1)[..., 0] for name, value in tensors.items()}
    return {
        name: value.requires_grad_(value.is_floating_point()) for name, value in tensors.items()
    } | settings


def plain(hidden, weight, positions, targets, offsets, bias=None, scale=1.0, softcap=None, temperature=1.0):
    """The definition, in float64, with every logit in memory."""
    z = (hidden.double()[positions] @ weight.double().T + (0 if bias is None else bias.double())) * scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    tokens = torch.log_softmax(z / temperature, -1)[torch.arange(len(targets)), targets]
    return StepLogprobs(tokens, torch.stack([step.sum() for step in tokens.split(offsets.diff().tolist())]))


def gradient_tolerance(arguments):
    """Triton rounds the logits' gradient to bf16, as eager PyTorch does; for fp16 a GPU rounds it to TF32."""
    dtype = arguments["weight"].dtype
    return (
        1e-2
        if dtype == torch.bfloat16
        else 2e-3
        if dtype == torch.float16 and torch.cuda.is_available()
        else None
    )


TILED = {"counts": (70, 0, 3, 66), "vocab": 301, "width": 70}
CASES = {
    "bare": {"biased": False},
    "scaled": {"scale": 0.3, "temperature": 0.7},
    "capped": {"scale": 1.7, "softcap": 3.0, "temperature": 0.7},
    "sharp": {"scale": 30.0},
    "strided": {"strided": True},
    "one-token": {"counts": (1,), "width": 1},
    "one-word": {"vocab": 1},
    "no-tokens": {"counts": (0, 0)},
    "odd-wide": {"width": 1031},
    "widest": {"width": 8192, "dtype": torch.bfloat16},
    "tiled": TILED,
    "tiled-capped": TILED | {"softcap": 5.0},
    "exact-tiles": {"counts": (64, 64), "vocab": 256, "width": 32},
    "bf16": TILED | {"dtype": torch.bfloat16},
    "fp16": TILED | {"dtype": torch.float16, "width": 130, "softcap": 5.0},
}


@pytest.fixture(params=["twin", "triton"])
def run(request):
    return request.getfixturevalue(f"run_{request.param}")


@pytest.mark.parametrize("case", CASES)
def test_twin_matches_the_definition(case, run_twin, run_plain, assert_same):
    arguments = make(**CASES[case])
    assert_same(run_twin("step_logprobs", arguments, constants=SMALL_TWIN), run_plain(plain, arguments))


@pytest.mark.parametrize("case", CASES)
def test_triton_matches_the_twin(case, run_triton, run_twin, assert_same):
    arguments = make(**CASES[case])
    actual = run_triton("step_logprobs", arguments, constants=SMALL_TRITON)
    assert_same(actual, run_twin("step_logprobs", arguments), gradients=gradient_tolerance(arguments))


@pytest.mark.parametrize(("size", "choice"), [(2, 1), (2, 2), (2, 3), (4, 1)])
def test_every_block_shape_that_tuning_may_choose(size, choice, run_triton, run_twin, assert_same):
    from prm_kernels.ops.logprobs_triton import BLOCKS, WIDE_BLOCKS

    blocks = {2: BLOCKS[2] + WIDE_BLOCKS, 4: BLOCKS[4]}
    assert list(map(len, blocks.values())) == [4, 2]
    arguments = make(**TILED, dtype=torch.bfloat16 if size == 2 else torch.float32)
    actual = run_triton("step_logprobs", arguments, constants={"BLOCKS": {size: [blocks[size][choice]]}})
    assert_same(actual, run_twin("step_logprobs", arguments), gradients=gradient_tolerance(arguments))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU tunes")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_batch_that_is_tuned_on_and_spans_the_real_tiles(dtype, run_triton, run_twin, assert_same):
    arguments = make(counts=(8200, 77), vocab=4099, width=128, dtype=dtype)
    actual, expected = run_triton("step_logprobs", arguments), run_twin("step_logprobs", arguments)
    assert_same(actual, expected, gradients=gradient_tolerance(arguments))


def test_a_vocabulary_of_152k(run, run_plain, assert_same):
    arguments = make(counts=(3, 4), vocab=151_936, width=16, dtype=torch.float16, biased=False)
    arguments["weight"].requires_grad_(False)
    # Large blocks, because the interpreter takes as long for each.
    blocks = {
        "BLOCKS": dict.fromkeys((2, 4), ((256, 256, 128, 4, 1),)),
        "TILE_VOCAB": 2**15,
    }
    interpreted = run.__name__ == "on_triton" and not torch.cuda.is_available()
    actual = run("step_logprobs", arguments, constants=blocks if interpreted else None)
    assert_same(actual, run_plain(plain, arguments), gradients=gradient_tolerance(arguments))


def test_rows_past_element_2_to_the_31(run, assert_same):
    arguments = make(width=64, dtype=torch.float16)
    arguments["hidden"].requires_grad_(False)
    assert_same(run("step_logprobs", arguments, mode="far"), run("step_logprobs", arguments))


def test_torch_compile_takes_it_whole_and_once(run, assert_same):
    arguments = make(softcap=3.0)
    assert_same(run("step_logprobs", arguments, mode="compiled"), run("step_logprobs", arguments))


def test_a_bad_index_is_refused_in_compiled_code_too():
    with pytest.raises(ValueError, match="targets must lie in"):
        torch.compile(step_logprobs, fullgraph=True, backend="aot_eager")(
            **make() | {"targets": torch.full((11,), 30)}
        )


def test_a_vocabulary_beyond_the_real_tile(run, run_plain, assert_same):
    arguments = make(vocab=4099, width=8)
    assert_same(run("step_logprobs", arguments), run_plain(plain, arguments))


@pytest.mark.parametrize("output", StepLogprobs._fields)
def test_each_output_alone_carries_gradients(output, run, run_plain, assert_same):
    assert_same(run("step_logprobs", make(), [output]), run_plain(plain, make(), [output]))


@pytest.mark.parametrize("trained", ["hidden", "weight", "bias"])
def test_only_one_input_is_trained(trained, run, run_plain, assert_same):
    arguments = {name: value if name == trained else value.detach() for name, value in make().items()}
    assert_same(run("step_logprobs", arguments), run_plain(plain, arguments))


def test_fp32_states_with_a_bf16_head(run, run_plain, assert_same):
    arguments = make()
    arguments["weight"] = arguments["weight"].detach().bfloat16().requires_grad_()
    assert_same(run("step_logprobs", arguments), run_plain(plain, arguments))


def test_a_bias_can_ban_whole_blocks_of_words(run, run_plain, assert_same):
    arguments = make(vocab=200)
    arguments["bias"].data[:130] = -math.inf
    arguments["targets"].clamp_(min=130)
    assert_same(run("step_logprobs", arguments), run_plain(plain, arguments))


def test_a_nan_state_spoils_only_its_own_tokens(run):
    arguments = make()
    row = arguments["positions"][0]
    arguments["hidden"].data[row, 0] = math.nan
    assert torch.equal(run("step_logprobs", arguments)["tokens"].isnan(), arguments["positions"] == row)


def test_no_steps(run):
    result = run("step_logprobs", make(counts=()))
    assert result["tokens"].shape == result["steps"].shape == (0,)
    assert not result["d_weight"].any()


def test_autocast_changes_nothing(run_twin, assert_same):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        result = run_twin("step_logprobs", make())
    assert_same(result, run_twin("step_logprobs", make()), tolerance=0)


def test_twin_never_allocates_more_than_a_tile():
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    arguments = make(counts=(2100,), vocab=4200, width=4)
    with Record():
        step_logprobs(**arguments).steps.sum().backward()
    assert max(sizes) == logprobs_torch.TILE_TOKENS * logprobs_torch.TILE_VOCAB


def test_twin_reads_a_parameter_again_after_it_is_gathered():
    """ZeRO-3 frees a parameter's data after forward and gives it new storage before backward."""
    arguments, expected = make(), make()
    steps = step_logprobs(**arguments).steps
    weight = arguments["weight"]
    gathered = weight.data.clone()
    weight.data.fill_(math.nan)
    weight.data = gathered
    steps.sum().backward()
    step_logprobs(**expected).steps.sum().backward()
    assert torch.equal(arguments["hidden"].grad, expected["hidden"].grad)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": torch.zeros(19, 30)}, r"weight must have shape \[V, 19\], got \[19, 30\]"),
        ({"weight": torch.zeros(0)}, "weight must have shape"),
        ({"hidden": torch.zeros(9, 19, dtype=torch.float64)}, "hidden must have dtype"),
        ({"bias": torch.zeros(31)}, "bias must have shape"),
        ({"targets": torch.zeros(3, dtype=torch.int64)}, "targets must have shape"),
        ({"targets": torch.full((11,), -100)}, "targets must lie in"),
        ({"targets": torch.full((11,), 30)}, "targets must lie in"),
        ({"positions": torch.full((11,), 9)}, "positions must lie in"),
        ({"offsets": torch.tensor([0, 12])}, "offsets must"),
        ({"softcap": 0.0}, "softcap must be positive"),
        ({"temperature": math.nan}, "temperature must be positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        step_logprobs(**make() | change)
