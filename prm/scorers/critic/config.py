"""Settings of a critic."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from prm.policies.base import ServerConfig
from prm.settings import MAY_CHANGE, Settings

# For each verdict of a model that gives no log-probabilities. ProcessBench votes with as many.
VOTES = 8


class CriticConfig(Settings):
    layout: Literal["processbench", "genprm", "thinkprm"] | None = None
    """The prompt and the form of reply that the critic is asked with. By default a model with GenPRM or
    ThinkPRM in its name gets that layout, and any other gets `processbench`."""
    votes: int | None = Field(None, ge=1, le=256)
    """How many replies a critic gives for each verdict. A single reply is greedy, and several are sampled. By
    default it is 1 if the model gives log-probabilities, and otherwise 8."""
    temperature: float | None = Field(None, gt=0)
    """The temperature of sampled replies, whose seeds come from the trace's text. By default it is 1, or 0.6
    for GenPRM and 0.7 for ThinkPRM."""
    max_new_tokens: int | None = Field(None, ge=1)
    """The most tokens in one reply. By default it is 4,096, or 2,048 for GenPRM and 8,192 for ThinkPRM. A
    long-thinking model may need more."""
    batch_size: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1)
    """How many replies a local critic writes at once. By default it is 64 or more, as memory allows."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """Variables for the critic's chat template, such as `{enable_thinking: false}`."""
    server: ServerConfig = ServerConfig()
    """How to call the critic, if it is given as a URL."""
