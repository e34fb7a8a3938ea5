#!/usr/bin/env bash
# Repeats the study of docs/study.md in runs/study. The same command resumes it.
#   study/run.sh FOLDER [screen | sst5 | snli | ultrafeedback]...
set -euo pipefail
data=$(realpath "${1:?give the folder of public data sets}")
shift
cd "$(dirname "$0")/.."
python study/prepare.py "$data" runs/study/data

final() {
  local rows=runs/study/data/$1
  catto sweep "--flagfile=configs/study/$1.cfg" --flagfile=configs/study/final.cfg \
    "--eval_data=$rows/test.jsonl,$rows/shifted.jsonl" "${@:2}"
}

[ $# -gt 0 ] || set -- screen sst5 snli ultrafeedback
for stage in "$@"; do
  case $stage in
    screen | ultrafeedback) catto sweep "--flagfile=configs/study/$stage.cfg" ;;
    sst5) final sst5 --flagfile=configs/study/further.cfg ;;
    snli) final snli ;;
    *) echo "$stage is none of screen, sst5, snli and ultrafeedback." >&2 && exit 1 ;;
  esac
done
