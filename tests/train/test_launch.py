"""What each launcher's variables mean."""

import pytest

from prm import InputError
from prm_train.engine.launch import launch_variables

SBATCH = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "20", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
SRUN = SBATCH | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "r[2,4]-gpu[03-04],other",
    "SLURM_NODEID": "2",
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
}
MPIRUN = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"SIZE": "4", "RANK": "3", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}.items()
}
NAMES = "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
TORCHRUN = dict(zip(NAMES, ("160", "9", "1", "8", "first"), strict=True)) | {"MASTER_PORT": "29500"}


def launched(variables):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.environ", variables)
        return launch_variables()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SBATCH, ""),
        (SRUN, "20 17 1 4 r2-gpu03"),
        (SRUN | {"SLURM_STEP_TASKS_PER_NODE": "20", "SLURM_NODEID": "0"}, "20 17 1 20 127.0.0.1"),
        (SRUN | {"WORLD_SIZE": "20", "MASTER_ADDR": "mine"}, "20 17 1 4 mine"),
        (SRUN | {"SLURM_STEP_NUM_TASKS": "1"}, ""),
        (SRUN | {"SLURM_PTY_PORT": "4000"}, ""),
        (SRUN | {"WORLD_SIZE": "1"}, ""),
        (SRUN | TORCHRUN, "160 9 1 8 first"),
        (MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, "4 3 1 4 127.0.0.1"),
        (SRUN | MPIRUN | {"MASTER_ADDR": "mine"}, "4 3 1 2 mine"),
        (MPIRUN | TORCHRUN, "160 9 1 8 first"),
    ],
)
def test_a_launch(variables, expected):
    found = launched(variables)
    assert [found[name] for name in NAMES if found] == expected.split()


def test_the_tasks_of_a_step_share_a_port_that_another_step_does_not():
    changes = {}, {"SLURM_PROCID": "3"}, {"SLURM_STEP_ID": "1"}
    first, second, other = (launched(SRUN | change)["MASTER_PORT"] for change in changes)
    assert first == second != other


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        (MPIRUN, "-x MASTER_ADDR"),
        (SRUN | {"WORLD_SIZE": "160"}, "WORLD_SIZE is 160, but RANK is not set"),
        ({"SLURM_STEP_NUM_TASKS": "2"}, "SLURM_STEP_TASKS_PER_NODE is not set"),
    ],
)
def test_an_unclear_launch_is_refused(variables, cause):
    with pytest.raises(InputError, match=cause):
        launched(variables)
