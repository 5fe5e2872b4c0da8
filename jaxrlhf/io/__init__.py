"""Files: Hugging Face models, prompts, checkpoints and logs."""
