"""Searching many problems, and reporting accuracy against the tokens spent."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from operator import not_
from pathlib import Path
from typing import Any, get_args

from pydantic import Field

from prm.errors import PRMError
from prm.io.rows import Data
from prm.policies.named import open_policy, policy_identity
from prm.records import Problem, columns_digest, digest
from prm.results import Output, Result
from prm.runtime.journal import Journal, check_output, open_journal
from prm.runtime.progress import progress
from prm.runtime.resuming import scratch
from prm.scorers.base import Unread
from prm.scorers.named import Model, open_scorer, stays_same
from prm.searching.choices import Choice, ChoiceOutcome, choices, require_for_actions
from prm.searching.config import SearchSettings
from prm.searching.searcher import Searcher
from prm.settings import derive_seed, is_url
from prm.stats import Interval, wilson
from prm.tasks.verifier import Verifier

log = logging.getLogger(__name__)


class Point(Result):
    n: int
    accuracy: float | None  # the mean credit, over the problems that can be verified and are not `unread`
    interval: Interval | None
    generated_tokens: int


class SearchSummary(Point):
    method: str
    problems: int
    outcomes: dict[str, int]
    cut_off_traces: int
    unscored_traces: int
    computed_tokens: int  # that the PRM computed
    model_version: str | None
    curve: list[Point]
    compared: dict[str, list[Point]] = Field({}, exclude_if=not_)  # the curves of the other methods
    skipped_rows: int = 0


def search(
    problems: Data,
    *,
    model: Model,
    out: str | Path | None = None,
    config: SearchSettings | None = None,
    **settings: Any,
) -> Output[Choice, SearchSummary]:
    """Solve each problem with a `policy`, and let the PRM `model` choose, by a `method` with `n` samples.

    With a list of methods, the first gives the traces, and the summary has a curve for each.
    With an `environment`, it chooses the action at each turn.
    The same call goes on where an earlier one stopped.
    """
    config = SearchSettings.of(config, settings, "search", "sampling", "scorer")
    if out:
        check_output(Path(out))
    reader, name = config.reader(problems), config.require_policy()
    with Verifier(config.verification) as verifier:
        if verifier.environment:
            require_for_actions(config.search.methods)
        verifier.check(*(asked := config.for_testing(list(reader.questions()))))
        info = (scorer := open_scorer(model, config.scorer)).info()
        sampling, contents = config.sampling_for(None, info.split), None
        # A server or an object can change unseen, so its work is kept only in a named output.
        if out or (verifier.config.is_known and stays_same(model, info) and not is_url(name)):
            contents = {"policy": policy_identity(name, sampling), "verifier": verifier.config.fingerprint()}
            contents |= {"model": info.model_version, "precision": info.precision}
        with open_policy(name, sampling) as policy:
            searcher = Searcher(policy, scorer, config.search, sampling, info.model_version)
            found = run_search(asked, searcher, verifier, derive_seed(config.seed, "search"), contents, out)
    found.summary.skipped_rows = reader.skipped
    return found


def run_search(
    problems: Sequence[Problem],
    searcher: Searcher,
    verifier: Verifier,
    seed: int,
    contents: dict[str, Any] | None = None,
    out: str | Path | None = None,
) -> Output[Choice, SearchSummary]:
    """`contents` tells the policy, the PRM and the verifier from others. Only with it is work kept."""
    settings = (contents or {}) | {
        "problems": digest(problems),
        "columns": columns_digest(problems),
        "search": searcher.config.fingerprint(),
        "sampling": searcher.sampling.fingerprint(),
        "seed": seed,
    }
    with ExitStack() as stack:
        path = Path(out or stack.enter_context(scratch(contents and settings)) / "choices.jsonl")
        with open_journal(path, settings, keep=False) as journal:
            counts = _search(problems, searcher, verifier, seed, journal)
        summary = _summary(counts, problems, searcher, bool(verifier.environment))
        return Output(Choice, summary, path, temporary=not out)


def _summary(
    counts: Counter[str], problems: Sequence[Problem], searcher: Searcher, in_turns: bool
) -> SearchSummary:
    config = searcher.config
    if counts["unscored"] == len(problems):
        raise PRMError("The PRM could score no trace. Each was empty, or longer than its context.")
    if counts["unread"]:
        log.warning("The accuracy leaves out %d problems on which the critic failed.", counts["unread"])
    if counts["cut_off"]:
        log.warning("%d problems had no finished trace. Raise sampling.max_new_tokens.", counts["cut_off"])
    if counts["unscored"]:
        log.warning("%d problems had no trace that the PRM could score.", counts["unscored"])
    answered = sum(problem.verifiable for problem in problems)
    curves = {
        method: [_point(method, n, counts, answered) for n in config.sizes(method, in_turns)]
        for method in config.methods
    }
    curve = curves.pop(config.method)
    return SearchSummary(
        **curve[-1].model_dump(),
        method=config.method,
        problems=len(problems),
        outcomes={outcome: counts[outcome] for outcome in get_args(ChoiceOutcome)},
        cut_off_traces=counts["cut off traces"],
        unscored_traces=counts["unscored traces"],
        computed_tokens=counts["computed tokens"],
        model_version=searcher.model_version,
        curve=curve,
        compared=curves,
    )


def _search(
    problems: Sequence[Problem], searcher: Searcher, verifier: Verifier, seed: int, journal: Journal
) -> Counter[str]:
    config, counts = searcher.config, Counter[str](journal.summary)
    size, computed = max(1, searcher.sampling.fewest_at_once // config.n), counts["computed tokens"]
    searcher.unread = unread = Unread(counts["unread traces"], counts["scored traces"])
    if journal.finished:
        log.warning("Resuming after problem %d of %d.", journal.finished, len(problems))
    with progress("Search", len(problems)) as bar:
        bar.advance(journal.finished)
        for start in range(journal.finished, len(problems), size):
            chunk, lines = problems[start : start + size], {}
            seeds = [derive_seed(seed, start + number) for number in range(len(chunk))]
            for method, n, row in choices(chunk, seeds, searcher, verifier):
                for number, (problem, (choice, cut_off, unscored)) in enumerate(
                    zip(chunk, row, strict=True), start
                ):
                    spent = choice.generated_tokens
                    credit = choice.credit or float(choice.outcome == "correct")
                    counts.update({f"credit {method} {n} {credit}": 1, f"tokens {method} {n}": spent})
                    counts[f"unread {method} {n}"] += choice.outcome == "unread" and problem.verifiable
                    if (method, n) == (config.method, config.n):
                        lost = {"cut off traces": cut_off, "unscored traces": unscored}
                        counts.update({choice.outcome: 1, **lost})
                        lines[number] = [choice.line()]
            counts["computed tokens"] = computed + searcher.computed_tokens
            counts["unread traces"], counts["scored traces"] = unread.count, unread.scored
            if start + size >= len(problems):
                unread.finish()  # before the output counts as whole
            journal.add(lines, dict(counts))
            bar.advance(len(chunk))
    return counts


def _point(method: str, n: int, counts: Counter[str], verifiable: int) -> Point:
    prefix, answered = f"credit {method} {n} ", verifiable - counts[f"unread {method} {n}"]
    earned = sum(float(key.removeprefix(prefix)) * counts[key] for key in counts if key.startswith(prefix))
    return Point(
        n=n,
        accuracy=earned / answered if answered else None,
        interval=wilson(min(earned, answered), answered),
        generated_tokens=counts[f"tokens {method} {n}"],
    )
