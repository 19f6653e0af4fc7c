"""The marks that models and chat templates put around thinking, answers and turns."""

import re
from collections.abc import Iterator

# The marks that we write ourselves.
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

THINKING_PAIRS = [
    (THINK_OPEN, THINK_CLOSE),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),  # EXAONE
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),  # MiniMax
    ("[THINK]", "[/THINK]"),  # Mistral
    ("◁think▷", "◁/think▷"),  # Kimi
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ("<|channel>thought", "<channel|>"),  # Gemma 4
]
ANSWER_PAIRS = [
    ("<answer>", "</answer>"),
    ("<|begin_of_box|>", "<|end_of_box|>"),  # GLM
    ("<response>", "</response>"),  # Granite
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<|START_RESPONSE|>", "<|END_RESPONSE|>"),
]
# gpt-oss writes each channel as a message of its own. Decoded without special tokens, only their names stay.
_CHANNEL = r"(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>"
_CHANNEL_TOKENS = ["<|channel|>", "<|message|>", "<|start|>", "<|end|>"]
_OPENS = rf"{_CHANNEL}(?:analysis|commentary)<\|message\|>|\Aanalysis(?=[A-Z\d])"
_CLOSES = rf"{_CHANNEL}final ?(?:<\|constrain\|>\w{{1,20}})?<\|message\|>|assistantfinal"
# What a server must not leave out of a response, if they are special tokens.
RESPONSE_TOKENS = [
    *(
        mark.replace("|channel>thought", "|channel>")
        for pair in THINKING_PAIRS + ANSWER_PAIRS
        for mark in pair
    ),
    *_CHANNEL_TOKENS,
]


def _any_of(pairs: list[tuple[str, str]], side: int) -> str:
    return "|".join(re.escape(pair[side]) for pair in pairs)


# After a backtick, a mark is being spoken of.
THINKING = re.compile(
    rf"(?=[<[◁a])(?<!`)(?:(?P<opens>{_any_of(THINKING_PAIRS, 0)}|{_OPENS})"
    rf"|{_any_of(THINKING_PAIRS, 1)}|{_CLOSES})"
)
ANSWER_OPEN, ANSWER_CLOSE = _any_of(ANSWER_PAIRS, 0), _any_of(ANSWER_PAIRS, 1)

_BAR = "[|\uff5c]"
# Each family has one group, which holds the role.
TURN = re.compile(
    r"<\|?im_start\|?>(\w+)(?:<\|im_sep\|>|\n)"  # Qwen, SmolLM, Phi-4
    r"|<\|(?:start_header_id|start_of_role|header_start)\|>(\w+)<\|\w+\|>(?:\n\n)?"  # Llama, Granite
    r"|(?:<start_of_turn>|<\|turn>|<seed:bos>)(\w+)\n"  # Gemma, Seed
    r"|<\|im_(?:user|assistant|system)\|>(\w+)<\|im_middle\|>"  # Kimi
    r"|<\|start\|>(system|developer|user|assistant)(?:<\|message\|>)?"  # gpt-oss
    r"|<\|START_OF_TURN_TOKEN\|><\|([A-Z]+)_TOKEN\|>"  # Cohere
    rf"|<{_BAR}((?i:user|assistant|system|tool|observation)){_BAR}>\n?"  # DeepSeek, Phi-3, GLM
    r"|\[(/?INST|SYSTEM_PROMPT)\] ?"  # Mistral
)
_ROLES = {
    "inst": "user", "/inst": "assistant", "model": "assistant", "chatbot": "assistant",
    "developer": "system", "system_prompt": "system", "ipython": "tool", "observation": "tool",
}  # fmt: skip
END = re.compile(
    r"<\|(?:im_end|eo[tm](?:_id)?|end|endoftext|end_of_(?:text|turn)|return|eos|END_OF_TURN_TOKEN)\|>"
    rf"|<{_BAR}end\u2581of\u2581sentence{_BAR}>|<(?:/s|im_end|end_of_turn|eos|pad|seed:eos|turn\|)>|\[\|endofturn\|\]"
)
CONTROL = re.compile(
    rf"{END.pattern}|<{_BAR}[\w\u2581]{{2,40}}{_BAR}>|<(?:s|bos)>|\[(?:gMASK\]<sop>|/SYSTEM_PROMPT\])"
)
_ENDS = re.compile(rf"(?:(?:{END.pattern})\s*+)++")
_CONTROL_START = (
    rf"<{_BAR}|\[/?INST\]|</?s>|<(?:(?:start|end)_of_turn|eos|bos|turn\|)>|<(?:BEGIN|END) [A-Z ]{{1,40}}>"
)


def thinking_marks(text: str) -> Iterator[tuple[int, int, bool]]:
    """Each mark's range, and whether it opens thinking."""
    return ((*mark.span(), bool(mark["opens"])) for mark in THINKING.finditer(text))


def opens_thinking(text: str) -> int:
    """The length of the opening mark that the text starts with, and of white space before it; else 0."""
    found = THINKING.match(text, len(text) - len(text.lstrip()))
    return found.end() if found and found["opens"] else 0


def closes_thinking(text: str) -> bool:
    return any(not opens for _, _, opens in thinking_marks(text))


def left_open(text: str) -> str:
    """The opening mark that the text ends with, as a template's prompt may; else nothing."""
    tail = text.rstrip()[-80:]
    return next((tail[a:b] for a, b, opens in thinking_marks(tail) if opens and b == len(tail)), "")


def split_thinking(response: str) -> tuple[str, str]:
    """What a response thinks, and what it says after that; it says nothing if it never stops thinking.

    A closing mark needs no opening one, which the chat template may have written.
    """
    response = own_turn(response)
    if not (found := list(thinking_marks(response))):
        return "", response
    start, stop, opens = found[-1]
    thought, said = (response, "") if opens else (response[:start], response[stop:])
    return THINKING.sub("\n", thought).strip("\n"), said


def after_thinking(response: str) -> str:
    return split_thinking(response)[1]


def with_thinking(thought: str | None, said: str) -> str:
    """One text from a reply whose thinking came apart."""
    return (
        f"{THINK_OPEN}\n{thought.strip()}\n{THINK_CLOSE}\n\n{said}" if thought and thought.strip() else said
    )


def without_end(response: str) -> str:
    """Without the end tokens that it was decoded with."""
    return next(
        (response[: end.start()] for end in _ENDS.finditer(response) if end.end() == len(response)), response
    )


def own_turn(response: str) -> str:
    """Without its end token, and without the turns that a model has invented after that."""
    for end in _ENDS.finditer(response):
        if (turn := TURN.match(response, end.end())) and role_of(turn) != "assistant":
            return response[: end.start()]
    return without_end(response)


def role_of(turn: re.Match[str]) -> str:
    name = turn[turn.lastindex or 0].lower()
    return _ROLES.get(name, name)


def defused(text: str, but_marks: bool = False) -> str:
    """For a server that would read a control token's spelling as that token.

    With `but_marks`, those of thinking and of an answer stay, since a response may hold them.
    """
    marks = f"{THINKING.pattern}|{ANSWER_OPEN}|{ANSWER_CLOSE}|" if but_marks else ""
    pattern = rf"{marks}(?P<control>(?i:{_CONTROL_START}))"
    return re.sub(
        pattern, lambda found: f"{found[0][0]} {found[0][1:]}" if found["control"] else found[0], text
    )
