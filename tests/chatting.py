"""Chat models with no weights, for the tests of templates and layouts."""

import dataclasses
import datetime
import functools
import importlib.metadata
import re
import types

import tokenizers
import transformers

from jaxrlhf.io.columns import ExampleConfig
from jaxrlhf.io.rendering import Renderer
from jaxrlhf.io.tables import Table
from jaxrlhf.io.templates import default_stop_ids, set_template
from jaxrlhf.io.text import Codec
from jaxrlhf.training.examples import ExampleReader
from tests import tiny

CHATML = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}{% if signature %}{% endif %}"
)
_MARKUP = re.compile(
    r"<[|\uff5c][\w\u2581:]+[|\uff5c]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?s>|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|assistant|user|system)>"
)
_BUILT_FROM_A_ROLE = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_STATED_STOPS = ["<|call|>", "<|tool_response>", "<|observation|>"]
"""What these families' generation configs list beside the end of a turn. GLM's, with the last, lists <|user|> too."""


def trl_templates():
    return importlib.metadata.distribution("trl").locate_file("trl/chat_templates")


def trl_template(name):
    return (trl_templates() / f"{name}.jinja").read_text()


@functools.cache
def _byte_pairs():
    """Like real ones, it joins newlines, and a space to the word after it, so the edges of a reply matter."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["user assistant system The film was great answer question\n\n", "a\n\n\n"], trainer)
    return backend.to_str()


def chat_model(template=CHATML, *, markup=True, scores=False, **arguments):
    """Its tokenizer has a token for each piece of the template's `markup`. With `scores` it is a reward model."""
    backend = tokenizers.Tokenizer.from_str(_byte_pairs())
    text = template or ""
    tokens = sorted({*_MARKUP.findall(text), *(_BUILT_FROM_A_ROLE if "'<|' +" in text else ())}) if markup else []
    backend.add_special_tokens([token for token in tokens if "|" in token or token.isupper()])
    backend.add_tokens([tokenizers.AddedToken(x, normalized=False) for x in tokens if backend.token_to_id(x) is None])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<bos>", eos_token="<eos>"
    )
    set_template(tokenizer, None, arguments)
    stated = [token for token in _STATED_STOPS if token in tokens]
    stated += ["<|user|>"] if "<|observation|>" in tokens else []
    return with_tokenizer(tokenizer, stated, scores=scores)


def with_tokenizer(tokenizer, stop_tokens=(), *, scores=False):
    codec = Codec(tokenizer, datetime.datetime.now())
    stated = [tokenizer.eos_token, *stop_tokens]
    architecture = dataclasses.replace(tiny.GPT2, vocab_size=len(tokenizer), context=8192, labels=("score",) * scores)
    stop_ids = default_stop_ids(tokenizer.convert_tokens_to_ids(stated), codec, architecture)
    architecture = dataclasses.replace(architecture, stop_ids=tuple(stop_ids))
    return types.SimpleNamespace(
        codec=codec,
        tokenizer=tokenizer,
        architecture=architecture,
        renderer=Renderer(codec, architecture),
        hf_config=types.SimpleNamespace(pad_token_id=None),
    )


def table(rows):
    names = dict.fromkeys(name for row in rows for name in row)
    return Table("data", "line", range(1, len(rows) + 1), {name: [row.get(name) for row in rows] for name in names})


def reader(model, rows, **settings):
    return ExampleReader(table(rows), ExampleConfig(path="data", **settings), model)


def shown(model, texts):
    """Each text, with brackets around its trained tokens."""
    result = []
    for ids, trained in texts:
        edges = [index for index in range(len(ids) + 1) if [False, *trained][index] != [*trained, False][index]]
        pieces = [model.tokenizer.decode(ids[a:b]) for a, b in zip([0, *edges], [*edges, len(ids)], strict=True)]
        result.append("".join(f"[[{piece}]]" if index % 2 else piece for index, piece in enumerate(pieces)))
    return result


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool(name, *parameters):
    properties = {parameter: {"type": "string", "description": "A name."} for parameter in parameters}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": schema}}


def call(name, **arguments):
    return {"id": "a1b2c3d4e", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": "a1b2c3d4e", "content": content}
