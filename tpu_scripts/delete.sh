#!/usr/bin/env bash
# Usage: delete.sh [--dry-run]
# Deletes the slice, its disks and whatever else create.sh made.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
(($# == 0)) || usage

[[ $DRY_RUN == 1 || $(slice_state) != absent ]] || say "there is no $SLICE in $ZONE; removing any parts left of it"
delete_slice || die 1 "could not delete all of $SLICE; it may still be billed"
