"""The tokens that a reward model reads."""

from typing import NamedTuple

from jaxrlhf.errors import InputError
from jaxrlhf.io.pretrained import Pretrained
from jaxrlhf.io.text import Codec, Messages, Prompt, shared_length

_STAND_IN = "\ue000reply\ue000"
"""A reply that no template changes, to find where a template puts one."""


class Encoded(NamedTuple):
    ids: list[int]
    types: list[int]
    """For a text pair, which text each token belongs to."""
    start: int
    end: int
    """The completion's tokens are `ids[start:end]`."""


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
    """The completion is read as text, even where it spells a special token.

    Only a response that has `ended` gets its turn closed or, for a decoder with no template, an EOS.
    """
    if kind == "template":
        before, reply, after = _render_around(model.codec, prompt, completion)
        return _encode_around(model, before, reply, after if ended else "", templated=True)
    if kind == "pair":
        encoded = _encode_pair(model, _plain(prompt), completion)
    else:
        before = prompt if isinstance(prompt, str) else _plain(conversation(prompt, ""))
        encoded = _encode_around(model, "" if kind == "completion" else before, completion, "", templated=False)
    ids, eos = encoded.ids, model.tokenizer.eos_token_id
    if (ended or not ids) and model.architecture.causal and eos is not None and ids[-1:] != [eos]:
        return encoded._replace(ids=[*ids, eos], types=[*encoded.types, 0])
    return encoded


def _render_around(codec: Codec, prompt: Prompt, completion: str) -> tuple[str, str, str]:
    """The rendered conversation in three parts: up to the reply, the reply as the template shows it, and the rest."""
    before, found, after = codec.render(conversation(prompt, _STAND_IN)).rpartition(_STAND_IN)
    if not found:
        raise InputError("its chat template leaves the assistant's reply out")
    try:
        text = codec.render(conversation(prompt, completion))
    except InputError:  # Some templates refuse a reply that holds their own markup.
        return before, completion, after
    if not text.endswith(after):
        return before, completion, after
    text = text.removesuffix(after)
    start = shared_length(before, text)  # A template may move the reply's reasoning into a part of its own.
    return text[:start], text[start:], after


def _encode_around(model: Pretrained, before: str, reply: str, after: str, *, templated: bool) -> Encoded:
    vocab_size = model.architecture.vocab_size
    ids, start, end = model.codec.encode_with_content(before, reply, after, vocab_size, templated=templated)
    return Encoded(ids, [0] * len(ids), start, end)


def _encode_pair(model: Pretrained, first: str, completion: str) -> Encoded:
    pair = model.tokenizer([first], ["a"], truncation=False, verbose=False)
    ids = pair["input_ids"][0]
    types = pair.get("token_type_ids", [[0] * len(ids)])[0]
    second = [index for index, sequence in enumerate(pair.sequence_ids(0)) if sequence == 1]
    start, end = second[0], second[-1] + 1
    own = _encode_around(model, "", completion, "", templated=True).ids
    own_types = [types[start]] * len(own)
    return Encoded(ids[:start] + own + ids[end:], types[:start] + own_types + types[end:], start, start + len(own))


def truncate(model: Pretrained, encoded: Encoded, side: str) -> Encoded:
    """Cuts to the context, sparing markers such as [CLS], [SEP] and EOS.

    From the `start`, the prompt goes first. From the `end`, the completion goes first but keeps half of the context,
    so that a long prompt cannot leave a prompt's samples all alike.
    """
    ids, context = encoded.ids, model.architecture.context
    if len(ids) <= context:
        return encoded
    prompt = [index for index in range(encoded.start) if ids[index] not in model.codec.control_ids]
    completion = list(range(encoded.start, encoded.end))
    if side == "start":
        order = prompt + completion
    else:
        spared = completion[: context // 2]
        order = [*reversed(completion[len(spared) :]), *reversed(prompt), *reversed(spared)]
    cut = set(list(dict.fromkeys([*order, *range(len(ids))]))[: len(ids) - context])
    kept = [index for index in range(len(ids)) if index not in cut]
    start, end = (sum(index < edge for index in kept) for edge in (encoded.start, encoded.end))
    return Encoded([ids[index] for index in kept], [encoded.types[index] for index in kept], start, end)


def _plain(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(message["content"] for message in prompt)
