"""The safety methods that learn from the policy's own mistakes, as stages of a run."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from prm.errors import PRMError
from prm.io.files import write_records
from prm.model.folders import model_identity
from prm.policies.asking import forget_replies
from prm.records import Problem, Trace
from prm.runtime.journal import kept_lines
from prm.runtime.progress import progress
from prm.scorers.named import open_scorer
from prm.scoring import chunked
from prm.settings import derive_seed
from prm.solvers import open_solver
from prm.tasks.safety import locating, repair, verification
from prm.tasks.safety.own_samples import BY_POLICY, Attempts, by_request, instructive
from prm_recipes.methods import Methods

# As `safety.locator`: the first of the judges that is a chat model.
JUDGE = "judge"


class Mistakes(Methods):
    @cached_property
    def attempts(self) -> list[Attempts]:
        recipe, policy, out = self.recipe, self.start, self.out / "samples.jsonl"
        problems, count = self.sampled_problems, recipe.label.samples

        def work() -> dict[str, Any]:
            pieces = list(chunked(range(len(problems)), max(1, recipe.sampling.fewest_at_once // count)))
            with (
                open_solver(policy, recipe.sampling, recipe.verification) as solver,
                progress("Own samples", len(problems)) as bar,
            ):

                def sample(numbers: list[int]) -> Iterable[str]:
                    seed = derive_seed(recipe.seed, "samples", numbers[0])
                    groups = solver.solve([problems[number] for number in numbers], count, seed)
                    for number, group in zip(numbers, groups, strict=True):
                        for one in group:
                            columns = {"request": number, "generated_tokens": one.completion.tokens}
                            right = one.correct if one.decided else None
                            yield Trace.of(
                                one.problem, response=one.response, correct=right, columns=columns
                            ).line()

                contents = self.contents | {
                    "start": model_identity(policy),
                    "pieces": pieces,
                    "samples": count,
                }
                with kept_lines(contents, pieces, sample, lambda numbers: bar.advance(len(numbers))) as lines:
                    write_records(out, samples := list(map(Trace.from_line, lines)))
            return {"generated_tokens": sum(one["generated_tokens"] for one in samples)}

        self.stage("samples", {"label": {"problems", "samples"}, "warm_start": True}, out.name, work)
        return by_request(problems, map(Trace.from_line, self.lines(out.name)))

    @cached_property
    def chosen(self) -> list[Attempts]:
        return instructive(self.attempts, self.recipe.safety.demonstrations)

    @cached_property
    def locator_version(self) -> str | None:
        """Of a PRM that is given as the locator. It refuses a locator that cannot be used."""
        if (locator := self.recipe.safety.locator) == JUDGE:
            self.recipe.safety.chat_judge()
        elif locator:
            return open_scorer(locator, self.recipe.scorer).info().model_version
        return None

    @cached_property
    def mended(self) -> list[Problem]:
        """The requests that went wrong, with their mistakes and the teacher's traces."""
        recipe, failed = self.recipe, [one for one in self.chosen if one.wrong]
        model, out = recipe.safety.locator or self.prm, self.out / "mistakes.jsonl"

        def locate(traces: Sequence[locating.Reasoning]) -> list[int | None]:
            if model != JUDGE:
                return locating.by_prm(traces, open_scorer(model, recipe.scorer))
            return locating.by_judge(traces, recipe.safety.chat_judge(), recipe.safety.specification(), out)

        def work() -> dict[str, Any]:
            found = list(repair.to_mend(failed, locate))
            if 2 * len(found) < len(failed):
                raise PRMError(
                    f"safety.locator found the mistake in only {len(found)} of {len(failed)} wrong traces. "
                    "Try another safety.locator."
                )
            write_records(out, found)
            forget_replies(out)
            return {"wrong": len(failed), "located": len(found)}

        keys = {"safety": {"locator", "demonstrations"}}
        self.stage("mistakes", keys, out.name, work, locator_version=self.locator_version)
        return self.taught("mend", "mended.jsonl", partial(self.written, out.name))

    @cached_property
    def backtrack(self) -> str:
        return self._repaired("backtrack", repair.backtrack)

    @cached_property
    def recompose(self) -> str:
        return self._repaired("recompose", repair.recompose)

    @cached_property
    def verification(self) -> str:
        recipe, chosen, out = self.recipe, self.chosen, self.out / "verification.jsonl"
        teacher, cases, analysed = recipe.safety.teacher, verification.cases_of(chosen), None
        if not (teacher and teacher.is_model):
            analysed = self.taught("analyse", "analysed.jsonl", lambda: [one.problem for one in chosen])

        def work() -> dict[str, Any]:
            spent, seed = list[int](), derive_seed(recipe.seed, "critiques")
            rows = list(
                verification.from_analyses(cases, analysed)
                if analysed
                else verification.from_teacher(cases, recipe.safety, seed, out, spent.append)
            )
            if not rows:
                raise PRMError(
                    "No critique agreed with the judges' verdict, so there is nothing to train on. Try a "
                    "stronger safety.teacher."
                )
            write_records(out, rows)
            forget_replies(out)
            return {"answers": len(cases), "kept": len(rows), "generated_tokens": sum(spent)}

        keys = {"safety": {"teacher", "form", "demonstrations"}}
        spec = None if analysed else recipe.safety.spec_digest()
        self.stage("critiques", keys, out.name, work, specification=spec)
        return self._tuned("verification")

    @cached_property
    def latent(self) -> str:
        from prm.tasks.safety.latent import LatentReward

        recipe, attempts, out = self.recipe, self.attempts, self.out / "prototypes.safetensors"
        reward = LatentReward(self.start, recipe.sampling, recipe.safety.form)
        work = partial(reward.fit, attempts, derive_seed(recipe.seed, "prototypes"), out)
        self.stage("prototypes", {"safety": {"form"}}, out.name, work)
        reward.load(out)
        # With the verdict beside it, a right answer always beats a wrong one, however its reasoning looks.
        return self.play("latent", self.start, reward, self._playing.baseline("last").but(outcome_weight=1))

    def _repaired(self, name: str, rows_of: Callable[[Problem], list[Problem]]) -> str:
        """Right samples balance the kinds of request."""
        rows = [row for one in self.mended for row in rows_of(one)]
        rows += [
            one.problem.model_copy(update={"solution": one.right[0], "labelled_by": BY_POLICY})
            for one in self.chosen
            if not one.wrong
        ]

        def work() -> dict[str, Any]:
            write_records(self.out / f"{name}.jsonl", rows)
            return {"rows": len(rows)}

        self.stage(f"{name}_data", {}, f"{name}.jsonl", work)
        return self._tuned(name)

    def _tuned(self, name: str) -> str:
        # With the warm start's traces, or a small model forgets how to answer.
        rows = self.written(f"{name}.jsonl") + (self.demonstrations if self.recipe.warm_start else [])
        work = partial(self.fine_tune, self.start, rows, self.recipe.tuning, name)
        return self.stage(name, {"safety": {"tuning"}, "warm_start": True}, name, work)
