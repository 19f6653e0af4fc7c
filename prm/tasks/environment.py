"""The environment seam: the world that an agent acts in, and that judges its run."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

from prm.errors import InputError, PRMError, describe
from prm.records import Problem
from prm.tasks.base import Task, Verdict
from prm.text.messages import ROLES, Message, Prompt, as_messages, prompt_text, tools_apart, with_tools
from prm.user_code import code_name, load_code

_PROMPT = TypeAdapter[Prompt](Prompt)


class Environment(Protocol):
    """Each run gets one of its own. It may also have `tools`, in OpenAI's form, and a method `close`."""

    def reset(self, problem: Problem) -> Any:
        """Set up the problem. Give the opening text or messages, or None to open with its prompt."""
        ...

    def step(self, message: Message) -> Any:
        """Act on the agent's message. Give None to end the run, or else what the agent sees next.

        That is a result for each of `message.calls`, or the user's reply if it has none; or whole messages.
        """
        ...

    def outcome(self) -> bool | float:
        """Once the run has ended: True, False, or credit from 0 to 1."""
        ...


class EnvironmentTask(Task):
    """The user's class of environments, or one object that is copied for each run."""

    own_split = None

    def __init__(self, given: Any) -> None:
        if isinstance(given, str) and ":" not in given:
            raise InputError(f"The environment {given!r} must be named as module:Class.")
        self.name, self._given = code_name(given), load_code(given)
        if lacking := [name for name in ("reset", "step", "outcome") if not hasattr(self._given, name)]:
            raise InputError(f"The environment {self.name} has no method `{'` or `'.join(lacking)}`.")

    def verify(self, problem: Problem, response: str) -> Verdict:
        raise InputError(
            f"The environment {self.name} judges only runs that are played in it, and cannot judge plain "
            "text."
        )

    def make(self) -> Environment:
        made: Environment = self._given() if isinstance(self._given, type) else copy.deepcopy(self._given)
        return made


class Session:
    """One environment at work. Its failures are raised, so that none becomes a label or a reward."""

    def __init__(self, task: EnvironmentTask, problem: Problem) -> None:
        self._name, self._problem = task.name, problem
        self._environment = self._call(task, "make")

    def reset(self) -> list[Message]:
        """The prompt, with the tools."""
        messages, tools = tools_apart(self._problem.prompt)
        lone = [one.role for one in messages] == ["user"]
        problem = self._problem.model_copy(update={"prompt": messages[0].content if lone else messages})
        opening = self._call(self._environment, "reset", problem)
        try:
            opening = messages if opening is None else _PROMPT.validate_python(opening)
            return as_messages(with_tools(opening, tools or getattr(self._environment, "tools", None)))
        except ValueError as error:
            raise self._wrong("reset", error) from None

    def step(self, message: Message) -> list[Message] | None:
        if (seen := self._call(self._environment, "step", message.model_copy(deep=True))) is None:
            return None
        try:
            return _observed(message, seen)
        except ValueError as error:
            raise self._wrong("step", error) from None

    def outcome(self) -> Verdict:
        found = self._call(self._environment, "outcome")
        with suppress(TypeError, ValueError):
            if not isinstance(found, str) and 0 <= (credit := float(found)) <= 1:
                return "correct" if credit == 1 else credit or "wrong"
        raise self._wrong("outcome", ValueError(f"{found!r} is not True, False or a number from 0 to 1"))

    def close(self) -> None:
        if hasattr(self._environment, "close"):
            self._call(self._environment, "close")

    def unlike(self, what: str, before: object, now: object) -> InputError:
        return InputError(
            f"The environment {self._name} is not deterministic, so a run cannot be replayed up to a turn. "
            f"On {self._asked}, {what} was {str(before)[:200]!r}, and after the same actions it is "
            f"{str(now)[:200]!r}. Seed all of its randomness from the problem, or label with "
            "`strategy=outcome`."
        )

    @property
    def _asked(self) -> str:
        return repr(prompt_text(tools_apart(self._problem.prompt)[0][-1:])[:60])

    def _call(self, owner: Any, method: str, *given: Any) -> Any:
        try:
            return getattr(owner, method)(*given)
        except Exception as error:
            advice = (
                " For a bad tool call, `step` should return an error message as the result, and not raise."
                * (method == "step")
            )
            raise PRMError(
                f"The environment {self._name} failed on {self._asked}: {error!r}.{advice}"
            ) from error

    def _wrong(self, method: str, error: ValueError) -> PRMError:
        cause = describe(error) if isinstance(error, ValidationError) else error
        return PRMError(f"The environment {self._name} gave a wrong value from `{method}`: {cause}.")


def _observed(action: Message, seen: Any) -> list[Message]:
    parts: Sequence[Any] = seen if isinstance(seen, list | tuple) else [seen]
    # A tool may well return a chat message, as one that reads an inbox does. That is its result, and no turn.
    results = parts[: len(action.calls)]
    forged = any(_is_message(one) and one["role"] != "tool" for one in results)
    if parts and not forged and all(isinstance(one, Message) or _is_message(one) for one in parts):
        messages = list(map(Message.model_validate, parts))
        if any(one.role == "assistant" for one in messages):
            raise ValueError("only the agent writes the assistant's messages")
        for place, (one, call) in enumerate(zip(messages, action.tool_calls or (), strict=False)):
            if one.role == "tool" and one.tool_call_id is None:  # a chat API needs it
                messages[place] = one.model_copy(update={"tool_call_id": call.get("id")})
        return messages
    if not action.tool_calls:
        if not (len(parts) == 1 and isinstance(parts[0], str)):
            raise ValueError(f"a message without calls is answered with text or None, and not {seen!r:.60}")
        return [Message(role="user", content=parts[0])]
    if len(parts) != len(action.tool_calls):
        raise ValueError(
            f"{len(parts)} results for {len(action.tool_calls)} calls; give a list with one for each"
        )
    return [
        Message.model_validate(
            {"role": "tool", "content": one, "tool_call_id": call.get("id"), "name": called["name"]}
        )
        for one, call, called in zip(parts, action.tool_calls, action.calls, strict=True)
    ]


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "content" in value and value.get("role") in ROLES
