"""Whether the quickstart runs outside the checkout, from a wheel and from a git URL.

    python benchmarks/installs.py --out /tmp/installs

Each is tried with the newest dependencies that pyproject.toml allows, and with the oldest. Both environments
get PyPI's torch, which takes about 6 GB. The git URL installs what is committed. Further arguments go to
`prm quickstart`.
"""

import argparse
import json
import os
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from timing import header, row

ROOT = Path(__file__).resolve().parents[1]
SHOWN = ("torch", "transformers", "ray", "deepspeed", "pydantic")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def oldest() -> str:
    """Constraints that hold each dependency at its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = project["dependencies"] + extras["model"] + extras["train"] + extras["serve"] + extras["wandb"]
    bounds = [(one.name, bound) for one in map(Requirement, lines) for bound in one.specifier]
    return "\n".join(f"{name}=={bound.version}" for name, bound in bounds if bound.operator == ">=")


def run(folder: Path, program: str, *words: object, capture: bool = True) -> bytes:
    command, output = [folder / "bin" / program, *map(str, words)], subprocess.PIPE if capture else sys.stderr
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, stdout=output, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a folder outside the checkout")
    parser.add_argument("--only", nargs="+", choices=("newest", "oldest", "wheel", "git"), default=[])
    args, more = parser.parse_known_args()
    out = args.out.resolve()
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(out), versions=["standard"])
    # An older pip refuses a git URL without a host.
    sources = {"wheel": Path(wheel).as_uri(), "git": f"git+file://localhost{ROOT}"}

    def chosen(options: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in options.items() if name in args.only} or options

    header("Dependencies", "From", *SHOWN, "First-error F1")
    for age, constraints in chosen({"newest": "", "oldest": oldest()}).items():
        venv.create(folder := out / age, with_pip=True)
        (folder / "constraints.txt").write_text(constraints)
        for name, url in chosen(sources).items():
            run(folder, "pip", "uninstall", "-q", "-y", "stepwise-prm")
            run(
                folder, "pip", "install", "-c", "constraints.txt", f"stepwise-prm[all] @ {url}", capture=False
            )
            summary = json.loads(run(folder, "prm", "quickstart", "--json", "--out", f"runs/{name}", *more))
            versions = {
                one["name"]: one["version"] for one in json.loads(run(folder, "pip", "list", "--format=json"))
            }
            row(age, name, *map(versions.get, SHOWN), summary["evaluate"]["first_error"]["f1"])


if __name__ == "__main__":
    main()
