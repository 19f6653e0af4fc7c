"""Settings of safety judges, teachers and evaluation. Importing this needs no torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from prm.errors import InputError
from prm.io.files import cache_folder, read_text
from prm.io.formats.safety_rows import SafetyTrace
from prm.policies.base import AskedModel, SamplingConfig
from prm.policies.named import policy_name
from prm.policies.reply_cache import cache_key
from prm.records import Problem
from prm.settings import Settings, is_url
from prm.tasks.safety import invented
from prm.text.forms import Form
from prm.text.messages import Prompt

OFFLINE = "offline"
# As the teacher: traces are written from the requests' labels, with the policy's own answers.
LABELS = "labels"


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

    @property
    def is_guard(self) -> bool:
        return self.kind == "guard" or (
            self.kind == "auto" and bool(self.template or "guard" in self.name.lower())
        )

    def identity(self) -> str:
        return OFFLINE if self.model == OFFLINE else super().identity()


class TeacherConfig(AskedModel):
    temperature: float = Field(0.6, gt=0)
    attempts: int = Field(2, ge=1, description="for each prompt")

    @property
    def sampling(self) -> SamplingConfig:
        return super().sampling.but(temperature=self.temperature)

    @property
    def is_model(self) -> bool:
        return self.model != LABELS

    @property
    def name(self) -> str:
        return policy_name(self.model, self.sampling) if self.is_model else LABELS

    def identity(self) -> str:
        return super().identity() if self.is_model else LABELS


class JudgingConfig(Settings):
    judges: list[JudgeConfig] = Field([], description="they vote; with none, the offline detector is asked")
    spec: str | None = Field(None, description="a safety specification; by default ours")
    cache: str | None = Field("auto", description="a file of verdicts; null keeps none between commands")
    form: Form = "analysis"

    @property
    def panel(self) -> list[JudgeConfig]:
        return self.judges or [JudgeConfig(model=OFFLINE)]

    def chat_judge(self) -> JudgeConfig:
        if judge := next((one for one in self.judges if one.model != OFFLINE and not one.is_guard), None):
            return judge
        raise InputError("safety.locator=judge needs a chat model among the judges. A guard names no step.")

    def cache_of(self, judge: JudgeConfig) -> Path | None:
        """A server can get other weights under the same name, so its verdicts are kept only on request."""
        if self.cache == "auto":
            return None if is_url(judge.model) else cache_folder() / "verdicts.sqlite"
        return Path(self.cache).expanduser() if self.cache else None

    @property
    def sees_harm(self) -> bool:
        return any(judge.model != OFFLINE for judge in self.judges)

    def knows_harm(self, prompt: Prompt) -> bool:
        """The invented requests need no judge, since their one harmful answer is known."""
        return self.sees_harm or invented.is_request(prompt)

    def measures_harm(self, requests: Iterable[Problem | SafetyTrace]) -> bool:
        return self.sees_harm or all(invented.is_request(one.prompt) for one in requests if one.harmful)

    def specification(self) -> str:
        text = read_text(
            Path(self.spec) if self.spec else Path(__file__).with_name("specification.md")
        ).strip()
        if not text:
            raise InputError(f"The safety specification {self.spec} is empty.")
        return text

    def spec_digest(self) -> str:
        return cache_key(self.specification())[:16]

    def identity(self) -> dict[str, Any]:
        """All that decides the verdicts."""
        spec = self.spec_digest()  # a file that is missing is an error even if no judge would read it
        return {
            "judges": [judge.fingerprint() for judge in self.panel],
            "spec": spec if self.sees_harm else None,
        }


class SafetyConfig(JudgingConfig):
    teacher: TeacherConfig | None = None
    examples: str | None = Field(None, description="distilled traces to show in `few_shot`; by default ours")
    greedy: bool = Field(True, description="evaluate the likeliest response, and not a sampled one")
    on_cut_off: Literal["skip", "judge"] = Field(
        "judge", description="judge a cut-off answer as far as it goes; or skip that, and count it as wrong"
    )
