"""A recipe: every stage's settings."""

from pathlib import Path
from typing import Literal, Self, get_args

from pydantic import Field

from prm.errors import InputError, without_keys
from prm.io.readers import DataConfig
from prm.labelling.config import LabelRunConfig
from prm.labelling.workers import LabelSetup
from prm.model.config import ScorerConfig
from prm.policies.base import SamplingConfig
from prm.records import Problem, Solution
from prm.searching.config import SearchConfig
from prm.settings import Address, Settings, derive_seed
from prm.tasks import task_of
from prm.tasks.safety.config import JudgingConfig, SafetyConfig, Variant
from prm.tasks.verifier import VerifierConfig
from prm_serve.config import ServeConfig
from prm_train.config import DPOConfig, TrainConfig, WarmStartConfig
from prm_train.engine.job import Job
from prm_train.selfplay.config import SelfPlayConfig

# The generated problems, and the policy that is made for them.
ARITHMETIC, INVENTED, TINY = "arithmetic", "invented", "tiny"

Method = Literal[Variant, "sft_plain", "sft", "dpo", "rft", "outcome_rl", "reward_model_rl", "process"]
JobKind = Literal["Warm start", "DPO", "Train PRM", "Self-play"]
# Where the settings of each `prm train --objective` are.
OBJECTIVE_SECTIONS = {"prm": "train", "sft": "warm_start", "dpo": "dpo"}
PROMPTING: tuple[Variant, ...] = get_args(Variant)


class ProblemsConfig(Settings):
    source: Address | None = Field(
        None, description=f"a file, a Hub data set, `{ARITHMETIC}` or `{INVENTED}`"
    )
    examples: int = Field(1, ge=1, description="for the warm start, of each problem that a solver can play")
    max_chars: int | None = Field(None, ge=1, description="keep problems this short, solution included")
    train: int | None = Field(None, ge=1, description="by default all that are left")
    validation: int = Field(0, ge=0, description="held out to stop the warm start")
    test: int = Field(100, ge=1, description="held out for the summary")
    test_ranks: tuple[int, int] | None = Field(None, description="test on these, both ends included")
    # If `source` is a folder, these three are names inside it.
    train_file: Address | None = None
    test_file: Address | None = Field(None, description="in place of problems that are held out")
    pairs_file: Address | None = Field(None, description="for `dpo`; by default the policy's own samples")
    plain_column: str | None = Field(None, description="for `sft_plain`; by default the traces' answers")


class PretrainingConfig(WarmStartConfig):
    """Of the tiny policy, on the invented requests."""

    lr: float = Field(2e-3, gt=0)
    max_steps: int = Field(500, ge=1)


class StudyConfig(SafetyConfig):
    methods: list[Method] = Field([], description="with any, `prm run` compares these")
    demonstrations: int | None = Field(None, ge=1, description="distil only the first so many problems")
    published: dict[str, dict[Method, float]] = Field({}, description="means to show beside ours")
    pretraining: PretrainingConfig = PretrainingConfig()


class TinyConfig(Settings):
    """The size of the policy that `policy: tiny` makes."""

    layers: int = Field(3, ge=1)
    width: int = Field(64, ge=8, multiple_of=8)


class EvaluateConfig(Settings):
    n: int = Field(8, ge=1)
    baseline: bool = Field(True, description="beside self-play, train on correct samples alone")


class Recipe(Settings):
    """`prm run` skips `warm_start` and `selfplay` if the recipe does not name them."""

    seed: int = Field(0, ge=0, lt=2**63)
    threads: int | None = Field(None, ge=1)
    wandb_project: str | None = None
    data: DataConfig = DataConfig()
    verifier: str = Field("auto", description="or math, safety, game24, or module:function")
    problems: ProblemsConfig = ProblemsConfig()
    policy: Address | None = Field(None, description=f"a folder, a Hub name, or `{TINY}`")
    tiny: TinyConfig = TinyConfig()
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

    def labelling(self, policy: str | Path) -> LabelSetup:
        return LabelSetup(
            str(policy), self.sampling, self.label, self.verification, derive_seed(self.seed, "label")
        )

    def job(self, kind: JobKind, out: Path, overwrite: bool = False, **given: object) -> Job:
        """The kind decides the seed, so a command alone gives what the same stage of a run does."""
        names = {key: without_keys(str(value)) for key, value in (given | {"out": out}).items()}
        seed = derive_seed(self.seed, kind)
        return Job(kind, out, seed, self.wandb_project, overwrite, given=names | {"seed": self.seed})

    def suiting(self, problem: Problem | Solution) -> Self:
        """With steps cut as the problem's task has them, unless the recipe says otherwise."""
        split = task_of(problem.problem if isinstance(problem, Solution) else problem).split(self.safety.form)
        if split == self.sampling.split or "split" in self.sampling.model_fields_set:
            return self
        sampling = self.sampling.model_copy(update={"split": split})
        return self.model_copy(update={"sampling": sampling})

    def require_policy(self) -> str:
        if self.policy is None:
            raise InputError("No policy is named. Give --policy POLICY, or `policy` in the recipe.")
        return self.policy

    @property
    def service(self) -> ServeConfig:
        """`serve`, with the `scorer` settings that it does not give itself."""
        inherited = self.scorer.model_fields_set - self.serve.model_fields_set
        return self.serve.model_copy(update=self.scorer.model_dump(include=inherited))
