#!/usr/bin/env bash
# Train on Slurm, with a process for each GPU. Submitting it again resumes.
#
#   sbatch --nodes=2 --time=4:00:00 tools/launch_slurm.sh CONFIG [key=value ...]
#
# It takes whole nodes, with all their memory, and divides a node's CPUs among its processes.
# Ten minutes before the time limit the run saves and exits. Allow more if a step and a save take longer.
#SBATCH --job-name=jaxrl-llm
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@600
#SBATCH --requeue
set -euo pipefail
exec srun --kill-on-bad-exit --cpus-per-task=$((SLURM_CPUS_ON_NODE / SLURM_NTASKS_PER_NODE)) \
  jaxrl-llm train "$@" distributed=true
