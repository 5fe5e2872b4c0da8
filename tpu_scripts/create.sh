#!/usr/bin/env bash
# Usage: create.sh [--dry-run]
# Creates the slice, unless it exists, and waits until every worker answers.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
(($# == 0)) || usage

state=$(slice_state)
if [[ $state == absent ]]; then
  delete_slice # A template or a disk left by an earlier try would bring its old settings along.
  create_slice || die "$FAILED" "could not create $SLICE; delete.sh removes the parts that were made"
  state=starting
fi

until dry || [[ $state == up ]]; do
  [[ $state != unknown ]] || die 1 "cannot read the state of $SLICE"
  if [[ $state != starting ]] || ((SECONDS > WAIT_SECONDS)); then
    die "$INTERRUPTED" "$SLICE is $state after $SECONDS seconds; delete.sh removes it"
  fi
  say "waiting for $SLICE"
  sleep "$POLL_SECONDS"
  state=$(slice_state)
done

# One connection alone first: it may generate the ssh key, and parallel ones would each write their own.
workers=$(retry list_workers) || die 1 "cannot list the workers of $SLICE"
retry send true "${workers%%$'\n'*}" true || die 1 "cannot connect to $SLICE"
pack "$SCRIPTS/lib" worker.sh
on_workers packed 'mkdir -p jaxrlhf-worker && tar -xzf - -C jaxrlhf-worker'
[[ -z $DATA_DISK ]] || workers_do true mount "$DATA_DISK"
dry || say "$SLICE is up"
