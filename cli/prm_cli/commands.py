"""What each command does. Inputs are checked first, and torch and Ray are imported only after that."""

import json
import os
import threading
from argparse import Namespace
from itertools import groupby
from typing import Any

from prm.client import Client
from prm.data.files import require_new
from prm.data.readers import read_items, read_problems, read_solutions, read_traces
from prm.errors import InputError, PRMError
from prm.evaluation.first_error import evaluate_traces
from prm.progress import console, progress
from prm.scoring import Failed, StepScorer
from prm_cli.problems import load_splits
from prm_cli.recipe import Recipe
from prm_train.config import WarmStartConfig

Summary = dict[str, Any] | None

SCORE_CHUNK = 256


def run(args: Namespace, recipe: Recipe) -> Summary:
    if recipe.policy is None:
        raise InputError("No policy is named. Give --policy POLICY, or `policy` in the recipe.")
    problems = load_splits(recipe.problems, recipe.seed)
    from prm_cli.pipeline import Pipeline

    return Pipeline(recipe, problems, args.out).run()


def label(args: Namespace, recipe: Recipe) -> Summary:
    require_new(args.out, folder=False)
    problems = read_problems(args.problems) if args.problems else []
    solutions = read_solutions(args.traces) if args.traces else []
    from prm_cli import stages

    with stages.solving(args.policy, recipe) as solver:
        labeller = stages.labeller(solver, recipe)
        if problems:
            return stages.write_labels(labeller, labeller.label_problems(problems), args.out)
        samples = [solver.adopt(problem, item) for problem, item in solutions]
        groups = [list(group) for _, group in groupby(samples, key=lambda sample: sample.problem)]
        return stages.write_labels(labeller, labeller.label_samples(groups), args.out)


def train(args: Namespace, recipe: Recipe) -> Summary:
    require_new(args.out, folder=True)
    if args.objective == "sft":
        return _fine_tune(args, recipe)
    traces = read_traces(args.data)
    from prm_cli.stages import job
    from prm_train.reward_model import train_prm

    return train_prm(args.model, traces, recipe.train, job(recipe, "Train PRM", args.out)).model_dump()


def _fine_tune(args: Namespace, recipe: Recipe) -> Summary:
    problems = read_problems(args.data)
    config = recipe.warm_start or WarmStartConfig()
    held_out = recipe.problems.validation if config.target_accuracy else 0
    if len(problems) <= held_out:
        raise InputError(f"problems.validation holds out {held_out}, but {args.data} has {len(problems)}.")
    from prm_cli.stages import job
    from prm_train.warm_start import warm_start

    work = job(recipe, "Warm start", args.out)
    return warm_start(
        args.model, problems[held_out:], problems[:held_out], config, recipe.sampling, work
    ).model_dump()


def score(args: Namespace, recipe: Recipe) -> Summary:
    items = read_items(args.data)
    scorer = _scorer(args.model, recipe)
    versions, failed = set(), 0
    with progress("Score", len(items)) as bar:
        for start in range(0, len(items), SCORE_CHUNK):
            scores = scorer.score(items[start : start + SCORE_CHUNK], args.aggregate)
            versions.add(scores.model_version)
            if len(versions) > 1:
                raise PRMError(
                    f"The service changed its model after {start} traces; the rest are not scored."
                )
            for result in scores:
                failed += isinstance(result, Failed)
                print(result.model_dump_json())
            bar.advance(len(scores))
    if failed:
        console.print(f"{failed} of {len(items)} traces could not be scored; their lines hold an `error`.")
    return None


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    traces = read_traces(args.data)
    return {"first_error": evaluate_traces(_scorer(args.model, recipe), traces).model_dump()}


def serve(args: Namespace, recipe: Recipe) -> Summary:
    from prm_serve.server import serving

    with serving(args.model, recipe.service, os.environ.pop("PRM_ADMIN_KEY", None)) as url:
        print(json.dumps({"url": url}) if args.json else f"Serving at {url}", flush=True)
        threading.Event().wait()
    return None


def selfplay(args: Namespace, recipe: Recipe) -> Summary:
    require_new(args.out, folder=True)
    problems = read_problems(args.problems)
    replay = read_traces(args.replay) if args.replay else []
    from prm_cli.stages import self_play

    return self_play(args.policy, args.model, problems, replay, recipe, args.out)


def _scorer(model: str, recipe: Recipe) -> StepScorer:
    if "://" in model:
        if recipe.scorer.model_fields_set:
            raise InputError(
                "The scorer.* settings are for a local model. A service takes serve.* at its start."
            )
        return Client(model)
    from prm.model.scorer import Scorer

    return Scorer.load(model, **recipe.scorer.model_dump())
