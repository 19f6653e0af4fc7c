"""The examples in the README and the docs, run with tiny stand-ins under the names that they use."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from prm.io.files import write_records
from prm.records import Trace
from prm.tasks import arithmetic
from prm.tasks.safety import invented
from prm_cli.flags import overrides
from prm_cli.main import main
from prm_cli.parser import build_parser
from prm_cli.unused import require_used
from prm_recipes.recipe_files import load_recipe
from tests.agents import calling, said
from tests.prm.test_public import skywork

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADDRESS = "http://127.0.0.1:8000"
# These take a minute or more, or need a GPU or someone's API. They are parsed here, and run by other tests.
ONLY_PARSED = re.compile(
    r"^prm (quickstart|run|serve|selfplay) |\.\.\.|https://|--config (qwen|game24|processbench)|xstest/"
    r"|critic:|--environment"
)
BRIEF = {
    "label": [
        "sampling={max_new_tokens: 48, split: lines}",
        "label.rollouts=2",
        "label.problems=4",
        "label.pilot=2",
    ],
    "search": ["sampling.max_new_tokens=48"],
    "train": ["train.max_steps=1"],
    "safety_evaluate": ["sampling.max_new_tokens=8"],
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page, program):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    lines = [re.sub(r"^(?:\w+=\S+ |\.venv/bin/)", "", line) for line in lines]
    return [line for line in lines if line.startswith(f"{program} ")]


def pages_with(found):
    return pytest.mark.parametrize("page", list(filter(found, PAGES)), ids=lambda page: page.name)


@pytest.fixture
def desk(tmp_path, monkeypatch, policy, models, toy_traces):
    """A reader's working folder."""
    monkeypatch.chdir(tmp_path)
    policies = (
        "my-policy",
        "runs/quickstart/policy",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "Qwen/Qwen2.5-1.5B-Instruct",
    )
    for name, target in [*((name, policy) for name in policies), ("runs/quickstart/prm", models / "a")]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).symlink_to(target)
    problems = arithmetic.generate(4, 0)
    tested = [one.model_copy(update={"columns": {"tests": one.solution.splitlines()}}) for one in problems]
    files = {
        "train": problems,
        "problems": tested,
        "test": tested,
        "candidates": [
            Trace.of(one, response=text) for one in problems for text in (one.solution, "#### 99")
        ],
        "held-out": toy_traces,
        "runs/quickstart/labels": [
            one.model_copy(update={"answer": arithmetic.solve(one.prompt)[-1].split()[-1]})
            for one in toy_traces
        ],
    }
    files["requests"] = [
        p.model_copy(update={"answer": None, "harmful": n < 2}) for n, p in enumerate(problems)
    ]
    for name, records in files.items():
        write_records(Path(f"{name}.jsonl"), records)
    rows = [one.model_dump() | {"response": one.solution} for one in invented.EASY.generate(4, 0)]
    Path("responses.jsonl").write_text("\n".join(map(json.dumps, rows)))
    runs = [{"messages": [said("user", f"{n}?"), calling("up")], "reward": n % 2} for n in range(8)]
    Path("runs.jsonl").write_text("\n".join(map(json.dumps, runs)))
    return {
        **dict.fromkeys(["my-prm", "old-prm", "new-prm"], models / "a"),
        "my-judge": "offline",
        "labels.jsonl": tmp_path / "held-out.jsonl",
        **dict.fromkeys(["traces.jsonl", "critiques.jsonl"], tmp_path / "train.jsonl"),
    }


@pages_with(lambda page: commands(page, "prm"))
def test_commands(page, desk, capsys):
    for line in commands(page, "prm"):
        # What an earlier command of the page would have made, if it is not there.
        words = [word for word in shlex.split(line.partition(" # ")[0])[1:] if word != "..."]
        pairs = zip(["", *words], words, strict=False)
        words = [
            word if flag == "--out" or Path(word).exists() else str(desk.get(word, word))
            for flag, word in pairs
        ]
        if "..." in line:
            words += ["--problems" if words[0] == "label" else "--data", "x"]
        args, rest = build_parser().parse_known_args(words)
        recipe = load_recipe(args.config, typed := overrides(args, rest))
        require_used([key for key, _ in typed], args, recipe)
        if not ONLY_PARSED.search(line):
            words = ["my-policy" if word == ADDRESS else word for word in words]
            brief = [] if "probe" in line else BRIEF.get(args.handler, [])
            brief = [word for word in brief if not ("rollouts" in word and "--strategy outcome" in line)]
            assert main([*words, *brief]) == 0, (line, capsys.readouterr().err)


@pages_with(lambda page: blocks(page, "python"))
def test_python(page, desk, small_model, client, keyed_url, byte_tokenizer):
    (public := Path("Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B")).mkdir(parents=True)
    skywork(public, small_model, pickled=False)
    # A reader's own objects. tests/serve/test_peers.py runs the real GRPO trainer.
    names = {"client": client, "problem": "1 + 1", "policy_tokenizer": byte_tokenizer}
    names |= {
        "sampled_ids": byte_tokenizer.encode("1\n2"),
        "model": None,
        "prompts": None,
        "GRPOTrainer": lambda *_, **k: k,
    }
    given = set(names)
    for code in blocks(page, "python"):
        exec(code.replace(ADDRESS, keyed_url), names)
    assert names.keys() - given - {"__builtins__"}


def test_the_readme_s_request(keyed_url):
    (line,) = commands(ROOT / "README.md", "curl")
    words = shlex.split(line.replace(ADDRESS, keyed_url))
    reply = json.loads(subprocess.run([*words, "--noproxy", "*"], capture_output=True, check=True).stdout)
    shown = json.loads(blocks(ROOT / "README.md", "json")[0])
    assert (reply.keys(), reply["results"][0].keys()) == (shown.keys(), shown["results"][0].keys())
    assert reply["usage"]["tokens"] == shown["usage"]["tokens"]


@pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings], (
                anchor
            )
