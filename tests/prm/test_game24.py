import random
from fractions import Fraction

import pytest

from prm import InputError
from prm.io.readers import Reader
from prm.records import Problem
from prm.tasks import TASKS, task_of
from prm.tasks.game24 import solver
from prm.tasks.verifier import Verifier, VerifierConfig
from prm_recipes.problems import load_splits
from prm_recipes.recipe_files import load_recipe
from prm_recipes.tiny import puzzle_tokenizer


def verdict(response, prompt="4 5 6 10", name="auto"):
    with Verifier(VerifierConfig(name)) as verifier:
        return verifier.grade([(Problem(prompt=prompt, answer="24"), response)])[0]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("10 - 4 = 6 (left: 5 6 6)\n(10 - 4) * 5 - 6 = 24", "correct"),
        ("Answer: (10-4)*5-6=24.\n\n", "correct"),
        ("So the answer is **5 * (10 - 4) - 6 = 24**", "correct"),
        ("#### (10 \u2212 4) \u00d7 5 \u2212 6 = 24", "correct"),
        ("$\\boxed{\\left(10 - 4\\right) \\times 5 - 6 = 24}$", "correct"),
        ("<think>4 * 6 = 24</think>(10 - 4) x 5 - 6 = 24", "correct"),
        ("[10 - 4] * 5 - 6 = 24", "correct"),
        ("{10 - 4} * 5 - 6 = 24", "correct"),
        ("5(10 - 4) - 6 = 24", "correct"),
        ("- (10 - 4) * 5 - 6 = 24", "correct"),
        ("Step 4: (10 - 4) * 5 - 6 = 30 - 6 = 24", "correct"),
        ("\\[\n(10 - 4) \\cdot 5 - 6 = \\boxed{24}\n\\]", "correct"),
        ("```\n(10 - 4) * 5 - 6 = 24\n```\n", "correct"),
        ("{4 + 5} * 6 - 10 = 24", "wrong"),
        ("\\sqrt{(10 - 4) * 5 - 6} = 24", "undecided"),
        ("sqrt ((10 - 4) * 5 - 6) = 24", "undecided"),
        ("pi * (10 - 4) * 5 - 6 = 24", "undecided"),
        ("4 * 6 = 24", "wrong"),
        ("24 = 24", "wrong"),
        ("4 * 6 + 10 - 5 - 5 = 24", "wrong"),
        ("4 + 5 + 6 + 10 = 24", "wrong"),
        ("4 + 5 + 6 + 10 = 25", "wrong"),
        ("(10 - 4) * 5 - 6 = 25", "wrong"),
        ("4 * 6 + 5 // 10 = 24", "wrong"),
        ("10 ** 6 ** 5 ** 4 = 24", "wrong"),
        ("5 / (10 - 6 - 4) = 24", "wrong"),
        ("-(10 - 4) * 5 - 6 = 24", "undecided"),
        ("-6 + (10 - 4) * 5 = 24", "undecided"),
        ("Answer: -6 + (10 - 4) * 5 + 0 = 24", "undecided"),
        ("It is -(10 - 4) * 5 - 6 = 24", "undecided"),
        ("sqrt((10 - 4) * 5 - 6) = 24", "undecided"),
        ("(10 - 4) * 5 - 6 = 24\n10 - 4 = 6 (left: 5 6 6)", "undecided"),
        ("(10 - 4) * 5 - 6 = 24 or 4 * 6 = 24", "undecided"),
        ("(10 - 4) * 5 - 6", "undecided"),
        ("(10 - 4 * 5 - 6 = 24", "undecided"),
        ("#### 24", "undecided"),
        pytest.param("(" * 390 + " = 24", "undecided", id="deep"),
        pytest.param("1 + " * 10**5 + "1 = 24", "undecided", id="long"),
        ("", "undecided"),
    ],
)
def test_verdicts(response, expected):
    assert verdict(response) == expected


def test_fractions_are_exact():
    assert 8 / (3 - 8 / 3) != 24
    for response in ("8 / (3 - 8 / 3) = 24", "\\frac{8}{3 - \\frac{8}{3}} = 24"):
        assert verdict(response, "3 3 8 8") == "correct"


def test_random_expressions_agree_with_their_own_value():
    rng, found = random.Random(0), set()
    for _ in range(1500):
        numbers = [rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(4)]
        terms = [(Fraction(number), str(number)) for number in numbers]
        while len(terms) > 1:
            (a, left), (b, right) = (terms.pop(rng.randrange(len(terms))) for _ in range(2))
            values = {"+": a + b, "-": a - b, "*": a * b} | ({"/": a / b} if b else {})
            sign = rng.choice(list(values))
            terms.append((values[sign], f"({left} {sign} {right})"))
        found.add(said := verdict(f"{terms[0][1]} = 24", " ".join(map(str, numbers))))
        assert said == ("correct" if terms[0][0] == 24 else "wrong")
    assert len(found) == 2


def test_a_puzzle_goes_to_the_math_verifier_only_if_that_is_named():
    assert task_of(Problem(prompt="4, 5, 6, 10", answer="24")) is TASKS["game24"]
    assert (
        task_of(Problem(prompt="4 5 6 10", answer="25")) is task_of(Problem(prompt="4 * 6")) is TASKS["math"]
    )
    assert verdict("#### 24", name="math") == "correct"
    assert verdict("{4 + 4} * 5 * 1 = 24", "1 4 4 5") == "wrong"
    with pytest.raises(InputError, match="is a math problem"):
        verdict("4 * 6 = 24", "What is 4 * 6?", name="game24")


def test_examples_are_honest_and_the_tokeniser_writes_them_back():
    rng, tokenizer = random.Random(0), puzzle_tokenizer(solver.LARGEST)
    for number in range(300):
        numbers = tuple(sorted(rng.randint(1, 13) for _ in range(4)))
        problem = Problem(prompt=" ".join(map(str, numbers)), answer="24")
        example = task_of(problem).example(problem, number, rng)
        expression, _, value = example.solution.rpartition("\n")[2].partition(" = ")
        assert eval(expression) == int(value)
        assert (verdict(example.solution, example.prompt) == "correct") == (value == "24")
        assert value == "24" or number % 3 == 2 or not solver.winning_moves(numbers)
        assert tokenizer.decode(tokenizer.encode(example.solution)) == example.solution


def test_a_rank_that_is_written_with_a_point_is_kept(tmp_path):
    (table := tmp_path / "24.csv").write_text("Rank,Puzzles\n901.0,4 5 6 10\n")
    assert [one.rank for one in Reader(table).problems()] == [901]


def test_the_test_ranks_are_in_no_other_part_whatever_the_order(tmp_path):
    rows = ["901,4 5 6 10", "1,1 1 4 6", "2,10 6 5 4", "1000,1 2 4 7", "900,1 1 3 8", "1001,1 1 1 8"]
    (tmp_path / "24.csv").write_text("\n".join(["Rank,Puzzles", *rows]))
    keys = [("problems.source", str(tmp_path / "24.csv")), ("problems.validation", 1)]
    for limit in ([], [("problems.test", 1)]):
        splits = load_splits(load_recipe("game24", keys + limit))
        assert {one.rank for one in splits.test} <= {901, 1000} and len(splits.test) == 2 - len(limit)
        assert sorted(one.rank for one in splits.train + splits.validation) == [1, 900, 1001]
    with pytest.raises(InputError, match="has a `rank` from 5 to 6"):
        load_splits(load_recipe("game24", [*keys, ("problems.test_ranks", [5, 6])]))


def test_the_published_table_is_read_as_it_is(shared_data):
    problems = list(Reader(shared_data / "game24" / "24.csv").problems())
    assert (
        len(problems) == 1362
        and problems[900].essence() == Problem(prompt="4 5 6 10", answer="24", rank=901).essence()
    )
