"""A solver whose samples are runs in an environment. All runs take their turns in the same batches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from prm.agents.runs import LiveRun, Run
from prm.errors import InputError
from prm.policies.base import Request
from prm.records import Problem, Trace
from prm.samples import Sample, Solver
from prm.settings import derive_seed
from prm.text.messages import Message, as_messages


@dataclass(frozen=True)
class Agent(Solver):
    """A request's `prefix` is that of an earlier run, whose actions are replayed."""

    max_turns: int = 1

    def sample(
        self,
        problems: Sequence[Problem],
        requests: Sequence[Request],
        done: Callable[[int], None] | None = None,
    ) -> list[list[Sample]]:
        with self.live(
            [(p, r.prefix) for p, r in zip(problems, requests, strict=True) for _ in range(r.n)]
        ) as runs:
            remaining = iter(runs)
            groups = [[next(remaining) for _ in range(request.n)] for request in requests]
            while asked := [
                (request, alike)
                for request, group in zip(requests, groups, strict=True)
                for alike in _going(group)
            ]:
                wanted = [
                    Request(
                        alike[0].prompt,
                        n=len(alike),
                        seed=turn_seed(request.seed, alike[0]),
                        greedy=request.greedy,
                    )
                    for request, alike in asked
                ]
                for (_, alike), turns in zip(asked, self.policy.generate(wanted), strict=True):
                    for run, turn in zip(alike, turns, strict=True):
                        run.tokens += turn.tokens
                        run.take(turn)
                if done:
                    done(sum(run.verdict is not None for _, alike in asked for run in alike))
            return [[run.ended() for run in group] for group in groups]

    def adopt(self, solutions: Sequence[Trace]) -> list[Sample]:
        """Play logged runs again. The environment gives the outcome."""
        return [self._replayed(solution) for solution in solutions]

    def require_repeatable(self, sample: Sample) -> None:
        assert isinstance(sample, Run)
        if sample.decided:
            self._replayed(sample.trace(correct=sample.correct, credit=sample.credit), sample.problem)

    @contextmanager
    def live(self, starts: Sequence[tuple[Problem, str]]) -> Iterator[list[LiveRun]]:
        """A run for each problem and prefix."""
        with ExitStack() as stack:
            runs = [self._new(problem, stack) for problem, _ in starts]
            for run, (_, prefix) in zip(runs, starts, strict=True):
                run.begin(prefix)
            yield runs

    def _new(self, problem: Problem, stack: ExitStack) -> LiveRun:
        assert self.verifier.environment
        run = LiveRun(self.verifier.environment, problem, self.max_turns)
        stack.callback(run.session.close)
        return run

    def _replayed(self, trace: Trace, problem: Problem | None = None) -> Run:
        messages = [one for one in trace.segments if isinstance(one, Message)]
        if not trace.is_run or len(messages) < len(trace.segments):
            raise InputError(
                "With an `environment=`, each trace must be an agent's run, given as `messages`, and not "
                "text."
            )
        if (turns := len(trace.steps)) > self.max_turns:  # or the limit would fail rollouts from sound turns
            raise InputError(
                f"A run has {turns} turns, but a rollout may take only {self.max_turns} in all. Raise "
                "sampling.max_turns."
            )
        with ExitStack() as stack:
            run = self._new(problem or trace.problem, stack)
            run.replay(as_messages(trace.prompt), messages)
            if run.verdict is None:  # it ran out of turns, or whoever made the log ended it there
                stopped = turns == self.max_turns and trace.correct is False and not trace.credit
                run.verdict = "undecided" if stopped else run.session.outcome()
            ended = run.ended()
            logged = float(bool(trace.correct)) if trace.credit is None else trace.credit
            if trace.correct is not None and abs(logged - ended.credit) > 1e-6:
                raise run.session.unlike("the outcome", logged, ended.credit)
            return ended


def turn_seed(seed: int, run: LiveRun) -> int:
    return derive_seed(seed, run.lines)


def _going(group: Sequence[LiveRun]) -> list[list[LiveRun]]:
    """Those that have not ended. Runs that are alike so far share a request."""
    alike: dict[tuple[str, ...], list[LiveRun]] = {}
    for run in group:
        if run.verdict is None:
            alike.setdefault(tuple(run.lines), []).append(run)
    return list(alike.values())
