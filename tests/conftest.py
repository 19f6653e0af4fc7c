import os
import random
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"  # for nodes played here
os.environ["WANDB_MODE"] = "offline"
os.environ["SPT_NOENV"] = "1"  # or Ray's process titles overwrite the environment that `survivors` reads
# The tests get a cache of their own, but the user's downloaded models are still used.
os.environ.setdefault("HF_HOME", f"{os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache'}/huggingface")

pytest_plugins = ["tests.pace", "tests.model_server", "tests.critics"]
TESTS = Path(__file__).parent

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
# What makes a small model of each type, with a window that short traces pass.
PARTICULARS = {
    **dict.fromkeys(["gemma3", "olmo3"], _SLIDING),
    **dict.fromkeys(["qwen3_moe", "olmoe"], _EXPERTS),
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "phi3": {"sliding_window": 5},
    "qwen3_5": _HYBRID,
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
}
TOWERS = {
    "gemma3": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1},
    "qwen3_5": {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32},
}


def long_rope(limit):
    """For a Phi whose longer traces take the padded path."""
    factors = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return {"rope_parameters": factors, "original_max_position_embeddings": limit}


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Unfinished work and verdicts stay out of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


def missing(what):
    """Skips the test. CI has everything, so there a skip would hide a fault."""
    __tracebackhide__ = True
    if os.environ.get("PRM_TEST_REQUIRE_ALL"):
        pytest.fail(f"needs {what}, and PRM_TEST_REQUIRE_ALL is set", pytrace=False)
    pytest.skip(f"needs {what}")


# The project is imported inside the fixtures, because the kernel tests must run with torch and Triton alone.


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def chromium():
    return shutil.which("chromium") or shutil.which("google-chrome") or missing("Chromium")


@pytest.fixture(scope="session")
def strace():
    return shutil.which("strace") or missing("strace")


@pytest.fixture(scope="session")
def llama_server():
    beside = Path(sys.prefix, "llama.cpp", "bin")
    return shutil.which("llama-server") or shutil.which("llama-server", path=beside) or missing("llama.cpp")


@pytest.fixture(scope="session")
def peer():
    """Gives the folder of another project, by its name in tests/peers."""

    def find(name):
        folder = Path(sys.prefix) / "peers" / name
        return folder if folder.is_dir() else missing(f"{name}, which `make test` installs")

    return find


@pytest.fixture(scope="session")
def hub():
    """For a test that downloads a model. The Hub's own client would retry for minutes."""
    import httpx
    from huggingface_hub import constants, hf_hub_url

    if constants.HF_HUB_OFFLINE:
        missing("the model hub, but HF_HUB_OFFLINE is set")
    url = hf_hub_url("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    try:
        httpx.head(url, follow_redirects=True, timeout=httpx.Timeout(60, connect=5)).raise_for_status()
    except httpx.HTTPError as error:
        reason = repr(error)
    else:
        return
    missing(f"the model hub at {constants.ENDPOINT}: {reason}")


@pytest.fixture(scope="session")
def device():
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="session")
def random_traces():
    """Few distinct segments, so that traces share prefixes, repeat, and end inside one another."""

    def make(seed, fewest_segments=1):
        rng = random.Random(seed)
        pool = [tuple(rng.randrange(9) for _ in range(rng.choice([1, 2, 3, 45]))) for _ in range(3)]
        lengths = [rng.randint(fewest_segments, 5) for _ in range(rng.randint(2, 12))]
        return [[rng.choice(pool) for _ in range(length)] for length in lengths]

    return make


@pytest.fixture(scope="session")
def small_model(device):
    """A random language model, with weights large enough for a wrong context to show."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(model_type="llama", **changes):
        size = {"vocab_size": 12, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        if model_type not in ("gpt2", "bloom"):
            size |= {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}
        tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
        values = size | tokens | {"initializer_range": 0.2} | PARTICULARS.get(model_type, {}) | changes
        if model_type in TOWERS:
            values = {"text_config": values, "vision_config": TOWERS[model_type], **tokens}
        config = AutoConfig.for_model(model_type, **values)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).to(device).eval()

    return make


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """An untrained arithmetic policy."""
    from prm_recipes.tiny import tiny_policy

    folder = tmp_path_factory.mktemp("tiny")
    for part in tiny_policy(seed=0, layers=2, width=32):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def make_prm(tmp_path_factory):
    """Saves an untrained PRM with a random head."""
    import torch

    from prm.model.checkpoint import Checkpoint
    from prm.model.config import HeadConfig, ModelSpec
    from prm.model.reward_model import RewardModel
    from prm_recipes.tiny import tiny_policy

    def make(folder=None, seed=0, end="", **head):
        folder = folder or tmp_path_factory.mktemp("prm")
        model, tokenizer = tiny_policy(seed, layers=2, width=32)
        spec = ModelSpec(head=HeadConfig(**head), template={"end": end})
        reward_model = RewardModel(model, spec.head)
        torch.nn.init.normal_(reward_model.head.weight, std=0.3)
        Checkpoint(reward_model, tokenizer, spec).save(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def policy(tiny_folder, tmp_path_factory):
    """Right on about half of its samples for the first eight generated problems."""
    from filelock import FileLock

    from prm.policies.base import SamplingConfig
    from prm.tasks import arithmetic
    from prm_train.config import WarmStartConfig
    from prm_train.engine.job import Job
    from prm_train.warm_start import WarmStart

    base = tmp_path_factory.getbasetemp()
    out = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "policy"  # one for all workers
    problems = arithmetic.generate(8, seed=0)
    config = WarmStartConfig(lr=1e-2, max_steps=500, target_accuracy=0.4)
    tuning = WarmStart(
        tiny_folder, arithmetic.generate(8, seed=0) * 16, config, SamplingConfig(max_new_tokens=48)
    )
    # So few problems can only be learned by heart, so it is checked on copies of them.
    with FileLock(out.with_suffix(".lock")), mock.patch("prm_train.warm_start.identity", id):
        if not out.exists():
            tuning.train(problems, Job("Warm", out))
    return out


@pytest.fixture(scope="session")
def trained_prm(policy):
    """Made as a user's is: from the policy, and rollouts of its samples."""
    from filelock import FileLock

    import prm
    from prm.tasks import arithmetic
    from prm_train import train_prm

    out, labels = policy.with_name("trained-prm"), policy.with_name("labels.jsonl")
    sampling = {"max_new_tokens": 48, "batch_size": 1024, "samples": 48, "rollouts": 4}
    with FileLock(out.with_suffix(".lock")):
        if not out.exists():
            prm.label(arithmetic.generate(8, 0), policy=policy, out=labels, **sampling)
            train_prm(labels, model=policy, out=out, head="likelihood", lr=3e-3, max_steps=200, validation=0)
    return out


@pytest.fixture(scope="session")
def byte_tokenizer():
    """A byte-level BPE with a chat template, like those of real models."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=270,
        special_tokens=["<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([".\n", "1\n", " \n", "\n\n", "so"] * 5, trainer)
    template = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}<|start|>"
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|start|>", eos_token="<|end|>", chat_template=template
    )


@pytest.fixture(scope="session")
def toy_traces():
    """Labelled traces with a rule that any model can learn: a step is wrong when it is `0`."""
    from prm.records import Trace
    from prm.tasks import arithmetic

    traces = []
    for number, problem in enumerate(arithmetic.generate(60, seed=0)):
        steps = arithmetic.solve(problem.prompt)
        error = number % 4
        labels = [True] * error + [False] + [None] * (len(steps) - error - 1)
        spoiled = [*steps[:error], "0", *steps[error + 1 :]]
        traces.append(Trace(prompt=problem.prompt, completions=steps, labels=[True] * len(steps)))
        traces.append(Trace(prompt=problem.prompt, completions=spoiled, labels=labels))
    return traces


@pytest.fixture
def survivors(monkeypatch):
    """Marks every process that the test starts, and gives a function that lists those still alive."""
    import time
    import uuid

    import psutil

    mark = uuid.uuid4().hex
    monkeypatch.setenv("PRM_TEST_MARK", mark)

    def alive(wait=0):
        deadline = time.monotonic() + wait
        while True:
            found = [
                process
                for process in psutil.process_iter(["environ", "status", "cmdline"])
                if (process.info["environ"] or {}).get("PRM_TEST_MARK") == mark
                and process.info["status"] != psutil.STATUS_ZOMBIE
            ]
            if not found or time.monotonic() >= deadline:
                return found
            psutil.wait_procs(found, timeout=1)

    yield alive
    for process in alive():
        process.kill()
