"""Settings of the service."""

from pathlib import Path

from pydantic import Field

from prm.model.config import ScorerConfig


class ServeConfig(ScorerConfig):
    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535, description="0 takes a free one")
    public: bool = Field(False, description="allow an address other than loopback, open to all who reach it")
    replicas: int = Field(1, ge=1)
    threads: int | None = Field(
        None, ge=1, description="for each replica; by default the cores are shared out"
    )
    batch_wait_ms: float = Field(2.0, ge=0, description="how long a request waits for company")
    models_dir: Path | None = Field(None, description="the only folder that swaps load from")
