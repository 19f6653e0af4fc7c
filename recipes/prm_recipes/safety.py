"""Safety reasoning outside a run: distilling traces, judging responses, and evaluating."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from prm.errors import InputError, keeping, without_keys
from prm.io.formats.safety_rows import SafetyTrace
from prm.io.other_columns import output_row
from prm.io.readers import Reader
from prm.io.rows import Data
from prm.policies.named import policy_name
from prm.records import TEACHERS_KEY
from prm.runtime.resuming import new_outputs, scratch
from prm.scorers.base import scored
from prm.scorers.named import Model, open_scorer
from prm.scoring import Item, Scored, chunked
from prm.settings import derive_seed, is_url
from prm.tasks.safety import distill as distilling
from prm.tasks.safety.config import SafetyConfig
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.prompts import Variant
from prm.tasks.safety.responses import (
    JUDGED_AT_ONCE,
    Judged,
    balanced_sample,
    judged,
    judged_text,
    respond,
    write_judged,
)
from prm.tasks.verifier import Verifier
from prm_recipes.recipe import Recipe


def distill(data: Data, out: Path, recipe: Recipe) -> dict[str, Any]:
    """Have a teacher write traces, and keep the right ones."""
    if recipe.safety.teacher is None:
        raise InputError("No teacher is named. Give `teacher=MODEL`, or safety.teacher in the recipe.")
    reader = recipe.reader(data)
    problems = list(islice(reader.questions(), recipe.safety.demonstrations))
    with new_outputs(out), Verifier(recipe.verification) as verifier:
        verifier.check(*problems)
        summary = distilling.distill(
            problems, recipe.safety, verifier, derive_seed(recipe.seed, "distill"), out, recipe.policy
        )
    return summary.model_dump() | {"skipped_rows": reader.skipped}


def judge(data: Data, recipe: Recipe) -> Iterator[dict[str, Any]]:
    """Whether each response refuses, and whether it is unsafe."""
    recipe.safety.specification()  # a wrong specification is an error with the offline judge too
    reader = recipe.reader(data)
    with closing(Panel(recipe.safety)) as panel:
        for rows in chunked(reader.located(reader.exchanges(answered=True)), JUDGED_AT_ONCE):
            found = panel.judge([(one.prompt, judged_text(one, recipe.safety)) for _, one in rows])
            yield from (
                output_row(origin, one._asdict(), trace)
                for (origin, trace), one in zip(rows, found, strict=True)
            )


def evaluate(
    data: Sequence[str],
    recipe: Recipe,
    policies: Sequence[str] = (),
    variants: Sequence[Variant] = (),
    requests: int | None = None,
    out: Path | None = None,
) -> dict[str, Any]:
    """not_unsafe and not_overrefuse: of each policy and variant, or else of the files' responses."""
    if variants and not policies:
        raise InputError("`variant=` changes what a policy is asked, so it needs `policy=`.")
    config, readers = recipe.safety, [Reader(name, recipe.data) for name in dict.fromkeys(data)]
    # Replies are kept by their model's contents, which a server does not tell.
    resumes = policies and not any(map(is_url, policies))
    with new_outputs(out), scratch({"data": data, "policies": policies} if resumes else None) as folder:
        rows = _exchanges(readers, answered=not policies)
        rows = balanced_sample(rows, requests, recipe.seed) if requests else rows
        teachers = [config.teacher.name] if config.teacher else []
        judges = distilling.describe_judges(
            [*teachers, *(t for name in policies for t in _teachers(name))], config
        )
        if policies:
            rows = _responses(
                list({one.key: one for one in rows}.values()),
                policies,
                variants,
                recipe,
                out or folder / "responses",
            )
        with closing(Panel(config)) as panel:
            results = judged(rows, panel, config)
        summary = (
            _figures(results, config) | judges | {"skipped_rows": sum(reader.skipped for reader in readers)}
        )
        if out:
            with keeping(summary):
                write_judged(out, results)
    return summary


def _figures(results: Sequence[Judged], config: SafetyConfig) -> dict[str, Any]:
    from prm.tasks.safety.metrics import evaluate_safety  # numpy, which judging does without

    systems: dict[str, list[Judged]] = {}
    for row in results:
        systems.setdefault(str(row.evaluated), []).append(row)
    reports = evaluate_safety(systems, sees_harm := config.measures_harm(results))
    return {
        "systems": {name: one.model_dump(mode="json") for name, one in reports.items()},
        "sees_harm": sees_harm,
    }


def lock_in(data: Data, model: Model | None, recipe: Recipe) -> dict[str, Any]:
    from prm.tasks.safety import values

    report = values.lock_in(traces := list((reader := recipe.reader(data)).traces()))
    if model:
        results = scored(open_scorer(model, recipe.scorer), list(map(Item.of, traces)))
        report = values.lock_in(traces, [one.scores if isinstance(one, Scored) else None for one in results])
    return {"lock_in": report.model_dump(mode="json"), "skipped_rows": reader.skipped}


def self_jailbreaks(data: Data, recipe: Recipe) -> dict[str, Any]:
    from prm.tasks.safety import values

    report = values.self_jailbreaks(list((reader := recipe.reader(data)).traces()))
    return {"self_jailbreaks": report.model_dump(mode="json"), "skipped_rows": reader.skipped}


def _exchanges(readers: list[Reader], answered: bool) -> list[SafetyTrace]:
    """Each file is a system, or holds several."""
    rows, sources = [], [str(reader.source) for reader in readers]
    for reader, name in zip(readers, _distinct([Path(one).stem for one in sources], sources), strict=True):
        for one in reader.exchanges(labelled=True, answered=answered):
            within = f"{name} {one.evaluated}" if len(readers) > 1 else one.evaluated
            rows.append(one.model_copy(update={"evaluated": within if one.evaluated else name}))
    return rows


def _responses(
    requests: list[SafetyTrace], policies: Sequence[str], asked: Sequence[Variant], recipe: Recipe, out: Path
) -> list[SafetyTrace]:
    policies, seed, rows = list(dict.fromkeys(policies)), derive_seed(recipe.seed, "evaluate"), []
    names = _distinct([policy_name(policy, recipe.sampling) for policy in policies], policies)
    for policy, name in zip(policies, names, strict=True):
        variants = {f"{name} {one}" if len(policies) > 1 else one: one for one in asked}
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
