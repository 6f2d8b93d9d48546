#!/bin/bash
# One task for each GPU, and no other launcher:
#   sbatch --nodes=4 launch/cluster/srun.sbatch recipe.yaml parallel.zero=3
# Five minutes before the time limit the ranks save and exit. A requeued or resubmitted job resumes.
#SBATCH --job-name=vlm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" vlm train "$@"
