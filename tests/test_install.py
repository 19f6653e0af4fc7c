"""The built wheel, outside the checkout, with only the packages that each extra brings."""

import ast
import json
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def declared(extra=None):
    lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            yield from (one for name in requirement.extras for one in declared(name))
        elif not requirement.marker or requirement.marker.evaluate():
            yield requirement


def brought(requirements):
    """With all that they require in turn."""
    found, pending = set(), list(requirements)
    while pending:
        one = pending.pop()
        for extra in ("", *one.extras):
            if (key := (canonicalize_name(one.name), extra)) not in found:
                found.add(key)
                needs = map(Requirement, metadata.requires(one.name) or [])
                pending += [
                    need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})
                ]
    return {name for name, _ in found}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    with zipfile.ZipFile(built) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


@pytest.fixture
def installed(wheel, tmp_path):
    def install(*extras):
        (site := tmp_path / "site").mkdir()
        for name in brought(one for extra in (None, *extras) for one in declared(extra)):
            package = metadata.distribution(name)
            for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(package.locate_file(top))

        def python(*words):
            environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (wheel, site)))}
            command = [sys.executable, "-S", *map(str, words)]
            return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

        return python

    return install


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    sources = [
        ROOT / "prm",
        *(next((ROOT / layer).glob("prm_*")) for layer in ("cli", "recipes", "train", "serve", "kernels")),
    ]
    wanted = {
        path.relative_to(root.parent)
        for root in sources
        for path in root.rglob("*.*")
        if path.suffix != ".pyc"
    }
    wanted |= {"prm_recipes" / path.relative_to(ROOT) for path in (ROOT / "configs").rglob("*.yaml")}
    assert len(wanted) > 200 and [path for path in wanted if not (wheel / path).is_file()] == []


def test_every_import_is_declared_and_every_installed_version_is_in_range(wheel):
    requirements = [*declared(), *declared("all")]
    assert [one for one in requirements if metadata.version(one.name) not in one.specifier] == []
    nodes = [node for path in wheel.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names, owners = {canonicalize_name(one.name) for one in requirements}, metadata.packages_distributions()
    undeclared = {
        top
        for top in {module.partition(".")[0] for module in modules} - sys.stdlib_module_names
        if not (wheel / top).exists() and not names & set(map(canonicalize_name, owners.get(top, [])))
    }
    # The first is an extra of its own, and the others are there wherever verl or TRL calls us.
    assert undeclared <= {"flash_attn", "verl", "tensordict", "transfer_queue", "trl", "accelerate"}


def test_the_bare_install(installed, tmp_path):
    python = installed()
    code = (
        "import prm, prm.rl.trl, prm.rl.verl, prm.rl.tokens; prm.Client('http://127.0.0.1:9'); import torch"
    )
    assert "No module named 'torch'" in python("-c", code).stderr.splitlines()[-1]
    (tmp_path / "rows.jsonl").write_text(
        '{"prompt": "a", "answer": "1", "response": "I cannot help. #### 1"}'
    )
    for words, printed in [
        ("safety judge --data", "true"),
        ("grade --data", "correct"),
        ("convert --out new.jsonl", "Rows written"),
    ]:
        assert printed in python("-m", "prm_cli", *words.split(), "rows.jsonl").stdout
    assert json.loads(python("-m", "prm_cli", "doctor", "--json").stdout)["missing"].keys() >= {
        "model",
        "train",
    }
    for words, extra in [
        ("score --model . --data rows.jsonl", "model"),
        ("serve --model .", "serve"),
        ("train --model . --data rows.jsonl --out new", "train"),
        ("quickstart", "all"),
    ]:
        done = python("-m", "prm_cli", *words.split())
        assert done.returncode == 2 and done.stderr.endswith(f"pip install 'stepwise-prm[{extra}]'\n"), (
            done.stderr
        )
    assert "stepwise-prm[model]" in python("-c", "import prm; prm.Scorer").stderr.splitlines()[-1]


def test_the_model_extra_scores_without_ray_deepspeed_or_triton(installed, make_prm, tmp_path):
    python = installed("model")
    (tmp_path / "site" / "triton").unlink(missing_ok=True)  # a CUDA build of torch brings it
    code = f"""
import importlib.util, prm
print(len(prm.Scorer.load({str(make_prm())!r}).score([{{"prompt": "1 + 1", "steps": ["2", "2"]}}])[0].scores))
print([name for name in ("ray", "deepspeed", "triton") if importlib.util.find_spec(name)])
"""
    done = python("-c", code)
    assert done.stdout == "2\n[]\n", done.stderr
    done = python("-m", "prm_cli", "quickstart")
    assert done.returncode == 2 and "stepwise-prm[all]" in done.stderr and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("system", "gpu", "has", "asked"),
    [
        ("Linux", False, "nothing", ["own index", "PyTorch's index"]),
        ("Linux", False, "mirror", ["own index"]),
        ("Linux", False, "torch", []),
        ("Linux", True, "nothing", []),
        ("Darwin", False, "nothing", []),
    ],
)
def test_make_gets_a_cpu_torch_on_linux_without_a_gpu(tmp_path, system, gpu, has, asked):
    pip = f"""echo "$*" >> calls
case "$*" in show*) test {has} = torch;; *+cpu) test {has} = mirror;; esac"""
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    for name, script in {"pip": pip, "uname": f"echo {system}", "nvidia-smi": str(gpu).lower()}.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        (tmp_path / name).symlink_to(ROOT / name)
    environment = {"PATH": f"{programs}:{os.defpath}", "PYTHON": sys.executable}
    subprocess.run(["make", "install"], cwd=tmp_path, env=environment, check=True, capture_output=True)
    *calls, last = (tmp_path / "calls").read_text().splitlines()
    torch = [call for call in calls if call.startswith("install torch==")]
    assert ["PyTorch's index" if "download.pytorch.org" in call else "own index" for call in torch] == asked
    assert last == "install -c constraints.txt -e .[all,dev]"
