import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm import InputError, PRMError
from prm.answers import equivalence
from prm.answers.equivalence import same_answer, spelled_alike
from prm.answers.finding import final_answer
from prm.io.readers import Reader
from prm.records import Problem
from prm.tasks.math import verify
from prm.tasks.verifier import Verifier, VerifierConfig

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def judge(response, answer):
    return verify(Problem(prompt="p", answer=answer), response)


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
        ("#### 5 apples or 6 apples", "5", "wrong"),
        ("The answer is eighteen.", "18", "correct"),
        ("#### eighteen", "18", "correct"),
        ("Eighteen", "18", "correct"),
        ("The answer is 18. To check: 9 + 9 = 18, and 20 - 2 too.", "18", "correct"),
        ("The answer is 18, because 9 + 9 is twice 9.", "18", "correct"),
        ("The answer is 18 eggs for 2 days", "18", "correct"),
        ("The answer is 18.\nI hope that helps! Ask me 2 more.", "18", "correct"),
        ("The answer is 5. Wait, no.\nThe answer is 18.", "18", "correct"),
        ("\\boxed{5}\\sqrt{2}", "5", "wrong"),
        ("$\\boxed{5}\\sqrt{2}$.", "5\\sqrt{2}", "correct"),
        ("\\[\\boxed{5}^2\\]", "5", "wrong"),
        ("The answer is $-\\boxed{5}$.", "-5", "correct"),
        ("- \\boxed{5}", "5", "correct"),
        ("The answer is \\boxed{5} million.", "5000000", "correct"),
        ("答案是\\boxed{3}万。", "3", "wrong"),
        ("It is $\\boxed{5}$ km away.", "5 cm", "wrong"),
        ("It is \\boxed{5} in all.", "5 cm", "correct"),
        ("It is $\\boxed{90}^\\circ$.", "90", "correct"),
        ("$\\frac{\\boxed{5}}{2}$", "5", "undecided"),
        ("The answer isn't \\boxed{8}.", "8", "undecided"),
        ("The answer is 5. No wait, it is 6.", "5", "undecided"),
        ("The answer is 5. Actually, that is wrong.", "5", "undecided"),
        ("Suppose the answer is 5.", "5", "undecided"),
        ("So n is divisible by 5.", "5", "undecided"),
        ("Now we move on to step 5.", "5", "undecided"),
        ("We divide both sides by 2.", "2", "undecided"),
        ("答案是3个半小时。", "3", "undecided"),
        ("\\boxed{\\min(x,100)}", "x", "undecided"),
        ("\\boxed{1.00000}", "\\frac{1000001}{1000000}", "wrong"),
        ("The answer is not 18.", "18", "undecided"),
        ("The answer is more than 18.", "18", "undecided"),
        ("It is 17 or 18", "18", "wrong"),
        ("So \\boxed{18}.\n\nQuestion: and 2 + 2?\nSo \\boxed{4}.", "18", "correct"),
        ("The answer is 18.\nQ: and 2 + 2?\nA: 4", "4", "wrong"),
        ("Problem: what is 9 + 9?\nThe answer is 18.", "18", "correct"),
        ("<answer>18</answer>", "18", "correct"),
        ("The answer is:\n\\[\n\\frac{1}{2}\n\\]", "0.5", "correct"),
        ("The answer is \\(x = 5\\).", "5", "correct"),
        ("The roots are $\\boxed{3}$ and $\\boxed{5}$.", "3, 5", "correct"),
        ("$\\boxed{3}$ or $\\boxed{5}$", "5", "wrong"),
        ("$\\boxed 9$.", "9", "correct"),
        ("<think>\\boxed{18}</think>It is \\boxed{17}", "18", "wrong"),
        ("So #### 17\n</think>\nThe answer is 18.", "18", "correct"),
        ("<think>\\boxed{18}</think>", "18", "undecided"),
        ("<think>\\boxed{18}", "18", "undecided"),
        ("The answer is Evelyn.", "\\text{Evelyn}", "correct"),
        ("The answer is unknown.", "18", "undecided"),
        ("It comes to x^2 + 1", "1", "wrong"),
        ("#### \u22127", "-7", "correct"),
        ("So she has 12-5 = 7 left.", "7", "correct"),
        ("\\boxed{0.0000001}", "0.0000002", "wrong"),
        ("\\boxed{x+y=0}", "x-y=0", "wrong"),
        ("#### **1. Find 3 parts**\n#### 🧮 2 more\n#### (a) Sum\nSo \\boxed{18}", "18", "correct"),
        ("#### x^2+1\nI hope that helps.", "x^2+1", "correct"),
        ("The answer is $2k+2$ in general.", "2", "wrong"),
        ("The answer is 12π square units.", "12", "wrong"),
        ("The answer is 12π square units.", "12\\pi", "correct"),
        ("The answer is 5. Wait, the answer is 18. I hope the answer is clear.", "18", "correct"),
        ("Answer:\n1. Add them.\nShe has 18 eggs.", "18", "correct"),
        ("She has 18 eggs.\n\nQuestion: and 2 + 2?\n#### 4", "18", "correct"),
        ("Tom has 5 more eggs than Ann.", "5", "correct"),
        ("He ends with -$5.", "-5", "correct"),
        ("So he works 34 hours in 4 weeks.", "34", "undecided"),
        ("So x = 3 or x = 5.", "5", "wrong"),
        ("So it is 2x.", "2", "wrong"),
        ("The point is (3, 4).", "4", "wrong"),
        ("It isn't 18.", "18", "undecided"),
        ("\\[x = \\boxed{3} \\quad \\text{or} \\quad x = \\boxed{5}\\]", "3, 5", "correct"),
        ("Step 1: Read it.\n**Question:** How many?\nSo \\boxed{18}", "18", "correct"),
        ("Final answer: The value of $x$ is 5.", "5", "correct"),
        ("The answer is $5$ or maybe 6.", "5", "undecided"),
        ("#### Two cases\nSo \\boxed{18}", "18", "correct"),
        ("The answer is 5. Wait, no.\nThe answer is eighteen.", "18", "correct"),
        ("Answer: Let's check the 2 options.\nThe answer is (B).", "B", "correct"),
        ("La respuesta es menos 14.", "14", "wrong"),
        ("Die Antwort ist nicht 7.", "7", "undecided"),
        ("The answer is 3 gazillion.", "3", "undecided"),
        ("The side is the square root of 3.", "3", "undecided"),
        ("I don't think it is 18.", "18", "undecided"),
        ("Is it 18?", "18", "undecided"),
        ("11 + 4", "15", "undecided"),
        ("So \\boxed{12}. Wait, that is wrong. The answer is 15.", "12", "wrong"),
        ("It is \\boxed{3} or maybe \\boxed{5}", "5", "wrong"),
        (
            "So \\boxed{5}<|im_end|>\n<|im_start|>user\n4+4?<|im_end|>\n<|im_start|>assistant\n\\boxed{8}",
            "5",
            "correct",
        ),
        ("答案是5。\n\n问题:4加4是多少?\n答案是8。", "5", "correct"),
        ("答案是负7。", "7", "wrong"),
        ("所以答案不是7。", "7", "undecided"),
        ("答案是三分之一。", "1/3", "correct"),
        ('```json\n{"steps": "2 + 3", "answer": "\\\\frac{1}{2}"}\n```', "0.5", "correct"),
        ("After 3 weeks, Mia has 28 stickers.", "28", "correct"),
        ("So \\boxed{5}", "Add them.\nThe answer is 5.", "correct"),
        ("\\boxed{0.25\\%}", "\\frac14", "undecided"),
        ("\\boxed{5000\\%}", "50", "undecided"),
        ("\\boxed{1\\%}", "1", "undecided"),
        ("\\boxed{100\\%}", "1", "undecided"),
        ("\\boxed{4:30}", "4:30 p.m.", "undecided"),
        ("I do not know.", "18", "undecided"),
        ("9 + 9 = 18\n#### ", "18", "undecided"),
        ("", "18", "undecided"),
    ],
)
def test_verdicts(response, answer, verdict):
    assert judge(response, answer) == verdict


RIGHT = r"""
10{,}000 = 10000 | 10,\!000 = 10,000 | 10 000 = 10000 | 1,000.50 = 1000.5 | \$18.00 = 18 | €18 = 18
018 = 18 | -\$5 = -5 | +5 = 5 | .5 = \frac12 | 1e3 = 1000 | 2.5E-4 = 0.00025 | 3 \times 10^{8} = 300000000
10^{-7} = 0.0000001 | ½ = 0.5 | 2½ = 2.5 | 2\frac{1}{2} = 5/2 | -2 1/2 = -2.5 | \dfrac{6}{8} = 0.75
√2 = \sqrt{2} | 2π = 2\pi | x² = x^2 | sqrt(8) = 2\sqrt2 | pi/2 = \frac{\pi}{2} | 45° = 45^\circ
45 degrees = 45 | 50\% = 0.5 | 50 percent = 50\% | 50% = 50 | twenty-one = 21 | one hundred and five = 105
two thousand three hundred = 2300 | a dozen = 12 | negative seven = -7 | three quarters = 0.75
one half = 1/2 | two and a half = 2.5 | three point one four = 3.14 | \$2 billion = 2000000000
1.8\text{ million} = 1,800,000 | 18 \text{ dollars} = 18 | 5cm = 5 | 5 cm = 5\text{ centimeters}
15\mbox{ cm}^2 = 15 | 60 km/h = 60 | 0.333333 = 1/3 | 3.14159265 = \pi
18.000000000000004 = 18 | 2^{-80} = 4^{-40} | B = \text{(B)} | (B) 12 = B | Yes = yes | \text{East} = east
5, 3 = 3, 5 | (1, 2) = \left(1,2\right) | ab = ba | (x+1)^2 = x^2+2x+1
\frac{\sqrt2}{2} = \frac{1}{\sqrt2} | 3:4 = 3/4 | 0 = -0 | 5! = 120 | 0.1+0.2 = 0.3
two and a half hours = 2.5 | half a million = 500000 | 2 Millions = 2000000 | $1.8M = 1800000 | 25°C = 25
3 hundredths = 0.03 | 7 dozen = 84 | 18 in total = 18 cm | 60 miles per hour = 60 mph
9 square inches = 9\text{ inches}^2 | 18 (9 \times 2) = 18 | 1/2 (or 0.5) = 0.5 | \textbf{(B) } 18 = 18
\frac{10}{3} \approx 3.33 = 10/3 | a - b = -b + a | 12.5 = 12,5
2{,}5 = 2.5 | 1.234,5 = 1234.5 | 100 cm = 1 m | 90^\circ = \pi/2 | 16:30 = 4:30 pm | 0.(3) = 1/3
\sin^2 x+\cos^2 x = 1 | \log_2 8 = 3 | \sqrt[3]{-8} = -2 | \binom{5}{2} = 10 | e^{i\pi} = -1
x<1 \text{ or } x>3 = (-\infty,1)\cup(3,\infty) | x\neq2 = \mathbb{R}\setminus\{2\} | 1\pm2 = 3, -1
y=2x+3 = 2x-y+3=0 | y=2, x=1 = (1,2) | 2:4:6 = 1:2:3 | \sqrt{g/l} = \sqrt g/\sqrt l | 3万 = 30000
"""
WRONG = r"""
2^{-80} = 2^{-81} | 5 = 3 and 5 | 1e-9 = 1e-10 | 10^{-20} = 0 | 0 = 2^{-80}
\sqrt{2}\cdot 10^{-30} = 10^{-30} | -7 = 7 | 1000001 = 1000000
12345678901234567890 = 12345678901234567891 | 10^{70}+1 = 10^{70} | 0.33 = 1/3 | 3.14 = \pi | 0.9999999 = 1
1.8 million = 1.8 | 2 1/2 = 1 | 5 cm = 5 m | 2 pi = 2 | 2 xy = 2 | 2x = 2 | 3i = 3 | seat = east | no = yes
C = \text{(B)} | (2, 1) = (1, 2) | [1, 2) = [1, 2] | 1,2 = 12 | eighty = 18 | 0.5\% = 50\% | 5 = 0.5
R = r | x=2^{-80} = 2^{-81} | (10^{-20},1) = (10^{-21},1) | 2 (3+4) = 2 | a - b = b - a
5 cm^2 = 5 cm^3 | \sqrt{x^2} = x | \ln x = \ln|x| | f(2x) = 2f(x) | 2x=10 = x=5 | ABC = CBA | 7 dozen = 7
(D) 42 = (C) 42 | x>1 = y>1 | 2a<b = 2a>b | \lfloor n/2\rfloor = \lceil n/2\rceil
"""


@pytest.mark.parametrize(
    ("pair", "verdict"),
    [
        (pair, verdict)
        for table, verdict in ((RIGHT, "correct"), (WRONG, "wrong"))
        for pair in table.strip().replace("\n", " | ").split(" | ")
    ],
)
def test_answers_as_a_teacher_marks_them(pair, verdict):
    given, reference = pair.split(" = ")
    assert judge(f"So \\boxed{{{given}}}.", reference) == verdict
    assert judge(f"The answer is {given}.", reference) == verdict


@seeded
@given(st.integers(-(10**15), 10**15), st.sampled_from([",", "\\,", "{,}", " ", "\u202f", ""]))
def test_any_grouping_of_digits_is_read_exactly(number, separator):
    assert same_answer(final_answer(f"#### {number:,} in all".replace(",", separator)), str(number))


@pytest.mark.parametrize(
    "piece",
    [
        "\\boxed{",
        "\\boxed{1}",
        "answer is ",
        "#### ",
        " ",
        "one ",
        "1,",
        "$",
        "*",
        "(",
        "\\[",
        "<answer>",
        "</s>",
        "\\{\\pm",
    ],
)
def test_endless_repetition_is_no_answer(piece):
    assert judge(piece * 50_000, "7") != "correct"


def test_the_cases_that_were_written_to_provoke_faults(shared_data):
    rows = list(
        map(json.loads, (shared_data.parent / "cases" / "answers.jsonl").read_text("utf-8").splitlines())
    )
    accepted = [judge(row["response"], row["answer"]) == "correct" for row in rows]
    assert accepted == [row["expected"] == "correct" for row in rows]


TOKENS = r"""12 3 0 0.5 x y e i + - / ^ _ ! , : = < ( ) [ ] { } | % $ . & A or cm 万 一 \frac \sqrt \pm \{ \}
\cup \in \infty \sin \log \text{ \\ \approx \begin{pmatrix} \end{pmatrix} \binom"""
PIECES = [*TOKENS.split(), " "]
scrambled = st.lists(st.sampled_from(PIECES), min_size=1, max_size=9).map("".join)


@settings(seeded, max_examples=1500)
@given(scrambled, scrambled)
def test_any_text_gets_a_verdict_that_grading_and_voting_share(first, second):
    verdict = same_answer(first, second)
    assert bool(verdict) == bool(same_answer(second, first))
    assert bool(verdict) == (len(set(spelled_alike([first, second]))) == 1) or first == second
    assert judge(first, second.strip() or None) in ("correct", "wrong", "undecided")


polynomials = st.lists(st.integers(-9, 9), min_size=4, max_size=4)


@seeded
@given(polynomials, polynomials)
def test_polynomials_are_equal_only_if_their_coefficients_are(first, second):
    def expanded(numbers):
        return "+".join(f"({number})x^{{{power}}}" for power, number in enumerate(numbers))

    nested = "{}+x*({}+x*({}+x*({})))".format(*first)
    assert same_answer(nested, expanded(first)) and same_answer(nested, expanded(second)) == (first == second)


def test_a_pool_is_not_compared_pair_by_pair(monkeypatch):
    compared, compare = [], equivalence._same_answer
    monkeypatch.setattr(equivalence, "_same_answer", lambda *pair: compared.append(pair) or compare(*pair))
    answers = [form.format(n) for n in range(1, 161) for form in ("x^2+{}", "{}+x \\cdot x", "(1, {})")]
    assert len(set(spelled_alike(answers))) == 320 and len(compared) < 2 * len(answers)


def test_a_user_s_own_verifier(tmp_path, monkeypatch):
    (tmp_path / "my_checks.py").write_text(
        "def check(p, text): return {'a': True, 'b': None, 'c': 1.5, 'e': 0.5}[text]"
    )
    monkeypatch.syspath_prepend(tmp_path)
    problem = Problem(prompt="p", answer="a")
    with Verifier(VerifierConfig("my_checks:check")) as verify:
        assert verify.grade([(problem, text) for text in "abe"]) == ["correct", "undecided", 0.5]
        for text, cause in (("c", "gave 1.5"), ("d", "KeyError")):
            with pytest.raises(PRMError, match=cause):
                verify.grade([(problem, text)])
    with pytest.raises(InputError, match="Cannot import"), Verifier(VerifierConfig("my_checks:nope")):
        pass


def test_it_works_off_the_main_thread():
    with ThreadPoolExecutor(1) as pool:
        for answer in ("3/4", "3/2^2"):
            assert pool.submit(judge, f"\\boxed{{{answer}}}", "0.75").result() == "correct"


def test_a_hopeless_comparison_ends_and_the_next_one_works():
    assert judge("\\boxed{9^{9^{9^9}}}", "5") in ("wrong", "undecided")
    assert judge("#### \\sqrt{25}", "5") == "correct"


@pytest.mark.parametrize("name", ["gsm8k", "math500"])
def test_every_reference_solution_is_accepted(shared_data, name):
    problems = list(Reader(shared_data / name / "test.jsonl").problems())
    assert [p for p in problems if judge(p.solution, p.answer) != "correct"] == []


def test_another_problem_s_solution_is_not(shared_data):
    pairs = pairwise(Reader(shared_data / "math500" / "test.jsonl").problems())
    accepted = [(a.answer, b.answer) for a, b in pairs if judge(a.solution, b.answer) == "correct"]
    assert [(a, b) for a, b in accepted if a != b] == [("5", "x=5")]


def test_agreement_with_qwen_s_flags(shared_data):
    """Its grader calls nine right answers wrong: eight times "4:30 p.m.", and once 10000 for 10{,}000."""
    solutions = list(Reader(shared_data / "bon_qwen_math" / "math_cot_100.jsonl").answered())
    apart = [
        (s.answer, s.correct) for s in solutions if (judge(s.response, s.answer) == "correct") != s.correct
    ]
    assert len(solutions) == 800 and apart == [("\\text{4:30 p.m.}", False)] * 8 + [("10{,}000", False)]


def test_agreement_with_published_verdicts(shared_data):
    path = shared_data / "gsm8k" / "example_model_solutions.jsonl"
    agreed = [(judge(s.response, s.answer) == "correct") == s.correct for s in Reader(path).answered()]
    assert len(agreed) == 5276 and sum(agreed) >= 0.995 * 5276


@pytest.mark.parametrize("word", ["\u0131", "\u0130"])
def test_a_letter_that_only_folds_to_a_number_s_is_no_number(word):
    for said, answer in (f"5 m{word}llion", "5000000"), (f"f{word}ve", "5"), (f"f{word}ve", "0"):
        assert judge(f"#### {said}", answer) != "correct"
