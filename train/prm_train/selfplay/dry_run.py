"""What self-play would hold on each rank, found without loading weights."""

from collections.abc import Sequence
from pathlib import Path

from prm.model.loading import context_length, load_tokenizer
from prm.policies.base import SamplingConfig
from prm.policies.tokens import PolicyCodec
from prm.records import Problem
from prm_train.config import TrainConfig
from prm_train.engine.deepspeed_json import settled
from prm_train.engine.dry_run import capacity_of, memory_plan, planned_dtype
from prm_train.engine.job import MemoryPlan
from prm_train.engine.memory import Sizes, estimate
from prm_train.engine.ranks import count_ranks
from prm_train.models.reward_model import Skeleton
from prm_train.models.tuning import policy_skeleton
from prm_train.selfplay.config import SelfPlayConfig


def plan_play(
    policy: str,
    problems: Sequence[Problem],
    config: SelfPlayConfig,
    sampling: SamplingConfig,
    prm: tuple[Path, TrainConfig] | None,
) -> MemoryPlan:
    """`prm` is the one to retrain. Unless another sampler is named, the ranks are taken to sample."""
    config = settled(config, ranks := count_ranks(config.nproc))
    model, width = policy_skeleton(policy, config), planned_dtype(config, policy).itemsize
    codec = PolicyCodec.of(model, load_tokenizer(policy), sampling.chat_template_kwargs)
    prompt = max(len(codec.prompt_ids(problem.prompt)) for problem in problems)
    longest = min(prompt + sampling.max_new_tokens, context_length(model))
    tokens = config.problems * (prompt + config.group_size * (longest - prompt))
    references = not config.lora and (config.kl > 0 or config.objective == "dpo")
    sizes = Sizes.of(model, width, references=references, samplers=not (config.on_ray or config.sampler_url))
    sizes = sizes._replace(learners=2 if config.prime_training else 1)
    retraining = 0.0
    if prm:
        training = config.sharing_ranks(prm[1]).model_copy(update={"gpu_gib": config.gpu_gib, "head": None})
        own = Sizes.of(
            Skeleton.of(prm[0], training).parameters(training), planned_dtype(training, prm[0]).itemsize
        )
        count = training.nproc if ranks == 1 else ranks
        peak = estimate(
            own, training, count, max(longest, training.micro_batch_tokens), capacity_of(config)
        ).peak
        retraining = max(peak, own.width * own.total)  # the first rank then scores with the new PRM, whole
    return MemoryPlan(**memory_plan(sizes, config, ranks, longest, tokens, retraining))
