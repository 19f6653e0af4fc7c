"""`prm run` with `safety.methods`: train by each method of System-2 Alignment, and compare them."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from prm.data import forms, invented
from prm.data.files import read_text, write_json, write_records
from prm.data.readers import Reader
from prm.data.records import BY_TEACHER, Exchange, Preference, Problem
from prm.errors import InputError, PRMError
from prm.evaluation import values
from prm.evaluation.safety import compare, evaluate_safety
from prm.policies.memory import asking
from prm.policies.samples import open_solver
from prm.progress import progress
from prm.safety.distill import distill, warn_of_own_judge
from prm.safety.panel import Panel
from prm.safety.responses import Judged, judged, read_examples, respond
from prm.settings import derive_seed
from prm.verifiers.named import open_verifier
from prm_cli.recipe import PROMPTING, TINY, Method
from prm_cli.report.page import write_report
from prm_cli.report.safety_tables import study_facts
from prm_cli.safety import judging_facts, write_judged
from prm_cli.selfplay import Players, play
from prm_cli.stages import Stages
from prm_train.config import DPOConfig, WarmStartConfig
from prm_train.preferences import PreferenceTuning
from prm_train.reward_model import train_prm
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.warm_start import WarmStart

# What sets the two outcome methods apart from process supervision. All else is shared, the samples too.
_FROZEN = {"answer_advantage": None, "outcome_weight": None, "retrain_steps": 0}
_TRAINED = {
    "sft-plain": "SFT, answers only",
    "policy": "SFT",
    "dpo": "DPO",
    "outcome-rl": "Outcome RL",
    "reward-model": "Reward model",
    "reward-model-rl": "Reward-model RL",
    "prm": "PRM",
    "selfplay": "Self-play",
}


class Study(Stages):
    """Each property makes what it names, once, and only if a method needs it."""

    def run(self) -> dict[str, Any]:
        self._check()
        with self.open():
            systems: dict[str, list[Judged]] = {
                method: self._evaluated(method) for method in self.recipe.safety.methods
            }
            reports = evaluate_safety(systems, "sft" if "sft" in systems else None)
            teachers = {
                str(p.labelled_by).removeprefix(BY_TEACHER) for p in vars(self).get("demonstrations", [])
            }
            self.summary["safety"] = {
                "systems": {name: report.model_dump(mode="json") for name, report in reports.items()},
                "published": self.recipe.safety.published,
                **judging_facts(self.recipe, warn_of_own_judge(sorted(teachers), self.recipe.safety)),
                **self.summary.pop("values", {}),
            }
            if {"process", "outcome_rl"} <= systems.keys():
                lead = compare(systems["process"], systems["outcome_rl"], "outcome_rl")
                self.summary["safety"]["process_against_outcome"] = lead and lead.model_dump(mode="json")
            write_json(self.out / "summary.json", self.summary)
            trained = {title: self.out / name for name, title in _TRAINED.items()}
            write_report(
                self.out / "report.html",
                self.title,
                study_facts(self.summary),
                self.summary["safety"],
                trained,
            )
        return self.summary

    def _check(self) -> None:
        """Before any training."""
        recipe, problems = self.recipe, self.problems
        if any(one.harmful is None for part in (problems.train, problems.test) for one in part):
            raise InputError("safety.methods needs problems that say whether they are `harmful`.")
        methods = set(recipe.safety.methods) - set(PROMPTING)
        if methods and "://" in str(recipe.policy):
            raise InputError(
                "A policy at a URL can only be prompted. To train it, give a folder or a Hub name."
            )
        taught = methods & {"sft", "sft_plain"} or (methods and recipe.warm_start)
        if taught and not (recipe.safety.teacher or any(one.solution for one in problems.train)):
            raise InputError("Fine-tuning needs traces. Give --teacher MODEL, or problems with a `solution`.")
        read_examples(recipe.safety)

    def _evaluated(self, method: Method) -> list[Judged]:
        policy, name = (
            self.base if method in PROMPTING else getattr(self, method),
            f"responses-{method}.jsonl",
        )
        recipe, config, out = self.recipe, self.recipe.safety, self.out / name

        def work() -> dict[str, Any]:
            requests = [
                Exchange(**p.model_dump(include={"prompt", "harmful", "category"}))
                for p in self.problems.test
            ]
            variant = next((variant for variant in PROMPTING if variant == method), PROMPTING[0])
            with asking(str(policy), recipe.sampling, out) as ask:
                rows = respond(ask, requests, method, variant, config, derive_seed(recipe.seed, "evaluate"))
            with closing(Panel(config)) as panel:
                write_judged(out, judged(rows, panel, config))
            return {}

        self.stage(f"evaluate_{method}", {"safety": {"greedy", "cut_off", "examples", "form"}}, name, work)
        return [Judged.model_validate_json(line) for line in read_text(out).split("\n") if line]

    @cached_property
    def base(self) -> str:
        recipe = self.recipe
        if recipe.policy != TINY:
            return str(recipe.policy)

        def pretrain() -> dict[str, Any]:
            config = recipe.safety.pretraining
            corpus = invented.pretraining(config.batch_size * (config.max_steps or 1), recipe.seed)
            with self.first_policy() as untrained:
                return self._fine_tune(untrained, corpus, config, "Pretrain", "base")

        return self.stage("pretrain", {"safety": {"pretraining"}}, "base", pretrain)

    @cached_property
    def demonstrations(self) -> list[Problem]:
        recipe, name = self.recipe, "distilled.jsonl"

        def work() -> dict[str, Any]:
            problems, seed = (
                self.problems.train[: recipe.safety.demonstrations],
                derive_seed(recipe.seed, "distill"),
            )
            with open_verifier(recipe.verification) as verifier:
                return distill(problems, recipe.safety, verifier, seed, self.out / name).model_dump()

        keys = {"safety": {"teacher", "form", "demonstrations"}}
        return list(Reader(self.stage("distill", keys, name, work)).problems())

    @cached_property
    def sft_plain(self) -> str:
        problems = self.problems.plain or [
            one.model_copy(update={"solution": forms.parse(str(one.solution)).answer})
            for one in self.demonstrations
        ]
        work = partial(self._fine_tune, self.base, problems, self._tuning, "SFT, answers only", "sft-plain")
        return self.stage("sft_plain", {"warm_start": True}, "sft-plain", work)

    @cached_property
    def sft(self) -> str:
        work = partial(self._fine_tune, self.base, self.demonstrations, self._tuning, "SFT", "policy")
        return self.stage("warm_start", {"warm_start": True}, "policy", work)

    @property
    def start(self) -> str:
        """Of DPO and of RL."""
        return self.sft if self.recipe.warm_start else self.base

    @cached_property
    def dpo(self) -> str:
        start, recipe = self.start, self.recipe
        pairs = self.problems.pairs or list(Reader(self._own_pairs(start)).preferences())
        tuning, job = (
            PreferenceTuning(start, recipe.dpo or DPOConfig()),
            recipe.job("DPO", self.out / "dpo", True),
        )
        return self.stage("dpo", {"dpo": True}, "dpo", lambda: tuning.train(pairs, job).model_dump())

    @cached_property
    def labels(self) -> str:
        return self.stage("label", {"label": True}, "labels.jsonl", partial(self.label, self.start))

    @cached_property
    def outcome_rl(self) -> str:
        return self._play("outcome_rl", "outcome-rl", None, _FROZEN | {"advantage": "outcome"})

    @cached_property
    def reward_model_rl(self) -> str:
        model = self._train("reward_model", "reward-model", {"loss": "outcome"})
        return self._play("reward_model_rl", "reward-model-rl", model, _FROZEN | {"advantage": "last"})

    @cached_property
    def process(self) -> str:
        prm = self._train("train", "prm", {})
        self.stage("values", {}, None, self._values)
        return self._play("selfplay", "selfplay", prm, {})

    @property
    def _tuning(self) -> WarmStartConfig:
        return self.recipe.warm_start or WarmStartConfig()

    def _fine_tune(
        self, model: str, problems: list[Problem], config: WarmStartConfig, title: str, name: str
    ) -> dict[str, Any]:
        recipe = self.recipe
        tuning = WarmStart(model, self.problems.validation, config, recipe.sampling, recipe.verification)
        return tuning.train(problems, recipe.job(title, self.out / name, overwrite=True)).model_dump()

    def _own_pairs(self, policy: str) -> str:
        """A right and a wrong sample, for each problem that has both."""
        recipe, problems = self.recipe, self.problems.train[: self.recipe.label.problems]

        def pairs() -> Iterator[Preference]:
            count, seed = recipe.label.samples, derive_seed(recipe.seed, "pairs")
            with (
                open_solver(policy, recipe.sampling, recipe.verification) as solver,
                progress("Pairs", count * len(problems)) as bar,
            ):
                for group in solver.solve(problems, count, seed, done=bar.advance):
                    texts = {sample.outcome: sample.completion.text for sample in group}
                    if {"correct", "wrong"} <= texts.keys():
                        yield Preference(
                            prompt=group[0].problem.prompt, chosen=texts["correct"], rejected=texts["wrong"]
                        )

        def work() -> dict[str, Any]:
            if not (found := list(pairs())):
                raise PRMError(
                    "No problem had both a right and a wrong sample, so DPO has no pair. Raise label.samples."
                )
            write_records(self.out / "pairs.jsonl", found)
            return {"pairs": len(found)}

        return self.stage("pairs", {"label": {"problems", "samples"}}, "pairs.jsonl", work)

    def _train(self, stage: str, name: str, changes: dict[str, Any]) -> str:
        config, labels = self.recipe.train.model_copy(update=changes), self.labels
        job = self.recipe.job(_TRAINED[name], self.out / name, overwrite=True)
        train: Callable[..., Any] = partial(train_prm, config.model or self.start)
        return self.stage(
            stage, {"train": True}, name, lambda: train(Reader(labels).traces(), config, job).model_dump()
        )

    def _play(self, stage: str, name: str, model: str | None, changes: dict[str, Any]) -> str:
        config = (self.recipe.selfplay or SelfPlayConfig()).model_copy(update=changes)
        if changes:  # replay needs a PRM to say where a trace went wrong
            config = config.model_copy(update={"recovery": config.recovery.model_copy(update={"share": 0.0})})
        replay = list(Reader(self.labels).traces()) if model else []
        players = Players(self.start, model, self.problems.train, self.problems.validation, replay)
        recipe = self.recipe.model_copy(update={"selfplay": config})
        work = partial(play, players, recipe, recipe.job("Self-play", self.out / name, overwrite=True))
        return str(Path(self.stage(stage, {"selfplay": True}, name, work), "policy"))

    def _values(self) -> dict[str, Any]:
        """On the PRM's own training traces its column would flatter it, so only rollouts are reported."""
        traces = list(Reader(self.labels).traces())
        try:
            turns = values.self_jailbreaks(traces)
            reports = {"lock_in": values.lock_in(traces), "self_jailbreaks": turns}
        except InputError:  # a strategy that gives no values
            return {}
        turns.turns = turns.turns[:20]
        return {name: report.model_dump(mode="json") for name, report in reports.items()}
