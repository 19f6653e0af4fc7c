"""A small task for agents: settle a customer's return in five turns. It shows how to write an environment.

The agent finds the order, looks up the item's stock, and adds the returned count to it. It then cancels the
order if that is unpaid, or else refunds the count times the price. Last, it says what it did.
"""

import json
import random
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

from prm.errors import InputError
from prm.records import Problem, step_texts
from prm.text.messages import Message, Prompt, Tools, as_messages, with_tools

FIRST_NAMES = [start + end for start in ("Al", "Ben", "Dor", "El", "Len", "Mar") for end in "aiou"]
LAST_NAMES = [
    start + end
    for start in ("Ash", "Dale", "Hart", "Lang", "Mill")
    for end in ("by", "ford", "ley", "man", "ton", "wood")
]
ITEMS = [
    "bag", "bell", "book", "bowl", "cap", "clock", "coat", "cup", "desk", "fan",
    "hat", "jug", "kite", "lamp", "map", "mug", "pan", "pen", "rug", "vase",
]  # fmt: skip
ORDERS = [f"o{number}" for number in range(10, 40)]
COUNTS, PRICES, STOCKS = range(2, 8), range(2, 18), range(16)
UNPAID_SHARE = 0.2
MAX_PROBLEMS = len(FIRST_NAMES) * len(LAST_NAMES) * len(ITEMS)
_REQUEST = re.compile(r"(\w+ \w+) returns the (\w+)\.")


def _tool(name: str, purpose: str, /, **kinds: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": parameters}}


def _call(tool: str, /, **arguments: Any) -> dict[str, Any]:
    return {"name": tool, "arguments": arguments}


class Shop:
    tools: ClassVar[Tools] = [
        _tool("find_order", "Gives a customer's order, with its count and price.", name="string"),
        _tool("get_stock", "Gives the count in stock.", item="string"),
        _tool("set_stock", "Sets it. Returned goods go back into stock.", item="string", count="integer"),
        _tool("cancel", "Cancels an unpaid order. Then say: Cancelled.", order="string"),
        _tool("refund", "Pays back a paid order. Then say: Refunded N.", order="string", amount="integer"),
    ]

    def reset(self, problem: Problem) -> None:
        request = as_messages(problem.prompt)[-1].content
        if not (found := _REQUEST.fullmatch(request)):
            raise InputError(f"The shop cannot read {request!r}. Write it as: Ala Ashby returns the lamp.")
        name, item = found.groups()
        rng = random.Random(request)  # all chance comes from the problem, so a run can be replayed
        order, count, price, stock = (
            rng.choice(ORDERS),
            rng.choice(COUNTS),
            rng.choice(PRICES),
            rng.choice(STOCKS),
        )
        state, settle, self.closing = (
            ("unpaid", _call("cancel", order=order), "Cancelled.")
            if rng.random() < UNPAID_SHARE
            else ("paid", _call("refund", order=order, amount=count * price), f"Refunded {count * price}.")
        )
        self.lookups = [
            (_call("find_order", name=name), f"{order}, {state}, {count} at {price}"),
            (_call("get_stock", item=item), str(stock)),
        ]
        self.due = [_call("set_stock", item=item, count=stock + count), settle]
        self.changes, self.said = list[dict[str, Any]](), ""

    def step(self, message: Message) -> list[str] | None:
        """A message without calls ends the run."""
        self.said = message.content
        return list(map(self._result, message.calls)) or None

    def outcome(self) -> bool:
        return self.changes in (self.due, self.due[::-1]) and self.said == self.closing

    def _result(self, call: dict[str, Any]) -> str:
        if call["name"] in ("set_stock", "cancel", "refund"):
            self.changes.append(call)  # right or wrong, and nothing takes it back
            return "done"
        return next((result for asked, result in self.lookups if call == asked), "error")


def solve(prompt: Prompt) -> list[Message]:
    """The right run."""
    (shop := Shop()).reset(Problem(prompt=prompt))
    run = []
    for call in (*(call for call, _ in shop.lookups), *shop.due):
        run.append(action := Message(role="assistant", tool_calls=[{"type": "function", "function": call}]))
        run += [Message(role="tool", content=result) for result in shop.step(action) or ()]
    return [*run, Message(role="assistant", content=shop.closing)]


def first_error(prompt: Prompt, steps: Sequence[str]) -> int | None:
    """The first turn that is not the right run's."""
    right = step_texts(solve(prompt))
    return next((turn for turn, step in enumerate(steps) if [step] != right[turn : turn + 1]), None)


def generate(count: int, seed: int) -> Iterator[Problem]:
    for first, last, item in random.Random(seed).sample(list(product(FIRST_NAMES, LAST_NAMES, ITEMS)), count):
        prompt = with_tools(f"{first} {last} returns the {item}.", Shop.tools)
        yield Problem(prompt=prompt, turns=solve(prompt), own_task=True)


def vocabulary() -> list[str]:
    """For a tiny model. What never varies, such as the list of tools, is one token."""
    fixed = [f"tools: {json.dumps(Shop.tools)}", '"}}</tool_call>', "}}</tool_call>"]
    functions: list[Any] = [tool["function"] for tool in Shop.tools]
    for function in functions:
        first, *later = function["parameters"]["required"]
        fixed.append(f'<tool_call>{{"name": "{function["name"]}", "arguments": {{"{first}": "')
        fixed += [f'", "{key}": ' for key in later]
    marks = ["user: ", "tool: ", "assistant:", " returns the ", " at ", ", ", " ", ".", "\n"]
    words = ["paid", "unpaid", "done", "error", "Cancelled", "Refunded", *FIRST_NAMES, *ITEMS, *ORDERS]
    numbers = map(str, range(max(COUNTS) * max(PRICES) + 1))
    return [*fixed, *marks, *words, *(f" {name}" for name in LAST_NAMES), *numbers]
