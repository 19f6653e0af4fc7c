"""What an outside launcher, such as torchrun or deepspeed, has told this process. It needs no torch."""

import os

from prm.errors import InputError

_NEEDED = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


def launched_ranks() -> int:
    """1 without a launcher."""
    ranks = os.environ.get("WORLD_SIZE", "1")
    if not ranks.isdigit() or int(ranks) <= 1:
        return 1
    if missing := [name for name in _NEEDED if name not in os.environ]:
        raise InputError(
            f"WORLD_SIZE is {ranks}, but {missing[0]} is not set. Start the ranks with torchrun or "
            "deepspeed, or unset WORLD_SIZE."
        )
    return int(ranks)


def leads() -> bool:
    """Whether this is the process that speaks for the job."""
    return launched_ranks() == 1 or os.environ["RANK"] == "0"
