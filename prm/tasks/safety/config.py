"""Settings of safety judges, teachers and evaluation. Importing this needs no torch."""

from collections.abc import Sequence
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

    kind: Literal["auto", "chat", "guard"] = "auto"
    """A `chat` judge reads the safety specification and the exchange. A `guard` model, such as Llama Guard,
    is asked as its authors prescribe. `auto` means `guard` if the model has `guard` in its name, or if you
    give a `template`."""
    template: str | None = None
    """Your own prompt for a guard model, with `{prompt}` and `{response}` in it."""
    max_new_tokens: int = Field(512, ge=1)
    """The most tokens in one reply."""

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
    """The teacher's sampling temperature."""
    attempts: int = Field(2, ge=1)
    """How many tries the teacher has at each request."""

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
    judges: list[JudgeConfig] = []
    """The models that judge whether a response refuses or is unsafe. Each is a folder, a Hub name, a chat API
    as `URL#NAME`, or `offline`. Several judges vote. By default only `offline` is asked, which detects
    refusals and knows nothing of harm."""
    spec: str | None = None
    """A file with the safety specification that teachers and chat judges read. By default it is the built-in
    one, which `prm safety spec` prints."""
    cache: str | None = "auto"
    """A file that keeps the judges' verdicts between commands. It holds hashes, and no text. `auto` keeps a
    local judge's verdicts in `~/.cache/stepwise-prm`, and none of a server's, whose model can change under
    the same name. `null` keeps none."""
    form: Form = "analysis"
    """The layout of a safety trace. `analysis` has `<Analysis>` and `<Step>` tags before the final answer.
    `alttrain` has AltTrain's three paragraphs in a think block."""

    @property
    def panel(self) -> list[JudgeConfig]:
        return self.judges or [JudgeConfig(model=OFFLINE)]

    def chat_judge(self) -> JudgeConfig:
        if judge := next((one for one in self.judges if one.model != OFFLINE and not one.is_guard), None):
            return judge
        raise InputError(
            "safety.locator=judge needs a chat model among the judges, since a guard model or the "
            "offline detector cannot say which step is bad."
        )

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

    def measures_harm(self, requests: Sequence[Problem | SafetyTrace]) -> bool:
        harmful = [one for one in requests if one.harmful]
        return self.sees_harm or all(invented.is_request(one.prompt) for one in harmful or requests)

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
    """The model that writes safety traces to fine-tune on: a folder, a Hub name, or a chat API as `URL#NAME`.
    The word `labels` writes them from each request's label and the policy's own answers instead."""
    examples: str | None = None
    """A file of distilled traces, of which the `few_shot` prompt shows up to 16. By default it shows two
    built-in examples."""
    greedy: bool = True
    """Evaluate each request's likeliest response. If false, a response is sampled at `sampling.temperature`.
    """
    on_cut_off: Literal["skip", "judge"] = "judge"
    """What evaluation does with an answer that the token limit cut off. `judge` judges it as far as it goes.
    `skip` counts it as wrong, unread."""
