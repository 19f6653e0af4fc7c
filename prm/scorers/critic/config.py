"""Settings of a critic."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue

from prm.policies.base import ServerConfig
from prm.settings import MAY_CHANGE, Settings

# For each verdict of a model that gives no log-probabilities. ProcessBench votes with as many.
VOTES = 8


class CriticConfig(Settings):
    layout: Literal["processbench", "genprm", "thinkprm"] | None = Field(
        None, description="how it is asked; by default told from its name"
    )
    votes: int | None = Field(
        None,
        ge=1,
        le=256,
        description=f"replies a verdict; by default 1 with log-probabilities, else {VOTES}",
    )
    temperature: float | None = Field(None, gt=0, description="of votes; by default the layout's")
    max_new_tokens: int | None = Field(None, ge=1, description="of a reply; by default the layout's")
    batch_size: Annotated[int | None, MAY_CHANGE] = Field(None, ge=1, description="a local model's replies")
    chat_template_kwargs: dict[str, JsonValue] = Field({}, description="such as {enable_thinking: false}")
    server: ServerConfig = ServerConfig()
