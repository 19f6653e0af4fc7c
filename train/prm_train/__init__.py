"""Training with DeepSpeed: a PRM, and a policy by SFT, DPO or self-play."""

from typing import TYPE_CHECKING

from prm.exports import on_demand

if TYPE_CHECKING:
    from prm_train.playing import self_play
    from prm_train.preferences import dpo
    from prm_train.reward_model import train_prm
    from prm_train.warm_start import sft

__all__, __getattr__, __dir__ = on_demand(__name__, __file__, extra="train")
