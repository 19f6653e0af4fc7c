"""A run's problems, divided so that none is in two parts."""

import random
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, chain
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.readers import Reader
from prm.io.text_rows import column_name
from prm.records import Preference, Problem, digest
from prm.tasks import arithmetic, identity, shop
from prm.text.messages import problem_key, prompt_text
from prm_recipes.recipe import ARITHMETIC, INVENTED, SHOP, ProblemsConfig, Recipe


@dataclass(frozen=True)
class Splits:
    train: list[Problem]
    validation: list[Problem]
    test: list[Problem]
    plain: list[Problem] = field(default_factory=list)  # those of `train`, with answers that have no analysis
    pairs: list[Preference] = field(default_factory=list)

    def digest(self) -> str:
        return " ".join(digest(part) for part in vars(self).values() if part)


def load_splits(recipe: Recipe) -> Splits:
    config, seed = recipe.problems, recipe.seed
    puzzles = _problems(recipe, 0) if config.test_ranks else []
    test = _own_test(recipe, ranked := list(filter(config.in_test, puzzles)))
    drawn = 0 if test else config.test
    held_out = drawn + config.validation
    taken = set(map(identity, test + ranked))  # even the ranked ones that `test` leaves out
    distinct = {(prompt_text(one.prompt), one.prefill): one for one in puzzles or _problems(recipe, held_out)}
    problems = [
        problem
        for problem in distinct.values()
        if identity(problem) not in taken
        and len(prompt_text(problem.prompt)) + len(problem.solution or "")
        <= (config.max_chars or float("inf"))
    ]
    if len(problems) <= held_out:
        short = " within problems.max_chars" if config.max_chars else ""
        raise InputError(
            f"{config.source} has {len(problems)} distinct problems{short}. That leaves none to train on "
            f"after problems.test and problems.validation hold out {held_out}. Lower those two, or add "
            "problems."
        )
    random.Random(seed).shuffle(groups := _groups(problems, recipe.data.group))
    problems, ends = list(chain.from_iterable(groups)), [0, *accumulate(map(len, groups))]
    drawn = ends[bisect_left(ends, drawn)]  # each part gets whole groups
    held_out = ends[min(bisect_left(ends, drawn + config.validation), len(groups))]
    taken = set(map(identity, problems[:held_out]))
    train = [problem for problem in problems[held_out:] if identity(problem) not in taken][: config.train]
    validation, test = problems[drawn:held_out], test or problems[:drawn]
    if not train:
        raise InputError(
            f"Every problem of {config.source} is held out, or is a copy of one that is, so none is left to "
            "train on."
        )
    plain, pairs = [], []
    if config.plain_column:
        trained = {prompt_text(problem.prompt) for problem in train}
        renamed = recipe.but(
            data=recipe.data.but(columns=recipe.data.columns | {"solution": config.plain_column})
        )
        plain = [p for p in _problems(renamed, 0) if p.solution and prompt_text(p.prompt) in trained]
    if config.pairs_file:
        unseen = {problem_key(problem.prompt) for problem in (*validation, *test)}
        every = Reader(_located(config, config.pairs_file), recipe.data.but(columns={})).preferences()
        pairs = [pair for pair in every if problem_key(pair.prompt) not in unseen]
        if not pairs:
            raise InputError(
                f"Every pair in {config.pairs_file} is of a test or validation problem, so none is left to "
                "train on."
            )
    return Splits(train, validation, test, plain, pairs)


def _groups(problems: list[Problem], column: str | None) -> list[list[Problem]]:
    """A problem whose cell is empty is a group by itself."""
    groups, wanted = dict[str | int, list[Problem]](), column_name(column or "")
    for number, problem in enumerate(problems):
        cells = {
            column_name(name): value
            for name, value in (problem.columns | {"category": problem.category}).items()
        }
        cell = cells.get(wanted) if column else None
        groups.setdefault(("" if cell is None else str(cell).strip().casefold()) or number, []).append(
            problem
        )
    if column and not any(isinstance(key, str) for key in groups):
        raise InputError(f"data.group is `{column}`, but no problem has a value in such a column.")
    return list(groups.values())


def _problems(recipe: Recipe, held_out: int) -> list[Problem]:
    config, seed = recipe.problems, recipe.seed
    if config.source is None:
        raise InputError("No problems are named. Give `problems=FILE`, or problems.source in the recipe.")
    generators: dict[str | None, Any] = {ARITHMETIC: arithmetic, SHOP: shop, **INVENTED}
    if generator := generators.get(config.source):
        if config.train is None or held_out + config.train > generator.MAX_PROBLEMS:
            raise InputError(
                "Set problems.train to the number of problems to generate. With the held-out ones, there "
                f"can be at most {generator.MAX_PROBLEMS}."
            )
        return list(generator.generate(held_out + config.train, seed))
    if config.train_file and not Path(config.source).is_dir():
        raise InputError(
            f"problems.train_file names a file inside the folder problems.source, but {config.source} is "
            "not a folder."
        )
    return list(
        recipe.reader(_located(config, config.train_file) if config.train_file else config.source).problems()
    )


def _own_test(recipe: Recipe, ranked: list[Problem]) -> list[Problem]:
    """Empty if the test problems are to be drawn from the others."""
    config, seed = recipe.problems, recipe.seed
    if config.test_file and config.source:
        return _limited(list(recipe.reader(_located(config, config.test_file)).problems()), config, seed)
    if config.test_ranks:
        if not ranked:
            first, last = config.test_ranks
            raise InputError(
                f"No puzzle in {config.source} has a `rank` from {first} to {last}. "
                "To hold out others, set problems.test_ranks=null, or problems.test_file."
            )
        return _limited(ranked, config, seed)
    if requests := INVENTED.get(config.source):
        if config.test > requests.MAX_PROBLEMS:
            raise InputError(f"At most {requests.MAX_PROBLEMS} problems are generated. Lower problems.test.")
        return requests.generate(config.test, seed, held_out=True)
    return []


def _limited(test: list[Problem], config: ProblemsConfig, seed: int) -> list[Problem]:
    limited = "test" in config.model_fields_set and config.test < len(test)
    return random.Random(seed).sample(test, config.test) if limited else test


def _located(config: ProblemsConfig, name: str) -> str | Path:
    """If the source is a folder, the file of that name anywhere in it."""
    if Path(name).is_absolute() or not (folder := Path(str(config.source))).is_dir():
        return name
    if len(found := [path for path in folder.rglob(Path(name).name) if path.match(name)]) != 1:
        raise InputError(f"{folder} must hold one file called {name}, and holds {len(found)}.")
    return found[0]
