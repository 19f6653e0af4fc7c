"""How each public family of PRMs writes a trace."""

from pathlib import Path

from transformers import AddedToken, PreTrainedTokenizerBase

from prm.errors import InputError
from prm.model.config import HeadConfig, ModelSpec, PublicFamily, Template
from prm.model.folders import read_spec, trl_separator
from prm.text.messages import TEMPLATE_DATE

QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."
QWEN_MARKER = "<extra_0>"
EURUS_REFERENCE, EURUS_SCALE = "Qwen/Qwen2.5-Math-7B-Instruct", 0.001
# Stands for a message's content while a chat template is rendered.
_SLOT = "\ue000"


def public_spec(
    folder: Path, family: PublicFamily, separator: str | None, tokenizer: PreTrainedTokenizerBase
) -> ModelSpec:
    if exported := read_spec(folder):
        return exported
    start = tokenizer.bos_token or ""
    if family == "trl":
        separator = separator or trl_separator(folder)
        return ModelSpec(
            template=Template(leading=False, prompt_start=start, prompt_end="", step_end=separator or "\n"),
            split="paragraphs" if "\n\n" in (separator or "") else "auto",
        )
    if family == "skywork":
        return ModelSpec(template=Template(prompt_start=start, tokenise="lines", system=False), split="lines")
    if family == "eurus":
        template = as_sampled(tokenizer, "\n\n").but(numbered=True, system=False)
        return ModelSpec(
            head=HeadConfig(kind="implicit", reference=True),
            template=template,
            split="paragraphs",
            stores_reference=True,
        )
    running = {"tokenise": "joined", "system": False, "prompt_end": "", "first_step_start": " "}
    if family == "math-shepherd":
        parts = {
            "later_step_start": "\n",
            "step_end": " ки",
            "numbered": True,
            "leading": False,
            "prompt_start": start,
        }
        return ModelSpec(template=Template.model_validate(running | parts))
    try:
        chat = _qwen(tokenizer) if family == "qwen" else _rlhflow(tokenizer)
    except Exception as error:  # a template can raise anything
        raise InputError(f"The tokeniser in {folder} does not suit the {family} family: {error}") from None
    return ModelSpec(
        head=HeadConfig(kind="mlp" if family == "qwen" else "linear"),
        template=Template.model_validate(running | chat | {"leading": False}),
        split="paragraphs",
    )


def as_sampled(tokenizer: PreTrainedTokenizerBase, separator: str, end: str | None = None) -> Template:
    """As the model itself is prompted, and writes. Log-probabilities of any other form would be noise."""
    start, between = "", "\n"
    if tokenizer.chat_template:
        chat, variables = [{"role": "user", "content": _SLOT}], {"strftime_now": TEMPLATE_DATE.strftime}
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **variables)
        start, _, between = str(text).partition(_SLOT)
    return Template(
        leading=not tokenizer.chat_template,
        prompt_start=start,
        prompt_end=between,
        later_step_start=separator,
        step_end="",
        end=end or tokenizer.eos_token or "",
        tokenise="sampled",
    )


def _qwen(tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    if QWEN_MARKER not in tokenizer.get_added_vocab():
        raise ValueError(f"it has no {QWEN_MARKER} token")
    # Only a special token's spelling stays text inside a step.
    tokenizer.add_tokens([AddedToken(QWEN_MARKER, special=True, normalized=False)], special_tokens=True)
    start, end, _ = _around(tokenizer, system=QWEN_SYSTEM, roles=["user", "assistant"])
    return {"prompt_start": start, "prompt_end": end, "first_step_start": "", "step_end": QWEN_MARKER}


def _rlhflow(tokenizer: PreTrainedTokenizerBase) -> dict[str, object]:
    """A step ends where the assistant's `+` is due, so that `+` opens the next."""
    start, end, between, *_ = _around(tokenizer, roles=["user", "assistant"] * 2)
    padded = tokenizer.apply_chat_template([{"role": "user", "content": f"{_SLOT} "}], tokenize=False)
    trimmed = f"{_SLOT} " not in padded
    return {"prompt_start": start, "step_end": end, "later_step_start": f"+{between}", "trimmed": trimmed}


def _around(tokenizer: PreTrainedTokenizerBase, roles: list[str], system: str | None = None) -> list[str]:
    """The chat template's text before, between and after these messages."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": role, "content": _SLOT} for role in roles]
    return str(tokenizer.apply_chat_template(messages, tokenize=False)).split(_SLOT)
