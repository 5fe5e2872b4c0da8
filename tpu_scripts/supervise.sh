#!/usr/bin/env bash
# Usage: supervise.sh [--dry-run] CONFIG.yaml [dotted.key=value ...]
# Creates, installs, launches, does it all again after a preemption, and deletes the slice at the end.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
need_config "$@"

output=$(sed -n 's/^output_dir: *//p' "$1")
for override in "${@:2}"; do [[ $override != output_dir=* ]] || output=${override#*=}; done
[[ ${output#[\"\']} == gs://* ]] || die 2 "the disks get deleted, so pass output_dir=gs://BUCKET/RUN"

finish() {
  if [[ $KEEP == 1 ]]; then say "$SLICE is kept, and billed until delete.sh"; else "$SCRIPTS/delete.sh"; fi
  exit "$1"
}

# With no answer the run may well be healthy, so nothing is deleted.
give_up() { die 1 "no answer from $SLICE; it is left as it is, and billed. The same command takes over again"; }

gone() { [[ $1 != up && $1 != unknown ]]; }

# Returns if the run is under way, or INTERRUPTED if that takes a new slice.
start() {
  local status=0
  "$SCRIPTS/create.sh" || status=$?
  # Settings that are refused the first time are probably wrong. Later, it is capacity that is lacking.
  if ((status == FAILED && attempt == 1)); then finish 1; fi
  if ((status == FAILED || status == INTERRUPTED)); then return "$INTERRUPTED"; fi
  if ((status == 0)); then "$SCRIPTS/install.sh" && "$SCRIPTS/launch.sh" "$@" || status=$?; fi
  if ((status == BUSY)); then say "watching the run that is already in progress"; fi
  if ((status == 0 || status == BUSY)); then return 0; fi
  if gone "$(slice_state)"; then return "$INTERRUPTED"; fi
  if ((status == FAILED)); then finish 1; else give_up; fi
}

# Returns the run's exit status, or INTERRUPTED if the slice was taken away.
watch() {
  local states slice failure heard=$SECONDS grace=4
  while sleep "$POLL_SECONDS"; do
    slice=$(slice_state)
    if gone "$slice"; then return "$INTERRUPTED"; fi
    # One try, after asking Google: each connection to a preempted VM takes minutes to fail.
    states=$(tries=1 workers_do true status 2>/dev/null | sed -n 's/^\[[0-9]*\] state //p') || true
    if (($(grep -cx 0 <<<"$states") == HOSTS)); then return 0; fi
    if [[ $slice == unknown ]] || (($(grep -c . <<<"$states") < HOSTS)); then
      ((SECONDS - heard <= WAIT_SECONDS)) || give_up
      say "no answer from $SLICE; trying again"
      continue
    fi
    heard=$SECONDS
    grep -qvxE 'running|0' <<<"$states" || continue
    # When one host is preempted the others crash, perhaps before Google reports it. And some may still be saving.
    ((grace-- == 0)) || continue
    if grep -qx lost <<<"$states"; then return "$INTERRUPTED"; fi
    failure=$(grep -m1 -vxE "running|0|$INTERRUPTED" <<<"$states") || return "$INTERRUPTED"
    return "$failure"
  done
}

for ((attempt = 1; attempt <= ATTEMPTS; attempt++)); do
  say "attempt $attempt of $ATTEMPTS"
  if ((attempt > 1)); then
    "$SCRIPTS/delete.sh"
    for ((poll = 1; poll < attempt; poll++)); do sleep "$POLL_SECONDS"; done # Capacity takes a while to return.
  fi
  start "$@" || continue
  if dry; then workers_do true status; finish 0; fi
  say "training; logs.sh follows the logs"
  watch && status=0 || status=$?
  if ((status != INTERRUPTED)); then
    workers_do true tail || true # The logs go with the disks.
    say "the run ended with status $status"
    finish "$status"
  fi
  say "the run was interrupted"
done
say "no attempts are left; the same command resumes"
finish "$INTERRUPTED"
