"""The tokens that a reward model reads."""

from typing import NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.text import Messages, Prompt


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    """For a text pair, which text each token belongs to."""


def input_kind(model: Pretrained, asked: str | None) -> str:
    if asked == "template" and not model.tokenizer.chat_template:
        raise InputError(f"the reward model {model.source.name} has no chat template")
    return asked or ("template" if model.tokenizer.chat_template else "concatenation")


def conversation(prompt: Prompt, completion: str) -> Messages:
    *earlier, last = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if last["role"] == "assistant":  # The policy continued this message.
        return [*earlier, last | {"content": last["content"] + completion}]
    return [*earlier, last, {"role": "assistant", "content": completion}]


def encode_input(model: Pretrained, kind: str, prompt: Prompt, completion: str, ended: bool) -> Encoded:
    """Only a response that has `ended` gets its turn closed or, for a decoder with no template, an EOS."""
    codec, types = model.codec, None
    if kind == "template":
        ids = codec.encode(
            [codec.render(conversation(prompt, completion), continue_final_message=not ended)], templated=True
        )[0]
        return Encoded(ids, [0] * len(ids))
    if kind == "pair":
        pair = model.tokenizer([_plain(prompt)], [completion], truncation=False, verbose=False)
        ids, types = pair["input_ids"][0], pair.get("token_type_ids", [None])[0]
    else:
        whole = prompt + completion if isinstance(prompt, str) else _plain(conversation(prompt, completion))
        ids = codec.encode([completion if kind == "completion" else whole], templated=False)[0]
    eos = model.tokenizer.eos_token_id
    if (ended or not ids) and model.architecture.causal and eos is not None and ids[-1:] != [eos]:
        ids, types = [*ids, eos], None
    return Encoded(ids, types or [0] * len(ids))


def truncate(model: Pretrained, encoded: Encoded, side: str) -> Encoded:
    """Cuts to the context. A marker at the end that is cut, such as [CLS] or EOS, stays."""
    context, special = model.architecture.context, model.tokenizer.all_special_ids
    if len(encoded.ids) <= context:
        return encoded
    head = int(encoded.ids[0] in special) if side == "start" else context - (encoded.ids[-1] in special)
    return Encoded(*(x[:head] + x[len(x) - context + head :] for x in encoded))


def _plain(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
