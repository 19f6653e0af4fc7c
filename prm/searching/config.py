"""Settings of a search."""

from typing import Annotated

from pydantic import Field

from prm.job import JobSettings
from prm.scoring import Aggregate, smaller_sizes
from prm.searching.methods import METHODS
from prm.settings import Settings, one_of


class SearchConfig(Settings):
    method: Annotated[str, one_of(METHODS)] = "beam"
    n: int = Field(8, ge=1, le=4096, description="solutions; or, in a beam, next steps in each round")
    width: int = Field(4, ge=1, description="next steps for each trace that a beam keeps")
    aggregate: Aggregate = "min"
    curve: bool = Field(False, description="also run a beam at 1, 2, 4 and so on; the others always are")

    @property
    def sizes(self) -> list[int]:
        curve = self.curve or not METHODS[self.method].stepwise
        return [*smaller_sizes(self.n), self.n] if curve else [self.n]


class SearchSettings(JobSettings):
    search: SearchConfig = SearchConfig()
