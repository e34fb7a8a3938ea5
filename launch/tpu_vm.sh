#!/usr/bin/env bash
#
# Trains on one slice of Cloud TPU VMs, and queues for it again after a pre-emption.
#
#   --name=NAME             Of the queued resource and its node. Required.
#   --zone=ZONE             Required.
#   --tpu_type=TYPE         Such as v5p-32. Required.
#   --runtime_version=NAME  The VM image for that type, such as v2-alpha-tpuv5. Required.
#   --project=ID            By default gcloud's own.
#   --spot                  Ask for Spot VMs.
#   --copy=PATH             Also copy this file or folder to every host. Repeatable.
#   --extra=FLAG            For `gcloud compute tpus queued-resources create`. Repeatable.
#   --poll_seconds=30       Time between looks at the queue.

source "$(dirname "$0")/common.sh"
name='' zone='' tpu_type='' runtime_version='' project='' spot='' poll_seconds=30
parse_options "name zone tpu_type runtime_version project spot copy extra poll_seconds" "$@"
need name zone tpu_type runtime_version
need_count 0 poll_seconds
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || die "--name takes a small letter, then small letters, digits and -."
need_command gcloud
encoded=$(encode_flags)
place=("--zone=$zone" ${project:+"--project=$project"})
remote="bash catto/launch/remote_tpu.sh"

tpus() { run gcloud compute tpus "$@" "${place[@]}" --quiet; }

# The token travels in ssh's environment, because gcloud writes its arguments to a log.
# Ubuntu's sshd accepts only LANG and LC_* from a client.
ssh_all() {
  LC_HF_TOKEN=${HF_TOKEN-} tpus tpu-vm ssh "$name" --worker=all "--command=$1" \
    --ssh-flag=-oServerAliveInterval=30 ${HF_TOKEN:+--ssh-flag=-oSendEnv=LC_HF_TOKEN}
}

create() {
  tpus queued-resources create "$name" "--node-id=$name" "--accelerator-type=$tpu_type" \
    "--runtime-version=$runtime_version" ${spot:+--spot} "${extra[@]}"
}

install() {
  tpus tpu-vm scp "$archive" "$name:catto.tgz" --worker=all &&
    ssh_all "mkdir -p catto && tar -xzf catto.tgz -C catto launch && $remote install $grace_seconds"
}

follow() { ssh_all "$remote follow $attempt $encoded ${HF_TOKEN:+with_token}"; }

# gcloud exits with the first failure among the hosts, or with 1 or 255 for one of its own.
read_codes() { codes=$(ssh_all "$remote code $attempt" | sed -n 's/^catto-exit //p') && [[ $codes ]]; }

# Bash holds a trap back until a command in the foreground ends.
interruptibly() {
  "$@" &
  wait "$!"
}

pause() {
  local second
  for ((second = 0; second < poll_seconds; second++)); do sleep 1; done
}

# Sets `state`, to nothing if there is no such resource. `describe` would fail alike for that
# and for a lost connection.
read_state() {
  for _ in 1 2 3 4 5; do
    state=$(tpus queued-resources list '--format=value(name.basename(),state.state)' |
      awk -v name="$name" '$1 == name { print $2 }') && return
    pause
  done
  die "gcloud cannot list the queued resources of $zone."
}

acquire() {
  local created='' shown=''
  while read_state; do
    [[ $state == "$shown" ]] || say "$name is ${state:-gone}."
    shown=$state
    case $state in
      ACTIVE) return ;;
      '') create; created=yes ;;
      SUSPENDED | FAILED)
        [[ ! $created ]] || exit_or_restart 75
        created=''
        tpus queued-resources delete "$name" # Without --force, which a live slice would need.
        ;;
    esac
    pause
  done
}

# Tries a step until it works, and fails if the slice has been taken away.
while_active() {
  for _ in 1 2 3 4 5; do
    "$@" && return
    pause
    read_state
    [[ $state == ACTIVE ]] || return 1
  done
  die "$name is active, but this failed five times: $*. A run that has started goes on."
}

stop() {
  trap '' TERM INT
  if [[ $attempt ]]; then
    say "Waiting for the hosts to save."
    ssh_all "$remote stop $grace_seconds $attempt" || die "Not every host could be stopped."
    wait
  fi
  exit 143
}

if [[ $dry_run ]]; then
  archive=catto.tgz attempt=ATTEMPT
  pack "$archive" && create && install && follow
  exit
fi

scratch=$(mktemp -d)
archive=$scratch/catto.tgz attempt=''
trap 'rm -rf "$scratch"; say "A slice is billed until you delete it:" \
  "gcloud compute tpus queued-resources delete $name ${place[*]} --force"' EXIT
trap stop TERM INT
pack "$archive"
while true; do
  acquire
  while_active install || continue
  attempt=$(date +%Y%m%d-%H%M%S)-$RANDOM
  while_active interruptibly follow && while_active read_codes || codes=75
  attempt=''
  # shellcheck disable=SC2086 # One word a host.
  exit_or_restart "$(verdict $codes)"
  pause
done
