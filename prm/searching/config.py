"""Settings of a search."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from prm.job import JobSettings
from prm.scoring import Aggregate, smaller_sizes
from prm.searching.methods import METHODS
from prm.settings import Settings, one_of

MethodName = Annotated[str, one_of(METHODS)]


class SearchConfig(Settings):
    method: MethodName = "adaptive"
    n: int = Field(8, ge=1, le=4096, description="solutions; or next steps in each round")
    width: int = Field(4, ge=1, description="next steps for each trace that `beam` or `dvts` keeps")
    sure: float = Field(0.7, gt=0, le=1, description="a finished trace with this score ends `adaptive`")
    aggregate: Aggregate = "min"
    curve: bool = Field(False, description="also run a search by steps at 1, 2, 4 and so on")
    compare: tuple[MethodName, ...] = Field((), description="further methods, which give only their curves")

    @model_validator(mode="before")
    @classmethod
    def _from_several(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(names := given.get("method"), list | tuple) and names:
            return given | {"method": names[0]} | ({"compare": names[1:]} if names[1:] else {})
        return given

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys([self.method, *self.compare]))

    def sizes(self, method: str, in_turns: bool = False) -> list[int]:
        """Whole solutions give a curve for free."""
        curve = self.curve or self.compare or not (METHODS[method].stepwise or in_turns)
        return [*smaller_sizes(self.n), self.n] if curve else [self.n]


class SearchSettings(JobSettings):
    search: SearchConfig = SearchConfig()
