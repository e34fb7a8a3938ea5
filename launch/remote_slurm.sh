#!/usr/bin/env bash
# What slurm.sh submits. Slurm runs a copy of it, so the first argument names this folder.
#
#   FOLDER job ENCODED_FLAGS MAX_RESTARTS GRACE  The batch script.
#   FOLDER task ENCODED_FLAGS FAILURES           One process.

source "$1/common.sh"

# srun exits with the highest code, so the peers' 75 would hide a 1. Tasks note those in a file.
job() {
  local code=0 ending=''
  max_restarts=$2 restarts=${SLURM_RESTART_COUNT:-0}
  failures=$(mktemp "$PWD/.catto-failures.XXXXXX")
  trap 'rm -f "$failures"' EXIT
  trap 'ending=yes' TERM # Slurm is cancelling the job, or requeues it by itself.
  # In Slurm 22.05 and 23.02, srun does not inherit the job's --cpus-per-task.
  srun --kill-on-bad-exit=0 "--wait=$3" ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash "$launch/remote_slurm.sh" "$launch" task "$1" "$failures" || code=$?
  [[ ! -s $failures ]] || read -r code <"$failures"
  [[ ! $ending ]] || exit "$code"
  exit_or_restart "$code"
  scontrol requeue "$SLURM_JOB_ID"
  exit "$code"
}

task() {
  local code pid
  bash "$launch/remote_train.sh" "$1" &
  pid=$!
  trap 'kill -TERM "$pid" 2>/dev/null || true' TERM
  # A signal ends `wait` early. Only the `wait` after the process has gone gives its code.
  while kill -0 "$pid" 2>/dev/null; do wait "$pid" || true; done
  code=0
  wait "$pid" || code=$?
  ((code == 0)) || restartable "$code" || echo "$code" >>"$2"
  exit "$code"
}

case $2 in
  job) job "${@:3}" ;;
  task) task "${@:3}" ;;
esac
