"""The sampler must give its tokens the probabilities that the trainer gives them, or updates are biased."""

from collections.abc import Sequence
from statistics import fmean

import torch

from prm.errors import PRMError
from prm_train.objectives.policy_gradient import Episode
from prm_train.selfplay.config import SelfPlayConfig
from prm_train.selfplay.policy_trainer import PolicyTrainer
from prm_train.selfplay.rank_group import RankGroup

# So many samples of an update are compared, and all of them before the run is stopped.
COMPARED = 4
# Of the mean distance between two log-probabilities of a token.
TOLERANCE_FP32, TOLERANCE = 0.01, 0.1


def sampler_gap(
    groups: Sequence[Sequence[Episode]], config: SelfPlayConfig, ranks: RankGroup[PolicyTrainer]
) -> dict[str, float]:
    """The metric, unless there is nothing to compare. Raises, with the cause, if the two have parted."""
    told = [own for group in groups if (own := [one for one in group if one.logprobs])]
    if not told:
        return {}
    gap, cause = _compare([max(group, key=_length) for group in told[:COMPARED]], config, ranks)
    if cause:
        gap, cause = _compare([one for group in told for one in group], config, ranks)
    if cause:
        raise PRMError(
            f"The sampler and the trainer disagree: a token's log-probability differs by {gap:.3g} on "
            f"average. {cause}"
        )
    return {"sampler_gap": gap}


def _length(episode: Episode) -> int:
    return sum(map(len, episode.segments))


def _compare(
    episodes: list[Episode], config: SelfPlayConfig, ranks: RankGroup[PolicyTrainer]
) -> tuple[float, str | None]:
    def gap_to(reference: bool, raw: bool) -> float:
        rows = ranks.do(PolicyTrainer.logprobs, episodes, reference=reference, raw=raw)
        pairs = (zip(one.logprobs, row, strict=True) for one, row in zip(episodes, rows, strict=True))
        return fmean(abs(sampled - trained) for row in pairs for sampled, trained in row)

    # By default, vLLM reports them before temperature.
    raw, policy = bool(config.sampler_url), ranks.member.policy
    if (gap := gap_to(False, raw)) <= TOLERANCE_FP32:
        return gap, None
    if raw and (tempered := gap_to(False, False)) < gap:
        gap, raw = tempered, False
    if gap > TOLERANCE_FP32 and policy.has_reference and gap_to(True, raw) < gap / 3:
        return gap, "The sampler still uses the first policy: " + (
            "the server accepts the adapter, but does not apply it."
            if config.sampler_url
            else "the trained weights do not reach it."
        )
    in_fp32 = policy.model.dtype == torch.float32 and (config.precision == "fp32" or not config.on_ray)
    if gap <= (TOLERANCE_FP32 if in_fp32 and not config.sampler_url else TOLERANCE):
        return gap, None
    if max(map(_length, episodes)) > (limit := policy.backbone.family.rope_limit):
        return gap, (
            f"Past {limit} tokens, this model's rotary embedding changes, for the earlier tokens too. "
            "Lower sampling.max_new_tokens, so that no trace is longer."
        )
    if config.sampler_url:
        return (
            gap,
            "The server holds other weights than the policy's, or quantised ones, or changes the logits.",
        )
    return gap, "Their kernels disagree on this device or in this precision. Run `prm doctor`."
