#!/usr/bin/env bash
#
# Submits a run to a GKE cluster with XPK. The cluster restarts it after a pre-emption.
#
#   --name=NAME             Of the workload. Required.
#   --cluster=NAME          Required.
#   --tpu_type=TYPE         Of one slice, such as v5p-32. Required.
#   --image=IMAGE           Built from launch/Dockerfile, and pushed. Required.
#   --num_slices=1          Slices to train on.
#   --zone=ZONE             By default gcloud's own.
#   --project=ID            By default gcloud's own.
#   --copy=PATH             Also put this file or folder in the image. Repeatable.
#   --extra=FLAG            For `xpk workload create`. Repeatable.

source "$(dirname "$0")/common.sh"
name='' cluster='' tpu_type='' image='' num_slices=1 zone='' project=''
parse_options "name cluster tpu_type image num_slices zone project copy extra" "$@"
need name cluster tpu_type image
need_count 1 num_slices
need_command xpk
[[ ! $HF_TOKEN ]] ||
  say "HF_TOKEN is not sent, because XPK would write it into the manifest. See docs/pods.md."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
pack "$scratch/catto.tgz"
run mkdir "$scratch/app"
run tar -xzf "$scratch/catto.tgz" -C "$scratch/app"

# XPK sends SIGTERM only to the subshell that runs the command, hence `exec`.
# It restarts after exit codes 42 and 127 to 255 of its own accord, and never after 1.
run xpk workload create "--workload=$name" "--cluster=$cluster" "--tpu-type=$tpu_type" \
  "--num-slices=$num_slices" ${zone:+"--zone=$zone"} ${project:+"--project=$project"} \
  "--base-docker-image=$image" "--script-dir=$scratch/app" \
  "--max-restarts=$max_restarts" --restart-on-exit-codes=75 \
  "--termination-grace-period-seconds=$grace_seconds" "${extra[@]}" \
  "--command=exec bash launch/remote_train.sh $(encode_flags)"
