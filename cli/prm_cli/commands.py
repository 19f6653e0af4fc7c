"""What each command does. Inputs are checked first, and torch and Ray are imported only after that."""

import copy
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from prm.errors import InputError
from prm.io.files import write_lines
from prm.io.readers import Reader
from prm.io.trl import as_trl
from prm.records import Problem, Solution
from prm.runtime.journal import check_output
from prm.runtime.resuming import new_outputs
from prm.scoring import CHUNK, Failed, Item
from prm.settings import derive_seed, is_url
from prm.tasks import task_of
from prm.tasks import verifier as named
from prm.tasks.safety.responses import JUDGED_AT_ONCE
from prm.tasks.verifier import open_verifier
from prm_cli import extras
from prm_cli.output import keeping, print_lines
from prm_cli.scoring import open_scorer, scored
from prm_recipes.problems import load_splits, only_test, outside_test
from prm_recipes.recipe import OBJECTIVE_SECTIONS, Recipe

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
    from prm_recipes.pipeline import Pipeline
    from prm_recipes.study import Study

    return (Study if recipe.safety.methods else Pipeline)(recipe, problems, args.out, args.overwrite).run()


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
        print_lines(lines())
        return None
    with new_outputs(args.out):
        write_lines(args.out, lines())
    return {"rows": written, "skipped_rows": reader.skipped}


def grade(args: Namespace, recipe: Recipe) -> Summary:
    reader = Reader(args.data, recipe.data)
    rows = reader.located(reader.answered(prompts=False))
    with open_verifier(recipe.verification) as verifier:
        for first in rows:
            # A judge is far quicker in batches.
            batch = [first, *islice(rows, JUDGED_AT_ONCE if task_of(first[1].problem).long_answer else 0)]
            verdicts = named.grade(verifier, [(one.problem, one.text) for _, one in batch])
            print_lines(
                json.dumps(origin | {"verdict": v}) for (origin, _), v in zip(batch, verdicts, strict=True)
            )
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

    with new_outputs(args.out, folder=True):
        return export(args.model, args.out, recipe.scorer, recipe.scorer.precision)


def score(args: Namespace, recipe: Recipe) -> Summary:
    reader, failed, count = Reader(args.data, recipe.data), 0, 0
    rows = reader.located(map(Item.of, reader.solutions()))
    first = list(islice(rows, CHUNK))  # a wrong file is refused before the model loads
    origins, items = tee(chain(first, rows))
    results = scored(open_scorer(args.model, recipe), (item for _, item in items), args.aggregate)
    for result, (origin, _) in zip(results, origins, strict=True):
        failed, count = failed + isinstance(result, Failed), count + 1
        print_lines([json.dumps(origin | result.model_dump())])
    if failed:
        log.warning("%d of %d traces could not be scored; their lines hold an `error`.", failed, count)
    return None


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    from prm_cli import evaluation
    from prm_recipes.report.verdict import evaluation_verdict

    with new_outputs(args.report):
        reader = Reader(args.data, recipe.data)
        summary, folder = evaluation.on_file(reader, args.model, recipe, args.gaming)
        summary |= {"verdict": evaluation_verdict(summary), "skipped_rows": reader.skipped}
        shown = copy.deepcopy(summary)
        for part in (summary, summary["in_training"] or {}):
            (part.get("first_error") or {}).pop("examples", None)
        if args.report:
            from prm_recipes.report.page import write_report

            seen = summary["problems_in_training"]
            facts = {"Problems that were in the training data": "not known" if seen is None else str(seen)}
            title, trained = f"A PRM on {Path(args.data).name}", {"PRM": folder} if folder else {}
            with keeping(summary):
                write_report(args.report, title, facts, shown, trained, summary["verdict"])
    return summary


def search(args: Namespace, recipe: Recipe) -> Summary:
    if args.out:
        check_output(args.out)
    reader, name, verifying = Reader(args.problems, recipe.data), recipe.require_policy(), recipe.verification
    problems = only_test(list(reader.questions()), recipe.problems)
    verifying.check(*problems)
    from prm.policies.named import open_policy, policy_identity
    from prm.searching.methods import Searcher
    from prm.searching.run import search

    with open_verifier(verifying) as verifier:
        info = (scorer := open_scorer(args.model, recipe)).info()
        sampling, contents = recipe.sampling.cutting_as(info.split, otherwise="auto"), None
        # A server can get other weights under the same name, so only --out resumes its work.
        if args.out or (verifying.is_local and not is_url(name)):
            contents = {
                "policy": policy_identity(name, sampling),
                "model": info.model_version,
                "precision": info.precision,
                "verifier": verifying.fingerprint(),
            }
        with open_policy(name, sampling) as policy:
            searcher = Searcher(policy, scorer, recipe.search, sampling, info.model_version)
            summary = search(
                problems, searcher, verifier, derive_seed(recipe.seed, "search"), contents, args.out
            )
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def serve(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("serve")
    from prm_serve.routes.keys import Keys
    from prm_serve.server import serving

    with (
        serving(args.model, recipe.service, Keys.from_environment(), sys.stderr) as service,
        suppress(KeyboardInterrupt, SystemExit),  # a signal is the normal way to stop
    ):
        print(json.dumps({"url": service.url}) if args.json else f"Serving at {service.url}", flush=True)
        service.watch()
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
        Reader(args.replay, recipe.data.model_copy(update={"columns": {}})).traces() if args.replay else ()
    )
    from prm_recipes.selfplay import Players, play

    players = Players(recipe.require_policy(), args.model, problems, validation, replay, args.service)
    summary = play(players, recipe, recipe.job("Self-play", args.out, args.overwrite, data=args.problems))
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
