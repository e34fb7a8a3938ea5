#!/usr/bin/env bash
# Runs the stages of docs/study_pairs.md that study/results/pairs lacks. The same command resumes.
#   study/pairs/run.sh FOLDER [STAGE]...
set -euo pipefail
data=$(realpath "${1:?give the folder of public data sets}")
stages=("${@:2}")
cd "$(dirname "$0")/../.."
[ ${#stages[@]} -gt 0 ] ||
  stages=(screen screen_matched final final_matched strong_weak ultrafeedback share_30 share_60
    lengths large traces)
python study/prepare.py "$data" runs/study/data
python study/pairs/prepare.py "$data" runs/study/data

for stage in "${stages[@]}"; do
  # STAGE_matched adds the temperature to runs of STAGE. Where those are at hand, none trains again.
  folder=study/results/pairs/$stage
  if [[ $stage == *_matched && ! -e $folder && -e ${folder%_matched} ]]; then
    cp -r "${folder%_matched}" "$folder.partial"
    rm -r "$folder.partial/outcomes"
    mv "$folder.partial" "$folder"
  fi
  catto sweep --flagfile=configs/study/pairs/common.cfg \
    "--flagfile=configs/study/pairs/$stage.cfg" "--output_dir=$folder"
done
