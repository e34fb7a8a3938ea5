#!/usr/bin/env bash
# What tpu_vm.sh runs on each host. gcloud repeats a command when ssh drops, so catto runs
# detached from ssh and each of these may be repeated.
#
#   install GRACE                              Stop an earlier run, unpack and install.
#   follow ATTEMPT ENCODED_FLAGS [with_token]  Start this attempt once. Show its log until it ends.
#   code ATTEMPT                               Print its exit code.
#   stop GRACE [ATTEMPT]                       SIGTERM, then wait for the save.

source "$(dirname "$0")/common.sh"
cd "$launch/.."
state=$HOME/.catto
mkdir -p "$state/attempts"

# A run holds the lock for as long as it lives, so an id left by a reboot is never signalled.
idle() { flock --shared --wait "$1" "$state/lock" true; }

stop() {
  [[ ! $2 ]] || mkdir -p "$state/attempts/$2" # In case its start is still on the way.
  until [[ -s $state/pid ]] || idle 0.1; do :; done
  idle 0 && return
  kill -TERM "$(cat "$state/pid")" || true
  idle "$1" || kill -KILL "$(cat "$state/pid")" || true
  idle 60
}

# The Ubuntu 22.04 images have Python 3.10, so uv fetches a newer one.
install() {
  local uv=$state/uv/bin/uv
  stop "$1" ''
  rm -rf catto_jax
  tar -xzf ../catto.tgz
  [[ -x $uv ]] || python3 -m pip install --quiet --upgrade --target "$state/uv" uv
  "$uv" venv --quiet --allow-existing --python 3.12 "$state/venv"
  "$uv" pip install --quiet --python "$state/venv" -c constraints.txt -e '.[gcs]' 'jax[tpu]'
}

follow() {
  local folder=$state/attempts/$1 lines=10
  if mkdir "$folder" 2>/dev/null; then
    [[ ! $3 || $LC_HF_TOKEN ]] || say "sshd did not let HF_TOKEN through, so gated models will fail."
    [[ ! $LC_HF_TOKEN ]] || export HF_TOKEN=$LC_HF_TOKEN
    unset LC_HF_TOKEN
    rm -f "$state/pid"
    {
      flock 9
      setsid bash "$launch/remote_tpu.sh" supervise "$folder" "$2" &
    } 9>"$state/lock" </dev/null >"$folder/log" 2>&1
    lines=+1
  fi
  touch "$folder/log"
  flock --shared "$state/lock" true >/dev/null 2>&1 &
  tail -f -s 0.1 -n "$lines" --pid="$!" "$folder/log"
}

supervise() {
  local code=0
  trap '' TERM # A shutdown signals every process. This one must outlast the save.
  (
    trap - TERM
    PATH=$state/venv/bin:$PATH exec bash "$launch/remote_train.sh" "$2"
  ) &
  echo "$!" >"$state/pid"
  wait "$!" || code=$?
  echo "$code" >"$1/code"
}

# A run that left no code went down with its host.
code() { echo "catto-exit $(cat "$state/attempts/$1/code" 2>/dev/null || echo 137)"; }

case $1 in
  install) install "$2" ;;
  follow) follow "$2" "$3" "$4" ;;
  supervise) supervise "$2" "$3" ;;
  code) code "$2" ;;
  stop) stop "$2" "$3" ;;
  *) die "tpu_vm.sh runs this script. Use that." ;;
esac
