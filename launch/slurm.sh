#!/usr/bin/env bash
#
# Submits a run to Slurm, with one process a GPU. It saves before its time limit and requeues.
#
#   --gpus_per_node=N       Required.
#   --time=TIME             The limit of one turn, as sbatch reads it. Required.
#   --nodes=1               Nodes to train on.
#   --name=catto            Of the job.
#   --extra=FLAG            For sbatch, such as --extra=--partition=gpu. Repeatable.

source "$(dirname "$0")/common.sh"
gpus_per_node='' time='' nodes=1 name=catto
parse_options "gpus_per_node time nodes name extra" "$@"
need gpus_per_node time
need_count 1 gpus_per_node nodes
need_command sbatch
need_command catto

# JAX gives each task the GPU numbered SLURM_LOCALID, which --gpus-per-task=1 would hide.
# Without "B:" the signal goes to the tasks, and not to the batch script.
run sbatch "--job-name=$name" "--nodes=$nodes" "--ntasks-per-node=$gpus_per_node" \
  "--gpus-per-node=$gpus_per_node" "--time=$time" "--signal=TERM@$grace_seconds" \
  --requeue --open-mode=append --export=ALL "${extra[@]}" \
  "$launch/remote_slurm.sh" "$launch" job "$(encode_flags)" "$max_restarts" "$grace_seconds"
