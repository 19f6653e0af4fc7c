from concurrent.futures import ThreadPoolExecutor

import pytest

from prm.data.readers import read_problems
from prm.data.records import Problem
from prm.verifiers.math import MathVerifier


@pytest.fixture(scope="module")
def judge():
    with MathVerifier(timeout=3) as verifier:
        yield lambda response, answer: verifier(Problem(prompt="p", answer=answer), response)


@pytest.mark.parametrize(
    ("response", "answer", "verdict"),
    [
        ("9 + 9 = 18\n#### 18", "18", "correct"),
        ("9 + 9 = 18\n#### 17", "18", "wrong"),
        ("#### 18\n\nQuestion: and 2 + 2?\n#### 4", "18", "correct"),
        ("#### Step 1\n#### 2. Add them\nSo \\boxed{\\frac{1}{2}}", "0.5", "correct"),
        ("#### $1,200", "1200", "correct"),
        ("#### 1200", "1,200", "correct"),
        ("The answer is 18 dollars.", "18", "correct"),
        ("The answer is that she has 18 eggs.", "18", "correct"),
        ("**Final Answer:** She makes $18 a day.", "18", "correct"),
        ("So the final answer is:\n18", "18", "correct"),
        ("The answer is $\\frac{1}{2}$ of the cake.", "0.5", "correct"),
        ("#### 18 (dollars)", "18", "correct"),
        ("#### 1. **Add**\nso \\boxed{18}", "18", "correct"),
        ("#### x^2+1", "x^2+1", "correct"),
        ("#### x^2+1", "1", "wrong"),
        ("#### sqrt(2)", "2", "wrong"),
        ("#### 3 and 5", "5", "wrong"),
        ("#### 10\\,000", "10000", "correct"),
        ("#### 2 1/2", "2.5", "correct"),
        ("#### 1.8 million", "1800000", "correct"),
        ("#### 5 apples or 6 apples", "5", "undecided"),
        ("The answer is eighteen.", "18", "undecided"),
        ("It comes to x^2 + 1", "1", "undecided"),
        ("#### \u22127", "-7", "correct"),
        ("So she has 12-5 = 7 left.", "7", "correct"),
        ("\\boxed{0.0000001}", "0.0000002", "wrong"),
        ("\\boxed{x+y=0}", "x-y=0", "wrong"),
        ("I do not know.", "18", "undecided"),
        ("9 + 9 = 18\n#### ", "18", "undecided"),
        ("", "18", "undecided"),
    ],
)
def test_verdicts(judge, response, answer, verdict):
    assert judge(response, answer) == verdict


def test_it_works_off_the_main_thread(judge):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(judge, "\\boxed{3/4}", "0.75").result() == "correct"


def test_a_hopeless_comparison_ends_and_the_next_one_works(judge):
    assert judge("\\boxed{9^{9^{9^9}}}", "5") in ("wrong", "undecided")
    assert judge("#### 5", "5") == "correct"


def test_real_gsm8k_solutions_are_accepted(judge, shared_data):
    problems = read_problems(shared_data / "gsm8k" / "test.jsonl")
    assert {judge(problem.solution, problem.answer) for problem in problems} == {"correct"}
