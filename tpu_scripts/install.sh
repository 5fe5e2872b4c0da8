#!/usr/bin/env bash
# Usage: install.sh [--dry-run]
# Installs this checkout, uncommitted changes included, on every worker.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
(($# == 0)) || usage

pack "$SCRIPTS/.." .python-version pyproject.toml constraints.txt README.md LICENSE jaxrlhf
workers_do packed install
