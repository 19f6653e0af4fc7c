"""Where model servers differ. A server is known by the `owned_by` in its list of models."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Dialect:
    # It would otherwise narrow the sampling, by its own defaults or by the model's generation config.
    plain_sampling: dict[str, Any] = field(default_factory=dict)
    # A choice's field that holds the stop text which ended it. OpenAI's form has none.
    stop_field: str = ""
    # Whether `n` gives independent samples and their whole usage. None is found out by trying.
    takes_n: bool | None = None


_PLAIN = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
DIALECTS = {
    "vllm": Dialect(_PLAIN, "stop_reason", takes_n=True),
    # In deterministic mode, the choices of one request may share a seed.
    "sglang": Dialect(_PLAIN, "matched_stop", takes_n=False),
    # It reports the usage of one choice alone.
    "llamacpp": Dialect({"top_k": 0, "min_p": 0, "typical_p": 1, "repeat_penalty": 1}, takes_n=False),
}
LLAMA_CPP = DIALECTS["llamacpp"]
