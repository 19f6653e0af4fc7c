"""`prm train`."""

from argparse import Namespace
from collections.abc import Iterator
from itertools import islice
from typing import Any

from prm.errors import InputError
from prm.io.readers import Reader
from prm.records import Solution, Trace
from prm.text.steps import split_steps
from prm_recipes.recipe import Recipe
from prm_train.config import DPOConfig, WarmStartConfig
from prm_train.preferences import PreferenceTuning
from prm_train.reward_model import plan_prm, train_prm
from prm_train.warm_start import WarmStart


def train(args: Namespace, model: str, recipe: Recipe) -> dict[str, Any]:
    reader = Reader(args.data, recipe.data)
    traces = _with_outcomes(reader, recipe) if recipe.train.loss == "outcome" else reader.traces()
    work = recipe.job("Train PRM", args.out, args.overwrite, model=model, data=args.data)
    split = recipe.sampling.split if "split" in recipe.sampling.model_fields_set else "auto"
    if args.dry_run:
        summary = plan_prm(model, traces, recipe.train, work.seed, split)
    else:
        summary = train_prm(model, traces, recipe.train, work, split).model_dump()
    return summary | {"skipped_rows": reader.skipped}


def fine_tune(args: Namespace, model: str, recipe: Recipe) -> dict[str, Any]:
    reader, config = Reader(args.data, recipe.data), recipe.warm_start or WarmStartConfig()
    problems = reader.demonstrations(answered=bool(config.target_accuracy))
    held_out = list(islice(problems, recipe.problems.validation if config.target_accuracy else 0))
    tuning = WarmStart(model, held_out, config, recipe.sampling, recipe.verification)
    work = recipe.job("Warm start", args.out, args.overwrite, model=model, data=args.data)
    summary = tuning.plan(problems, work.seed) if args.dry_run else tuning.train(problems, work).model_dump()
    return summary | {"skipped_rows": reader.skipped}


def prefer(args: Namespace, model: str, recipe: Recipe) -> dict[str, Any]:
    reader = Reader(args.data, recipe.data)
    work = recipe.job("DPO", args.out, args.overwrite, model=model, data=args.data)
    tuning, pairs = (
        PreferenceTuning(model, recipe.dpo or DPOConfig(), recipe.sampling.chat_template_kwargs),
        reader.preferences(),
    )
    summary = tuning.plan(pairs, work.seed) if args.dry_run else tuning.train(pairs, work).model_dump()
    return summary | {"skipped_rows": reader.skipped}


def _with_outcomes(reader: Reader, recipe: Recipe) -> Iterator[Trace]:
    """The outcome loss needs no step labels, so solutions marked `correct` will do."""
    for record in reader.records():
        if isinstance(record, Trace):
            yield record
        elif not isinstance(record, Solution) or record.correct is None:
            raise InputError(f"{reader.source} has a row with neither step `labels` nor `correct`.")
        elif steps := record.steps or split_steps(record.text, recipe.suiting(record).sampling.split):
            labels = [None] * len(steps)
            yield Trace(prompt=record.prompt, completions=steps, labels=labels, correct=record.correct)
