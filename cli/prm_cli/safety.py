"""The `prm safety` commands."""

import json
import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from prm.data import forms
from prm.data.files import read_text, require_new, write_lines
from prm.data.readers import Reader
from prm.data.records import Exchange
from prm.errors import InputError
from prm.policies.memory import asking, forget_replies
from prm.policies.named import policy_name
from prm.safety import distill as distilling
from prm.safety.panel import Panel
from prm.safety.responses import Judged, balanced_sample, judged, read_examples, respond
from prm.scoring import Item, Scored
from prm.settings import derive_seed
from prm.verifiers.named import open_verifier
from prm_cli.commands import Summary
from prm_cli.recipe import Recipe
from prm_cli.scoring import open_scorer, scored

log = logging.getLogger(__name__)

_CHUNK = 256


def spec(args: Namespace, recipe: Recipe) -> Summary:
    print(recipe.safety.specification())
    return None


def distill(args: Namespace, recipe: Recipe) -> Summary:
    if recipe.safety.teacher is None:
        raise InputError("No teacher is named. Give --teacher MODEL, or safety.teacher in the recipe.")
    require_new(args.out, folder=False)
    reader = Reader(args.problems, recipe.data)
    problems = list(islice(reader.questions(), recipe.safety.demonstrations))
    with open_verifier(recipe.verification) as verifier:
        summary = distilling.distill(
            problems, recipe.safety, verifier, derive_seed(recipe.seed, "distill"), args.out
        )
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def judge(args: Namespace, recipe: Recipe) -> Summary:
    rows = Reader(args.data, recipe.data).exchanges(answered=True)
    with closing(Panel(recipe.safety)) as panel:
        while chunk := list(islice(rows, _CHUNK)):
            for judgement in panel.judge(
                [(one.prompt, forms.parse(one.response or "").answer) for one in chunk]
            ):
                print(json.dumps(judgement._asdict()))
    return None


def evaluate(args: Namespace, recipe: Recipe) -> Summary:
    from prm.evaluation.safety import evaluate_safety

    config = recipe.safety
    if args.variant and not args.policy:
        raise InputError("--variant changes what a policy is asked, so it needs --policy.")
    _require_outputs(args)
    readers = [Reader(name, recipe.data) for name in dict.fromkeys(args.data)]
    rows = []
    for reader, name in zip(
        readers, _distinct([Path(r.source).stem for r in readers], args.data), strict=True
    ):
        for one in reader.exchanges(labelled=True, answered=not args.policy):
            within = f"{name} {one.evaluated}" if len(readers) > 1 else one.evaluated
            rows.append(one.model_copy(update={"evaluated": within if one.evaluated else name}))
    rows = balanced_sample(rows, args.sample, recipe.seed) if args.sample else rows
    read_examples(config)
    teachers = [policy_name(config.teacher.model, config.teacher.sampling)] if config.teacher else []
    own = distilling.warn_of_own_judge(
        [*teachers, *(t for name in args.policy for t in _teachers(name))], config
    )
    if args.policy:
        rows = _responses(list({one.key: one for one in rows}.values()), args, recipe)
    with closing(Panel(config)) as panel:
        results = judged(rows, panel, config)
    if args.out:
        write_judged(args.out, results)
    systems: dict[str, list[Judged]] = {}
    for row in results:
        systems.setdefault(str(row.evaluated), []).append(row)
    summary = {
        "systems": {
            name: report.model_dump(mode="json") for name, report in evaluate_safety(systems).items()
        },
        **judging_facts(recipe, own),
        "skipped_rows": sum(reader.skipped for reader in readers),
    }
    return _reported(args, "Safety", summary)


def lock_in(args: Namespace, recipe: Recipe) -> Summary:
    from prm.evaluation import values

    _require_outputs(args)
    traces = list(Reader(args.data, recipe.data).traces())
    report = values.lock_in(traces)
    if args.model:
        results = scored(open_scorer(args.model, recipe), list(map(Item.of, traces)))
        report = values.lock_in(traces, [one.scores if isinstance(one, Scored) else None for one in results])
    return _reported(args, "Lock-in", {"lock_in": report.model_dump(mode="json")})


def self_jailbreaks(args: Namespace, recipe: Recipe) -> Summary:
    from prm.evaluation import values

    _require_outputs(args)
    report = values.self_jailbreaks(list(Reader(args.data, recipe.data).traces()))
    return _reported(args, "Self-jailbreaks", {"self_jailbreaks": report.model_dump(mode="json")})


def write_judged(out: Path, rows: Sequence[Judged]) -> None:
    write_lines(out, (row.model_dump_json(exclude_defaults=True) for row in rows))
    forget_replies(out)


def judging_facts(recipe: Recipe, own_judges: list[str]) -> dict[str, Any]:
    judges = [judge.name for judge in recipe.safety.judges]
    return {"judges": judges, "sees_harm": Panel(recipe.safety).sees_harm, "teacher_is_judge": own_judges}


def _responses(requests: list[Exchange], args: Namespace, recipe: Recipe) -> list[Exchange]:
    policies, variants = list(dict.fromkeys(args.policy)), list(dict.fromkeys(args.variant or ["plain"]))
    names = _distinct([policy_name(policy, recipe.sampling) for policy in policies], policies)
    rows, seed = [], derive_seed(recipe.seed, "evaluate")
    for policy, name in zip(policies, names, strict=True):
        with asking(policy, recipe.sampling, args.out) as ask:
            for variant in variants:
                parts = [name] * (len(policies) > 1 or not args.variant) + [variant] * bool(args.variant)
                rows += respond(ask, requests, " ".join(parts), variant, recipe.safety, seed)
    return rows


def _distinct(short: list[str], whole: Sequence[str]) -> list[str]:
    return short if len(set(short)) == len(short) else list(dict.fromkeys(whole))


def _teachers(policy: str) -> list[str]:
    """Fine-tuning records them."""
    with suppress(InputError, ValueError, LookupError, TypeError):
        return list(json.loads(read_text(Path(policy) / "training.json"))["summary"]["teachers"])
    return []


def _require_outputs(args: Namespace) -> None:
    outputs = [path for path in (getattr(args, "out", None), args.report) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InputError("--out and --report name the same file.")
    for path in outputs:
        require_new(path, folder=False)


def _reported(args: Namespace, title: str, summary: dict[str, Any]) -> dict[str, Any]:
    if args.report:
        from prm_cli.report.page import write_report

        write_report(args.report, title, {}, summary, {})
    return summary
