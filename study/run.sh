#!/usr/bin/env bash
# Runs the stages of docs/study.md that study/results lacks. The same command resumes.
#   study/run.sh FOLDER [TASK [STAGE]...]
set -euo pipefail
data=$(realpath "${1:?give the folder of public data sets}")
task=${2:-arc}
stages=("${@:3}")
[ ${#stages[@]} -gt 0 ] || stages=(depth lambda screen final_dpo final)
cd "$(dirname "$0")/.."
python study/prepare.py "$data" runs/study/data

for stage in "${stages[@]}"; do
  sets=()
  [[ $stage != final* ]] || sets=("--flagfile=configs/study/${task}_test.cfg")
  catto sweep --flagfile=configs/study/common.cfg "--flagfile=configs/study/$task.cfg" \
    "--flagfile=configs/study/$stage.cfg" "${sets[@]}" "--output_dir=study/results/$task/$stage"
done
