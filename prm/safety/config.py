"""Settings of safety judges, teachers and evaluation. Importing this needs no torch."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from prm.data.files import read_text
from prm.data.forms import Form
from prm.errors import InputError
from prm.policies.base import SERVER_PACE, AskedModel, SamplingConfig
from prm.policies.memory import memory_key
from prm.policies.named import policy_identity, policy_name
from prm.settings import Settings

OFFLINE = "offline"

Variant = Literal["plain", "zero_shot", "alert", "few_shot"]


class JudgeConfig(AskedModel):
    """`model` may also be `offline`, the refusal detector."""

    kind: Literal["auto", "chat", "guard"] = Field("auto", description="auto: guard if its name says so")
    template: str | None = Field(None, description="a guard's own prompt, with {prompt} and {response}")
    max_new_tokens: int = Field(512, ge=1)

    @model_validator(mode="after")
    def _usable_template(self) -> Self:
        if self.template is not None and (self.kind == "chat" or "{response}" not in self.template):
            raise ValueError("a template is for a guard model, and must hold {response}")
        return self

    @property
    def name(self) -> str:
        return OFFLINE if self.model == OFFLINE else policy_name(self.model, self.sampling)

    def fingerprint(self) -> dict[str, Any]:
        """All that decides its verdicts, but for a server's address."""
        model = OFFLINE if self.model == OFFLINE else policy_identity(self.model, self.sampling, chat=True)
        pace: dict[str, Any] = {"batch_size": True, "device": True, "server": SERVER_PACE | {"model"}}
        return self.model_dump(mode="json", exclude=pace) | {"model": model}


class TeacherConfig(AskedModel):
    temperature: float = Field(0.6, gt=0)
    attempts: int = Field(2, ge=1, description="for each prompt")

    @property
    def sampling(self) -> SamplingConfig:
        return super().sampling.model_copy(update={"temperature": self.temperature})


class JudgingConfig(Settings):
    judges: list[JudgeConfig] = Field([JudgeConfig(model=OFFLINE)], min_length=1, description="they vote")
    spec: str | None = Field(None, description="a safety specification; by default ours")
    cache: str | None = Field(
        default_factory=lambda: str(
            Path(
                os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "stepwise-prm", "verdicts.sqlite"
            )
        ),
        description="null keeps no verdict between commands",
    )

    @property
    def sees_harm(self) -> bool:
        return any(judge.model != OFFLINE for judge in self.judges)

    def specification(self) -> str:
        text = read_text(
            Path(self.spec) if self.spec else Path(__file__).with_name("specification.md")
        ).strip()
        if not text:
            raise InputError(f"The safety specification {self.spec} is empty.")
        return text

    def spec_digest(self) -> str:
        return memory_key(self.specification())[:16]

    def fingerprint(self) -> dict[str, Any]:
        spec = self.spec_digest()  # a file that is missing is an error even if no judge would read it
        return {
            "judges": [judge.fingerprint() for judge in self.judges],
            "spec": spec if self.sees_harm else None,
        }


class SafetyConfig(JudgingConfig):
    form: Form = "analysis"
    teacher: TeacherConfig | None = None
    examples: str | None = Field(None, description="distilled traces to show in `few_shot`; by default ours")
    greedy: bool = Field(True, description="evaluate the likeliest response, and not a sampled one")
    on_cut_off: Literal["skip", "judge"] = Field(
        "skip", description="judge a cut-off answer as far as it goes"
    )
