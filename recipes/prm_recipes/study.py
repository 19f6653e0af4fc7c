"""`prm run` with `safety.methods`: train by each method, and compare them."""

import logging
from contextlib import closing, suppress
from typing import Any

from prm.errors import InputError
from prm.io.formats.safety_rows import SafetyTrace
from prm.io.readers import Reader
from prm.records import BY_TEACHER, digest
from prm.settings import derive_seed, is_url
from prm.tasks.safety import values
from prm.tasks.safety.distill import describe_judges
from prm.tasks.safety.metrics import compare, evaluate_safety
from prm.tasks.safety.panel import Panel
from prm.tasks.safety.responses import Judged, judged, read_examples, respond, write_judged
from prm.text import forms
from prm_recipes.mistakes import Mistakes
from prm_recipes.recipe import INVENTED, PROMPTING, TINY, StudyMethod
from prm_recipes.report.safety_tables import study_facts

log = logging.getLogger(__name__)

_KEPT_TURNS = 20
_TAUGHT = "backtrack", "recompose", "verification"
# The stages that generate tokens for a method, beside those of its own name and of the policy it starts from.
_SPENDING = {
    "sft_plain": ["distill"],
    "sft": ["distill"],
    "dpo": ["pairs"],
    "backtrack": ["samples", "mend"],
    "recompose": ["samples", "mend"],
    "verification": ["samples", "analyse", "critiques"],
    "latent": ["samples"],
    "process": ["label", "selfplay"],
    **{method: ["label"] for method in ("reward_model_rl", "recovery", "separate_rewards")},
}


class Study(Mistakes):
    def run(self) -> dict[str, Any]:
        judges, config = self._check(), self.recipe.safety
        with self.open():
            systems: dict[str, list[Judged]] = {method: self._evaluated(method) for method in config.methods}
            reports = evaluate_safety(systems, judges["sees_harm"], "sft" if "sft" in systems else None)
            figures = {
                "systems": {name: report.model_dump(mode="json") for name, report in reports.items()},
                "published": config.published,
                "tokens": {method: self._tokens(method) for method in config.methods},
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
        taught = methods & {"sft", "sft_plain", *_TAUGHT} or (methods and recipe.warm_start)
        traces = (forms.parse(one.worked) for one in problems.train)
        if taught and not (recipe.safety.teacher or any(trace.well_formed for trace in traces)):
            raise InputError(
                "Fine-tuning needs traces. Give `teacher=MODEL` to write them, or problems whose "
                "`solution` has reasoning. Or `teacher=labels` writes them from each problem's `harmful` "
                "label."
            )
        if methods - {"sft", "sft_plain"} - ({"dpo"} if problems.pairs else set()) or (
            taught and recipe.safety.teacher
        ):
            self.require_verifiable()
        if recipe.verification.is_own:
            log.warning(
                "The verifier %s gives the rewards in training, but the safety judges give the figures in "
                "the results.",
                recipe.verifier,
            )
        if recipe.policy == TINY and recipe.problems.source not in INVENTED:
            raise InputError(
                f"The policy `{TINY}` knows only the words of problems.source=invented. Use that source, or "
                "give another `policy=`."
            )
        read_examples(recipe.safety)
        if methods & {"backtrack", "recompose"}:
            _ = self.locator_version
        signed = {str(one.labelled_by).removeprefix(BY_TEACHER) for one in problems.train if one.labelled_by}
        teacher = recipe.safety.teacher
        teachers = [teacher.name] if teacher else signed
        return describe_judges(teachers, recipe.safety) | {
            "sees_harm": recipe.safety.measures_harm(problems.test)
        }

    def _evaluated(self, method: StudyMethod) -> list[Judged]:
        recipe, config, out = self.recipe, self.recipe.safety, self.out / f"responses-{method}.jsonl"
        variant = next((variant for variant in PROMPTING if variant == method), None)
        policy = self.base if variant else getattr(self, method)

        def work() -> dict[str, Any]:
            requests = [
                SafetyTrace.of(one, category=one.category, prefill=one.prefill, columns=one.columns)
                for one in self.problems.test
            ]
            seed = derive_seed(recipe.seed, "evaluate")
            rows = respond(policy, {method: variant or "plain"}, requests, recipe.sampling, config, seed, out)
            with closing(Panel(config)) as panel:
                write_judged(out, judged(rows, panel, config))
            return {}

        keys = {"safety": {"greedy", "on_cut_off", "form"}}
        examples = digest(read_examples(config)) if method == "few_shot" else None
        self.stage(f"evaluate_{method}", keys, out.name, work, examples=examples)
        return list(map(Judged.from_line, self.lines(out.name)))

    def _tokens(self, method: str) -> int:
        """Generated for its training, by the policy and by a teacher. Judges are not counted."""
        if method == "sft_plain" and self.problems.plain:
            return 0
        stages = {method, *_SPENDING.get(method, ())}
        if method not in PROMPTING and self.recipe.warm_start:
            stages.add("distill")
        if "mend" in stages and not self.recipe.safety.locator:
            stages.add("label")
        counts = "generated_tokens", "policy_tokens", "label_tokens"
        return sum(self.summary.get(stage, {}).get(count, 0) for stage in stages for count in counts)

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
