#!/usr/bin/env bash
# remote_train.sh ENCODED_FLAGS
# Becomes `catto train` on one host of a cluster, so that signals to this process reach it.
set -e

flags=()
while IFS= read -r -d '' flag; do flags+=("$flag"); done < <(base64 -d <<<"$1")
exec catto train "${flags[@]}" --detect_cluster
