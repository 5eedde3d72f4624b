#!/usr/bin/env bash
# Usage: sbatch --nodes 4 slurm.sh train.py [its arguments]
# A node's one task is torchrun, whose workers share its cores. --mem=0 asks for all the memory.
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# An older torchrun lacks this option, and gives its workers 30 seconds to save.
grace=()
if [[ $(torchrun --help) == *--shutdown-timeout* ]]; then
    grace=(--shutdown-timeout 280)
fi

# In the background, because bash runs no trap while it waits for a foreground command.
srun --cpus-per-task "$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts 3 "${grace[@]}" \
    "$@" &
step=$!

save() {
    trap '' USR1 TERM  # Another signal would end the wait.
    # Without --batch or --full, this reaches the job's steps and not this script.
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$step"
}
trap 'save; scontrol requeue "$SLURM_JOB_ID"; exit 0' USR1
# Slurm itself requeues a job that it has pre-empted, and one that was cancelled must stay so.
trap 'save; exit 143' TERM
wait "$step"
