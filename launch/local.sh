#!/usr/bin/env bash
#
# Trains in several processes on this machine, joined over loopback.
#
#   --num_processes=2       Processes to start.
#   --device=cpu            cpu, or gpu to give process I the Ith visible GPU.
#   --port=PORT             The coordinator's port. By default a random one.

source "$(dirname "$0")/common.sh"
num_processes=2 device=cpu port=''
parse_options "num_processes device port" "$@"
need_count 1 num_processes ${port:+port}
[[ $device == cpu || $device == gpu ]] || die "--device must be cpu or gpu."
need_command catto

# On Linux, the processes get SIGTERM even if this script gets SIGKILL.
tether=(setpriv --pdeathsig TERM)
"${tether[@]}" true 2>/dev/null || tether=()

start() {
  local id setting command address=127.0.0.1:${port:-$((20000 + RANDOM % 10000))}
  pids=()
  for ((id = 0; id < num_processes; id++)); do
    if [[ $device == gpu ]]; then setting=JAX_LOCAL_DEVICE_IDS=$id; else setting=JAX_PLATFORMS=cpu; fi
    command=(env "$setting" catto train "${flags[@]}" "--coordinator_address=$address"
      "--num_processes=$num_processes" "--process_id=$id")
    if [[ $dry_run ]]; then
      run "${command[@]}"
    else
      "${tether[@]}" "${command[@]}" &
      pids+=("$!")
    fi
  done
}

# Gathers `codes`. After a signal or a failure the rest get SIGTERM, and later SIGKILL.
# A failure leaves them a moment first, to print why and end by themselves.
supervise() {
  local id code patience='' deadline=''
  codes=()
  while ((${#pids[@]})); do
    sleep 0.1 || true
    for id in "${!pids[@]}"; do
      kill -0 "${pids[id]}" 2>/dev/null && continue
      code=0
      wait "${pids[id]}" || code=$?
      codes+=("$code")
      unset 'pids[id]'
      ((code == 0)) || patience=${patience:-$((SECONDS + 1))}
    done
    if [[ ! $deadline && ($stopping || ($patience && $SECONDS -gt $patience)) ]]; then
      deadline=$((SECONDS + grace_seconds))
      kill -TERM "${pids[@]}" 2>/dev/null || true
    elif [[ $deadline ]] && ((SECONDS > deadline)); then
      kill -KILL "${pids[@]}" 2>/dev/null || true
    fi
  done
}

stopping='' code=143
trap 'stopping=yes' TERM INT HUP
until [[ $stopping ]]; do
  start
  supervise
  code=$(verdict "${codes[@]}")
  [[ $stopping ]] || exit_or_restart "$code"
done
exit "$code"
