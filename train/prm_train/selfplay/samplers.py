"""Where self-play samples: on its ranks, on Ray workers, or on a vLLM server."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from prm.policies.adapters import AdapterServer
from prm.policies.base import Completion, Request
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup
from prm_train.selfplay.ray_samplers import ray_samplers
from prm_train.selfplay.setup import SelfPlaySetup

Generate = Callable[[Sequence[Request]], list[list[Completion]]]


class Sampler:
    """A policy that fetches the trained weights before its first sample, and again after `forget`."""

    def __init__(self, fetch: Callable[[], None], generate: Generate) -> None:
        self._fetch, self._generate, self._stale = fetch, generate, True

    def generate(
        self, requests: Sequence[Request], done: Callable[[int], None] | None = None
    ) -> list[list[Completion]]:
        if self._stale:
            self._fetch()
            self._stale = False
        groups = self._generate(requests) if requests else []
        if done:
            done(sum(map(len, groups)))
        return groups

    def forget(self) -> None:
        self._stale = True


@contextmanager
def open_sampler(
    setup: SelfPlaySetup, ranks: RankGroup[PolicyTrainer], scratch: Path, run: str
) -> Iterator[Sampler]:
    if setup.config.sampler_url:
        with closing(
            AdapterServer(setup.config.sampler_url, setup.sampling, setup.policy, scratch, run)
        ) as server:
            yield Sampler(
                partial(server.push, lambda to: ranks.do(PolicyTrainer.save_adapter, to)), server.generate
            )
    elif setup.config.on_ray:
        with ray_samplers(setup) as workers:
            yield Sampler(lambda: workers.push(ranks.do(PolicyTrainer.weights)), workers.generate)
    elif ranks.member.engine.world == 1:  # with no other rank to wait for, a signal can break sampling off
        yield Sampler(partial(ranks.do, PolicyTrainer.refresh_sampler), ranks.member.generate)
    else:
        yield Sampler(
            partial(ranks.do, PolicyTrainer.refresh_sampler),
            lambda asked: ranks.do(PolicyTrainer.generate, asked),
        )
