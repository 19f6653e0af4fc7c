"""The settings that every job shares, and how a function's keywords become them."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, Self, get_args

from pydantic import Field

from prm.errors import InputError
from prm.io.readers import DataConfig, Reader
from prm.io.rows import Data
from prm.policies.base import SamplingConfig
from prm.records import Problem
from prm.scorers.base import ScorerConfig
from prm.settings import Address, Settings, overridden
from prm.tasks import task_of
from prm.tasks.safety.config import SafetyConfig
from prm.tasks.verifier import Verifier, VerifierConfig
from prm.text.steps import SplitRule

# Keywords that any function takes, and the settings that they stand for.
_ALIASES = {"task": "verifier", "split": "sampling.split", "judge": "safety.judges"}


class JobSettings(Settings):
    seed: int = Field(0, ge=0, lt=2**63)
    """The seed from which every random choice derives."""
    data: DataConfig = DataConfig()
    """How input files are read."""
    verifier: Any = "auto"
    """What decides whether a response is right: `math`, `safety`, `game24`, or your own task as
    `module:name`. `auto` uses the safety judges for a problem that has a `harmful` column, the Game of 24's
    rules for a puzzle, and `math` for the rest."""
    environment: Any = None
    """The environment that an agent acts in, as `module:Class`. The class has `reset`, `step` and `outcome`
    methods. It judges each run, so it takes the verifier's place."""
    policy: Address | None = None
    """The policy, which is the language model that writes solutions: a folder, a Hub name or the URL of an
    OpenAI-compatible server. `prm run` also takes `tiny`, an untrained Llama for the generated problems and
    the Game of 24."""
    sampling: SamplingConfig = SamplingConfig()
    """How the policy is sampled."""
    scorer: ScorerConfig = ScorerConfig()
    """How a PRM or a critic is loaded for scoring."""
    safety: SafetyConfig = SafetyConfig()
    """The judges and the teacher of safety reasoning, and how it is evaluated."""

    @classmethod
    def of(cls, base: Self | None, keywords: Mapping[str, Any], *sections: str) -> Self:
        """`base` with the keywords laid over it. A bare name goes to the first of `sections` that has it."""
        base, sections = base or cls(), (*sections, "data", "safety")
        given = []
        for name, value in keywords.items():
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            value = [value] if name == "judge" and not isinstance(value, list) else value
            owners = [section for section in sections if name in _field_names(cls, section)]
            if name in _ALIASES or name in ("seed", "verifier", "environment", "policy", "wandb_project"):
                given += [(_ALIASES.get(name, name), value)] * (value is not None)
            elif name in sections and isinstance(value, dict):
                given += [(f"{name}.{key}", inner) for key, inner in value.items()]
            elif owners:
                given += [
                    (f"{section}.{name}", value) for section in owners[: None if name == "device" else 1]
                ]
            elif name.partition(".")[0] in sections:
                given.append((name, value))
            else:
                near = get_close_matches(name, [key for one in sections for key in _field_names(cls, one)], 1)
                hint = f" Did you mean `{near[0]}`?" if near else ""
                raise InputError(f"`{name}` is not a setting in any of {', '.join(sections)}.{hint}")
        return base.checked(overridden(base.given(), given)) if given else base

    @property
    def verification(self) -> VerifierConfig:
        if self.environment is None:
            return VerifierConfig(self.verifier, self.safety)
        if self.verifier != "auto":
            raise InputError("An environment judges its own runs, so leave out `verifier=`.")
        return VerifierConfig(self.environment, self.safety, is_environment=True)

    @property
    def own_split(self) -> SplitRule | None:
        """How the user has asked for steps to be cut, in a setting or through their task."""
        if "split" in self.sampling.model_fields_set:
            return self.sampling.split
        return own.own_split if (own := Verifier(self.verification).own) else None

    def sampling_for(self, problem: Problem | None, *rules: str) -> SamplingConfig:
        """With steps cut as the user says, or else by a PRM's `rules`, or else by the problem's task."""
        sampling = (
            self.sampling.checked(self.sampling.given() | {"split": own})
            if (own := self.own_split)
            else self.sampling
        )
        usual = task_of(problem).configured(self.safety).split if problem else "auto"
        return sampling.cutting_as(*rules, otherwise=usual)

    def reader(self, data: Data) -> Reader:
        return Reader(data, self.data, self.verification.is_own, self.environment is not None)

    def require_policy(self) -> str:
        if self.policy is None:
            raise InputError("No policy is named. Give `policy=POLICY`, or `policy` in the recipe.")
        return self.policy

    def for_training(self, problems: Iterable[Problem]) -> Iterator[Problem]:
        """A recipe leaves out its test problems here."""
        return iter(problems)

    def for_testing(self, problems: list[Problem]) -> list[Problem]:
        return problems


def _field_names(settings: type[Settings], section: str) -> Collection[str]:
    kind: Any = settings.model_fields[section].annotation
    return (get_args(kind) or [kind])[0].model_fields.keys()
