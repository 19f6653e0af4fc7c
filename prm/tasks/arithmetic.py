"""Generated problems whose every step can be checked, so that label quality is measured and not assumed."""

import random
from collections.abc import Sequence

from prm.records import Problem
from prm.text.messages import Prompt, prompt_text

LARGEST = 19
# Operators carry their spaces, so a number is the same token wherever it stands.
VOCABULARY = [*map(str, range(LARGEST + 1)), " + ", " - ", " = ", "#### ", "\n"]
MAX_PROBLEMS = 500_000  # well under the number that exist, so that drawing distinct ones stays quick


def generate(count: int, seed: int) -> list[Problem]:
    """Distinct problems such as `7 + 5 - 3 + 9`: 3 to 5 operations, operands 1 to 9, values 0 to 19."""
    if count > MAX_PROBLEMS:
        raise ValueError(f"At most {MAX_PROBLEMS} problems can be generated.")
    rng = random.Random(seed)
    problems: dict[str, Problem] = {}
    while len(problems) < count:
        value = rng.randint(1, 9)
        prompt = str(value)
        for _ in range(rng.randint(3, 5)):
            change = rng.choice([n for n in range(-9, 10) if n and 0 <= value + n <= LARGEST])
            prompt += f" + {change}" if change > 0 else f" - {-change}"
            value += change
        problems[prompt] = Problem(prompt=prompt, answer=str(value), solution="\n".join(solve(prompt)))
    return list(problems.values())


def solve(prompt: str) -> list[str]:
    first, *rest = prompt.split()
    value, steps = int(first), []
    for sign, operand in zip(rest[::2], rest[1::2], strict=True):
        result = value + int(sign + operand)
        steps.append(f"{value} {sign} {operand} = {result}")
        value = result
    return [*steps, f"#### {value}"]


def first_error(prompt: Prompt, steps: Sequence[str]) -> int | None:
    """The first step that departs from the solution. For reporting only: nothing trains on it."""
    solution = solve(prompt_text(prompt))
    return next((i for i, step in enumerate(steps) if solution[i : i + 1] != [step]), None)
