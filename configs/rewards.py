"""The reward function of lora_chat.yaml."""


def brevity(completions, completion_ids):
    """1 for a reply that ends its sentence, less a little for each token."""
    ended = [completion[0]["content"].rstrip().endswith((".", "!")) for completion in completions]
    return [done - len(ids) / 24 for done, ids in zip(ended, completion_ids, strict=True)]
