"""The search methods and the chat endpoint, on the test problems of finished runs, as Markdown.

Runs of one recipe are averaged. `--seeds` repeats each run with other seeds of the search.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
from runs import recipe_of
from timing import header, row

import prm
from prm.searching.methods import METHODS
from prm.stats import intervals
from prm.tasks.verifier import Verifier
from prm.text.messages import prompt_text
from prm_recipes.problems import load_splits
from prm_serve.background import background_service

# What a client sends, beside its question.
WAYS = {
    "One sample": {"extra_body": {"search": {"method": "best_of_n", "n": 1}}},
    "Greedy": {"temperature": 0, "extra_body": {"search": {"method": "best_of_n"}}},
    "Majority of 8": {"extra_body": {"search": {"method": "majority", "n": 8}}},
    "The default": {},
}


def cells(figures: list[tuple[float, float]]) -> list[str]:
    return [f"{100 * right:.1f} ({tokens:.0f})" for right, tokens in [*figures, np.mean(figures, axis=0)]]


def gain(ours: list[np.ndarray], theirs: list[np.ndarray], repeats: int) -> str:
    """Paired by problem. A problem's repeats are averaged first, since they are not independent."""
    gaps = 100 * np.subtract(ours, theirs).reshape(-1, repeats, len(ours[0])).mean(1).ravel()
    low, high = intervals(lambda drawn: {"": drawn @ gaps / len(gaps)}, len(gaps))[""]
    return f"{gaps.mean():+.1f} ({low:+.1f} to {high:+.1f})"


def searched(run: Path, seed: int, **settings):
    recipe = recipe_of(run)
    with tempfile.TemporaryDirectory() as folder:
        given = {"policy": run / "policy", "model": run / "prm", "out": Path(folder, "chosen.jsonl")}
        choices, summary = prm.search(load_splits(recipe).test, config=recipe, seed=seed, **given, **settings)
        return np.array([choice.outcome == "correct" for choice in choices], float), summary


def methods(runs: list[Path], seeds: list[int]) -> None:
    """At N = 1, 2, 4 and 8."""
    found = [searched(run, seed, method=list(METHODS), n=8)[1] for run in runs for seed in seeds]
    header("N", *(f"`{method}`" for method in METHODS))
    curves = [{one.method: one.curve, **one.compared} for one in found]
    for place, point in enumerate(found[0].curve):
        points = [[one[method][place] for one in curves] for method in METHODS]
        figures = [[(p.accuracy, p.generated_tokens / found[0].problems) for p in own] for own in points]
        row(point.n, *(cells(own)[-1] for own in figures))


def budget(runs: list[Path], seeds: list[int]) -> None:
    """`adaptive` against best of 16, and against the majority of the same 16."""
    pairs = [(run, seed) for run in runs for seed in seeds]
    ours, theirs = (
        [searched(*pair, n=16, method=m) for pair in pairs] for m in ("adaptive", ["best_of_n", "majority"])
    )
    header("", *(f"{run.name}, {seed}" for run, seed in pairs), "Mean")
    for name, points in {
        "`adaptive`": [summary for _, summary in ours],
        "`best_of_n`": [summary for _, summary in theirs],
        "`majority`": [summary.compared["majority"][-1] for _, summary in theirs],
    }.items():
        row(name, *cells([(p.accuracy, p.generated_tokens / len(ours[0][0])) for p in points]))
    print("\nThe first less the second:", gain([r for r, _ in ours], [r for r, _ in theirs], len(seeds)))


def endpoint(runs: list[Path], seeds: list[int]) -> None:
    """Through OpenAI's client, 16 requests at a time. The service has the default search."""
    results = {name: [] for name in WAYS}
    for run in runs:
        recipe = recipe_of(run)
        config = recipe.serve.but(
            port=0, policy=str(run / "policy"), sampling=recipe.sampling.but(batch_size=None)
        )
        with background_service(run / "prm", config) as service:
            http, problems = httpx.Client(trust_env=False), load_splits(recipe).test
            client = openai.OpenAI(
                base_url=f"{service.url}/v1", api_key="none", http_client=http, timeout=600
            )
            for name, fields in WAYS.items():
                results[name] += [answered(client, problems, seed, fields) for seed in seeds]
            if run == runs[0]:
                latency(client, prm.Client(service.url), problems)
    header("", *(f"{run.name}, {seed}" for run in runs for seed in seeds), "Mean")
    for name, own in results.items():
        row(name, *cells([(right.mean(), tokens) for right, tokens in own]))
    for name in list(WAYS)[:-1]:
        ours, theirs = ([right for right, _ in results[way]] for way in ("The default", name))
        print(f"The default less {name.lower()}: {gain(ours, theirs, len(seeds))}")


def ask(client: openai.OpenAI, problem: prm.Problem, **fields):
    messages = [{"role": "user", "content": prompt_text(problem.prompt)}]
    return client.chat.completions.create(model="policy", messages=messages, **fields)


def answered(client: openai.OpenAI, problems: list, seed: int, fields: dict) -> tuple[np.ndarray, float]:
    """Which are right, and the mean of the generated tokens. A reply that was cut off is wrong."""
    with ThreadPoolExecutor(16) as pool:
        seeds = range(seed * len(problems), (seed + 1) * len(problems))
        replies = list(
            pool.map(lambda problem, own: ask(client, problem, seed=own, **fields), problems, seeds)
        )
    texts = [one.choices[0].message.content * (one.choices[0].finish_reason == "stop") for one in replies]
    verdicts = Verifier().grade(list(zip(problems, texts, strict=True)))
    return np.equal(verdicts, "correct").astype(float), np.mean(
        [one.usage.completion_tokens for one in replies]
    )


def latency(client: openai.OpenAI, scorer: prm.Client, problems: list) -> None:
    def timed(call, *arguments) -> float:
        start = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - start

    def score(number: int) -> float:
        return timed(scorer.score, [{"prompt": f"{number} + 1", "steps": [f"{number} + 1 = 2"]}])

    idle, alone = list(map(score, range(50))), [timed(ask, client, problem) for problem in problems[:40]]
    with ThreadPoolExecutor(1) as pool:
        start, beside = time.perf_counter(), []
        chats = pool.submit(answered, client, problems[:100], 0, {})
        while not chats.done():
            beside.append(score(len(beside)))
    rate = 100 / (time.perf_counter() - start)
    print(f"One search alone: {np.median(alone):.2f} s. 16 at a time: {rate:.1f} a second.")
    for name, seconds in ("idle", idle), ("beside 16 searches", beside):
        median, high = 1000 * np.percentile(seconds, [50, 95])
        print(f"A score, {name}: median {median:.0f} ms, 95th percentile {high:.0f} ms.")


def main() -> None:
    parts = {part.__name__: part for part in (methods, budget, endpoint)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("runs", type=Path, nargs="+", help="folders of `prm quickstart` or of the Game of 24")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    parts[args.part](args.runs, args.seeds)


if __name__ == "__main__":
    main()
