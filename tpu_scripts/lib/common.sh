# shellcheck shell=bash
# What every script starts with: its arguments, the settings, and the ways to reach the slice.

set +x # A trace would print the tokens.
set -euo pipefail

SCRIPTS=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# gcloud's own errors are 1, 2 and 255, and may pass. These are answers, which no retry changes.
# shellcheck disable=SC2034 # Not every script uses every one.
readonly FAILED=3 BUSY=4 MISSING=5 INTERRUPTED=75

say() { printf '%s\n' "$*" >&2; }
die() { say "error: $2"; exit "$1"; }
usage() { sed -n '2,/^$/s/^# \{0,1\}//p' "$0" >&2; exit "${1:-2}"; }
dry() { [[ $DRY_RUN == 1 ]]; }
quote() { local line; printf -v line '%q ' "$@"; printf '%s\n' "${line% }"; }

for argument; do
  shift
  case $argument in
    --dry-run) export DRY_RUN=1 ;;
    -h | --help) usage 0 ;;
    -*) usage ;;
    *) set -- "$@" "$argument" ;;
  esac
done

# setting NAME PATTERN EXPECTED [DEFAULT]
setting() {
  printf -v "$1" %s "${!1:-${4-}}"
  [[ ${!1} =~ ^($2)$ ]] || die 2 "$1 must be $3, not '${!1}'"
}
setting PROJECT '[a-z][-a-z0-9.:]+' 'a Google Cloud project ID'
setting ZONE '[a-z]+-[a-z]+[0-9]+-[a-z0-9]+' 'a zone such as us-east5-b'
setting TPU 'v[56]e-(1|4|8|16|32|64|128|256)' 'v5e-N or v6e-N, with N one of 1, 4, 8, 16, 32, 64, 128, 256'
setting NAME '[a-z][-a-z0-9]{0,23}' 'a lower-case letter, then up to 23 more, digits or hyphens' jaxrlhf
setting DISK_GB '[1-9][0-9]{2,}' 'a whole number from 100 up' 100
setting SPOT '0|1' '0 or 1' 0
setting KEEP '0|1' '0 or 1' 0
setting DRY_RUN '0|1' '0 or 1' 0
setting ATTEMPTS '[1-9][0-9]*' 'a positive whole number' 20
setting WAIT_SECONDS '[1-9][0-9]*' 'a positive whole number' 3600
setting POLL_SECONDS '[0-9]+(\.[0-9]+)?' 'a number' 30
read -ra create_flags <<<"${CREATE_FLAGS-}"
read -ra ssh_flags <<<"${SSH_FLAGS-}"
create_flags=(--scopes=https://www.googleapis.com/auth/cloud-platform ${create_flags[@]+"${create_flags[@]}"})
# Without these, ssh waits for hours on a VM that was preempted.
ssh_flags+=(--ssh-flag=-oConnectTimeout=20 --ssh-flag=-oServerAliveInterval=15)

SLICE=$NAME-$TPU # With the type in the name, a slice of another size is never taken for a broken one.
CHIPS=${TPU#*-}
HOSTS=$((CHIPS > 8 ? CHIPS / 4 : 1))

cloud() {
  set -- gcloud compute "$@" "--project=$PROJECT" --quiet
  if dry; then quote "$@" >&2; else "$@"; fi
}

tries=6
retry() {
  local try status
  for ((try = 1; try <= tries; try++)); do
    "$@" && return || status=$?
    case $status in "$FAILED" | "$BUSY" | "$MISSING") break ;; esac
    ((try == tries)) || sleep "$POLL_SECONDS"
  done
  return "$status"
}

# `cloud`, but MISSING if Google names our resource as not found. An error of any other kind proves nothing.
cloud_or_missing() {
  local errors status=0
  { errors=$(cloud "$@" 2>&1 >&3) || status=$?; } 3>&1
  [[ $status != 0 && $errors == *"/$SLICE"* && $errors =~ NOT_FOUND|was\ not\ found ]] && return "$MISSING"
  [[ -z $errors ]] || say "$errors"
  return "$status"
}

remove() { retry cloud_or_missing "$@" || (($? == MISSING)); }

# Each backend defines create_slice, delete_slice, read_state, list_workers, ssh_to and DATA_DISK.
if [[ $TPU == v5e-* ]]; then
  # shellcheck source=SCRIPTDIR/lib/tpu_api.sh
  source "$SCRIPTS/lib/tpu_api.sh"
else
  # shellcheck source=SCRIPTDIR/lib/compute_engine.sh
  source "$SCRIPTS/lib/compute_engine.sh"
fi

# Prints absent, starting, up, down, or unknown if Google does not answer.
slice_state() {
  if dry; then echo absent; return; fi
  retry read_state || if (($? == MISSING)); then echo absent; else echo unknown; fi
}

# send FEED WORKER COMMAND. FEED is a function that prints the input, so that a retry gets all of it again.
send() {
  ssh_to "$2" "${ssh_flags[@]}" "--command=$3" < <("$1" 2>/dev/null)
}

# on_workers FEED COMMAND, on all at once. Marks each line with its worker, and returns the most telling status.
on_workers() {
  local workers worker index=0 pids=() pid status worst=0
  workers=$(retry list_workers) && [[ $workers ]] || { say "error: found no workers of $SLICE in $ZONE"; return 1; }
  for worker in $workers; do
    (
      trap - INT # Background jobs would outlive Ctrl-C.
      retry send "$1" "$worker" "$2" | while IFS= read -r line || [[ $line ]]; do echo "[$index] $line"; done
    ) &
    pids+=($!)
    index=$((index + 1))
    if dry; then wait $!; fi
  done
  for pid in "${pids[@]}"; do
    wait "$pid" && continue || status=$?
    [[ $status == "$FAILED" || $status == "$BUSY" ]] || status=1
    worst=$((status > worst ? status : worst))
  done
  return "$worst"
}

# workers_do FEED ACTION [ARGUMENT ...], for an action of worker.sh.
workers_do() { on_workers "$1" "$(quote bash jaxrlhf-worker/worker.sh "${@:2}")"; }

# pack FOLDER PATH ... makes the archive that the feed `packed` prints. gzip's checksum exposes a cut-off transfer.
pack() {
  archive=$(mktemp)
  trap 'rm -f "$archive"' EXIT
  dry || tar -czhf "$archive" --exclude=.git --exclude=.venv --exclude=__pycache__ -C "$@" ||
    die "$FAILED" "cannot pack $1"
}
packed() { cat "$archive"; }

need_config() {
  (($#)) || usage
  [[ -f $1 ]] || die 2 "no such config: $1"
}
