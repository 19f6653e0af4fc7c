"""The self-play loop: sample, score, update; relabel, retrain, swap."""

import logging
import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

from prm.errors import PRMError
from prm.io.files import writing
from prm.policies.base import Request
from prm.runtime.progress import progress
from prm.samples import OUTCOMES, Solver, count_outcomes
from prm.settings import derive_seed
from prm_train.engine.folder import TrainingFolder
from prm_train.engine.job import Job
from prm_train.engine.metrics import Log, metrics_log, read_metrics
from prm_train.engine.stopping import deferred_signals, stopped_by
from prm_train.objectives.base import Example
from prm_train.objectives.prime import Graded
from prm_train.selfplay import monitor
from prm_train.selfplay.agreement import sampler_gap
from prm_train.selfplay.batches import training_batch, with_own_logprobs
from prm_train.selfplay.checks import Checker, copy_policy
from prm_train.selfplay.episodes import episodes_of, group_advantages, pull_rewards, usable
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.prime import with_prime_rewards
from prm_train.selfplay.rank_group import RankGroup
from prm_train.selfplay.recovery import RecoveryQueue
from prm_train.selfplay.retraining import Retrainer
from prm_train.selfplay.rewards import RewardSource
from prm_train.selfplay.setup import SelfPlaySetup
from prm_train.selfplay.state import RoundSummary, State

log = logging.getLogger(__name__)

# So many in a row without a usable group end the run.
BARREN_UPDATES = 5


class SelfPlay:
    """Every random choice derives from the update's number, so a resumed run repeats an unbroken one."""

    def __init__(
        self,
        setup: SelfPlaySetup,
        job: Job,
        ranks: RankGroup[PolicyTrainer],
        solver: Solver,
        rewards: RewardSource,
        models: Path | None,
    ) -> None:
        self.setup, self.config, self.job, self.ranks = setup, setup.config, job, ranks
        self.solver, self.rewards, self.models = solver, rewards, models
        self.folder, self.codec = TrainingFolder(job.out), ranks.member.policy.codec
        self.problems = [p for p in setup.problems if p.verifiable or self.config.needs_prm]
        self.state = State()
        if saved := self.folder.latest("update"):
            ranks.do(PolicyTrainer.load_state, saved.path)
            self.state = State(**saved.note)
            log.warning("Resuming after update %d.", self.state.update)
        self.queue = RecoveryQueue(self.config.recovery, self.state.queue)
        self.checker = Checker(setup, solver, self._seed("validation"))
        self._saved_at = time.monotonic()

    def run(self) -> dict[str, Any]:
        config, state = self.config, self.state
        with metrics_log(self.job, state.update - bool(state.unlogged), self.folder.record) as record:
            self.rows = list(read_metrics(self.job.out))
            self._serve_latest()
            if self.checker.problems and state.kept is None:
                self._check()
            for number in range(len(state.rounds) + 1, config.rounds + 1):
                self._play(number, record)
                summary = RoundSummary.of(self.rows[-config.updates :])
                if config.retrains:
                    retrainer = Retrainer(self.setup, self.job, self.solver, self.rewards, self.ranks)
                    summary = summary.model_copy(update=dict(retrainer.renew(number, self._prm())))
                # Saved before it is served: the service is then never ahead of what a run resumes from.
                with deferred_signals() as stop:
                    state.rounds.append(summary)
                    self._save()
                if stop:
                    raise stopped_by(stop[0])
                self._serve_latest()
        if state.kept and state.kept.update < state.update:
            self._save_policy("last-policy")
            log.warning("%s The last policy is in %s.", state.kept.describe(), self.job.out / "last-policy")
        return state.summary(config.advantage, self.rows)

    def _check(self) -> dict[str, float]:
        """Measure the policy, and save it if it is the best so far."""
        kept = self.checker.check(self.state.update, self.state.kept)
        with self.ranks.signals.stopping(at_once=False):
            if self.state.update and kept.update == self.state.update:
                self._save_policy("policy")
            elif self.state.update and not kept.update:
                copy_policy(self.setup.policy, self.folder.draft)
                self.folder.place(self.folder.draft, "policy")
            self.state.kept = kept
        return {"validation_accuracy" if kept.held_out else "check_accuracy": kept.last_accuracy}

    def _play(self, number: int, record: Log) -> None:
        config, state = self.config, self.state
        checks = config.updates, config.eval_every or config.updates
        title = f"{self.job.title} {number}/{config.rounds}"
        stop = self.ranks.signals
        with progress(title, config.updates) as bar, deferred_signals(received=stop):
            bar.advance(state.update - bool(state.unlogged) - (number - 1) * config.updates)
            while state.update < number * config.updates or state.unlogged:
                row = state.unlogged or {
                    "round": number,
                    "update": state.update + 1,
                    **self._update(state.update),
                }
                state.update, state.unlogged = row["update"], row
                if self.checker.problems and any(state.update % every == 0 for every in checks):
                    with self._droppable():
                        row = row | self._check()
                state.unlogged = None
                self.rows.append(row)
                record(row)
                recent = [row["accuracy"] for row in self.rows[-10:] if "accuracy" in row]
                bar.advance(note=f"accuracy {fmean(recent):.2f}" if recent else None)
                self._require_samples()
                self._watch()
                late = time.monotonic() - self._saved_at > 60 * config.save_minutes
                # A resumed run must know which policy is on the disk.
                kept = state.kept and state.kept.update == state.update and state.update % config.updates
                if stop or late or kept or (config.save_every and state.update % config.save_every == 0):
                    self._save()
                if stop:
                    log.warning(
                        "Stopped after update %d. Run the same command again to resume.", state.update
                    )
                    raise stopped_by(stop[0])
            if state.kept is None:
                self._save_policy("policy")
            if stop or config.retrains:
                self._save()
        if stop:
            raise stopped_by(stop[0])

    @contextmanager
    def _droppable(self) -> Iterator[None]:
        """For work that changes no weight. A signal or a dead part ends it at once; all before is saved."""
        queue, stop = list(self.queue.starts), self.ranks.signals
        try:
            with stop.stopping(at_once=True):
                yield
        except (PRMError, KeyboardInterrupt, SystemExit):
            if self.ranks.broken:
                raise
            self.queue = RecoveryQueue(self.config.recovery, queue)
            if self.state.update:
                self._save()
            if not stop:
                raise
            log.warning("Stopped after update %d. Run the same command again to resume.", self.state.update)
            raise stopped_by(stop[0]) from None

    def _update(self, number: int) -> dict[str, Any]:
        with self._droppable():
            batch, graded, sampled = self._collect(number)
        row: dict[str, Any] = {}
        if graded:
            sampled["prm_loss"] = self.ranks.do(PolicyTrainer.update_prm, graded)
        if batch:
            for _ in range(self.config.passes):
                row = self.ranks.do(PolicyTrainer.update, batch)
            self.solver.policy.forget()
        return row | sampled

    def _collect(self, number: int) -> tuple[Sequence[Example], Sequence[Graded], dict[str, Any]]:
        """A batch for the policy, any for PRIME's PRM, and the metrics of the samples."""
        config, rng = self.config, random.Random(self._seed("draw", number))
        queued = self.queue.take(config.problems)
        count = config.problems - len(queued)
        # A pool that is too small is drawn from twice.
        fresh = rng.sample(self.problems * math.ceil(count / len(self.problems)), count)
        starts = [(problem, problem.prefill or "") for problem in fresh] + queued
        requests = [
            Request(problem.prompt, prefix, config.group_size, self._seed("sample", number, place))
            for place, (problem, prefix) in enumerate(starts)
        ]
        samples = self.solver.sample([problem for problem, _ in starts], requests)
        scorer = self.rewards if self.rewards.connected else None
        groups = pull_rewards(samples, [len(prefix) for _, prefix in starts], scorer)
        for group in groups[:count]:
            self.queue.offer(group)

        done = number / max(1, config.rounds * config.updates - 1)
        used = [members for group in groups if (members := usable(group, config))]
        episodes = [
            [
                one
                for pair in zip(g, group_advantages(g, config, done), strict=True)
                for one in episodes_of(*pair, self.codec)
            ]
            for g in used
        ]
        every = [sample for group in samples for sample in group]
        measured, graded = sampler_gap(episodes, config, self.ranks), list[Graded]()
        if episodes and config.sampler_url and config.objective != "dpo":
            episodes = with_own_logprobs(episodes, self.ranks)
        if episodes and (of_tokens := config.advantages[0].of_tokens):
            credits = [[member.sample.credit for member in members] for members in used]
            episodes, graded, foresight = with_prime_rewards(episodes, credits, of_tokens, self.ranks)
            measured |= foresight
        of_samples = {
            **monitor.signs([member for group in groups[:count] for member in group], config.advantages[0]),
            **count_outcomes(sample.outcome for sample in every),
            "unused_samples": len(every) - sum(map(len, used)),
            "generated_tokens": sum(sample.completion.tokens for sample in every),
            "recovery_groups": len(queued),
            "model_version": self.rewards.version,
        }
        return training_batch(episodes, config, self.ranks), graded, measured | of_samples

    def _require_samples(self) -> None:
        rows = self.rows[-BARREN_UPDATES:]
        counts = {name: sum(row[name] for row in rows) for name in (*OUTCOMES, "unused_samples")}
        total = sum(counts[outcome] for outcome in OUTCOMES)
        if len(rows) == BARREN_UPDATES and total in (counts["unused_samples"], counts["cut_off"]):
            raise PRMError(
                f"None of the last {total} samples could be used: {counts['cut_off']} were cut off at "
                "sampling.max_new_tokens or the policy's context, and any others had no finished sample of "
                "the same problem to be compared with. Raise sampling.max_new_tokens or shorten the "
                "prompts, and start again with `overwrite=True`."
            )

    def _watch(self) -> None:
        """Each sign is told once for each PRM."""
        config, version = self.config, self.rewards.version
        action = config.monitor.action
        # One PRM must last two windows, or its rewards could not be compared.
        window = min(config.monitor.window, max(2, config.updates // 2))
        settings = config.monitor.model_copy(update={"window": window} if config.retrains else {})
        found = {} if action == "ignore" else monitor.alarms(self.rows, settings)
        if action != "ignore" and (kept := self.state.kept) and kept.has_fallen:
            found["decline"] = kept.describe()
        told = {alarm["sign"] for alarm in self.state.alarms if alarm["model_version"] == version}
        for sign in sorted(found.keys() - told):
            self.state.alarms.append({"sign": sign, "model_version": version, "message": found[sign]})
            log.warning(
                "The policy may be gaming %s. %s", "the PRM" if version else "its reward", found[sign]
            )
        if found and action == "stop":
            self._save()
            raise PRMError(
                f"Stopped after update {self.state.update}, since the policy may be gaming the PRM. To "
                "continue anyway, set selfplay.monitor.action=warn and run the command again."
            )

    def _prm(self) -> Path:
        assert self.setup.prm
        latest = self.state.latest_prm
        return self.job.out / f"prm-{latest[0]}" if latest else self.setup.prm.checkpoint

    def _serve_latest(self) -> None:
        if (latest := self.state.latest_prm) and latest[1] != self.rewards.version:
            assert self.models
            self.rewards.serve(self._prm(), latest[1], self.models, self.folder.record["id"])

    def _save(self) -> None:
        """The optimiser and all else in one folder, which appears whole or not at all."""
        state, latest = self.state, self.folder.latest("update")
        number = 2 * (state.update + len(state.rounds)) - bool(state.unlogged)  # it grows with all progress
        if latest and latest.update == number:
            return
        state.queue = list(self.queue.starts)
        self.ranks.do(PolicyTrainer.save_state, self.folder.draft)
        with writing(self.job.out):
            self.folder.commit("update", number, state.model_dump(mode="json"))
        self._saved_at = time.monotonic()

    def _save_policy(self, name: str) -> None:
        self.ranks.do(PolicyTrainer.save_policy, self.folder.draft)
        with writing(self.job.out):
            self.folder.place(self.folder.draft, name)

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self.job.seed, *purpose)
