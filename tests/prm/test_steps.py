import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm.answers.finding import final_answer
from prm.text.marks import THINKING_PAIRS
from prm.text.steps import join_steps, split_steps, step_spans
from prm.text.transcripts import plain, split_query

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
KINDS = ["lines", "paragraphs", "numbered", "tags", "auto"]
PIECES = [
    "a",
    "π",
    " ",
    "\n",
    "\n\n",
    "\r\n",
    "\u2028",
    "```",
    "$$",
    "\\[",
    "\\]",
    "Step 1:",
    "<Step>",
    "</think>",
]


@pytest.mark.parametrize(
    ("text", "rule", "steps"),
    [
        ("a\u2028b\r\nc", "lines", ["a\u2028b", "c"]),
        ("a\nb\n \nc", "paragraphs", ["a\nb", "c"]),
        ("a\nb\n", "auto", ["a", "b"]),
        ("<Step 1>a</Step 1><Step 2>b</Step 2>", "tags", ["a", "b"]),
        ("a\nb\n\n", "auto", ["a", "b"]),
        ("a\nb\n\nc", "auto", ["a", "b", "c"]),
        (
            "So:\nStep 1: a\n\nb, as in Step 1: c\n**Step 2**: d",
            "numbered",
            ["So:", "Step 1: a\n\nb, as in Step 1: c", "**Step 2**: d"],
        ),
        (
            "<Analysis>[<Step>a\n\nb</Step> <Step>c</Step>]</Analysis><Final Answer>d</Final Answer>",
            "auto",
            ["a", "b", "c", "d"],
        ),
        ("<think>\na\n\nb</think>c\nd", "paragraphs", ["a", "b", "c\nd"]),
        ("a\n\nb\n</think>\n\nc", "paragraphs", ["a", "b", "c"]),
        ("a\n```py\nx\n\nStep 2: y\n```\nb", "auto", ["a", "```py\nx\n\nStep 2: y\n```", "b"]),
        ("````\n```\nx\n````\nb", "lines", ["````\n```\nx\n````", "b"]),
        ("a\n```\nx\n\ny", "lines", ["a", "```", "x", "y"]),
        ("```x``` a\nb", "lines", ["```x``` a", "b"]),
        ("a $$\nx\n\n$$\n\\[\ny\n\\]\nb", "lines", ["a $$\nx\n\n$$", "\\[\ny\n\\]", "b"]),
        (
            "\\begin{align*}\nx \\\\[2pt]\ny\n\\end{align*}\nb",
            "lines",
            ["\\begin{align*}\nx \\\\[2pt]\ny\n\\end{align*}", "b"],
        ),
        ("for x in y:\n    s += x\n\treturn s", "lines", ["for x in y:", "    s += x", "\treturn s"]),
        ("    a\n\n  b", "paragraphs", ["    a", "  b"]),
        ("a\n<answer>\n5\n</answer><|im_end|>", "paragraphs", ["a", "5"]),
        ("Sure.\n<think>a</think>b<|eot_id|>\n<|endoftext|>", "lines", ["Sure.", "a", "b"]),
        ("a<|im_end|>b", "lines", ["a<|im_end|>b"]),
        ("Write `<think>` first.", "lines", ["Write `<think>` first."]),
        ("```py\na\nb\n```py\nc\n```", "lines", ["```py", "a", "b", "```py\nc\n```"]),
        ("It costs $$\nb\n$$c$$\nd\n$$e$$", "lines", ["It costs $$", "b", "$$c$$", "d", "$$e$$"]),
        ("\\[ a\nb\n\\[\nc\n\\]", "lines", ["\\[ a", "b", "\\[\nc\n\\]"]),
        ("It costs $$\nb", "lines", ["It costs $$", "b"]),
        ("a\nb\nc\nd\ne\nf", "lines:3", ["a\nb", "c\nd", "e\nf"]),
        ("aaaaaaaa\nb\nc\nd", "lines:2", ["aaaaaaaa", "b\nc\nd"]),
        ("a\nb\nc\nd</think>e\nf", "lines:3", ["a\nb", "c\nd", "e\nf"]),
    ],
)
def test_steps(text, rule, steps):
    assert split_steps(text, rule) == steps


@pytest.mark.parametrize(("opening", "closing"), THINKING_PAIRS)
def test_any_family_s_thinking_is_cut_and_graded_alike(opening, closing):
    text = f"{opening}\nMaybe \\boxed{{12}}.\nNo.\n{closing}The answer is 15."
    assert split_steps(text, "lines") == ["Maybe \\boxed{12}.", "No.", "The answer is 15."]
    assert (final_answer(text), final_answer(text.partition(closing)[0])) == ("15", None)


@pytest.mark.parametrize("stray", ["```", "```python", "~~~", "$$", "\\[", "\\begin{align}"])
@pytest.mark.parametrize(
    "later", ["", "$$\nx\n$$", "```\nx\n```", "\\[\nx\n\\]", "\\begin{align}\nx\n\\end{align}"]
)
def test_one_stray_mark_cannot_swallow_a_trace(stray, later):
    lines = [f"So we add one more and get {number}." for number in range(400)]
    steps = split_steps("\n".join([stray, *lines[:200], later, *lines[200:]]), "auto")
    assert set(lines) <= set(steps)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_limit_s_cuts_stay_put_until_the_text_has_about_doubled(seed, opening):
    rng = random.Random(seed)
    text = opening + "\n\n".join("x" * rng.randint(20, 300) for _ in range(200))
    seen, reread = set(), 0
    for poll in range(1, 101):
        spans = step_spans(text[: len(text) * poll // 100], "paragraphs:16")
        new = {tuple(spans[:count]) for count in range(1, len(spans))} - seen  # the last is still growing
        seen, reread = seen | new, reread + sum(prefix[-1][1] - prefix[-1][0] for prefix in new)
        assert len(spans) <= 16 and (poll < 10 or len(spans) >= 8)
    assert reread < 3 * len(text)


def test_spans_count_characters():
    assert step_spans(" 🙂\r\nb\n \n\nc", "lines") == [(1, 2), (4, 5), (9, 10)]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.sampled_from(KINDS), st.integers(1, 5))
def test_only_white_space_and_tags_are_lost_and_merging_only_joins(text, kind, limit):
    spans, merged = step_spans(text, kind), step_spans(text, f"{kind}:{limit}")
    assert all(text[a:b].lstrip(" \t") == text[a:b].strip() != "" for a, b in spans)
    for (_, stop), (start, _) in pairwise([(0, 0), *spans, (len(text), 0)]):
        assert stop <= start and not text[stop:start].replace("<Step>", "").replace("</think>", "").strip()
    assert len(merged) == min(limit, len(spans))
    assert all(sum(a <= start and stop <= b for a, b in merged) == 1 for start, stop in spans)


@seeded
@given(st.text("ab \n\r\t\u2028π"), st.sampled_from(["lines", "paragraphs", "tags"]))
def test_joined_steps_split_as_before(text, rule):
    steps = split_steps(text.lstrip(), rule)
    assert split_steps(join_steps(steps, rule), rule) == steps


def test_brackets_and_bars_that_are_no_marks_stay():
    assert split_steps("<Analysis>[0,1] holds x in [0,1]</Analysis>", "auto") == ["[0,1] holds x in [0,1]"]
    assert split_steps("<ANSWER>\n4\n</ANSWER>", "auto") == ["4"] and plain("<|x|> = 3") == "<|x|> = 3"


def test_a_bare_question_is_found_inside_its_template():
    query = "<|im_start|>user\n2+2 Think first.<|im_end|>\n<|im_start|>assistant\n4"
    assert split_query(query, "2+2") == ("2+2 Think first.", "4")
