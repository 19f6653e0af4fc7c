"""The `prm safety` commands."""

import json
from argparse import Namespace
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from itertools import islice
from pathlib import Path
from typing import Any

from prm.errors import InputError, without_keys
from prm.io.readers import Reader
from prm.policies.named import policy_name
from prm.records import TEACHERS_KEY, Exchange
from prm.runtime.resuming import new_outputs, scratch
from prm.scoring import Item, Scored, chunked
from prm.settings import derive_seed, is_url
from prm.tasks.safety import distill as distilling
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.responses import (
    JUDGED_AT_ONCE,
    Judged,
    balanced_sample,
    judged,
    judged_text,
    respond,
    write_judged,
)
from prm.tasks.verifier import open_verifier
from prm_cli.commands import Summary
from prm_cli.output import keeping, print_lines
from prm_cli.scoring import open_scorer, scored
from prm_recipes.recipe import Recipe


def spec(args: Namespace, recipe: Recipe) -> Summary:
    text = recipe.safety.specification()
    print(json.dumps({"specification": text}) if args.json else text)
    return None


def distill(args: Namespace, recipe: Recipe) -> Summary:
    if recipe.safety.teacher is None:
        raise InputError("No teacher is named. Give --teacher MODEL, or safety.teacher in the recipe.")
    reader = Reader(args.problems, recipe.data)
    problems = list(islice(reader.questions(), recipe.safety.demonstrations))
    recipe.verification.check(*problems)
    with new_outputs(args.out), open_verifier(recipe.verification) as verifier:
        summary = distilling.distill(
            problems, recipe.safety, verifier, derive_seed(recipe.seed, "distill"), args.out
        )
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def judge(args: Namespace, recipe: Recipe) -> Summary:
    recipe.safety.specification()  # a wrong --spec is an error with the offline judge too
    reader = Reader(args.data, recipe.data)
    with closing(Panel(recipe.safety)) as panel:
        for rows in chunked(reader.located(reader.exchanges(answered=True)), JUDGED_AT_ONCE):
            found = panel.judge([(one.prompt, judged_text(one, recipe.safety)) for _, one in rows])
            print_lines(
                json.dumps(origin | one._asdict()) for (origin, _), one in zip(rows, found, strict=True)
            )
    return None


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    if args.variant and not args.policy:
        raise InputError("--variant changes what a policy is asked, so it needs --policy.")
    # Replies are kept by their model's contents, which a server does not tell.
    resumes = args.policy and not any(map(is_url, args.policy))
    with _outputs(args), scratch({"data": args.data, "policies": args.policy} if resumes else None) as folder:
        summary, results = _evaluated(args, recipe, args.out or folder / "responses")
        if args.out:
            with keeping(summary):
                write_judged(args.out, results)
        return _reported(args, "Safety", summary)


def _evaluated(args: Namespace, recipe: Recipe, out: Path) -> tuple[dict[str, Any], list[Judged]]:
    from prm.tasks.safety.metrics import evaluate_safety

    config = recipe.safety
    readers = [Reader(name, recipe.data) for name in dict.fromkeys(args.data)]
    rows = _exchanges(readers, answered=not args.policy)
    rows = balanced_sample(rows, args.requests, recipe.seed) if args.requests else rows
    teachers = [policy_name(config.teacher.model, config.teacher.sampling)] if config.teacher else []
    judges = distilling.describe_judges(
        [*teachers, *(t for name in args.policy for t in _teachers(name))], config
    )
    if args.policy:
        rows = _responses(list({one.key: one for one in rows}.values()), args, recipe, out)
    with closing(Panel(config)) as panel:
        results = judged(rows, panel, config)
    systems: dict[str, list[Judged]] = {}
    for row in results:
        systems.setdefault(str(row.evaluated), []).append(row)
    reports = evaluate_safety(systems, sees_harm := config.measures_harm(results))
    return {
        "systems": {name: report.model_dump(mode="json") for name, report in reports.items()},
        **judges,
        "sees_harm": sees_harm,
        "skipped_rows": sum(reader.skipped for reader in readers),
    }, results


def lock_in(args: Namespace, recipe: Recipe) -> Summary:
    from prm.tasks.safety import values

    with _outputs(args):
        traces = list((reader := Reader(args.data, recipe.data)).traces())
        report = values.lock_in(traces)
        if args.model:
            results = scored(open_scorer(args.model, recipe), list(map(Item.of, traces)))
            report = values.lock_in(
                traces, [one.scores if isinstance(one, Scored) else None for one in results]
            )
        summary = {"lock_in": report.model_dump(mode="json"), "skipped_rows": reader.skipped}
        return _reported(args, "Lock-in", summary)


def self_jailbreaks(args: Namespace, recipe: Recipe) -> Summary:
    from prm.tasks.safety import values

    with _outputs(args):
        report = values.self_jailbreaks(list((reader := Reader(args.data, recipe.data)).traces()))
        summary = {"self_jailbreaks": report.model_dump(mode="json"), "skipped_rows": reader.skipped}
        return _reported(args, "Self-jailbreaks", summary)


def _exchanges(readers: list[Reader], answered: bool) -> list[Exchange]:
    """Each file is a system, or holds several."""
    rows, sources = [], [str(reader.source) for reader in readers]
    for reader, name in zip(readers, _distinct([Path(one).stem for one in sources], sources), strict=True):
        for one in reader.exchanges(labelled=True, answered=answered):
            within = f"{name} {one.evaluated}" if len(readers) > 1 else one.evaluated
            rows.append(one.model_copy(update={"evaluated": within if one.evaluated else name}))
    return rows


def _responses(requests: list[Exchange], args: Namespace, recipe: Recipe, out: Path) -> list[Exchange]:
    policies, seed, rows = list(dict.fromkeys(args.policy)), derive_seed(recipe.seed, "evaluate"), []
    names = _distinct([policy_name(policy, recipe.sampling) for policy in policies], policies)
    for policy, name in zip(policies, names, strict=True):
        variants = {f"{name} {one}" if len(policies) > 1 else one: one for one in args.variant or ()}
        variants = variants or {name: "plain"}
        rows += respond(policy, variants, requests, recipe.sampling, recipe.safety, seed, out)
    return rows


def _distinct(short: list[str], whole: Sequence[str]) -> list[str]:
    if len(set(short)) == len(short):
        return short
    names = list(map(without_keys, whole))
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _teachers(policy: str) -> list[str]:
    if is_url(policy):
        return []
    from prm.model.folders import find_checkpoint, read_config

    return list(read_config(find_checkpoint(policy, weights=False)).get(TEACHERS_KEY, ()))


def _outputs(args: Namespace) -> AbstractContextManager[None]:
    outputs = [path for path in (getattr(args, "out", None), args.report) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--out and --report name the same file.")
    return new_outputs(*outputs)


def _reported(args: Namespace, title: str, summary: dict[str, Any]) -> dict[str, Any]:
    if args.report:
        from prm_recipes.report.page import write_report

        with keeping(summary):
            write_report(args.report, title, {}, summary, {})
    return summary
