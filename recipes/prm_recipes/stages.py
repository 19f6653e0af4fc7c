"""What every kind of run shares: its folder, its summary, and stages that are done only once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from prm.errors import NotWritten, PRMError, keeping
from prm.io.files import write_json
from prm.io.readers import Reader
from prm.labelling.run import label
from prm.model.loading import release_gpu_memory
from prm.policies.named import policy_identity
from prm.records import Problem, columns_digest
from prm.results import Output
from prm.scorers.named import Model, is_name
from prm.settings import Settings
from prm.tasks import TASKS, task_of
from prm.tasks.game24.solver import LARGEST
from prm.tasks.verifier import Verifier
from prm_recipes.problems import Splits
from prm_recipes.recipe import INVENTED, SHOP, TINY, Recipe
from prm_recipes.report.page import write_report
from prm_recipes.report.tables import run_tables
from prm_recipes.report.verdict import run_verdict
from prm_recipes.run_folder import RUN_FORMAT_VERSION, open_run
from prm_recipes.selfplay import reported
from prm_recipes.tiny import puzzle_tokenizer, shop_tokenizer, tiny_policy, word_tokenizer
from prm_train.config import TrainConfig, WarmStartConfig
from prm_train.engine.job import Job
from prm_train.playing import play
from prm_train.reward_model import prm_training
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.settings import JobKind
from prm_train.warm_start import WarmStart

LABELS = "labels.jsonl"
# The folders that are trained, and what people call them.
TRAINED = {
    "base": "Pretrain",
    "sft_plain": "SFT, answers only",
    "policy": "Warm start",
    "dpo": "DPO",
    "backtrack": "Backtrack",
    "recompose": "Recompose",
    "verification": "Verification",
    "rft": "Correct samples",
    "outcome_rl": "Outcome RL",
    "reward_model": "Reward model",
    "reward_model_rl": "Reward-model RL",
    "latent": "Latent RL",
    "prm": "Train PRM",
    "selfplay": "Self-play",
    "recovery": "Recovery",
    "separate_rewards": "Separate rewards",
    "baseline": "Baseline",
}


class Stages:
    def __init__(self, recipe: Recipe, problems: Splits, out: Path, overwrite: bool = False) -> None:
        self.recipe, self.problems, self.out, self.overwrite = recipe, problems, out, overwrite
        self.summary: dict[str, Any] = {
            "format_version": RUN_FORMAT_VERSION,
            "recipe": recipe.model_dump(mode="json", exclude={"safety": {"cache"}}),
            "problems": {name: len(getattr(problems, name)) for name in ("train", "validation", "test")},
            "seconds": 0,
        }

    @property
    def source(self) -> str | None:
        """Of the training problems, for model cards."""
        return self.recipe.problems.train_file or self.recipe.problems.source

    def _contents(self) -> dict[str, Any]:
        """What every stage depends on. The policy and the problems may move, or change where they are."""
        recipe, policy = self.recipe, self.recipe.require_policy()
        return recipe.fingerprint("seed", "tiny", "sampling") | {
            "policy": TINY if policy == TINY else policy_identity(policy, recipe.sampling, chat=True),
            "problems": self.problems.digest(),
            "columns": columns_digest([*self.problems.train, *self.problems.test]),
            "verifier": recipe.verification.fingerprint(),
        }

    def require_verifiable(self) -> None:
        Verifier(self.recipe.verification).check(
            *self.problems.train, *self.problems.validation, *self.problems.test
        )

    @contextmanager
    def open(self) -> Iterator[None]:
        self.contents = self._contents()
        with open_run(self.out) as self._folder:
            yield

    def stage(
        self,
        name: str,
        keys: Mapping[str, Any],
        output: str | None,
        work: Callable[[], dict[str, Any]],
        **contents: str | int | None,
    ) -> str:
        """Returns the path of its output.

        `keys` are those of the recipe that it is first to use, and `contents` says what data it reads.
        """
        settings = self.contents | self._settings(keys) | contents
        try:
            self.summary[name] = self._folder.stage(name, settings, output, work)
        except NotWritten as error:  # one stage's figures are not the run's
            raise PRMError(str(error)) from None
        release_gpu_memory()
        self.summary["seconds"] = round(self.summary["seconds"] + self.summary[name]["seconds"], 1)
        return str(self.out / (output or ""))

    @contextmanager
    def first_policy(self) -> Iterator[str]:
        """The recipe's. A tiny one is made here, untrained."""
        if self.recipe.policy != TINY:
            yield str(self.recipe.policy)
            return
        words = None
        if self.recipe.problems.source in INVENTED:
            words = word_tokenizer(INVENTED[self.recipe.problems.source].phrases())
        elif self.recipe.problems.source == SHOP:
            words = shop_tokenizer()
        elif task_of(self.problems.train[0]) is TASKS["game24"]:
            words = puzzle_tokenizer(LARGEST)
        with tempfile.TemporaryDirectory() as scratch:
            for part in tiny_policy(self.recipe.seed, tokenizer=words, **self.recipe.tiny.model_dump()):
                part.save_pretrained(scratch)
            yield scratch

    def label(self, policy: str) -> str:
        def work() -> dict[str, Any]:
            found = label(
                self.problems.train,
                policy=policy,
                out=self.out / LABELS,
                overwrite=self.overwrite,
                config=self.recipe,
            )
            assert isinstance(found, Output)
            summary = found.summary
            if summary.remaining_problems:
                raise PRMError(
                    "The run stops here, since label.budget is spent. Raise it and run the command again, "
                    "or to train on the labels so far, give them to `prm train`."
                )
            return summary.model_dump()

        return self.stage("label", {"label": True, "warm_start": True}, LABELS, work)

    def fine_tune(
        self, model: str, problems: Iterable[Problem], config: WarmStartConfig, output: str
    ) -> dict[str, Any]:
        recipe = self.recipe
        tuning = WarmStart(model, self.problems.validation, config, recipe.sampling, recipe.verification)
        return tuning.train(
            problems, self.job("Warm start", output, model=model, problems=self.source)
        ).model_dump()

    def train(self, name: str, output: str, policy: str, labels: str, config: TrainConfig) -> str:
        def work() -> dict[str, Any]:
            model = config.model or policy
            job = self.job("Train PRM", output, model=model, data=labels)
            return prm_training(model, config).train(Reader(labels).traces(), job).model_dump()

        return self.stage(name, {"train": True}, output, work)

    def play(self, name: str, policy: str, prm: Model | None, config: SelfPlayConfig) -> str:
        """Returns the trained policy's folder."""

        work = partial(self.played, name, policy, prm, config)
        return str(Path(self.stage(name, {"selfplay": True, "warm_start": True}, name, work), "policy"))

    def played(self, name: str, policy: str, prm: Model | None, config: SelfPlayConfig) -> dict[str, Any]:
        recipe, job = (
            self.recipe.but(policy=policy, selfplay=config),
            self.job("Self-play", name, problems=self.source),
        )
        replay = Reader(self.out / LABELS).traces() if is_name(prm) else ()
        return reported(
            partial(play, recipe, job, prm, self.problems.train, self.problems.validation, replay), job.out
        )

    def job(self, kind: JobKind, output: str, **given: object) -> Job:
        job = self.recipe.job(kind, self.out / output, self.overwrite, False, **given)
        return replace(job, keep_finished=True, title=TRAINED[output])

    def finish(self, facts: dict[str, str], evaluation: dict[str, Any]) -> dict[str, Any]:
        self.summary["verdict"] = run_verdict(self.summary)
        trained = {title: self.out / name for name, title in TRAINED.items()}
        title, tables = f"The run {self.out.resolve().name}", run_tables(self.summary)
        with keeping(self.summary):
            write_json(self.out / "summary.json", self.summary)
            write_report(
                self.out / "report.html", title, facts, evaluation, trained, self.summary["verdict"], tables
            )
        return self.summary

    def _settings(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """For each section, True or a set of its keys."""
        sections: dict[str, Settings | None] = {name: getattr(self.recipe, name) for name in keys}
        return {
            name: section and section.fingerprint(*(() if keys[name] is True else keys[name]))
            for name, section in sections.items()
        }
