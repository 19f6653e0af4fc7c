"""The solver that suits a task: one that writes solutions, or an agent in the task's environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prm.agents.agent import Agent
from prm.policies.base import Policy, SamplingConfig
from prm.policies.named import open_policy
from prm.samples import Solver
from prm.tasks.verifier import Verifier, VerifierConfig


def solver_for(policy: Policy, verifier: Verifier, config: SamplingConfig) -> Solver:
    if verifier.environment:
        return Agent(policy, verifier, config.split, config.max_turns)
    return Solver(policy, verifier, config.split)


@contextmanager
def open_solver(policy: str | Path, config: SamplingConfig, verifier: VerifierConfig) -> Iterator[Solver]:
    with Verifier(verifier) as verify, open_policy(policy, config) as opened:
        yield solver_for(opened, verify, config)
