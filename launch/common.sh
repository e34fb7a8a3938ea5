# shellcheck shell=bash
# What the launchers share. Source it.
set -eo pipefail

launch=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck disable=SC2034 # The launchers read these.
dry_run='' max_restarts=10 grace_seconds=300 flags=() extra=() copy=()

say() { printf '%s\n' "${0##*/}: $*" >&2; }

die() {
  say "$@"
  exit 1
}

# The comment that opens the launcher, then the options of them all.
usage() {
  echo "Usage: ${0##*/} [options] -- [catto train flags]"
  sed -n '1d; /^#/!q; s/^# \{0,1\}//p' "$0"
  echo "  --max_restarts=10       Restarts after a pre-emption or a lost process.
  --grace_seconds=300     Time for the save after SIGTERM.
  --dry_run               Print the commands and run none."
}

# parse_options "NAME ..." ARGUMENT...
# Sets $NAME from --NAME=value, and `flags` from all that follows `--`.
parse_options() {
  local known=" $1 max_restarts grace_seconds dry_run " option
  shift
  while (($#)) && [[ $1 != -- ]]; do
    option=${1%%=*}
    option=${option#--}
    if [[ $1 == --help || $1 == -h ]]; then
      usage
      exit 0
    elif [[ ! $1 =~ ^--[a-z_]+(=|$) || $known != *" $option "* ]]; then
      die "Unknown option ${1%%=*}. catto's flags go after --, and --help lists the options."
    fi
    case $1 in
      --dry_run | --spot) printf -v "$option" yes ;;
      --dry_run=* | --spot=*) die "--$option takes no value." ;;
      --extra=?*) extra+=("${1#*=}") ;;
      --copy=?*) copy+=("${1#*=}") ;;
      *=?*) printf -v "$option" %s "${1#*=}" ;;
      *) die "Write --$option=value." ;;
    esac
    shift
  done
  (($# > 1)) || die "Give the flags of catto train after --. --help shows how."
  flags=("${@:2}")
  need_count 0 max_restarts
  need_count 1 grace_seconds
  for option in "${copy[@]}"; do
    [[ -e $option && $option != /* && /$option/ != */../* ]] ||
      die "--copy=$option must exist, and be a relative path inside the current folder."
  done
}

need() {
  local option
  for option; do [[ ${!option} ]] || die "--$option is required."; done
}

# need_count LEAST NAME...
need_count() {
  local option
  for option in "${@:2}"; do
    [[ ${!option} =~ ^(0|[1-9][0-9]{0,8})$ && ${!option} -ge $1 ]] ||
      die "--$option must be a whole number, $1 or more."
  done
}

need_command() { [[ $dry_run ]] || command -v "$1" >/dev/null || die "$1 is not on PATH."; }

# Runs a command, or in a dry run prints it.
run() {
  if [[ $dry_run ]]; then
    printf '%q ' "$@"
    echo
  else
    "$@"
  fi
}

# The flags as one word that no shell, YAML file or template on the way can alter.
encode_flags() {
  [[ ! $dry_run ]] || { printf '# Each host runs: ' && run catto train "${flags[@]}" --detect_cluster; } >&2
  printf '%s\0' "${flags[@]}" | base64 | tr -d '\n'
}

# Writes what a host needs to an archive: the project without its runs or history, and --copy.
pack() {
  run tar -czf "$1" --exclude=__pycache__ -h -C "$launch/.." catto_jax configs launch \
    constraints.txt pyproject.toml README.md setup.cfg setup.py \
    ${copy[0]:+-C "$PWD"} "${copy[@]/#/./}"
}

# A lost peer is 75. Above 128 are SIGTERM's save (143), JAX's abort (134) and any kill.
restartable() { (($1 == 75 || $1 > 128)); }

# One exit code for those of all processes. A mistake in one outranks the others' loss of it.
verdict() {
  local code worst=0
  for code; do
    if restartable "$code"; then
      worst=$((code > worst ? code : worst))
    elif ((code)); then
      worst=$code
      break
    fi
  done
  echo "$worst"
}

# Returns if the run should start again after exit code $1, and otherwise exits with it.
exit_or_restart() {
  (($1)) || exit 0
  if ! restartable "$1"; then
    say "The run failed with exit code $1, which a restart would not mend."
  elif ((${restarts:=0} >= max_restarts)); then
    say "The run ended with exit code $1, and --max_restarts=$max_restarts is used up."
  else
    say "The run ended with exit code $1. Restart $((++restarts)) of $max_restarts."
    return
  fi
  exit "$1"
}
