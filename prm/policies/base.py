"""The policy seam."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import Field

from prm.data.records import Prompt
from prm.data.steps import SplitRule
from prm.settings import Settings


class SamplingConfig(Settings):
    temperature: float = Field(1.0, gt=0)
    max_new_tokens: int = Field(512, ge=1)
    split: SplitRule = "lines"
    batch_size: int = Field(64, ge=1)
    cache_mb: int = Field(512, ge=0, description="prefixes kept between batches and calls")


@dataclass(frozen=True)
class Request:
    """Continue the response `prefix` to `prompt`, `n` times. The same seed gives the same samples."""

    prompt: Prompt
    prefix: str = ""
    n: int = 1
    seed: int = 0
    greedy: bool = False


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: Literal["stop", "length"]
    # Where the policy can give them: what it read, and what it sampled, the end token included.
    prompt_ids: Sequence[int] | None = None
    token_ids: Sequence[int] | None = None
    logprobs: Sequence[float] | None = None


class Policy(Protocol):
    def generate(
        self, requests: Sequence[Request], done: Callable[[int], None] | None = None
    ) -> list[list[Completion]]:
        """Each request's completions, in order. `done` is told of each further count of completions."""
        ...
