#!/usr/bin/env bash
# Usage: launch.sh [--dry-run] CONFIG.yaml [dotted.key=value ...]
# Copies the folder of the config to every worker and starts `jaxrlhf train` there, detached.

# shellcheck source=SCRIPTDIR/lib/common.sh
source "$(dirname "$0")/lib/common.sh"
need_config "$@"

# printf is built into the shell, so the tokens are in no process's arguments.
tokens_and_folder() { printf '%s\0' "${HF_TOKEN-}" "${WANDB_API_KEY-}" && packed; }

pack "$(dirname "$1")" .
workers_do tokens_and_folder start "$(date -u +%FT%TZ)-$$" "$(basename "$1")" "${@:2}"
