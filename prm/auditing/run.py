"""An audit: score every labelled trace, and write the labels that the PRM disputes."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from prm.auditing.disputes import Dispute, doubts, step_keys
from prm.auditing.opinions import Case, by_reviewer, by_rollouts
from prm.auditing.summary import AuditSummary, Census
from prm.errors import InputError
from prm.io.files import write_lines
from prm.io.rows import Data
from prm.labelling.config import LabelSettings
from prm.labelling.reviewer import Reviewer
from prm.policies.named import open_policy, policy_identity, policy_name
from prm.records import Trace, digest
from prm.runtime.journal import check_output, open_journal
from prm.runtime.progress import progress
from prm.runtime.resuming import new_outputs, scratch
from prm.scorers.base import mostly_read, scored
from prm.scorers.named import Model, open_scorer
from prm.scoring import CHUNK, Item, Scored, chunked
from prm.settings import derive_seed
from prm.solvers import open_solver
from prm.tasks.verifier import Verifier

log = logging.getLogger(__name__)

ROLLOUTS = 32
_AT_ONCE = 16  # cases

_Found = tuple[Dispute, Trace, bytes]  # with the step's key
_Ask = Callable[[Sequence[Case], int], list[bool | None]]


class Audit(NamedTuple):
    disputes: list[Dispute]
    summary: AuditSummary


def audit(
    model: Model,
    data: Data,
    *,
    pick: int | None = None,
    policy: str | Path | None = None,
    out: str | Path | None = None,
    config: LabelSettings | None = None,
    **settings: Any,
) -> Audit:
    """The labels that are most likely wrong, worst first.

    `pick` keeps so many traces, those most worth checking. A `policy` then checks them with more `rollouts`,
    or a `reviewer` reads them, and either fills in `correction`. With `out`, that goes on after a stop.
    """
    config = LabelSettings.of(config, settings | {"policy": policy}, "scorer", "label", "sampling")
    asks = bool(policy or config.label.reviewer)
    if policy and config.label.reviewer:
        raise InputError("Give `policy=` or `reviewer=`, and not both.")
    if (asks and pick is None) or (pick is not None and pick < 1):
        raise InputError("Say how many traces to check with `pick=N`, where N is 1 or more.")
    with ExitStack() as stack:
        if out:
            check_output(Path(out)) if asks else stack.enter_context(new_outputs(Path(out)))
        found, summary = _disputes(model, data, config, with_answers=bool(policy))
        found = _picked(found, pick) if pick else found
        disputes, summary.written = [dispute for dispute, _, _ in found], len(found)
        if asks and found:
            path = Path(out or stack.enter_context(scratch(None)) / "audit.jsonl")
            summary.opinions = _check(found, config, path)
            with path.open(encoding="utf-8", newline="\n") as lines:  # an earlier call may have written some
                disputes = [
                    Dispute.model_validate_json(line).model_copy(update={"columns": one.columns})
                    for one, line in zip(disputes, lines, strict=True)
                ]
        elif out:
            write_lines(Path(out), map(Dispute.line, disputes))
    return Audit(disputes, summary)


def _disputes(
    model: Model, data: Data, config: LabelSettings, with_answers: bool
) -> tuple[list[_Found], AuditSummary]:
    reader, verifier = config.reader(data), Verifier(config.verification)
    rows = reader.located(reader.traces())
    first = list(islice(rows, CHUNK))  # a wrong file is refused before the model loads
    if with_answers:
        verifier.check(*(trace.problem for _, trace in first))
    scorer, (kept, items) = open_scorer(model, config.scorer), tee(chain(first, rows))
    info, found = scorer.info(), list[_Found]()
    census = Census(summary := AuditSummary(model_version=info.model_version))
    results = mostly_read(scored(scorer, (Item.of(one) for _, one in items)))
    for result, (origin, trace) in zip(results, kept, strict=True):
        census.add(
            origin, trace, keys := step_keys(trace), result.scores if isinstance(result, Scored) else ()
        )
        if not isinstance(result, Scored):
            continue
        columns = {name: value for name, value in trace.columns.items() if name != "id"}
        for step, doubt in doubts(trace, result.scores, info.threshold):
            known = {"label": trace.labels[step], "score": result.scores[step], "text": trace.steps[step]}
            known["critique"] = result.critique
            found.append(
                (Dispute(**origin, **known, step=step, doubt=doubt, columns=columns), trace, keys[step])
            )
    for dispute, _, key in found:
        dispute.copies = census.copies[key, dispute.label]
    summary.disputed, summary.skipped_rows = len(found), reader.skipped
    if summary.unscored:
        log.warning(
            "%d of %d traces could not be scored, and are not audited.", summary.unscored, summary.traces
        )
    return sorted(found, key=lambda one: -one[0].doubt), summary


def _picked(found: list[_Found], count: int) -> list[_Found]:
    """One check settles every copy of a step, so none is picked twice, and one with many comes sooner."""
    picked, keys, traces = list[_Found](), set[bytes](), set[int]()
    for dispute, trace, key in sorted(found, key=lambda one: -one[0].doubt * one[0].copies):
        if key not in keys and id(trace) not in traces and len(picked) < count:
            keys.add(key)
            traces.add(id(trace))
            dispute.prompt, dispute.steps = trace.prompt, trace.segments
            picked.append((dispute, trace, key))
    return picked


def _check(found: list[_Found], config: LabelSettings, out: Path) -> dict[str, int]:
    """Writes the disputes with their corrections, and counts those."""
    if "rollouts" not in config.label.model_fields_set:
        config = config.but(label=config.label.but(rollouts=ROLLOUTS))
    config = config.but(sampling=config.sampling_for(found[0][1].problem, found[0][1].split))
    contents = config.fingerprint("seed", "sampling") | {
        "picked": [digest(trace for _, trace, _ in found), sum(dispute.step for dispute, _, _ in found)],
        "label": config.label.fingerprint("reviewer", "rollouts"),
        "policy": None
        if config.label.reviewer
        else policy_identity(config.require_policy(), config.sampling),
        "verifier": config.verification.fingerprint(),
    }
    with (
        open_journal(out, contents, keep=False) as journal,
        _opinions(config) as (ask, name),
        progress("Check", len(found)) as bar,
    ):
        counts = Counter({"changed": 0, "confirmed": 0, "undecided": 0} | journal.summary)
        bar.advance(journal.finished)
        for numbers in chunked(journal.unfinished(len(found)), _AT_ONCE):
            opinions = ask([(found[n][1], found[n][0].step) for n in numbers], numbers[0])
            for dispute, opinion in zip((found[n][0] for n in numbers), opinions, strict=True):
                dispute.correction, dispute.corrected_by = opinion, None if opinion is None else name
                counts[{None: "undecided", dispute.label: "confirmed"}.get(opinion, "changed")] += 1
            journal.add({n: [found[n][0].line()] for n in numbers}, dict(counts))
            bar.advance(len(numbers))
    return dict(counts)


@contextmanager
def _opinions(config: LabelSettings) -> Iterator[tuple[_Ask, str]]:
    """What to ask about some cases, given the first one's number; and who answers."""
    if asked := config.label.reviewer:
        with open_policy(asked.model, asked.sampling, chat=True) as policy:
            reviewer = Reviewer(policy, policy_name(asked.model, asked.sampling))
            yield (
                lambda cases, _: by_reviewer(reviewer, cases),
                f"model-labelled: the reviewer {reviewer.name}",
            )
        return
    rollouts = config.label.rollouts
    with open_solver(config.require_policy(), config.sampling, config.verification) as solver:
        yield (
            lambda cases, first: by_rollouts(
                solver, cases, rollouts, derive_seed(config.seed, "audit", first)
            ),
            f"{rollouts} more rollouts",
        )
