#!/usr/bin/env bash
# Usage: sbatch --nodes 4 slurm.sh train.py [its arguments]
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# In the background, because bash runs no trap while it waits for a foreground command.
srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_ON_NODE" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29400" --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts 3 --shutdown-timeout 280 \
    "$@" &
step=$!

save_and_requeue() {
    # Without --batch or --full, this reaches the job's steps and not this script.
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait "$step"
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
}
trap save_and_requeue USR1
wait "$step"
