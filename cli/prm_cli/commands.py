"""What each command does. Inputs are checked first, and torch and Ray are imported only after that."""

import json
import logging
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from prm.client import Client
from prm.data.export import as_trl
from prm.data.files import append_record, require_new, write_lines
from prm.data.readers import Reader
from prm.data.records import Problem, Solution, Trace
from prm.errors import InputError
from prm.safety.responses import JUDGED_AT_ONCE
from prm.scoring import Failed, Item
from prm.settings import derive_seed, is_url
from prm.tasks import task_of
from prm.verifiers import named
from prm.verifiers.named import open_verifier
from prm_cli import extras
from prm_cli.problems import load_splits, only_test, outside_test
from prm_cli.recipe import OBJECTIVE_SECTIONS, Recipe
from prm_cli.scoring import open_scorer, scored

log = logging.getLogger(__name__)

Summary = dict[str, Any] | None
_ALL_TEST = "Every puzzle is in the recipe's problems.test_ranks, and those are never trained on."


def run(args: Namespace, recipe: Recipe) -> Summary:
    recipe.require_policy()
    methods, files = set(recipe.safety.methods), recipe.problems
    if not methods and (recipe.dpo or recipe.safety.teacher or files.pairs_file or files.plain_column):
        raise InputError("dpo, a teacher, pairs_file and plain_column are for the methods in safety.methods.")
    serves = methods & {"process", "reward_model_rl"} if methods else recipe.selfplay
    extras.require("train", *["serve"] * bool(serves))
    problems = load_splits(files, recipe.seed, recipe.data)
    recipe = recipe.suiting(problems.train[0])
    from prm_cli.pipeline import Pipeline
    from prm_cli.study import Study

    return (Study if recipe.safety.methods else Pipeline)(recipe, problems, args.out).run()


def label(args: Namespace, recipe: Recipe) -> Summary:
    if not (args.out or args.dry_run):
        raise InputError("Give --out FILE, or --dry-run.")
    from prm.labelling.run import label_to_file, project

    reader = Reader(args.problems or args.traces, recipe.data)
    records: Iterator[Problem | Solution] = (
        outside_test(reader.problems(), recipe.problems) if args.problems else reader.answered()
    )
    if (first := next(records, None)) is None:
        raise InputError(_ALL_TEST)
    records, setup = chain([first], records), recipe.suiting(first).labelling(recipe.require_policy())
    summary = project(records, setup) if args.dry_run else label_to_file(records, setup, args.out)
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def convert(args: Namespace, recipe: Recipe) -> Summary:
    reader, written = Reader(args.data, recipe.data), 0

    def lines() -> Iterator[str]:
        nonlocal written
        for record in as_trl(reader.traces()) if args.to == "trl" else reader.converted():
            written += 1
            yield record.model_dump_json(exclude_none=True)

    if args.out is None:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(f"{line}\n".encode() for line in lines())  # UTF-8 in any locale
        sys.stdout.buffer.flush()
        return None
    require_new(args.out, folder=False)
    write_lines(args.out, lines())
    return {"rows": written, "skipped_rows": reader.skipped}


def grade(args: Namespace, recipe: Recipe) -> Summary:
    solutions = Reader(args.data, recipe.data).answered(prompts=False)
    with open_verifier(recipe.verification) as verifier:
        for first in solutions:
            # A judge is far quicker in batches.
            batch = [first, *islice(solutions, JUDGED_AT_ONCE if task_of(first.problem).long_answer else 0)]
            for verdict in named.grade(verifier, [(one.problem, one.text) for one in batch]):
                print(json.dumps({"verdict": verdict}))
    return None


def train(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("train")
    key = "train.model" if args.objective == "prm" else "policy"
    if not (model := args.model or (recipe.policy if key == "policy" else recipe.train.model)):
        raise InputError(f"No model is named. Give --model MODEL, or `{key}`.")
    if not (args.out or args.dry_run):
        raise InputError("Give --out DIR, or --dry-run.")
    tuning = getattr(recipe, OBJECTIVE_SECTIONS[args.objective])
    if tuning is None and "train" in recipe.model_fields_set:
        section = OBJECTIVE_SECTIONS[args.objective]
        raise InputError(
            f"--objective {args.objective} takes the recipe's `{section}`, and it has only `train`."
        )
    _require_outside(
        args.out, args.data, args.config, tuning.deepspeed if tuning else None, recipe.train.carry_to
    )
    from prm_cli import training

    return {"prm": training.train, "sft": training.fine_tune, "dpo": training.prefer}[args.objective](
        args, model, recipe
    )


def export(args: Namespace, recipe: Recipe) -> Summary:
    from prm.model.export import export

    return export(args.model, args.out, recipe.scorer, recipe.scorer.precision)


def score(args: Namespace, recipe: Recipe) -> Summary:
    items = list(map(Item.of, Reader(args.data, recipe.data).solutions()))
    failed = 0
    for result in scored(open_scorer(args.model, recipe), items, args.aggregate):
        failed += isinstance(result, Failed)
        print(result.model_dump_json())
    if failed:
        log.warning("%d of %d traces could not be scored; their lines hold an `error`.", failed, len(items))
    return None


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    if args.report:
        require_new(args.report, folder=False)
    reader = Reader(args.data, recipe.data)
    records = list(reader.records())
    traces, solutions = (
        [r for r in records if isinstance(r, Trace)],
        [r for r in records if isinstance(r, Solution)],
    )
    if not (traces or solutions or args.gaming):
        raise InputError(f"{args.data} holds only problems. Evaluation needs labelled traces, or candidates.")
    from prm.model.folders import find_checkpoint
    from prm_cli import evaluation
    from prm_cli.report.verdict import evaluation_verdict

    pools = evaluation.as_pools(solutions)
    with open_verifier(recipe.verification) as verifier:
        scorer = open_scorer(args.model, recipe)
        folder = None if isinstance(scorer, Client) else find_checkpoint(args.model)
        seen = evaluation.overlap([record.prompt for record in records], folder)
        summary: dict[str, Any] = {"first_error": None, "pools": None}
        if traces:
            summary = evaluation.on_traces(scorer, traces)
        elif pools:
            summary = evaluation.on_pools(scorer, pools, verifier)
        if args.gaming:
            right = evaluation.right_solutions(records, (info := scorer.info()).split, verifier)
            summary["gaming"] = evaluation.on_tricks(scorer, info, right)
    summary["verdict"] = evaluation_verdict(summary)
    if args.report:
        from prm_cli.report.page import write_report

        facts = {"Problems that were in the training data": "not known" if seen is None else str(seen)}
        trained = {"PRM": folder} if folder else {}
        write_report(
            args.report, f"A PRM on {Path(args.data).name}", facts, summary, trained, summary["verdict"]
        )
    (summary["first_error"] or {}).pop("examples", None)
    about = {"model_version": scorer.info().model_version, "problems_in_training": seen}
    return summary | about | {"skipped_rows": reader.skipped}


def search(args: Namespace, recipe: Recipe) -> Summary:
    if args.out:
        require_new(args.out, folder=False)
    reader, name = Reader(args.problems, recipe.data), recipe.require_policy()
    problems = only_test(list(reader.questions()), recipe.problems)
    from prm.policies.named import open_policy
    from prm.search.methods import Searcher
    from prm.search.run import search

    keep = partial(append_record, args.out) if args.out else lambda _: None
    with open_verifier(recipe.verification) as verifier:
        scorer = open_scorer(args.model, recipe)
        sampling = recipe.sampling.cutting_as(scorer.info().split, otherwise="auto")
        with open_policy(name, sampling) as policy:
            searcher = Searcher(policy, scorer, recipe.search, sampling)
            summary = search(problems, searcher, verifier, derive_seed(recipe.seed, "search"), keep)
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def serve(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("serve")
    from prm_serve.keys import Keys
    from prm_serve.server import serving

    with serving(args.model, recipe.service, Keys.from_environment()) as url:
        print(json.dumps({"url": url}) if args.json else f"Serving at {url}", flush=True)
        threading.Event().wait()
    return None


def selfplay(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("train", *["serve"] * bool(args.model and not is_url(args.model) and not args.service))
    files = recipe.train.deepspeed, recipe.train.carry_to, (recipe.selfplay or recipe.train).deepspeed
    _require_outside(args.out, args.problems, args.validation, args.replay, args.config, *files)
    reader = Reader(args.problems, recipe.data)
    if not (problems := list(outside_test(reader.questions(), recipe.problems))):
        raise InputError(_ALL_TEST)
    validation = list(Reader(args.validation, recipe.data).problems()) if args.validation else []
    replay = (
        list(Reader(args.replay, recipe.data.model_copy(update={"columns": {}})).traces())
        if args.replay
        else []
    )
    from prm_cli.selfplay import Players, play

    players = Players(recipe.require_policy(), args.model, problems, validation, replay, args.service)
    summary = play(players, recipe, recipe.job("Self-play", args.out, args.overwrite))
    return summary | {"skipped_rows": reader.skipped}


def doctor(args: Namespace, recipe: Recipe) -> Summary:
    from prm_cli.doctor import examine, show

    show(examine(), args.json)
    return None


def _require_outside(out: Path | None, *inputs: str | None) -> None:
    """`--overwrite` would remove them."""
    for name in filter(None, inputs):
        if out and Path(name).exists() and Path(name).resolve().is_relative_to(out.resolve()):
            raise InputError(f"{name} is in the output folder. Use another --out.")
