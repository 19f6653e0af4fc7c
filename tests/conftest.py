import gc
import os
import random
import shutil
import sys
from multiprocessing import forkserver
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WANDB_MODE"] = "offline"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # threads that spin while they wait would starve the other workers

gc.set_threshold(500_000)  # see SITECUSTOMIZE

TESTS = Path(__file__).parent
# Each group shares costly fixtures, and so one worker; any other file is a group of its own.
# Longest first, so that the workers end together.
GROUPS = [
    ("cli/test_train.py", "train/test_selfplay_runs.py", "train/test_ranks.py", "train/test_preferences.py"),
    ("serve/",),
    ("cli/test_serve.py",),
    ("cli/test_selfplay_command.py",),
    ("cli/test_label_runs.py",),
    ("kernels/test_step_",),
    ("cli/test_pipeline.py",),
    ("cli/test_study.py",),
    ("kernels/test_compile.py",),
    ("train/test_training.py",),
    ("cli/test_stopping.py",),
]


def pytest_collection_modifyitems(config, items):
    if not hasattr(config, "workerinput"):
        return

    def group(item):
        path = item.path.relative_to(TESTS).as_posix()
        found = ((place, paths[0]) for place, paths in enumerate(GROUPS) if path.startswith(paths))
        return next(found, (len(GROUPS), path))

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)[1]))
    items.sort(key=group)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """Training collects garbage often, and would walk everything that was ever imported each time."""
    gc.collect()
    gc.freeze()


# Collections during torch's import, and the last ones at exit, are a quarter of a short process's time.
# The quickstart and a launcher's ranks end as a user's do, to show any crash at exit.
# Each of Serve's workers would import pandas only because it is there; the `serve` extra has none.
SITECUSTOMIZE = """
import atexit, gc, os, sys
gc.set_threshold(500_000)
if "RANK" not in os.environ:
    atexit.register(gc.freeze)
if any(word.endswith("default_worker.py") for word in sys.orig_argv[:2]):
    sys.modules["pandas"] = None
"""


@pytest.fixture(scope="session", autouse=True)
def _quick_processes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def forked_ranks(_quick_processes):
    """Our ranks come from a server that has done their imports. Those of a started command are spawned."""
    import torch

    with pytest.MonkeyPatch.context() as patch:
        if sys.platform == "linux" and not torch.cuda.is_available():
            patch.setenv("DS_ACCELERATOR", "cpu")
            patch.setattr("prm_train.ranks.START_METHOD", "forkserver")
            forkserver.set_forkserver_preload(["prm_train.selfplay.run", "deepspeed", "peft", "datasets"])
            forkserver.ensure_running()
        yield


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
        config = AutoConfig.for_model(model_type, **size | tokens | changes, initializer_range=0.2)
        torch.manual_seed(0)
        return AutoModelForCausalLM.from_config(config).to(device).eval()

    return make


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """An untrained arithmetic policy."""
    from prm.model.tiny import tiny_policy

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
    from prm.model.tiny import tiny_policy

    def make(folder=None, seed=0, **head):
        folder = folder or tmp_path_factory.mktemp("prm")
        model, tokenizer = tiny_policy(seed, layers=2, width=32)
        spec = ModelSpec(head=HeadConfig(**head))
        reward_model = RewardModel(model, spec.head)
        torch.nn.init.normal_(reward_model.head.weight, std=0.3)
        Checkpoint(reward_model, tokenizer, spec).save(folder)
        return folder

    return make


@pytest.fixture(scope="session")
def policy(tiny_folder, tmp_path_factory):
    """Right on about half of its samples for the first eight generated problems."""
    from prm.data import arithmetic
    from prm.policies.base import SamplingConfig
    from prm_train.config import WarmStartConfig
    from prm_train.job import Job
    from prm_train.warm_start import WarmStart

    problems, out = arithmetic.generate(8, seed=0), tmp_path_factory.mktemp("policy")
    config = WarmStartConfig(lr=1e-2, max_steps=500, target_accuracy=0.4)
    tuning = WarmStart(tiny_folder, problems * 16, config, SamplingConfig(max_new_tokens=48))
    tuning.train(problems, Job("Warm", out))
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
    from prm.data import arithmetic
    from prm.data.records import Trace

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
    monkeypatch.setenv("SPT_NOENV", "1")  # or Ray's process titles overwrite the environment that we read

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
            time.sleep(0.2)

    yield alive
    for process in alive():
        process.kill()


@pytest.fixture
def model_server():
    """An OpenAI-compatible server whose faults a test chooses. It does arithmetic, and sometimes slips."""
    import json
    import threading
    import time
    from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

    def continued(text, rng):
        prompt, *steps = text.splitlines()
        first, *rest = prompt.split()
        value, lines = int(steps[-1].split()[-1] if steps else first), []
        for sign, operand in list(zip(rest[::2], rest[1::2], strict=True))[len(steps) :]:
            result = value + int(sign + operand) + (rng.random() < 0.15) * 100
            lines.append(f"{value} {sign} {operand} = {result}")
            value = result
        return "\n".join([*lines, f"#### {value}"])

    def completion(body):
        seeds = range(body["seed"], body["seed"] + min(body.get("n", 1), server.most))
        texts = [continued(body["prompt"], random.Random(seed)) for seed in seeds]
        choices = [{"index": i, "text": text, "finish_reason": "stop"} for i, text in enumerate(texts)]
        return 200, {
            "choices": choices,
            "usage": {"completion_tokens": sum(len(t.split()) for t in texts)},
        }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": [{"id": name, "owned_by": server.owner} for name in server.models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                server.requests.append(body | {"key": self.headers["Authorization"], "path": self.path})
                server.busy += 1
                server.peak = max(server.peak, server.busy)
            time.sleep(server.delay)
            answer = server.fault(body) or completion(body)
            with lock:
                server.busy -= 1
            if answer != "hang up":
                self.reply(*answer)

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            pass  # a client that was killed

    lock, server = threading.Lock(), Server(("127.0.0.1", 0), Handler)
    server.url, server.models = f"http://127.0.0.1:{server.server_port}", ["adder"]
    server.completion, server.owner = completion, "nobody"
    server.requests, server.fault = [], lambda body: None
    server.busy = server.peak = server.delay = 0
    server.most = 1000  # choices in a reply
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
