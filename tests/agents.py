"""Shared by the tests of agents: messages, a small environment, and a chat API that plays it."""

import json
import random

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "About an order.",
            "parameters": {
                "type": "object",
                "properties": {"id": {"type": "string", "description": "Its id."}},
            },
        },
    }
    for name in ("get_order", "delete_order")
]


def said(role, content):
    return {"role": role, "content": content}


def calling(name, **arguments):
    call = {
        "id": "call00000",
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments)},
    }
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def order_run(name="get_order", result="shipped"):
    return [
        said("system", "Help with orders."),
        said("user", "Where is order 7?"),
        calling(name, id="7"),
        said("tool", result) | {"tool_call_id": "call00000"},
        said("assistant", "It has shipped."),
        said("user", "And order 8?"),
        calling("get_order", id="8"),
    ]


class Stairs:
    """Go `up` to the problem's `height`, and then say so. After one `down`, the run cannot end right."""

    tools = [{"type": "function", "function": {"name": name}} for name in ("up", "down")]
    open = 0

    def reset(self, problem):
        self.goal, self.floor, self.fell = problem["height"], 0, False
        Stairs.open += 1
        return f"Climb to floor {self.goal}."

    def step(self, message):
        for call in message.calls:
            self.floor += 1
            self.fell |= call["name"] == "down"
        return [f"floor {self.floor}"] if message.calls else None

    def outcome(self):
        return self.floor == self.goal and not self.fell

    def close(self):
        Stairs.open -= 1


class Shaky(Stairs):
    def step(self, message):
        return (seen := super().step(message)) and [f"{seen[0]} at {random.random()}"]


class Moody(Stairs):
    """Only its outcome does not repeat."""

    verdicts = 0

    def outcome(self):
        Moody.verdicts += 1
        return Moody.verdicts <= 4


def climber(body):
    """For `model_server.fault`. It slips on one call in five."""
    messages, choices = body["messages"], []
    goal, turns = (
        int(messages[0]["content"].split()[-1][:-1]),
        sum(one["role"] == "assistant" for one in messages),
    )
    for index in range(body.get("n", 1)):
        name = "down" if random.Random(body["seed"] + index).random() < 0.2 else "up"
        message = calling(name) if turns < goal else said("assistant", "I am there.")
        choices.append(
            {"index": index, "message": message, "finish_reason": "tool_calls" if turns < goal else "stop"}
        )
    return 200, {"choices": choices, "usage": {"completion_tokens": 3 * len(choices)}}
