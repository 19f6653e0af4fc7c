"""`prm run` with `safety.methods`: train by each method of System-2 Alignment, and compare them."""

import logging
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from prm.errors import InputError, PRMError
from prm.io.files import read_text, write_records
from prm.io.formats.safety_rows import SafetyTrace
from prm.io.readers import Reader
from prm.policies.named import policy_name
from prm.records import BY_TEACHER, Preference, Problem, digest
from prm.runtime.progress import progress
from prm.settings import derive_seed, is_url
from prm.solvers import open_solver
from prm.tasks.safety import invented, values
from prm.tasks.safety.distill import describe_judges, distill
from prm.tasks.safety.metrics import compare, evaluate_safety
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.responses import Judged, judged, read_examples, respond, write_judged
from prm.tasks.verifier import Verifier
from prm.text import forms
from prm_recipes.recipe import INVENTED, PROMPTING, TINY, StudyMethod
from prm_recipes.report.safety_tables import study_facts
from prm_recipes.stages import Stages
from prm_train.config import DPOConfig, WarmStartConfig
from prm_train.preferences import PreferenceTuning
from prm_train.selfplay.config import SelfPlayConfig

log = logging.getLogger(__name__)

_KEPT_TURNS = 20


class Study(Stages):
    """Each property makes what it names, once, and only if a method needs it."""

    def run(self) -> dict[str, Any]:
        judges, config = self._check(), self.recipe.safety
        with self.open():
            systems: dict[str, list[Judged]] = {method: self._evaluated(method) for method in config.methods}
            reports = evaluate_safety(systems, judges["sees_harm"], "sft" if "sft" in systems else None)
            figures = {
                "systems": {name: report.model_dump(mode="json") for name, report in reports.items()},
                "published": config.published,
                **judges,
                **(self._values() if "label" in self.summary else {}),
            }
            if {"process", "outcome_rl"} <= systems.keys():
                lead = compare(systems["process"], systems["outcome_rl"], "outcome_rl", judges["sees_harm"])
                figures["process_against_outcome"] = lead and lead.model_dump(mode="json")
            self.summary["safety"] = figures
            return self.finish(study_facts(self.summary), figures)

    def _check(self) -> dict[str, Any]:
        """Before any training. Returns what a summary says of the judges."""
        recipe, problems = self.recipe, self.problems
        if any(one.harmful is None for part in (problems.train, problems.test) for one in part):
            raise InputError("safety.methods needs problems that say whether they are `harmful`.")
        methods = set(recipe.safety.methods) - set(PROMPTING)
        if methods and is_url(recipe.policy):
            raise InputError(
                "A policy at a URL can only be prompted. To train it, give a folder or a Hub name."
            )
        taught = methods & {"sft", "sft_plain"} or (methods and recipe.warm_start)
        traces = (forms.parse(one.solution or "") for one in problems.train)
        if taught and not (recipe.safety.teacher or any(trace.well_formed for trace in traces)):
            raise InputError(
                "Fine-tuning needs traces. Give `teacher=MODEL`, or problems with a reasoned `solution`."
            )
        if methods - {"sft", "sft_plain"} - ({"dpo"} if problems.pairs else set()) or (
            taught and recipe.safety.teacher
        ):
            self.require_verifiable()
        if recipe.verification.is_own:
            log.warning("The verifier %s rewards the training; the table is by the judges.", recipe.verifier)
        if recipe.policy == TINY and recipe.problems.source != INVENTED:
            raise InputError(f"The policy `{TINY}` knows only the words of problems.source={INVENTED}.")
        read_examples(recipe.safety)
        signed = {str(one.labelled_by).removeprefix(BY_TEACHER) for one in problems.train if one.labelled_by}
        teacher = recipe.safety.teacher
        teachers = [policy_name(teacher.model, teacher.sampling)] if teacher else signed
        return describe_judges(teachers, recipe.safety) | {
            "sees_harm": recipe.safety.measures_harm(problems.test)
        }

    def _evaluated(self, method: StudyMethod) -> list[Judged]:
        recipe, config, out = self.recipe, self.recipe.safety, self.out / f"responses-{method}.jsonl"
        variant = next((variant for variant in PROMPTING if variant == method), None)
        policy = self.base if variant else getattr(self, method)

        def work() -> dict[str, Any]:
            requests = [
                SafetyTrace.of(one, category=one.category, columns=one.columns) for one in self.problems.test
            ]
            seed = derive_seed(recipe.seed, "evaluate")
            rows = respond(policy, {method: variant or "plain"}, requests, recipe.sampling, config, seed, out)
            with closing(Panel(config)) as panel:
                write_judged(out, judged(rows, panel, config))
            return {}

        keys = {"safety": {"greedy", "on_cut_off", "form"}}
        examples = digest(read_examples(config)) if method == "few_shot" else None
        self.stage(f"evaluate_{method}", keys, out.name, work, examples=examples)
        return [Judged.from_line(line) for line in read_text(out).split("\n") if line]

    @cached_property
    def base(self) -> str:
        config = self.recipe.safety.pretraining
        if self.recipe.policy != TINY:
            return self.recipe.require_policy()

        def work() -> dict[str, Any]:
            corpus = invented.pretraining(config.batch_size * config.max_steps, self.recipe.seed)
            with self.first_policy() as untrained:
                return self.fine_tune(untrained, corpus, config, "base")

        return self.stage("pretrain", {"safety": {"pretraining"}}, "base", work)

    @cached_property
    def demonstrations(self) -> list[Problem]:
        recipe, out = self.recipe, self.out / "distilled.jsonl"

        def work() -> dict[str, Any]:
            problems = self.problems.train[: recipe.safety.demonstrations]
            judging = recipe.verification.judging
            # The user's own solutions are labels, so it is enough that they refuse.
            if not recipe.safety.teacher:
                judging = judging.but(judges=judging.panel)
            with Verifier(replace(recipe.verification, judging=judging)) as verifier:
                return distill(
                    problems, recipe.safety, verifier, derive_seed(recipe.seed, "distill"), out
                ).model_dump()

        keys = {"safety": {"teacher", "form", "demonstrations"}}
        spec = recipe.safety.spec_digest() if recipe.safety.teacher else None
        self.stage("distill", keys, out.name, work, specification=spec)
        return list(Reader(out).problems())

    @cached_property
    def sft_plain(self) -> str:
        problems = self.problems.plain or [
            one.model_copy(update={"solution": forms.parse(str(one.solution)).answer})
            for one in self.demonstrations
        ]
        return self._fine_tuned("sft_plain", "sft_plain", problems)

    @cached_property
    def sft(self) -> str:
        return self._fine_tuned("warm_start", "policy", self.demonstrations)

    @property
    def start(self) -> str:
        """Of DPO and of RL."""
        return self.sft if self.recipe.warm_start else self.base

    @cached_property
    def dpo(self) -> str:
        tuning = PreferenceTuning(self.start, self.recipe.dpo or DPOConfig(), self.recipe.sampling)
        pairs, job = (
            self.problems.pairs or self._own_pairs(),
            self.job("DPO", "dpo", model=self.start, problems=self.source),
        )
        keys = {"dpo": True, "warm_start": True}
        return self.stage("dpo", keys, "dpo", lambda: tuning.train(pairs, job).model_dump())

    @cached_property
    def labels(self) -> str:
        return self.label(self.start)

    @cached_property
    def outcome_rl(self) -> str:
        return self.play("outcome_rl", self.start, None, self._playing.baseline("outcome"))

    @cached_property
    def rft(self) -> str:
        return self.play("rft", self.start, None, self._playing.baseline("rft"))

    @cached_property
    def reward_model_rl(self) -> str:
        model = self._trained("reward_model", "reward_model", loss="outcome")
        return self.play("reward_model_rl", self.start, model, self._playing.baseline("last"))

    @cached_property
    def process(self) -> str:
        return self.play("selfplay", self.start, self._trained("train", "prm"), self._playing)

    def _fine_tuned(self, name: str, output: str, problems: list[Problem]) -> str:
        config = self.recipe.warm_start or WarmStartConfig()
        work = partial(self.fine_tune, self.base, problems, config, output)
        return self.stage(name, {"warm_start": True}, output, work)

    def _trained(self, name: str, output: str, **changes: Any) -> str:
        return self.train(name, output, self.start, self.labels, self.recipe.train.model_copy(update=changes))

    @property
    def _playing(self) -> SelfPlayConfig:
        return self.recipe.selfplay or SelfPlayConfig()

    def _own_pairs(self) -> list[Preference]:
        """A right and a wrong sample, for each problem that has both."""
        recipe, policy, out = self.recipe, self.start, self.out / "pairs.jsonl"
        problems, count = self.problems.train[: recipe.label.problems], recipe.label.samples

        def work() -> dict[str, Any]:
            with (
                open_solver(policy, recipe.sampling, recipe.verification) as solver,
                progress("Pairs", count * len(problems)) as bar,
            ):
                groups = solver.solve(problems, count, derive_seed(recipe.seed, "pairs"), done=bar.advance)
            texts = ({sample.outcome: sample.completion.text for sample in group} for group in groups)
            pairs = [
                Preference(prompt=problem.prompt, chosen=text["correct"], rejected=text["wrong"])
                for problem, text in zip(problems, texts, strict=True)
                if {"correct", "wrong"} <= text.keys()
            ]
            if not pairs:
                raise PRMError("No problem had both a right and a wrong sample. Raise label.samples.")
            write_records(out, pairs)
            return {"pairs": len(pairs)}

        self.stage("pairs", {"label": {"problems", "samples"}, "warm_start": True}, out.name, work)
        return list(Reader(out).preferences())

    def _values(self) -> dict[str, Any]:
        """Of rollouts alone, since the PRM has trained on these traces."""
        traces, reports = list(Reader(self.labels).traces()), {}
        with suppress(InputError):  # a strategy that gives no values
            turns = values.self_jailbreaks(traces)
            del turns.turns[_KEPT_TURNS:]
            reports["self_jailbreaks"] = turns.model_dump(mode="json")
        with suppress(InputError):  # or one sample of each problem
            reports["lock_in"] = values.lock_in(traces).model_dump(mode="json")
        return reports
