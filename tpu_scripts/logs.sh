#!/usr/bin/env bash
# Usage: logs.sh [--dry-run]
# Follows the log of every worker until the run ends. Ctrl-C leaves the run alone.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
(($# == 0)) || usage

workers_do true follow
