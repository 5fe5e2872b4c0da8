"""Reading a LoRA adapter that PEFT, or a run, has saved."""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from jaxrlhf.errors import InputError
from jaxrlhf.io.families import Family
from jaxrlhf.io.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Source, about, is_folder
from jaxrlhf.io.tensor_files import check_float, open_tensors

KEY_PREFIX = "base_model.model."
"""PEFT begins each tensor's name with this."""
_FACTOR = re.compile(r"(?P<module>.+)\.(?:lora_(?P<linear>[AB])\.weight|lora_embedding_(?P<embedding>[AB]))")
_WHOLE = re.compile(r"(?P<module>.+?)(?:\.base_layer)?\.(?P<kind>[^.]+)")
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "megatron_config",
    "monteclora_config",
)
"""With any of these settings, an adapter is more than a low-rank sum on the weights."""
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""With the other values of `init_lora_weights`, such as "pissa", PEFT changes the base model as it loads."""


class _Settings(pydantic.BaseModel):
    """The fields of adapter_config.json that decide what the adapter computes, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: pydantic.PositiveInt = 8
    lora_alpha: pydantic.FiniteFloat = 8
    rank_pattern: dict[re.Pattern[str], pydantic.PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], pydantic.FiniteFloat] | None = None
    use_rslora: bool | None = None
    modules_to_save: list[str] | None = None


@dataclasses.dataclass(frozen=True)
class LowRank:
    """The change `b @ a` to one module's matrix, laid out as PEFT does it, with the adapter's scale already in `b`."""

    module: str
    """Its name as the adapter spells it."""
    a: np.ndarray
    """[rank, inputs]"""
    b: np.ndarray
    """[outputs, rank]"""
    is_embedding: bool = False


@dataclasses.dataclass(frozen=True)
class Replacement:
    """A tensor that an adapter holds whole, such as a score head, to take the place of the base model's."""

    module: str
    kind: str
    """Such as "weight" or "bias"."""
    array: np.ndarray
    is_copy: bool
    """Whether its module is among the `modules_to_save`, which PEFT copies, and so unties from any other."""


class StoredAdapter:
    """An adapter's tensors, in memory. `low_rank` and `replacements` have them by the bare name of what they change."""

    def __init__(self, source: Source, family: Family) -> None:
        self.source = source
        self.low_rank: dict[str, LowRank] = {}
        self.replacements: dict[str, Replacement] = {}
        self._family = family
        with about(source):
            self._settings = _read_settings(source)
            self._read_tensors(source.fetch(ADAPTER_WEIGHTS))

    @property
    def is_classifier(self) -> bool:
        return self._settings.task_type == "SEQ_CLS"

    @property
    def unties_head(self) -> bool:
        """Whether it changes the embedding or the output head apart from the other, even if the base ties them."""
        names = [self._family.bare_weight(module) for module in ("tokens", "unembed")]
        copies = [name for name, replacement in self.replacements.items() if replacement.is_copy]
        return any(name in self.low_rank or name in copies for name in names)

    @property
    def stored_bytes(self) -> int:
        factors = sum(change.a.nbytes + change.b.nbytes for change in self.low_rank.values())
        return factors + sum(replacement.array.nbytes for replacement in self.replacements.values())

    def check_fit(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a low-rank change that cannot be added to the tensor `name`, which has this shape."""
        if change := self.low_rank.get(name):
            own = (len(change.b), change.a.shape[1])
            own = own[::-1] if self._is_inputs_first(name) else own
            if own != shape:
                raise InputError(f"the adapter of {change.module} has shape {own}, and the base model's is {shape}")

    def merge(self, name: str, weight: np.ndarray) -> np.ndarray:
        """`weight`, the tensor `name`, with the adapter's low-rank change added in float32 if it has one."""
        if name not in self.low_rank:
            return weight
        change = self.low_rank[name].b @ self.low_rank[name].a
        return weight.astype(np.float32) + (change.T if self._is_inputs_first(name) else change)

    def _is_inputs_first(self, name: str) -> bool:
        """PEFT too goes by the type of the layer, whatever `fan_in_fan_out` says."""
        in_layer = name.startswith(self._family.layer_prefix)
        return self.low_rank[name].is_embedding or (self._family.inputs_first and in_layer)

    def _read_tensors(self, path: Path) -> None:
        factors: dict[tuple[str, bool], dict[str, np.ndarray]] = {}
        with open_tensors(path) as file:
            for key in file.keys():  # noqa: SIM118
                check_float(key, file.get_slice(key).get_dtype())
                name = key.removeprefix(KEY_PREFIX)
                if match := _FACTOR.fullmatch(name):
                    pair = factors.setdefault((match["module"], bool(match["embedding"])), {})
                    pair[match["linear"] or match["embedding"]] = file.get_tensor(key).astype(np.float32)
                elif (match := _WHOLE.fullmatch(name)) and ".lora_" not in name:
                    self._add_replacement(match["module"], match["kind"], file.get_tensor(key))
                else:
                    raise InputError(f"the tensor {key} is not part of a plain LoRA adapter")
        for (module, is_embedding), pair in factors.items():
            self._add_low_rank(module, pair, is_embedding)
        if not self.low_rank and not self.replacements:
            raise InputError(f"{ADAPTER_WEIGHTS} holds no tensors")

    def _add_replacement(self, module: str, kind: str, array: np.ndarray) -> None:
        is_copy = any(f"{saved}." in f"{module}." for saved in self._settings.modules_to_save or ())
        self.replacements[self._family.bare_name(f"{module}.{kind}")] = Replacement(module, kind, array, is_copy)

    def _add_low_rank(self, module: str, pair: dict[str, np.ndarray], is_embedding: bool) -> None:
        settings = self._settings
        if len(pair) != 2 or any(factor.ndim != 2 for factor in pair.values()):
            raise InputError(f"the adapter of {module} is not a pair of matrices")
        rank = _for_module(module, settings.rank_pattern, settings.r)
        if len(pair["A"]) != rank or pair["B"].shape[1] != rank:
            raise InputError(f"the adapter of {module} does not have the rank {rank} that {ADAPTER_CONFIG} gives it")
        alpha = _for_module(module, settings.alpha_pattern, settings.lora_alpha)
        scale = alpha / (math.sqrt(rank) if settings.use_rslora else rank)
        name = self._family.bare_name(f"{module}.weight")
        self.low_rank[name] = LowRank(module, pair["A"], scale * pair["B"], is_embedding)


def _for_module[Value](module: str, patterns: dict[re.Pattern[str], Value] | None, default: Value) -> Value:
    """The value of the first pattern that matches the module's whole name, or all of it after some dot."""
    parts = module.split(".")
    endings = [".".join(parts[start:]) for start in range(len(parts))]
    for pattern, value in (patterns or {}).items():
        # A pattern that begins with ^ is meant for the whole name alone.
        if any(map(pattern.fullmatch, endings[:1] if pattern.pattern.startswith("^") else endings)):
            return value
    return default


def _read_settings(source: Source) -> _Settings:
    stored = source.read_json(ADAPTER_CONFIG)
    if field := _unsupported_field(stored):
        raise InputError(
            f"{field} = {stored.get(field)!r} in {ADAPTER_CONFIG} is not supported; merge the adapter with PEFT's "
            "merge_and_unload, and give the merged model"
        )
    try:
        return _Settings.model_validate(stored)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{problem['loc'][0]} in {ADAPTER_CONFIG} is not valid: {problem['msg']}") from error


def _unsupported_field(stored: dict[str, Any]) -> str | None:
    if stored.get("peft_type") != "LORA":
        return "peft_type"
    if stored.get("task_type") not in (None, "CAUSAL_LM", "SEQ_CLS"):
        return "task_type"
    if stored.get("init_lora_weights", True) not in _PLAIN_STARTS:
        return "init_lora_weights"
    return next((field for field in _UNSUPPORTED if stored.get(field)), None)


def locate_base(source: Source, find: Callable[[str, str | None], Source]) -> Source:
    """The model that the adapter in `source` goes on.

    As in transformers, that is the model beside it in a local folder, or else the one that it names. As in PEFT, a hub
    model is taken at the revision that the adapter names.
    """
    with about(source):
        settings = _read_settings(source)
        has_weights = any(map(source.has, source.weight_names())) or any(source.folder.glob("pytorch_model*.bin"))
        if not source.commit and source.has(CONFIG) and has_weights:
            return source
        name = settings.base_model_name_or_path
        if not name:
            raise InputError(f"{ADAPTER_CONFIG} names no base model; set its base_model_name_or_path")
        try:
            return find(name, None if is_folder(Path(name)) else settings.revision)
        except InputError as error:
            raise InputError(f"the base_model_name_or_path in {ADAPTER_CONFIG} cannot be used: {error}") from error
