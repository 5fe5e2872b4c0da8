"""The reward function of lora_chat.yaml."""


def opens_with_a_picture(completions):
    """1 for a reply that begins by asking the reader to imagine or think of something."""
    openings = ("imagine", "picture", "think of")
    return [float(completion[0]["content"].strip().lower().startswith(openings)) for completion in completions]
