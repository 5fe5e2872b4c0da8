#!/usr/bin/env bash
# jaxrlhf alone, on settings and sizes other than those of the four workloads. Run it from the repository's root.
set -euo pipefail

measure() {
  echo "$*"
  python -m benchmarks.compare --no-peer --no-extra-rows --steps 3 "$@" 2>&1 | tail -n 2
}

shared=(--set critic.kind=shared)
measure dense "${shared[@]}"
measure dense "${shared[@]}" --repeat-prompts 10
measure dense "${shared[@]}" --set batch.epochs=4 --set batch.minibatches=4
measure dense "${shared[@]}" --set sampling.top_p=0.9
measure dense "${shared[@]}" --set 'lora={}'
measure dense "${shared[@]}" --shape distilgpt2-150k
measure groups --shape gpt2 --prompt-tokens 992
measure dense "${shared[@]}" --new-tokens 256 --set sampling.min_new_tokens=0 --set 'stop_ids=[198]'
