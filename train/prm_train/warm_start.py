"""Fine-tuning a policy on worked solutions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from prm.data.files import atomic, require_new
from prm.data.records import Problem
from prm.errors import InputError
from prm.model.encoder import text_ids
from prm.model.loading import context_length
from prm.policies.base import SamplingConfig
from prm.policies.samples import Solver, accuracy
from prm.policies.tokens import PolicyCodec, end_ids
from prm.verifiers.named import MATH, open_verifier
from prm_train.config import WarmStartConfig
from prm_train.engine import Engine
from prm_train.fit import FitSummary, Job, fit
from prm_train.objectives.base import Example
from prm_train.objectives.sft import SFTObjective
from prm_train.policy import TrainedPolicy
from prm_train.ranks import run_on_ranks


class WarmStartSummary(FitSummary):
    validation_accuracy: float | None  # at the last check


def warm_start(
    model: str | Path,
    problems: Sequence[Problem],
    validation: Sequence[Problem],
    config: WarmStartConfig,
    sampling: SamplingConfig,
    job: Job,
    verifier: str = MATH,
) -> WarmStartSummary:
    """Write the fine-tuned policy to `job.out`. `validation` decides when `target_accuracy` is reached."""
    require_new(job.out, folder=True)
    if unsolved := sum(not problem.solution for problem in problems):
        raise InputError(f"A warm start needs worked solutions, but {unsolved} problems have no `solution`.")
    if config.target_accuracy and not validation:
        raise InputError("warm_start.target_accuracy needs validation problems: set problems.validation.")
    with atomic(job.out) as draft:
        work = partial(_fit, model, problems, validation, config, sampling, replace(job, out=draft), verifier)
        return run_on_ranks(work, config.nproc)


def _fit(
    model: str | Path,
    problems: Sequence[Problem],
    validation: Sequence[Problem],
    config: WarmStartConfig,
    sampling: SamplingConfig,
    job: Job,
    verifier_name: str,
) -> WarmStartSummary:
    policy = TrainedPolicy(model, config.lora, job.seed, sampling if config.target_accuracy else None)
    examples = _examples(policy, problems)
    reached, next_check = None, config.check_every

    def good_enough(engine: Engine[Example]) -> bool:
        nonlocal reached, next_check
        if not config.target_accuracy or engine.updates_done < next_check:
            return False
        policy.refresh_sampler(engine)
        reached = accuracy(Solver(policy.sampler, verifier, sampling.split).solve(validation, 1, job.seed))
        # Accuracy can jump twenty points in ten updates, so look more often as the target nears.
        next_check += math.ceil(config.check_every * (1 - reached / config.target_accuracy))
        return reached >= config.target_accuracy

    with open_verifier(verifier_name) as verifier:
        save = partial(policy.save, job.out)
        summary = fit(SFTObjective(policy.backbone), examples, config, job, save, good_enough)
    return WarmStartSummary(**summary.model_dump(), validation_accuracy=reached)


def _examples(policy: TrainedPolicy, problems: Sequence[Problem]) -> list[Example]:
    codec, end = PolicyCodec(policy.tokenizer), end_ids(policy.model, policy.tokenizer)[:1]
    limit = context_length(policy.model)
    examples = []
    for number, problem in enumerate(problems, 1):
        prompt, response = (
            codec.prompt_ids(problem.prompt),
            text_ids(policy.tokenizer, problem.solution or ""),
        )
        if (length := len(prompt) + len(response) + len(end)) > limit:
            raise InputError(
                f"Problem {number} and its solution have {length} tokens; the model reads {limit}."
            )
        examples.append(Example([prompt, response + end]))
    return examples
