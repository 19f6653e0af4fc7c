#!/bin/bash
# Training or self-play on Slurm, with one task for each GPU. Submit it where `prm` is on the PATH:
#
#   sbatch deploy/slurm.sbatch train --config two-nodes --data /shared/labels.jsonl --out /shared/my-prm
#
# Flags of sbatch, such as --nodes or --partition, override those below. See docs/clusters.md.
#SBATCH --job-name=prm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
# Not --gpus-per-task, which hides the other ranks' GPUs from NCCL.
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
# Ten minutes before the time limit, the ranks save and stop. The same command goes on from there.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ ${1:-} != train && ${1:-} != selfplay ]]; then
    echo "Usage: sbatch deploy/slurm.sbatch train|selfplay ARGUMENTS" >&2
    exit 2
fi

# Left over from the shell that submitted the job, these would override what srun tells each task.
unset WORLD_SIZE RANK LOCAL_RANK LOCAL_WORLD_SIZE "${!OMPI_COMM_WORLD_@}" "${!SLURM_PTY_@}"
cores=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=$cores

# Some versions of srun do not inherit the cores. If one rank fails, the others must not wait for it.
srun --cpus-per-task="$cores" --kill-on-bad-exit=1 prm "$@"
