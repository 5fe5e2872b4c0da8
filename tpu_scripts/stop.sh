#!/usr/bin/env bash
# Usage: stop.sh [--dry-run]
# Asks the run to save and stop, and waits until it has. The slice stays.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
(($# == 0)) || usage

workers_do true stop
