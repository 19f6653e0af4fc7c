"""A chat API that acts as a critic, and whose replies a test chooses."""

import math
import re

import pytest


def choice(text, odds=None, finish="stop", **message):
    """`odds` are the tokens in the place of the text's last verdict, its own first, with their chances."""
    found = {"message": {"content": text, **message}, "finish_reason": finish}
    if odds:
        before, own, after = text.rpartition(next(iter(odds)))
        places = [(before, {before: 1}), (own, odds), (after, {after: 1})]
        listed = [
            {"token": token, "top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in top.items()]}
            for token, top in places
        ]
        found["logprobs"] = {"content": listed}
    return found


def asked(body):
    return body["messages"][-1]["content"]


def honest(body):
    """It does the arithmetic, and passes a solution that stops early."""
    from prm.tasks import arithmetic

    problem = asked(body).partition("[Math Problem]")[2].partition("[Solution]")[0].strip()
    steps = re.findall(r"<paragraph_\d+>\n(.*?)\n</paragraph_", asked(body), re.DOTALL)
    error = arithmetic.first_error(problem, steps)
    return f"I did <b>every</b> sum of {problem} again. \\boxed{{{-1 if error is None else error}}}"


@pytest.fixture
def chat(model_server):
    """`says` gives a text or a choice for a request, and `refuses` any failure."""

    def respond(body):
        if "messages" not in body:
            return None
        if refusal := server.refuses(body):
            return refusal
        seeds = range(body.get("seed", 0), body.get("seed", 0) + min(body.get("n", 1), server.most))
        said = [server.says(body | {"seed": seed}) for seed in seeds]
        return 200, {"choices": [choice(one) if isinstance(one, str) else one for one in said]}

    server = model_server
    server.fault, server.says, server.refuses = respond, honest, lambda body: None
    server.critic = f"critic:{server.url}/v1#judge"
    return server
