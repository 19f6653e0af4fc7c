"""What a labelling worker is given, and what it gives back."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from prm.labelling.config import LabelRunConfig
from prm.labelling.labeller import Labelled, Labeller, NumberedProblem
from prm.labelling.reviewer import Reviewer
from prm.policies.base import SamplingConfig
from prm.policies.named import open_policy, policy_identity, policy_name
from prm.settings import is_url
from prm.solvers import open_solver
from prm.tasks.safety.config import OFFLINE
from prm.tasks.verifier import VerifierConfig

Label = Callable[[Sequence[NumberedProblem]], list[Labelled]]


@dataclass(frozen=True)
class LabelSetup:
    """All that a worker needs."""

    policy: str
    sampling: SamplingConfig
    label: LabelRunConfig
    verifier: VerifierConfig = field(default_factory=VerifierConfig)
    seed: int = 0

    @property
    def threaded(self) -> bool:
        """Servers batch for themselves, so each problem goes at its own pace. A local model takes chunks."""
        return is_url(self.policy) and (self.label.reviewer is None or is_url(self.label.reviewer.model))

    @property
    def devices(self) -> set[str | None]:
        """Those asked for by the models that a worker loads."""
        asked = [*self.verifier.judging.judges, *filter(None, [self.label.reviewer])]
        models = [(self.policy, self.sampling.device), *((one.model, one.device) for one in asked)]
        return {device for name, device in models if name != OFFLINE and not is_url(name)}

    @property
    def chunk(self) -> int:
        return 1 if self.threaded else max(1, self.sampling.fewest_at_once // self.label.samples)

    def fingerprint(self) -> dict[str, Any]:
        """What the labels depend on."""
        label = self.label.fingerprint()
        del label["problems"]  # a rerun may label more of them
        return {
            "policy": policy_identity(self.policy, self.sampling),
            "reviewer": label["reviewer"] and label["reviewer"].pop("model"),
            "sampling": self.sampling.fingerprint(),
            "label": label,
            "verifier": self.verifier.fingerprint(),
            "seed": self.seed,
        }

    @contextmanager
    def open(self) -> Iterator[Label]:
        with ExitStack() as stack:
            solver = stack.enter_context(open_solver(self.policy, self.sampling, self.verifier))
            policies, reviewer = [solver.policy], None
            if config := self.label.reviewer:
                policies.append(stack.enter_context(open_policy(config.model, config.sampling, chat=True)))
                reviewer = Reviewer(policies[1], policy_name(config.model, config.sampling))
            labeller = Labeller(solver, self.label, self.seed, reviewer)

            def label(problems: Sequence[NumberedProblem]) -> list[Labelled]:
                # What an earlier chunk left would change the rounding, and so a resumed run's samples.
                for policy in policies:
                    policy.forget()
                return labeller.label(problems)

            yield label


@dataclass(frozen=True)
class Workers:
    submit: Callable[[Sequence[NumberedProblem]], Future[list[Labelled]]]
    slots: int  # chunks that can be under way at once
    require_alive: Callable[[], None] = lambda: None
