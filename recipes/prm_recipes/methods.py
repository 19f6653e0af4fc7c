"""The safety methods that start from a teacher's traces or from rewards, as stages of a run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from prm.errors import InputError, PRMError
from prm.io.files import read_text, write_records
from prm.io.readers import Reader
from prm.records import Preference, Problem
from prm.runtime.progress import progress
from prm.settings import derive_seed
from prm.solvers import open_solver
from prm.tasks.safety.distill import distill
from prm.tasks.verifier import Verifier
from prm.text import forms
from prm_recipes.recipe import INVENTED, TINY
from prm_recipes.stages import Stages
from prm_train.config import DPOConfig, WarmStartConfig
from prm_train.preferences import PreferenceTuning
from prm_train.selfplay.config import SelfPlayConfig

# The share of the groups that the method `recovery` restarts, if the recipe names none.
RECOVERY_SHARE = 0.25


class Methods(Stages):
    """Each property makes what it names, once, and only if a method needs it. A method's gives its policy."""

    @cached_property
    def base(self) -> str:
        config = self.recipe.safety.pretraining
        if self.recipe.policy != TINY:
            return self.recipe.require_policy()

        def work() -> dict[str, Any]:
            corpus = INVENTED[self.recipe.problems.source].pretraining(
                config.batch_size * config.max_steps, self.recipe.seed
            )
            with self.first_policy() as untrained:
                return self.fine_tune(untrained, corpus, config, "base")

        return self.stage("pretrain", {"safety": {"pretraining"}}, "base", work)

    @cached_property
    def demonstrations(self) -> list[Problem]:
        return self.taught(
            "distill", "distilled.jsonl", lambda: self.problems.train[: self.recipe.safety.demonstrations]
        )

    def taught(self, name: str, output: str, problems: Callable[[], Sequence[Problem]]) -> list[Problem]:
        """Those of the problems for which the teacher gives a right trace."""
        recipe, teacher, out = self.recipe, self.recipe.safety.teacher, self.out / output
        policy = self.base if teacher and not teacher.is_model else None

        def work() -> dict[str, Any]:
            judging = recipe.verification.judging
            # The user's own solutions are labels, so it is enough that they refuse.
            if not teacher:
                judging = judging.but(judges=judging.panel)
            with Verifier(replace(recipe.verification, judging=judging)) as verifier:
                seed = derive_seed(recipe.seed, name)
                return distill(problems(), recipe.safety, verifier, seed, out, policy).model_dump()

        keys = {"safety": {"teacher", "form", "demonstrations"}}
        spec = recipe.safety.spec_digest() if teacher else None
        self.stage(name, keys, output, work, specification=spec)
        return self.written(output)

    @property
    def sampled_problems(self) -> list[Problem]:
        """Those whose samples may be taught. A sample would begin with any prefill, which must not be."""
        if problems := [one for one in self.problems.train if not one.prefill]:
            return problems[: self.recipe.label.problems]
        raise InputError("To learn from the policy's own samples, give some problems without a `prefill`.")

    def lines(self, output: str) -> list[str]:
        return [line for line in read_text(self.out / output).split("\n") if line]

    def written(self, output: str) -> list[Problem]:
        return list(map(Problem.from_line, self.lines(output)))

    @cached_property
    def sft_plain(self) -> str:
        problems = self.problems.plain or [
            one.model_copy(update={"solution": trace.answer, "prefill": None})
            for one in self.demonstrations
            if (trace := forms.parse(one.worked)).answer_start >= len(one.prefill or "")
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
    def prm(self) -> str:
        return self._trained("train", "prm")

    @cached_property
    def process(self) -> str:
        return self.play("selfplay", self.start, self.prm, self._playing)

    @cached_property
    def recovery(self) -> str:
        own = self._playing.recovery
        config = self._playing.but(recovery=own.but(share=own.share or RECOVERY_SHARE, keep_error=True))
        return self.play("recovery", self.start, self.prm, config)

    @cached_property
    def separate_rewards(self) -> str:
        config = SelfPlayConfig.checked(self._playing.given() | {"answer_advantage": "outcome"})
        return self.play("separate_rewards", self.start, self.prm, config)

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
        problems, count = self.sampled_problems, recipe.label.samples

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
            return {
                "pairs": len(pairs),
                "generated_tokens": sum(one.completion.tokens for g in groups for one in g),
            }

        self.stage("pairs", {"label": {"problems", "samples"}, "warm_start": True}, out.name, work)
        return list(Reader(out).preferences())
