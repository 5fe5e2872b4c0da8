#!/usr/bin/env bash
# All of RLHF on distilgpt2. Run it from the repository's root, with jaxrlhf on the PATH.
set -euo pipefail
judge=distilbert/distilbert-base-uncased-finetuned-sst-2-english

python examples/reviews/make_data.py
jaxrlhf sft examples/reviews/sft.yaml
jaxrlhf reward examples/reviews/reward.yaml
jaxrlhf train examples/reviews/train.yaml
# Nothing above was trained against this judge.
jaxrlhf eval examples/reviews/train.yaml "rewards=[{model: $judge, label: POSITIVE, output: probability, name: judge}]"
