"""A model's config and tokenizer files: kept as they came, and exported with only the changes that a run made.

Saving them anew would write them as the installed transformers does, which older versions misread or refuse.
"""

import copy
import dataclasses
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxrlhf.errors import InputError
from jaxrlhf.io.hub import CONFIG, NAMED_TEMPLATES, Source

GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_PROCESSOR_CONFIG = "processor_config.json"
_TEMPLATE = "chat_template.jinja"

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_TEMPLATE_FILES = (_TEMPLATE, "chat_template.json", f"{NAMED_TEMPLATES}/*.jinja")
TOKENIZER_FILES = (
    *_VOCABULARY_FILES,
    *_TEMPLATE_FILES,
    "merges.txt",
    "added_tokens.json",
    TOKENIZER_CONFIG,
    _SPECIAL_TOKENS,
)
PROCESSOR_FILES = (_PROCESSOR_CONFIG, "preprocessor_config.json")
"""They say how a multimodal model reads images."""

Files = dict[str, bytes]
"""The content of files, by their paths within a model's folder."""


def has_tokenizer(source: Source) -> bool:
    return any(any(source.folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """The input's small files. They are held in memory, since its folder may change or go during a run."""

    config: dict[str, Any]
    config_changes: dict[str, Any]
    """The fields of `config` that no longer describe the model, with their new values."""
    generation_config: dict[str, Any]
    tokenizer_files: Files
    """Those of a multimodal model's processor too."""
    chat_template: str | dict[str, str] | None
    """The template, or the named templates, that those files give."""
    tokens: tuple[int, dict[str, Any]]
    """The number of tokens that those files give, and the special ones."""
    has_own_tokenizer: bool
    """Whether the tokenizer came from the folder of `config`."""
    pad_token: str | None = None
    """The token that an exported reward model's tokenizer pads with."""

    @classmethod
    def read(
        cls, source: Source, base: Source, tokenizer_source: Source, tokenizer: Any, config_changes: dict[str, Any]
    ) -> Self:
        """`base` is `source`, or the model under it if it is an adapter. `tokenizer` must be as it was loaded."""
        files = _read(base, PROCESSOR_FILES) | _read(source, PROCESSOR_FILES) | _read(tokenizer_source, TOKENIZER_FILES)
        return cls(
            config=base.read_json(CONFIG),
            config_changes=config_changes,
            generation_config=source.read_json(GENERATION_CONFIG) or base.read_json(GENERATION_CONFIG),
            tokenizer_files=files,
            chat_template=copy.copy(tokenizer.chat_template),
            tokens=_tokens(tokenizer),
            has_own_tokenizer=tokenizer_source is base,
        )

    def exported_generation_config(self, stop_ids: Sequence[int]) -> Files:
        """The input's, with the ids that ended the run's responses."""
        from_config = {field: x for field, x in self.config.items() if field in ("bos_token_id", "pad_token_id")}
        settings: dict[str, Any] = dict(self.generation_config or from_config)
        settings.pop("_from_model_config", None)  # Or transformers would take the ids in config.json instead.
        stated = settings.get("eos_token_id")
        if list(stop_ids) not in (stated, [stated]):
            settings["eos_token_id"] = list(stop_ids) or None
        return {GENERATION_CONFIG: to_json(settings)}

    def exported_tokenizer(self, tokenizer: Any, *, with_config: bool) -> Files:
        """The files of `tokenizer` as it is now. `with_config` says whether config.json is exported beside them."""
        files = dict(self.tokenizer_files)
        if _tokens(tokenizer) != self.tokens:  # A program has added tokens, so the input's files no longer hold.
            files = _without(files, TOKENIZER_FILES) | _saved_anew(tokenizer)
        if tokenizer.chat_template != self.chat_template:
            files = _with_template(files, tokenizer.chat_template)
        if with_config and self.pad_token not in (None, tokenizer.pad_token):
            _edit(files, TOKENIZER_CONFIG, {"pad_token": self.pad_token})
            if _SPECIAL_TOKENS in files:
                _edit(files, _SPECIAL_TOKENS, {"pad_token": self.pad_token})
        if not (with_config and self.has_own_tokenizer):
            _name_class(files, tokenizer)
        _edit(files, TOKENIZER_CONFIG, dropped="auto_map")  # It names code, which is not exported.
        return files


def to_json(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2) + "\n").encode()


def _read(source: Source, patterns: Sequence[str]) -> Files:
    files = {}
    for path in (path for pattern in patterns for path in source.folder.glob(pattern)):
        name = path.relative_to(source.folder).as_posix()
        if name in (TOKENIZER_CONFIG, _SPECIAL_TOKENS, _PROCESSOR_CONFIG):
            source.read_json(name)  # An export may edit it, and that would be too late to find it broken.
        try:
            files[name] = path.read_bytes()
        except OSError as error:
            raise InputError(f"{source.name}: cannot read {name}: {error.strerror}") from error
    return files


def _tokens(tokenizer: Any) -> tuple[int, dict[str, Any]]:
    return len(tokenizer), dict(tokenizer.special_tokens_map)


def _saved_anew(tokenizer: Any) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return _read(Source(folder, Path(folder), None), TOKENIZER_FILES)


def _without(files: Files, patterns: Sequence[str]) -> Files:
    return {name: content for name, content in files.items() if not any(map(Path(name).full_match, patterns))}


def _edit(files: Files, name: str, changes: Mapping[str, Any] | None = None, dropped: str | None = None) -> None:
    """Changes fields of a JSON file. A file that this does not change keeps its bytes."""
    before = json.loads(files.get(name, b"{}"))
    after = {field: value for field, value in before.items() if field != dropped} | dict(changes or {})
    if after != before:
        files[name] = to_json(after)


def _with_template(files: Files, template: str | dict[str, str] | None) -> Files:
    """The old template must leave every file that can hold one, since readers look in different files."""
    files = _without(files, _TEMPLATE_FILES)
    for name in (TOKENIZER_CONFIG, _PROCESSOR_CONFIG):
        _edit(files, name, dropped="chat_template")
    templates = {"default": template} if isinstance(template, str) else template or {}
    for name, text in templates.items():
        files[_TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja"] = text.encode()
    return files


def _name_class(files: Files, tokenizer: Any) -> None:
    """transformers may have chosen the tokenizer's class by a config.json that will no longer be beside its files."""
    stated = json.loads(files.get(TOKENIZER_CONFIG, b"{}")).get("tokenizer_class")
    used = type(tokenizer).__name__
    # Only transformers 5 knows the general class as TokenizersBackend, and both know its other name.
    portable = "PreTrainedTokenizerFast" if used == "TokenizersBackend" else used
    if stated not in (used, f"{used}Fast", portable):
        _edit(files, TOKENIZER_CONFIG, {"tokenizer_class": portable})
