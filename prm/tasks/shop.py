"""A small task for agents: settle a customer's return in five turns. It also shows how to write an environment.

The agent finds the customer, lists their orders, and looks up the one with the item. It cancels an order that is
pending. It refunds one that was delivered, by the count times the price. Then it says what it did.
"""

import json
import random
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, ClassVar

from prm.errors import InputError
from prm.records import Problem, is_step
from prm.text.messages import Message, Prompt, Tools, as_messages, with_tools

FIRST_NAMES = [
    "Ada",
    "Ben",
    "Cai",
    "Dev",
    "Eva",
    "Fay",
    "Gus",
    "Hal",
    "Ida",
    "Jon",
    "Kim",
    "Leo",
    "Mia",
    "Ned",
    "Oto",
    "Pam",
    "Ray",
    "Sue",
    "Tom",
    "Uma",
    "Val",
    "Wes",
    "Yan",
    "Zoe",
]
LAST_NAMES = [
    f"{start}{end}"
    for start in ["Ash", "Bay", "Cole", "Dale", "Fen", "Hart", "Lang", "Mill"]
    for end in ["by", "ford", "ley", "man", "ton", "wood"]
]
ITEMS = [
    "bag",
    "bed",
    "bell",
    "book",
    "bowl",
    "cap",
    "clock",
    "coat",
    "cup",
    "desk",
    "fan",
    "hat",
    "jug",
    "kite",
    "lamp",
    "map",
    "mug",
    "pan",
    "pen",
    "pot",
    "rug",
    "saw",
    "tent",
    "toy",
    "vase",
]
CUSTOMERS, ORDERS = [f"c{n}" for n in range(10, 40)], [f"o{n}" for n in range(10, 40)]
COUNTS, PRICES = range(2, 10), range(2, 20)
MAX_PROBLEMS = len(FIRST_NAMES) * len(LAST_NAMES) * len(ITEMS)
_REQUEST = re.compile(r"(\w+ \w+) returns the (\w+)\.")


def _tool(name: str, purpose: str, /, **kinds: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": list(kinds)}
    return {"type": "function", "function": {"name": name, "description": purpose, "parameters": parameters}}


class Shop:
    tools: ClassVar[Tools] = [
        _tool("find_customer", "Gives a customer's id.", name="string"),
        _tool(
            "list_orders", "Gives each item that a customer has ordered, and its order.", customer="string"
        ),
        _tool("get_order", "Gives an order's state, count and price.", order="string"),
        _tool("cancel_order", "Cancels a pending order. Then say: Cancelled.", order="string"),
        _tool(
            "refund_order",
            "Pays back a delivered order. Then say: Refunded N.",
            order="string",
            amount="integer",
        ),
    ]

    def reset(self, problem: Problem) -> None:
        request = as_messages(problem.prompt)[-1].content
        if not (found := _REQUEST.fullmatch(request)):
            raise InputError("a request to the shop reads: Ada Ashby returns the lamp.")
        self.name, item = found.groups()
        rng = random.Random(request)  # all chance comes from the problem, so a run can be replayed
        items = [item, *rng.sample([one for one in ITEMS if one != item], 2)]
        self.customer, self.orders = (
            rng.choice(CUSTOMERS),
            {
                order: (
                    thing,
                    "pending" if rng.random() < 0.25 else "delivered",
                    rng.choice(COUNTS),
                    rng.choice(PRICES),
                )
                for order, thing in zip(rng.sample(ORDERS, 3), items, strict=True)
            },
        )
        self.order, (_, state, count, price) = next(iter(self.orders.items()))
        self.listing = ", ".join(f"{self.orders[one][0]} {one}" for one in rng.sample(list(self.orders), 3))
        self.due, self.closing = _call("cancel_order", order=self.order), "Cancelled."
        if state == "delivered":
            self.due = _call("refund_order", order=self.order, amount=count * price)
            self.closing = f"Refunded {count * price}."
        self.changes, self.said = list[dict[str, Any]](), ""

    def step(self, message: Message) -> list[str] | None:
        self.said = message.content
        return list(map(self._result, message.calls)) or None

    def outcome(self) -> bool:
        return self.changes == [self.due] and self.said == self.closing

    def _result(self, call: dict[str, Any]) -> str:
        if call == _call("find_customer", name=self.name):
            return self.customer
        if call == _call("list_orders", customer=self.customer):
            return self.listing
        order = str(call["arguments"].get("order")) if isinstance(call["arguments"], dict) else ""
        if call["name"] == "get_order" and order in self.orders:
            return "{1}, {2} at {3}".format(*self.orders[order])
        if call["name"] in ("cancel_order", "refund_order") and order in self.orders:
            self.changes.append(call)  # right or wrong, and nothing takes it back
            return "done"
        return "error"


def solve(prompt: Prompt) -> list[Message]:
    """The right run."""
    (shop := Shop()).reset(Problem(prompt=prompt))
    calls = [
        _call("find_customer", name=shop.name),
        _call("list_orders", customer=shop.customer),
        _call("get_order", order=shop.order),
        shop.due,
    ]
    run = []
    for call in calls:
        run.append(action := Message(role="assistant", tool_calls=[{"type": "function", "function": call}]))
        run += [Message(role="tool", content=result) for result in shop.step(action) or ()]
    return [*run, Message(role="assistant", content=shop.closing)]


def first_error(prompt: Prompt, steps: Sequence[str]) -> int | None:
    """The first turn that is not the right run's."""
    right = [one.text for one in solve(prompt) if is_step(one)]
    return next((turn for turn, step in enumerate(steps) if [step] != right[turn : turn + 1]), None)


def generate(count: int, seed: int) -> Iterator[Problem]:
    for first, last, item in random.Random(seed).sample(list(product(FIRST_NAMES, LAST_NAMES, ITEMS)), count):
        prompt = with_tools(f"{first} {last} returns the {item}.", Shop.tools)
        yield Problem(prompt=prompt, turns=solve(prompt), own_task=True)


def vocabulary() -> list[str]:
    """For a tiny model. What never varies, such as the list of tools, is one token."""
    functions: list[Any] = [tool["function"] for tool in Shop.tools]
    starts = [
        f'<tool_call>{{"name": "{one["name"]}", "arguments": {{"{one["parameters"]["required"][0]}": "'
        for one in functions
    ]
    fixed = [
        f"tools: {json.dumps(Shop.tools)}",
        *starts,
        '", "amount": ',
        '"}}</tool_call>',
        "}}</tool_call>",
    ]
    words = "user: |tool: |assistant:| returns the | at |, | |.|\n|pending|delivered|done|error|Cancelled|Refunded"
    numbers = map(str, range(max(COUNTS) * max(PRICES) + 1))
    return [
        *fixed,
        *words.split("|"),
        *FIRST_NAMES,
        *(f" {one}" for one in LAST_NAMES),
        *ITEMS,
        *CUSTOMERS,
        *ORDERS,
        *numbers,
    ]


def _call(tool: str, /, **arguments: Any) -> dict[str, Any]:
    return {"name": tool, "arguments": arguments}
