#!/usr/bin/env bash
# Trains on two nodes of eight GPUs: `sbatch examples/train.sbatch`. Submit it again to go on from the checkpoint.
# `runtime` must be on PATH on every node, and the folder that you submit from shared by all of them.
#SBATCH --job-name=warpweave
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=01:00:00
# GPUs by node and not by task, so that every rank sees its neighbours' and peer memory works.
#SBATCH --gpus-per-node=8
# Two minutes before the limit, the run saves a checkpoint and exits.
#SBATCH --signal=TERM@120
set -euo pipefail

launch=(srun --kill-on-bad-exit=1 --gpu-bind=none --cpus-per-task="$SLURM_CPUS_PER_TASK")
files=(--save run)
[ ! -e run/checkpoint.safetensors ] || files+=(--resume run)

"${launch[@]}" runtime doctor
"${launch[@]}" runtime train --model swiglu --layers 16 --d-model 4096 --hidden 11008 --batch 32768 \
  --tp 8 --sp --dp "$SLURM_JOB_NUM_NODES" --dtype bf16 --optimizer adamw --lr 0.0003 \
  --steps 10000 --save-every 1000 "${files[@]}"
