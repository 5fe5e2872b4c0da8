"""A reward model that jaxrlhf cannot load itself, run by PyTorch on the host. It needs `pip install torch`.

rewards:
  - {function: torch_reward.py:classify, arguments: {model: some/classifier, label: POSITIVE}, rows_per_call: 32}
"""

import functools

import torch
import transformers


@functools.cache
def load(model):
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(model, use_safetensors=True)
    return transformers.AutoTokenizer.from_pretrained(model), classifier.eval()


def classify(prompts, completions, model, label):
    """The label's logit for each text prompt followed by its completion."""
    tokenizer, classifier = load(model)
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    with torch.inference_mode():
        logits = classifier(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    return logits[:, classifier.config.label2id[label]].tolist()
