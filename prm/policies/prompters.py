"""How a request is put to a model server: in the model's chat template, or else through its chat API."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prm.errors import InputError
from prm.policies.base import ALTERNATIVES, Request, SamplingConfig
from prm.policies.chat_template import ChatTemplate, jinja
from prm.policies.dialects import DIALECTS, LLAMA_CPP, Dialect
from prm.text import marks
from prm.text.messages import Prompt, Tools, as_messages, tools_apart

if TYPE_CHECKING:
    from prm.policies.tokens import PolicyCodec

log = logging.getLogger(__name__)

# Calls a route that the server may lack, and then gives an empty reply.
Offered = Callable[[str, dict[str, Any] | None], dict[str, Any]]


class Prompter:
    """Sends the bare prompt and a newline, as to a model without a template."""

    chat = knows_template = False
    codec: "PolicyCodec | None" = None
    template = ChatTemplate(None)
    ends: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        return repr({"prompt": self._input("...", "")})

    def fields(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        return {"prompt": self._input(request.prompt, request.prefix)}

    def opens_thinking(self, prompt: Prompt) -> bool:
        return self.template.opens_thinking(prompt)

    def own_turn(self, text: str) -> str:
        """For a server that does not stop at the template's turn end."""
        return min((text.partition(end)[0] for end in self.ends), key=len, default=text)

    def _input(self, prompt: Prompt, prefix: str) -> str | list[int]:
        return self.template.prompt(prompt) + prefix


class ChatPrompter(Prompter):
    chat, identity = True, "a chat"

    def __init__(self, config: SamplingConfig) -> None:
        self._variables = config.chat_template_kwargs

    def fields(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        if request.prefix or request.pause:
            raise InputError(
                "The server has only a chat API, or hides its chat template, so it cannot continue a "
                "response from a step. If it has /v1/completions, set sampling.server.tokenizer to the "
                "model's folder or Hub name. Otherwise, search with `method=best_of_n`, adaptive or vote."
            )
        messages, tools = tools_apart(request.prompt)
        fields: dict[str, Any] = {"messages": [one.model_dump() for one in messages]}
        fields |= {"tools": tools} if tools else {}
        fields |= {"logprobs": True, "top_logprobs": ALTERNATIVES} if request.tail else {}
        return fields | ({"chat_template_kwargs": self._variables} if self._variables else {})


class TokenizerPrompter(Prompter):
    """With the model's own tokeniser at hand."""

    knows_template = True
    codec: "PolicyCodec"

    def __init__(self, name: str, config: SamplingConfig) -> None:
        from prm.model.loading import load_tokenizer  # a chat API needs no transformers
        from prm.policies.tokens import PolicyCodec

        self.codec = PolicyCodec(load_tokenizer(name), config.chat_template_kwargs)
        self.template = self.codec.template
        self.ends = tuple(self.codec.tokenizer.convert_ids_to_tokens(self.codec.ends))

    def fields(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        fields, kept = super().fields(request, dialect), self.codec.response_tokens
        if dialect is LLAMA_CPP:
            return fields | _as_written(dialect, [*kept[:256], *self.ends], self.ends)
        if dialect.stop_field:
            return fields | _as_written(dialect, kept, ()) | {"stop_token_ids": self.codec.ends}
        # Another server may refuse a field that it does not know, so it gets this one only where it matters.
        needed = len(self.ends) > 1 or set(kept) & set(marks.RESPONSE_TOKENS)
        return fields | ({"skip_special_tokens": False} if needed else {})

    def _input(self, prompt: Prompt, prefix: str) -> str | list[int]:
        return self.codec.server_input(prompt, prefix)


class ServedPrompter(Prompter):
    """With the template that the server holds. `start` is the token that the server puts before any text."""

    knows_template = True
    identity = "the server's own template"  # which may write the date

    def __init__(self, template: ChatTemplate, start: str) -> None:
        self.template, self._start = template, start
        end = marks.END.match(template.after_reply.lstrip()) or marks.TURN.match(
            template.after_reply.lstrip()
        )
        self.ends = (end[0].strip(),) if end else ()

    def fields(self, request: Request, dialect: Dialect) -> dict[str, Any]:
        fields = super().fields(request, dialect) | _as_written(
            dialect, [*marks.RESPONSE_TOKENS, *self.ends], self.ends
        )
        return fields if dialect is LLAMA_CPP else fields | {"add_special_tokens": False}

    def _input(self, prompt: Prompt, prefix: str) -> str:
        turns = [
            turn.model_copy(update={"content": marks.defused(turn.content)}) for turn in as_messages(prompt)
        ]
        begun = self.template.begun(turns, marks.defused(prefix, but_marks=True))
        return self.template.prompt(turns).removeprefix(self._start) + begun


def _as_written(dialect: Dialect, special: list[str], ends: tuple[str, ...]) -> dict[str, Any]:
    """Asks for a response with its special tokens, and for a stop at these."""
    fields: dict[str, Any] = (
        {"preserved_tokens": special} if dialect is LLAMA_CPP else {"skip_special_tokens": False}
    )
    fields |= {"spaces_between_special_tokens": False} if dialect is DIALECTS["vllm"] else {}
    return fields | ({"stop": list(ends)} if ends else {})


def find_prompter(config: SamplingConfig, model: str, listing: dict[str, Any], offered: Offered) -> Prompter:
    """`listing` is what the server says of the model."""
    if named := config.server.tokenizer:
        return Prompter() if named == "none" else TokenizerPrompter(named, config)
    owner = listing.get("owned_by")
    if owner == "llamacpp" and (source := (properties := offered("/props", None)).get("chat_template")):
        tokens = {name: properties.get(name) or "" for name in ("bos_token", "eos_token")}
        adds_start = offered("/tokenize", {"content": "", "add_special": True}).get("tokens")
        template = ChatTemplate(jinja(source, tokens | config.chat_template_kwargs))
        return ServedPrompter(template, tokens["bos_token"] if adds_start else "")
    failure = ""
    # `transformers serve` adds a revision to the name, and vLLM lists the model's own name as `root`.
    for name in dict.fromkeys([model.partition("@")[0], str(listing.get("root") or "")]):
        if name and (
            Path(name).is_dir() or (name.count("/") == 1 and name[0] != "/" and not name.endswith(".gguf"))
        ):
            try:
                return TokenizerPrompter(name, config)
            except InputError as error:
                failure = str(error)
    if owner == "vllm" and (served := _vllm_template(model, config, offered)):
        return ServedPrompter(served, "")
    hello = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    replies = (
        offered("chat/completions", hello | {limit: 16}) for limit in ("max_tokens", "max_completion_tokens")
    )
    if any("'message'" in str(reply.get("choices")) for reply in replies):
        return ChatPrompter(config)
    if failure:
        raise InputError(f"{failure} Set sampling.server.tokenizer to a folder, a Hub name or `none`.")
    log.warning(
        "The server shows no chat template for %s, so it gets the bare prompt and a newline. "
        "Set sampling.server.tokenizer to a folder or a Hub name, or to `none` if that is right.",
        model,
    )
    return Prompter()


def _vllm_template(model: str, config: SamplingConfig, offered: Offered) -> ChatTemplate | None:
    def render(chat: list[dict[str, Any]], answered: bool, tools: Tools) -> str:
        asked = {
            "messages": chat,
            "add_generation_prompt": answered,
            "chat_template_kwargs": config.chat_template_kwargs,
        } | ({"tools": tools} if tools else {})
        tokens = offered("/tokenize", {"model": model, **asked}).get("tokens")
        if not (text := tokens and offered("/detokenize", {"model": model, "tokens": tokens}).get("prompt")):
            raise InputError(
                f"The server's chat template refuses the prompt {str(chat[-1]['content'])[:60]!r}."
            )
        return str(text)

    try:
        (template := ChatTemplate(render)).prompt("Hello")
    except InputError:
        return None
    return template
