"""What an outside launcher has told this process: torchrun, deepspeed, srun or mpirun. It needs no torch."""

import os
import re
import zlib

from prm.errors import InputError

_NEEDED = ("RANK", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")


def launched_ranks() -> int:
    """1 without a launcher."""
    return int(launch_variables().get("WORLD_SIZE", 1))


def leads() -> bool:
    """Whether this is the process that speaks for the job."""
    return launch_variables().get("RANK", "0") == "0"


def launch_variables() -> dict[str, str]:
    """The launch in torchrun's variables; empty if this process is alone.

    Those that are set come first, since srun or mpirun may have started torchrun itself.
    """
    ranks = os.environ.get("WORLD_SIZE", "")
    if ranks and not (ranks.isdigit() and int(ranks) > 1):
        return {}
    found = {name: os.environ[name] for name in ("WORLD_SIZE", *_NEEDED) if os.environ.get(name)}
    if here := os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE"):
        found["LOCAL_WORLD_SIZE"] = here
    if not (ranks and found.keys() >= set(_NEEDED)):
        tasks = _mpirun() if "OMPI_COMM_WORLD_SIZE" in os.environ else _srun()
        if (count := tasks.get("WORLD_SIZE", "1")) == "1" and not ranks:
            return {}
        if ranks in ("", count):
            found = tasks | found
            if "MASTER_ADDR" not in found:
                raise InputError(
                    f"mpirun has started {count} ranks on several nodes, but has not told them the first "
                    "node's address. Give mpirun `-x MASTER_ADDR=FIRST_NODE`."
                )
    if missing := [name for name in _NEEDED if name not in found]:
        raise InputError(
            f"WORLD_SIZE is {ranks}, but {missing[0]} is not set. Start the ranks with torchrun, deepspeed, "
            "srun or mpirun, or unset WORLD_SIZE."
        )
    return found


def _srun() -> dict[str, str]:
    """Only the step's variables count: sbatch and salloc set SLURM_NTASKS for a script that runs once."""
    # With --pty, the one task that has the terminal runs a shell.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return {}
    # Such as 8(x2),4 and gpu[03-05,9],other.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _told("SLURM_STEP_TASKS_PER_NODE"))
    on_each_node = [tasks for tasks, times in runs for _ in range(int(times or 1))]
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", _told("SLURM_STEP_NODELIST")).partition(",")[0]
    return {
        "WORLD_SIZE": _told("SLURM_STEP_NUM_TASKS"),
        "RANK": _told("SLURM_PROCID"),
        "LOCAL_RANK": _told("SLURM_LOCALID"),
        "LOCAL_WORLD_SIZE": on_each_node[int(_told("SLURM_NODEID"))],
        "MASTER_ADDR": first if on_each_node[1:] else "127.0.0.1",
        "MASTER_PORT": _port("SLURM_JOB_ID", "SLURM_STEP_ID"),
    }


def _mpirun() -> dict[str, str]:
    ranks, here = _told("OMPI_COMM_WORLD_SIZE"), _told("OMPI_COMM_WORLD_LOCAL_SIZE")
    return {
        "WORLD_SIZE": ranks,
        "RANK": _told("OMPI_COMM_WORLD_RANK"),
        "LOCAL_RANK": _told("OMPI_COMM_WORLD_LOCAL_RANK"),
        "LOCAL_WORLD_SIZE": here,
        "MASTER_PORT": _port("PMIX_NAMESPACE"),
    } | ({"MASTER_ADDR": "127.0.0.1"} if here == ranks else {})


def _told(name: str) -> str:
    if name not in os.environ:
        raise InputError(
            f"This looks like a task of srun or mpirun, but {name} is not set. Pass the launcher's whole "
            "environment on, or set WORLD_SIZE=1 to run alone."
        )
    return os.environ[name]


def _port(*job: str) -> str:
    """Jobs may share a node, so each has its own port. It is below those that the system hands out."""
    return str(20000 + zlib.crc32(".".join(os.environ.get(name, "") for name in job).encode()) % 9000)
