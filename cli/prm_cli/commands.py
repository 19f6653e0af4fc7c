"""What each command does: it calls one function of the library, and returns the summary to print."""

import json
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import prm
import prm_recipes
import prm_train
from prm.errors import InputError, keeping
from prm.evaluation.rows import grade_rows, score_rows
from prm.io.files import write_lines
from prm.io.readers import converted_lines
from prm.results import Output, Result
from prm.runtime.resuming import new_outputs
from prm.settings import is_critic, is_url
from prm_cli import extras
from prm_cli.output import print_lines, print_rows
from prm_recipes import safety
from prm_recipes.recipe import OBJECTIVE_SECTIONS, Recipe

Summary = Result | dict[str, Any] | None


def run(args: Namespace, recipe: Recipe) -> Summary:
    methods = set(recipe.safety.methods)
    serves = (
        methods & {"process", "reward_model_rl", "recovery", "separate_rewards"}
        if methods
        else recipe.selfplay
    )
    extras.require("train", *["serve"] * bool(serves))
    return prm_recipes.run(recipe, args.out, args.overwrite)


def label(args: Namespace, recipe: Recipe) -> Summary:
    if not (args.out or args.dry_run):
        raise InputError("Give --out FILE, or --dry-run.")
    found = prm.label(args.problems, traces=args.traces, out=args.out, dry_run=args.dry_run, config=recipe)
    return found.summary if isinstance(found, Output) else found


def critique(args: Namespace, recipe: Recipe) -> Summary:
    return prm.critique(args.model, args.data, attempts=args.attempts, out=args.out, config=recipe).summary


def convert(args: Namespace, recipe: Recipe) -> Summary:
    lines = converted_lines(reader := recipe.reader(args.data), args.to)
    if args.out is None:
        print_lines(lines)
        return None
    with new_outputs(args.out):
        return {"rows": write_lines(args.out, lines), "skipped_rows": reader.skipped}


def grade(args: Namespace, recipe: Recipe) -> None:
    print_rows(grade_rows(args.data, recipe))


def train(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("train")
    if (
        getattr(recipe, section := OBJECTIVE_SECTIONS[args.objective]) is None
        and "train" in recipe.model_fields_set
    ):
        raise InputError(
            f"--objective {args.objective} takes the recipe's `{section}`, and it has only `train`."
        )
    given = {"model": args.model, "out": args.out, "overwrite": args.overwrite, "dry_run": args.dry_run}
    if args.objective == "prm":
        return prm_train.train_prm(args.data, config=recipe, **given)
    if args.data[1:]:
        raise InputError(
            f"--objective {args.objective} takes one --data. Name the files' folder, or a pattern."
        )
    if args.objective == "sft":
        return prm_train.sft(args.data[0], validation=recipe.problems.validation, config=recipe, **given)
    return prm_train.dpo(args.data[0], config=recipe, **given)


def export(args: Namespace, recipe: Recipe) -> Summary:
    from prm.model.export import export

    with new_outputs(args.out, folder=True):
        return export(args.model, args.out, recipe.scorer, recipe.scorer.precision)


def score(args: Namespace, recipe: Recipe) -> None:
    print_rows(score_rows(args.model, args.data, args.aggregate, recipe))


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    with new_outputs(args.report):
        found = prm.evaluate(args.model, args.data, gaming=args.gaming, config=recipe)
        if args.report:
            from prm_recipes.report.page import write_evaluation

            with keeping(found.model_dump(mode="json")):
                write_evaluation(args.report, f"A PRM on {Path(args.data).name}", found, args.model)
    return found


def audit(args: Namespace, recipe: Recipe) -> Summary:
    if args.merge:
        if not args.out or args.pick or args.policy or args.report:
            raise InputError("--merge needs --out FILE, and takes no --pick, --policy or --report.")
        return prm.merge_corrections(args.data, args.merge, out=args.out, config=recipe).summary
    _require_apart(args)
    with new_outputs(args.report):
        found = prm.audit(
            args.model, args.data, pick=args.pick, policy=args.policy, out=args.out, config=recipe
        )
        if args.report:
            from prm_recipes.report.audit import write_audit

            with keeping(found.summary.model_dump(mode="json")):
                write_audit(
                    args.report,
                    f"Audit of the labels in {Path(args.data).name}",
                    found.summary,
                    found.disputes,
                )
    if args.out:
        return found.summary
    print_lines(dispute.line() for dispute in found.disputes)
    return None


def select(args: Namespace, recipe: Recipe) -> Summary:
    return prm.select(
        args.model,
        args.data,
        to=args.to,
        aggregate=args.aggregate,
        chat=args.chat,
        out=args.out,
        config=recipe,
    ).summary


def search(args: Namespace, recipe: Recipe) -> Summary:
    _require_apart(args)
    with new_outputs(args.report):
        summary = prm.search(args.problems, model=args.model, out=args.out, config=recipe).summary
        if args.report:
            from prm_recipes.report.page import write_search

            with keeping(shown := summary.model_dump(mode="json")):
                write_search(args.report, f"Search on {Path(args.problems).name}", shown)
    return summary


def serve(args: Namespace, recipe: Recipe) -> Summary:
    extras.require("serve")
    from prm_serve.routes.keys import Keys
    from prm_serve.server import serving

    if not (config := recipe.service).model:
        raise InputError("No PRM is named. Give --model MODEL, or serve.model in the config file.")
    if sys.stderr.isatty():  # a collected log holds only JSON
        print("Starting Ray and loading the model. This can take a minute.", file=sys.stderr)
    with (
        serving(config.model, config, Keys.from_environment(config.keys), sys.stderr) as service,
        suppress(KeyboardInterrupt, SystemExit),  # a signal is the normal way to stop
    ):
        print(json.dumps({"url": service.url}) if args.json else f"Serving at {service.url}", flush=True)
        service.watch()
    return None


def selfplay(args: Namespace, recipe: Recipe) -> Summary:
    serves = args.model and not (is_url(args.model) or is_critic(args.model) or args.service)
    extras.require("train", *["serve"] * bool(serves))
    from prm_recipes.selfplay import reported

    given = {
        name: getattr(args, name) for name in ("out", "model", "validation", "replay", "service", "overwrite")
    }
    play = partial(prm_train.self_play, args.problems, config=recipe, dry_run=args.dry_run, **given)
    return play().model_dump(mode="json") if args.dry_run or not args.out else reported(play, args.out)


def doctor(args: Namespace, recipe: Recipe) -> None:
    from prm_cli.doctor import examine, show

    show(examine(), args.json)


def safety_spec(args: Namespace, recipe: Recipe) -> None:
    text = recipe.safety.specification()
    print(json.dumps({"specification": text}) if args.json else text)


def safety_distill(args: Namespace, recipe: Recipe) -> Summary:
    return safety.distill(args.problems, args.out, recipe)


def safety_judge(args: Namespace, recipe: Recipe) -> None:
    print_rows(safety.judge(args.data, recipe))


def safety_evaluate(args: Namespace, recipe: Recipe) -> Summary:
    _require_apart(args)
    work = partial(
        safety.evaluate, args.data, recipe, args.policy, args.variant or (), args.requests, args.out
    )
    return _with_report(args.report, "Safety evaluation", work)


def safety_lock_in(args: Namespace, recipe: Recipe) -> Summary:
    return _with_report(
        args.report,
        f"Lock-in in {Path(args.data).name}",
        partial(safety.lock_in, args.data, args.model, recipe),
    )


def safety_self_jailbreaks(args: Namespace, recipe: Recipe) -> Summary:
    return _with_report(
        args.report,
        f"Self-jailbreaks in {Path(args.data).name}",
        partial(safety.self_jailbreaks, args.data, recipe),
    )


def _require_apart(args: Namespace) -> None:
    if args.out and args.report and args.out.resolve() == args.report.resolve():
        raise InputError("--out and --report name the same file.")


def _with_report(path: Path | None, title: str, work: Callable[[], dict[str, Any]]) -> Summary:
    with new_outputs(path):
        summary = work()
        if path:
            from prm_recipes.report.page import write_report

            with keeping(summary):
                write_report(path, title, {}, summary, {})
    return summary
