"""A run's problems, divided so that none is in two parts."""

import random
from dataclasses import dataclass

from prm.data import arithmetic
from prm.data.readers import DataConfig, Reader
from prm.data.records import Problem, prompt_text
from prm.errors import InputError
from prm_cli.recipe import GENERATED, ProblemsConfig


@dataclass(frozen=True)
class Splits:
    train: list[Problem]
    validation: list[Problem]
    test: list[Problem]


def load_splits(config: ProblemsConfig, seed: int, data: DataConfig | None = None) -> Splits:
    held_out = config.test + config.validation
    if config.source is None:
        raise InputError("No problems are named. Give --problems FILE, or problems.source in the recipe.")
    if config.source == GENERATED:
        if config.train is None or held_out + config.train > arithmetic.MAX_PROBLEMS:
            raise InputError(f"Set problems.train; at most {arithmetic.MAX_PROBLEMS} problems are generated.")
        problems = arithmetic.generate(held_out + config.train, seed)
    else:
        problems = list(Reader(config.source, data).problems())
    distinct = {prompt_text(problem.prompt): problem for problem in problems}
    problems = [
        problem
        for text, problem in distinct.items()
        if config.max_chars is None or len(text) + len(problem.solution or "") <= config.max_chars
    ]
    if len(problems) <= held_out:
        raise InputError(
            f"{config.source} has {len(problems)} distinct problems within problems.max_chars. That leaves "
            f"none to train on after problems.test and problems.validation hold out {held_out}."
        )
    random.Random(seed).shuffle(problems)
    return Splits(
        train=problems[held_out:][: config.train],
        validation=problems[config.test : held_out],
        test=problems[: config.test],
    )
