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
    """How to search. `adaptive` follows one trace, and samples again where the PRM doubts a step. `best_of_n`
    takes the whole solution with the highest reward, `vote` the answer with the highest sum of rewards, and
    `majority` the commonest answer. `beam`, `dvts` and `rebase` grow several traces step by step."""
    n: int = Field(8, ge=1, le=4096)
    """The size of the search: how many whole solutions it samples, or how many next steps in each round.
    `adaptive` spends at most about as many steps as this many solutions have."""
    width: int = Field(4, ge=1)
    """With `beam` and `dvts`, how many next steps are sampled from each kept trace. They keep `n / width`
    traces."""
    sure: float = Field(0.7, gt=0, le=1)
    """With `adaptive`, the score of a finished trace at which the search stops. Raise it for more accuracy
    and more tokens."""
    aggregate: Aggregate = "min"
    """How a trace's step scores become one reward. `forgiving` is like `min`, but forgives an error that the
    trace later mends; `prm run` does not take it. A tie goes to the trace whose worst steps are better."""
    curve: bool = False
    """Also search at the sizes 1, 2, 4 and so on up to `n`, for the summary's `curve`. That about doubles the
    work. `best_of_n`, `vote` and `majority` always get a curve, from the same samples."""
    compare: tuple[MethodName, ...] = ()
    """Further methods to run for comparison. Only their curves are reported."""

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
    """How a PRM guides the search for a solution."""
