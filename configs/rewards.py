"""The reward function of lora_chat.yaml."""

import re


def plain_words(completions):
    """The share of a reply's words that have at most five letters. A word that is repeated counts once."""
    replies = [re.findall(r"[a-z]+", completion[0]["content"].lower()) for completion in completions]
    return [len({word for word in words if len(word) <= 5}) / max(len(words), 8) for words in replies]
