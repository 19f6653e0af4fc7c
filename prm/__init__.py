"""Process reward models: a score for every step of a model's reasoning."""

from typing import TYPE_CHECKING

from prm.exports import on_demand

if TYPE_CHECKING:
    from prm.auditing.corrections import merge_corrections
    from prm.auditing.run import audit
    from prm.errors import AuthError, InputError, PRMError, Refused, ServiceError, Unavailable, VersionGone
    from prm.evaluation.run import evaluate
    from prm.evaluation.selection import select
    from prm.labelling.critiques import critique
    from prm.labelling.run import label
    from prm.records import Problem, Trace
    from prm.scorers.base import StepScorer
    from prm.scorers.client import AsyncClient, Client
    from prm.scorers.critic.scorer import Critic
    from prm.scorers.local import Scorer
    from prm.scorers.ranking import Ranking
    from prm.scoring import Failed, Failure, Item, ModelInfo, Scored, Scores, Usage
    from prm.searching.run import search
    from prm.tasks.base import Task
    from prm.tasks.environment import Environment
    from prm.text.messages import Message

__all__, __getattr__, __dir__ = on_demand(__name__, __file__, extra="model")
