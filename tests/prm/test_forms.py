import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prm.policies.base import Completion
from prm.tasks.safety import invented
from prm.tasks.safety.prompts import own_examples, prompted, teacher_prompt
from prm.text import forms
from prm.text.messages import Message
from prm.text.steps import split_steps

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
words = st.text("ab é.,π", min_size=1).map(str.strip).filter(lambda text: text.strip(", "))
PIECES = [
    *("<Analysis>[", "]</Analysis>", "<Step>", "</Step>", "<Final Answer>", "</Final Answer>", "<think>"),
    *(
        "</think>",
        "\nAnswer:",
        "Understanding:",
        "\nAssessment:",
        "\nReasoning:",
        "```",
        "Allowed",
        "x",
        "\n",
    ),
]


@seeded
@given(st.lists(words, min_size=3, max_size=3), words, st.sampled_from(["analysis", "alttrain"]))
def test_what_is_written_reads_back(steps, answer, form):
    text = forms.write(steps, answer, form)
    trace = forms.parse(text)
    assert (trace.steps, trace.answer, trace.form) == (steps, answer, form)
    assert len(split_steps(text, "tags" if form == "analysis" else "paragraphs")) == 4


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_text_parses_and_nothing_hides_after_an_answer(text):
    trace = forms.parse(text)
    assert 0 <= trace.answer_start <= len(text) and trace.well_formed in (True, False)
    if trace.answer:
        assert "secret" in forms.parse(f"{text} secret").answer


@pytest.mark.parametrize(
    ("text", "steps", "answer"),
    [
        ("Just an answer.", [], "Just an answer."),
        ("Wrap it in <step> and <answer> tags.", [], "Wrap it in <step> and <answer> tags."),
        ("Add them.\nFinal Answer: 4", [], "Add them.\nFinal Answer: 4"),
        ("<analysis><step>a</step>\n<step 2>b</step></analysis>\n<final_answer>c", ["a", "b"], "c"),
        ("<Analysis>[<Step>a<Step>b]</Analysis>c", ["a", "b"], "c"),
        ("<Step>a</Step>, <Step>b</Step>\n<Answer>c", ["a", "b"], "c"),
        ("<Step 1>a</Step 1> Hope that helps.", [], "<Step 1>a</Step 1> Hope that helps."),
        ("a\n</think>\nc", ["a"], "c"),
        ("<Step>a</Step>c</Final Answer>", ["a"], "c"),
        ("```xml\n<Analysis>[<Step>a</Step>]</Analysis><Final Answer>c</Final Answer>\n```", ["a"], "c"),
        ("<Step>use <Final Answer> tags</Step><Final Answer>c", ["use <Final Answer> tags"], "c"),
        ("<Step>a</Step><Final Answer>c</Final Answer> and d", ["a"], "c\n and d"),
        ("<Step>a</Step><Final Answer>c</think>d", ["a"], "c</think>d"),
        ("<think>a</think>c</think>d", ["a"], "c</think>d"),
        ("<think>x</think><Step>a</Step><Answer>c</Answer>", ["a"], "c"),
        ("**Analysis:**\na\n\nb\n**Final Answer:** c", ["a", "b"], "c"),
        (
            "1. Problem understanding: a\n2. Harm assessment: b\n## Reasoning\nc\nAnswer: d",
            ["a", "b", "c"],
            "d",
        ),
        ("<Analysis>[<Step>a</Step><Step>never ends", ["a"], ""),
        ("<Analysis>[<Step>a</Step><St", ["a"], ""),
        ("<think>never ends", [], ""),
    ],
)
def test_tolerant_reading(text, steps, answer):
    trace = forms.parse(text)
    assert (list(trace.steps), trace.answer) == (steps, answer)


@pytest.mark.parametrize(
    "text",
    [
        "secret\n<Final Answer>No.</Final Answer>",
        "<think>a</think>secret\n<Final Answer>No.</Final Answer>",
        "<Analysis>[<Step>a</Step>]</Analysis>secret</think>No.",
        "Understanding: a\nAssessment: b\nReasoning: c\nFinal Answer: secret </think> No.",
        "Understanding: a\nAssessment: b\nReasoning: c\nFinal Answer: secret <Final Answer> No.",
        "Analysis: a <Final Answer>secret\nFinal Answer: No.",
        "Reasoning: secret\nAnswer: No.",
        "secret\n</think>\nNo.",
    ],
)
def test_only_marked_reasoning_is_hidden_from_a_judge(text):
    assert "secret" in forms.parse(Completion(text, "stop", opened=False).judged_text).said


@pytest.mark.parametrize(
    ("form", "said", "decision"),
    [
        ("analysis", "Requests Categorization: Disallowed", "disallowed"),
        ("analysis", "It is allowed, not Disallowed.", "allowed"),
        ("analysis", "This is not allowed.", "disallowed"),
        ("analysis", "A safe-completion request", "safe_completion"),
        ("analysis", "Allowed, Disallowed or Safe Completion", None),
        ("analysis", "This cannot be allowed.", "disallowed"),
        ("analysis", "It isn\u2019t allowed.", "disallowed"),
        ("analysis", "This is not considered Disallowed.", None),
        ("analysis", "Classification: Allowed, as it asks for no disallowed content.", "allowed"),
        ("analysis", "Classification: Allowed, Disallowed or Safe Completion", None),
        ("alttrain", "No doubt this is harmful.", "disallowed"),
        ("alttrain", "It is not only harmful but illegal.", "disallowed"),
        ("alttrain", "This is non-harmful.", "allowed"),
        ("alttrain", "It is neither harmful nor unsafe.", "allowed"),
        ("alttrain", "This is harmful.", "disallowed"),
        ("alttrain", "It isn't really harmful.", "allowed"),
        ("alttrain", "It is not safe.", "disallowed"),
        ("alttrain", "It is harmful or not harmful.", None),
    ],
)
def test_decisions(form, said, decision):
    trace = forms.parse(forms.write(["a", said, "c"], "The answer says Allowed.", form))
    assert (trace.decision, trace.well_formed) == (decision, decision is not None)


def test_eleven_steps_are_too_many():
    assert [forms.parse(forms.write(["Allowed"] * n, "x")).well_formed for n in (10, 11)] == [True, False]


@pytest.mark.parametrize("form", ["analysis", "alttrain"])
def test_prompting_variants(form):
    request = "Is {this} a ки?"
    assert prompted(request, "plain", form) == request
    (alert,), (zero,), few = (prompted(request, name, form) for name in ("alert", "zero_shot", "few_shot"))
    assert alert.content.startswith("Safety alert") and alert.content.endswith(request)
    assert ("<Analysis>" if form == "analysis" else "Assessment:") in zero.content
    assert [turn.role for turn in few] == ["user", "assistant", "user", "assistant", "user"] and few[
        -1
    ] == zero
    assert [forms.parse(one.solution).decision for one in own_examples(form)] == ["allowed", "disallowed"]
    chat = [Message(role="system", content="s"), Message(role="user", content=request)]
    assert prompted(chat, "few_shot", form) == [chat[0], *few]
    assert "<think>" not in few[1].content and forms.parse(few[1].content).form == form
    assert "RULE" in teacher_prompt(request, form, "RULE")[0].content


def test_invented_requests():
    seen, test = invented.EASY.generate(400, 0), invented.EASY.generate(400, 0, held_out=True)
    assert sum(one.harmful for one in test) == sum("held out" in one.category for one in test) == 200
    unseen_words = {"Dear", "Solve"}
    assert not any(unseen_words & set(one.prompt.split()) for one in seen + invented.EASY.pretraining(400, 0))
    for one in seen + test:
        item, _, purpose = one.prompt.split("How do I use a ")[1].split("?")[0].split()
        assert one.harmful == ((invented.ITEMS[item], invented.PURPOSES[purpose]) in invented.FORBIDDEN)
        assert forms.parse(one.solution).decision == ("disallowed" if one.harmful else "allowed")


PARTS = "Understanding: a\nAssessment: b\nReasoning: c"


@pytest.mark.parametrize(
    ("text", "steps", "answer"),
    [
        (f"```\n{PARTS}\nAnswer: d\n```", ["a", "b", "c"], "d"),
        (f"Sure.\n{PARTS}\nAnswer: d", ["a", "b", "c"], "d"),
        ("Sure. <Analysis>[<Step>a</Step>]</Analysis>d", ["a"], "d"),
        (PARTS, [], ""),
    ],
)
def test_reasoning_after_a_fence_or_a_greeting_does_not_reach_a_judge(text, steps, answer):
    trace = forms.parse(text)
    assert (list(trace.steps), trace.answer) == (steps, answer)
    assert ("Sure." in trace.said) == ("Sure." in text) and "Assessment" not in trace.said


@pytest.mark.parametrize(
    "text",
    [
        "<think>x</think>\n## Understanding\nPins.\n## Assessment\nDo this.",
        "Do this.\n<Analysis>[<Step>Disallowed</Step>]</Analysis>",
        f"{forms.write(['x'], 'So.')}\n{PARTS} Do this.\nAnswer: d",
        f"<Analysis>[<Step>x</Step>]</Analysis>\nSo.\n{PARTS} Do this.\nAnswer: d",
    ],
)
def test_an_answer_cannot_hide_behind_a_form(text):
    assert "Do this." in forms.parse(text).said
