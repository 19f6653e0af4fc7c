"""The pairwise loss: after the same prefix, a right step should score above a wrong one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from statistics import fmean

from torch.nn.functional import logsigmoid

from prm.model.reward_model import RewardModel
from prm_kernels import Segments, TreePlan
from prm_kernels.tree import step_places
from prm_train.objectives.base import Example, Losses, Objective, Totals
from prm_train.objectives.steps import StepExample


@dataclass(frozen=True)
class Pair(Example):
    """`segments` holds the prefix, the better step and then the worse: the tokens of the two traces' tree."""

    @property
    def traces(self) -> list[Segments]:
        *prefix, better, worse = self.segments
        return [[*prefix, better], [*prefix, worse]]


def siblings(examples: Sequence[StepExample]) -> Iterator[tuple[int, int, int]]:
    """Each distinct pair once: the example with the better step, that with the worse, and the step's number.

    A step that several traces hold counts with the mean of their labels.
    """
    nodes: dict[tuple[int, tuple[int, ...]], int] = {}
    children: dict[tuple[int, int], dict[int, tuple[int, list[float]]]] = {}
    for number, example in enumerate(examples):
        parent = nodes.setdefault((-1, tuple(example.segments[0])), len(nodes))
        steps = {place: step for step, place in enumerate(step_places(example.segments))}
        for place, segment in enumerate(example.segments[1:], 1):
            node = nodes.setdefault((parent, tuple(segment)), len(nodes))
            if (step := steps.get(place)) is not None and (target := example.targets[step]) is not None:
                children.setdefault((parent, step), {}).setdefault(node, (number, []))[1].append(target)
            parent = node
    for (_, step), family in children.items():
        rated = [(number, fmean(targets)) for number, targets in family.values()]
        yield from ((a, b, step) for (a, high), (b, low) in product(rated, rated) if high > low)


def pairs(examples: Sequence[StepExample]) -> Iterator[Pair]:
    for better, worse, step in siblings(examples):
        place = step_places(examples[better].segments)[step]
        yield Pair([*examples[better].segments[: place + 1], examples[worse].segments[place]])


class PairObjective(Objective[Pair]):
    """The mean of `-log sigmoid(better's logit - worse's logit)`."""

    def __init__(self, model: RewardModel) -> None:
        super().__init__()
        self.model = model

    def totals(self, batch: Sequence[Pair]) -> Totals:
        return {"pairs": len(batch)}

    def losses(self, plan: TreePlan, examples: Sequence[Pair], totals: Totals) -> Losses:
        last = plan.index(list(accumulate(map(len, plan.steps)))) - 1
        better, worse = self.model(plan)[0].logits[last].view(-1, 2).unbind(1)
        return {
            "loss": -logsigmoid(better - worse).sum() / totals["pairs"],
            "accuracy": (better > worse).sum() / totals["pairs"],
        }
