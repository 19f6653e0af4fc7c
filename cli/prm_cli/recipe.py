"""A recipe: every stage's settings, from a YAML file and dotted overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args

import yaml
from pydantic import Field, ValidationError

from prm.data.files import read_text
from prm.data.readers import DataConfig
from prm.errors import InputError, describe
from prm.labelling.config import LabelRunConfig
from prm.labelling.workers import Setup
from prm.model.config import ScorerConfig
from prm.policies.base import SamplingConfig
from prm.safety.config import JudgingConfig, SafetyConfig, Variant
from prm.search.config import SearchConfig
from prm.settings import Settings, derive_seed
from prm.verifiers.named import VerifierConfig
from prm_serve.config import ServeConfig
from prm_train.config import DPOConfig, TrainConfig, WarmStartConfig
from prm_train.job import Job
from prm_train.selfplay.config import SelfPlayConfig

# The generated problems, and the policy that is made for them.
ARITHMETIC, INVENTED, TINY = "arithmetic", "invented", "tiny"

Method = Literal[Variant, "sft_plain", "sft", "dpo", "outcome_rl", "reward_model_rl", "process"]
# Where the settings of each `prm train --objective` are.
OBJECTIVE_SECTIONS = {"prm": "train", "sft": "warm_start", "dpo": "dpo"}
PROMPTING: tuple[Variant, ...] = get_args(Variant)


class ProblemsConfig(Settings):
    source: str | None = Field(None, description=f"a file, a Hub data set, `{ARITHMETIC}` or `{INVENTED}`")
    max_chars: int | None = Field(None, ge=1, description="keep problems this short, solution included")
    train: int | None = Field(None, ge=1, description="by default all that are left")
    validation: int = Field(0, ge=0, description="held out to stop the warm start")
    test: int = Field(100, ge=1, description="held out for the summary")
    # If `source` is a folder, these three are names inside it.
    train_file: str | None = None
    test_file: str | None = Field(None, description="in place of problems that are held out")
    pairs_file: str | None = Field(None, description="for `dpo`; by default the policy's own samples")
    plain_column: str | None = Field(None, description="for `sft_plain`; by default the traces' answers")


class StudyConfig(SafetyConfig):
    methods: list[Method] = Field([], description="with any, `prm run` compares these")
    demonstrations: int | None = Field(None, ge=1, description="distil only the first so many problems")
    published: dict[str, dict[Method, float]] = Field({}, description="means to show beside ours")
    pretraining: WarmStartConfig = Field(WarmStartConfig(max_steps=500, lr=2e-3), description=f"of `{TINY}`")


class EvaluateConfig(Settings):
    n: int = Field(8, ge=1)


class Recipe(Settings):
    """`prm run` skips `warm_start` and `selfplay` if the recipe does not name them."""

    seed: int = Field(0, ge=0, lt=2**63)
    threads: int | None = Field(None, ge=1)
    wandb_project: str | None = None
    data: DataConfig = DataConfig()
    verifier: str = Field("auto", description="or math, safety, or module:function")
    problems: ProblemsConfig = ProblemsConfig()
    policy: str | None = Field(None, description=f"a folder, a Hub name, or `{TINY}`")
    sampling: SamplingConfig = SamplingConfig()
    warm_start: WarmStartConfig | None = None
    dpo: DPOConfig | None = None
    label: LabelRunConfig = LabelRunConfig()
    train: TrainConfig = TrainConfig()
    scorer: ScorerConfig = ScorerConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    search: SearchConfig = SearchConfig()
    serve: ServeConfig = ServeConfig()
    selfplay: SelfPlayConfig | None = None
    safety: StudyConfig = Field(default_factory=StudyConfig)

    @property
    def verification(self) -> VerifierConfig:
        shared = {name: getattr(self.safety, name) for name in JudgingConfig.model_fields}
        return VerifierConfig(self.verifier, JudgingConfig(**shared))

    def labelling(self, policy: str | Path) -> Setup:
        return Setup(
            str(policy), self.sampling, self.label, self.verification, derive_seed(self.seed, "label")
        )

    def job(self, title: str, out: Path, overwrite: bool = False) -> Job:
        return Job(title, out, derive_seed(self.seed, title), self.wandb_project, overwrite)

    @property
    def service(self) -> ServeConfig:
        """`serve`, with the `scorer` settings that it does not give itself."""
        inherited = self.scorer.model_fields_set - self.serve.model_fields_set
        return self.serve.model_copy(update=self.scorer.model_dump(include=inherited))


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(name: str | None, overrides: Iterable[tuple[str, Any]] = ()) -> Recipe:
    values = _read(name) if name else {}
    for key, value in overrides:
        *parents, last = key.split(".")
        section = values
        for parent in parents:
            if section.get(parent) is None:
                section[parent] = {}
            elif isinstance(section[parent], str) and parent in ("teacher", "judge"):
                section[parent] = {"model": section[parent]}
            if not isinstance(section := section[parent], dict):
                raise InputError(f"Cannot set {key}: {parent} is not a section.")
        section[last] = value
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise InputError(f"Bad settings: {describe(error)}") from None


def parse_overrides(words: list[str]) -> list[tuple[str, Any]]:
    """`train.lr=1e-4`, `--train.lr=1e-4` and `--train.lr 1e-4` all mean the same. Values are YAML."""
    overrides = []
    remaining = iter(words)
    for word in remaining:
        key, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(remaining, None) if word.startswith("--") else None
        if value is None:
            raise InputError(f"Unknown argument {word!r}. A setting is written as train.lr=1e-4.")
        overrides.append((key.replace("-", "_"), _parse_yaml(value, f"The value of {key}")))
    return overrides


def _read(name: str) -> dict[str, Any]:
    """A recipe may say that it `extends` a shipped one, and give only what differs."""
    values = _own_values(name)
    if (parent := values.pop("extends", None)) is None:
        return values
    if not isinstance(parent, str) or parent not in (shipped := shipped_recipes()):
        raise InputError(f"{name} extends {parent}, which is not a shipped recipe.")
    return _merged(_read(str(shipped[parent])), values)


def _merged(old: Any, new: Any) -> Any:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _own_values(name: str) -> dict[str, Any]:
    shipped = shipped_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name)
    if path is None:
        raise InputError(f"{name} is neither a file nor a shipped recipe ({', '.join(shipped)}).")
    values = _parse_yaml(read_text(path), name) or {}
    if not isinstance(values, dict):
        raise InputError(f"{name} must hold `key: value` settings.")
    return values


def _parse_yaml(text: str, what: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{what} is not valid YAML: {error}") from None
