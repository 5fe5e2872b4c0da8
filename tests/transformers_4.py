"""A process with transformers 4, which writes checkpoints and reads exports for test_transformers_4.py.

Each line of its input is a function's name and arguments in JSON, and it answers each with a line of JSON.
"""

import json
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers


def version():
    return transformers.__version__


def write(folder, kind, fields, tokenizer_file, tokenizer_options):
    """A small random model in bfloat16, and its tokenizer."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = _model_class("id2label" in fields).from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.normal_(weight.mean().item(), 0.2)
    model.bfloat16().save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_file=tokenizer_file, **tokenizer_options).save_pretrained(folder)


def read(folder, texts, output, classifier=False):
    """Returns the ids of `texts`, and of the first as a chat. Their logits, from one padded batch, go to `output`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    if Path(folder, "adapter_config.json").exists():
        model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, **options)
    else:
        model, report = _model_class(classifier).from_pretrained(folder, output_loading_info=True, **options)
        assert not any(report.values()), (folder, report)
    batch = tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        np.save(output, model.eval()(**batch).logits.numpy())
    chat = tokenizer.apply_chat_template([{"role": "user", "content": texts[0]}]) if tokenizer.chat_template else None
    return {"texts": tokenizer(texts).input_ids, "chat": chat}


def _model_class(classifier):
    return transformers.AutoModelForSequenceClassification if classifier else transformers.AutoModelForCausalLM


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(
            json.dumps({"version": version, "write": write, "read": read}[name](*arguments)), file=answers, flush=True
        )
