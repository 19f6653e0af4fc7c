"""For a critic on the toy task: labelled traces, a teacher and an untrained student. The tests use it too."""

import json
import random
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prm import Trace
from prm.records import labels_up_to
from prm.tasks import arithmetic
from prm_recipes.tiny import tiny_policy

CARELESS = 0.3  # the share of the teacher's replies that pass every step unchecked
# A number, or all the text between two. The prompt's fixed sentences are then only a few tokens.
TOKEN = r"(?:_\d+|\D)+|\d+"


def labelled(problem, rng):
    """A slip is a wrong result, and the later steps go on from it."""
    first, *rest = problem.prompt.split()
    error = rng.randrange(len(rest) // 2 + 1) if rng.random() < 0.5 else None
    value, steps = int(first), []
    for sign, operand in [*zip(rest[::2], rest[1::2], strict=True), ("", "0")]:
        result = min(max(value + int(sign + operand), 0), arithmetic.LARGEST)
        if len(steps) == error:
            result = rng.choice([n for n in range(arithmetic.LARGEST + 1) if n != result])
        steps.append(f"{value} {sign} {operand} = {result}" if sign else f"#### {result}")
        value = result
    return Trace(prompt=problem.prompt, segments=steps, labels=labels_up_to(error, len(steps)))


def review(question, careless):
    problem = question.partition("[Math Problem]")[2].partition("[Solution]")[0].strip()
    steps, lines = re.findall(r"<paragraph_\d+>\n(.*)\n", question), []
    for index, (step, right) in enumerate(zip(steps, arithmetic.solve(problem), strict=False)):
        expected = step if careless else right
        lines.append(f"Paragraph {index}: {expected}, and it has {step.split()[-1]}.")
        if step != expected:
            return "\n".join(lines) + f" Wrong.\n\\boxed{{{index}}}"
    return "\n".join(lines) + " All are right.\n\\boxed{-1}"


@contextmanager
def teacher():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            text = review(body["messages"][-1]["content"], random.Random(body["seed"]).random() < CARELESS)
            self.send_response(200)
            self.end_headers()
            choice = {"message": {"content": text}, "finish_reason": "stop"}
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"critic:http://127.0.0.1:{server.server_port}/v1#program"
        server.shutdown()


def make_student(critiques, folder, seed):
    """An untrained Llama, with a token for each piece of the critiques and their prompts."""
    rows = map(json.loads, critiques.read_text().splitlines())
    texts = [text for one in rows for text in (one["prompt"] + "\n", one["solution"])]
    words = ["<unk>", "<eos>", *sorted({word for text in texts for word in re.findall(TOKEN, text)})]
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split(Regex(TOKEN), "isolated"), decoders.Fuse()
    template = "{{ messages[-1].content + '\\n' }}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, unk_token="<unk>", eos_token="<eos>", chat_template=template
    )
    for part in tiny_policy(seed, tokenizer=tokenizer):
        part.save_pretrained(folder)
