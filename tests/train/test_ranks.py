"""However the work is divided, the weights are those of one rank that takes each batch whole."""

import atexit
import signal
import time
from functools import partial

import pytest
import torch

from prm import InputError, Item, PRMError, Scorer
from prm.policies.base import SamplingConfig
from prm.records import Trace
from prm.tasks import arithmetic
from prm_train.config import WarmStartConfig
from prm_train.engine.job import Job
from prm_train.engine.ranks import join_ranks, run_on_ranks
from prm_train.warm_start import WarmStart
from tests.conftest import long_rope
from tests.train.runs import LIKELIHOOD, metrics, train, train_each, weights

MODELS = {
    "linear": {},
    "likelihood": {"head": LIKELIHOOD},
    "lora": {"head": LIKELIHOOD, "lora": {"rank": 4}},
    "head": {"head": LIKELIHOOD, "head_only": True},
    "implicit": {"head": "implicit"},
    "implicit lora": {"head": "implicit", "loss": "dpo", "lora": {"rank": 4}},
    "pairwise": {"loss": "pairwise"},
    "tied with dropout": {"head": LIKELIHOOD},
    "padded": {"head": LIKELIHOOD},
}
LAUNCHES = [
    *((head, {"zero": zero}) for zero in range(4) for head in ("linear", "likelihood")),
    ("likelihood", {"zero": 1, "offload": "optimizer"}),
    ("likelihood", {"zero": 2, "offload": "optimizer", "gradient_checkpointing": True}),
    ("likelihood", {"zero": 3, "offload": "all"}),
    ("lora", {"zero": 3, "gradient_checkpointing": True}),
    *((name, {"zero": 3}) for name in ("head", "pairwise", "tied with dropout", "padded")),
    *((name, {"zero": 3}) for name in ("implicit", "implicit lora")),
]
HALF = [("likelihood", {"zero": zero, "precision": "bf16"}) for zero in range(4)]


@pytest.fixture(scope="module")
def runs(tiny_folder, toy_traces, small_model, tmp_path_factory):
    """Each launch's folder on two ranks, which start once for all of them, and the plain run's."""
    from prm_recipes.tiny import tiny_tokenizer

    root, tokenizer = tmp_path_factory.mktemp("ranks"), tiny_tokenizer()
    bases = {"tied with dropout": root / "gpt2", "padded": root / "phi3"}
    for folder, changes in zip(bases.values(), ({"activation_function": "relu"}, long_rope(24)), strict=True):
        for part in (tokenizer, small_model(folder.name, vocab_size=len(tokenizer), **changes)):
            part.save_pretrained(folder)
    # A 1-step and a 9-step trace; and a last batch of one trace, which leaves a rank with nothing.
    traces = [Trace(prompt="4", completions=["1"] * n, labels=[True] * n) for n in (1, 9)] + toy_traces[:11]

    def run(name, out, launch):
        common = {"max_steps": 4, "batch_size": 4, "validation": 0.3, "eval_every": 2, "keep": "last"}
        return (
            bases.get(name, tiny_folder),
            traces,
            root / out,
            common | {"precision": "fp32"} | MODELS[name] | launch,
        )

    train_each([run(name, name, {}) for name in MODELS])
    train_each([run("likelihood", "accumulated", {"micro_batch_tokens": 1})])
    divided = [
        run(name, f"{name} {launch}", launch | {"micro_batch_tokens": 40}) for name, launch in LAUNCHES + HALF
    ]
    run_on_ranks(partial(train_each, divided), 2)
    return root


def column(folder, key):
    return [row[key] for row in metrics(folder) if key in row]


def assert_same(folder, plain):
    # A key bias has no gradient but rounding noise, which Adam scales up.
    ours, theirs = ({k: v for k, v in weights(f).items() if "c_attn.bias" not in k} for f in (folder, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    # An implicit PRM is not calibrated on so few outcomes.
    for key in ("loss", "grad_norm", *["validation_loss"] * ("implicit" not in plain.name)):
        assert column(folder, key) and column(folder, key) == pytest.approx(column(plain, key), rel=1e-4)


@pytest.mark.parametrize(("name", "launch"), LAUNCHES, ids=str)
def test_two_ranks_give_the_weights_of_one(runs, name, launch):
    assert_same(runs / f"{name} {launch}", runs / name)


def test_accumulation_gives_the_same_weights(runs):
    assert_same(runs / "accumulated", runs / "likelihood")


@pytest.mark.parametrize(("name", "launch"), HALF, ids=str)
def test_bf16_follows_fp32(runs, name, launch):
    folder = runs / f"{name} {launch}"
    assert column(folder, "loss") == pytest.approx(column(runs / name, "loss"), rel=2e-3)
    assert weights(folder)["model.norm.weight"].dtype == torch.bfloat16


def test_an_adapter_from_zero_3_scores_the_same_in_another_process(runs, toy_traces):
    items, folder = list(map(Item.of, toy_traces[:4])), runs / f"lora {LAUNCHES[11][1]}"
    assert all(value.any() for name, value in weights(folder).items() if "lora_B" in name)
    for ours, plain in zip(
        *(Scorer.load(path).score(items) for path in (folder, runs / "lora")), strict=True
    ):
        assert ours.scores == pytest.approx(plain.scores, rel=1e-3)


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["full", "lora"])
def test_fine_tuning_a_policy_under_zero_3(tiny_folder, tmp_path, lora):
    for zero in (0, 3):
        config = WarmStartConfig(lr=1e-3, max_steps=3, zero=zero, lora=lora)
        tuning = WarmStart(tiny_folder, [], config, SamplingConfig())
        tuning.train(arithmetic.generate(8, seed=0), Job("Tune", tmp_path / str(zero)))
    torch.testing.assert_close(weights(tmp_path / "3"), weights(tmp_path / "0"), atol=1e-4, rtol=0)
    assert column(tmp_path / "3", "grad_norm") == pytest.approx(column(tmp_path / "0", "grad_norm"), rel=1e-4)


def test_a_rank_s_error_reaches_the_caller(tiny_folder, toy_traces, tmp_path):
    with pytest.raises(InputError, match="Cannot add the LoRA adapter"):
        train(tiny_folder, toy_traces, tmp_path / "out", nproc=2, lora={"targets": ["absent"]})
    assert not list(tmp_path.iterdir())


def fail_on_the_second_rank(killed):
    if torch.distributed.get_rank() == 1:
        atexit.register(time.sleep, 60)  # the other rank would end first
        atexit.register(torch.distributed.destroy_process_group)
        signal.raise_signal(signal.SIGKILL) if killed else 1 / 0
    torch.distributed.barrier()


@pytest.mark.parametrize(("killed", "cause"), [(False, "ZeroDivisionError"), (True, "signal SIGKILL")])
def test_a_crash_is_told_and_not_the_closed_connection_that_follows(killed, cause):
    with pytest.raises(PRMError, match=cause):
        run_on_ranks(partial(fail_on_the_second_rank, killed), 2)


def test_deepspeed_builds_no_operator(runs):
    assert join_ranks().comm.comm.cdb.shm_comm_op is None
