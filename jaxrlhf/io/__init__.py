"""Files: Hugging Face models, prompts, checkpoints and logs."""

import os

# Importing transformers would otherwise say that, without PyTorch, no models are available.
os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
