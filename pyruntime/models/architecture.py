"""From config.json to a declared model."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyruntime.checkpoints.files import Settings
from pyruntime.checkpoints.quantized.config import CONFIG_KEYS, Quantization, read_quantization
from pyruntime.checkpoints.stacks import ExpertStacks, T, unstack
from pyruntime.checkpoints.weights import find_all
from pyruntime.dtypes import BFLOAT16, FLOAT16, FLOAT32
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.arguments import UNLIMITED
from pyruntime.layers.lora_targets import LoraTarget
from pyruntime.layers.model import Model
from pyruntime.layers.rotary import RotaryTable
from pyruntime.layers.sizes import Sizes
from pyruntime.models.cache_scales import CACHE_SCALE_NAME
from pyruntime.models.config import Config
from pyruntime.models.family import Family, Multimodal
from pyruntime.models.registry import FAMILIES

_DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}
# Of no use in any family.
_UNUSED = (
    r"mtp\.",  # draft layers
    r"(.*\.)?(masked_bias|(causal_|attention_)?mask|(self_)?attn\.bias)$",  # masks
    r"(.*\.)?(rotary_emb\.|(\w*inv_freq|freqs_cis|(cos|sin)_cached)$)",  # rotary buffers
    rf"{CACHE_SCALE_NAME}$",  # read apart, and only for an FP8 cache
    r".*\.(q|prob)_scale$",  # the other scales of quantised attention
)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    family: Family
    sizes: Sizes
    untied_model: Model
    tied: bool  # the head's matrix is the embedding table
    context: int  # the default of max_sequence_length
    longest_context: int  # its limit
    end_ids: tuple[int, ...]
    suppressed_ids: tuple[int, ...]  # which the checkpoint says are never to be generated
    dtype: np.dtype  # of the stored weights that are not quantised
    quantization: Quantization | None

    @functools.cached_property
    def model(self) -> Model:
        return self.untied_model.with_tied_head() if self.tied else self.untied_model

    @functools.cached_property
    def lora_targets(self) -> list[dict[int, LoraTarget]]:
        """For each layer, by module id."""
        return [block.lora_targets() for block in self.model.blocks]

    def is_unused(self, stored_name: str) -> bool:
        patterns = "|".join((*_UNUSED, *self.family.unused))
        return re.match(patterns, self.short_name(stored_name)) is not None

    def short_name(self, stored_name: str) -> str:
        """A stored tensor's name as the family declares it."""
        words, prefix = stored_name.split("."), self.family.prefix.split(".")
        while len(words) > 1 and words[0] in prefix:
            del words[0]
        name = ".".join(words)
        for piece, declared in self.family.renames.items():
            name = name.replace(piece, declared)
        return name

    def unstack(self, tensors: Mapping[str, T]) -> dict[str, T]:
        """`tensors`, with a view for each expert in the place of any stack of experts."""
        schemes = self.quantization.schemes if self.quantization else ()
        heights = {scheme.block[0] for scheme in schemes} - {UNLIMITED}
        return unstack(tensors, find_all(self.model, ExpertStacks), self.short_name, heights)


def read_architecture(
    config: Mapping[str, Any],
    generation_config: Mapping[str, Any] | None = None,
    max_sequence_length: int | None = None,
) -> Architecture:
    """Check and interpret the contents of config.json and generation_config.json."""
    outer = Settings(config, "config.json")
    if outer.get("index_topk"):
        raise InvalidArgument(
            "config.json: index_topk: a model with a sparse-attention indexer, such as "
            "DeepSeek-V3.2 or GLM-5, is not supported"
        )
    model_type = outer.choice("model_type", FAMILIES)
    family, values = FAMILIES[model_type], config
    if isinstance(family, Multimodal):
        family, values = _text_side(family, outer)
    aliases = {usual: own for usual, own in family.aliases.items() if usual not in values}
    spellings = {**family.spellings, **aliases}
    settings = Config({**family.defaults, **values}, spellings, max_sequence_length)
    settings.require("is_causal", True)
    if not family.reads_per_layer_config:
        settings.require("per_layer_config", {})

    model, vocab_size = family.declare(settings), settings.sizes.vocabulary
    tables, positions = find_all(model, RotaryTable), settings.max_positions
    generation = Settings(generation_config or {}, "generation_config.json")
    return Architecture(
        model_type=model_type,
        family=replace(family, unused=(*family.unused, *family.unused_by_config(settings))),
        sizes=settings.sizes,
        untied_model=model,
        tied=settings.flag("tie_word_embeddings"),
        context=min((table.context for table in tables), default=positions),
        longest_context=min((table.longest_context for table in tables), default=positions),
        end_ids=(
            _read_ids(generation, "eos_token_id", vocab_size)
            or _read_ids(settings, "eos_token_id", vocab_size)
        ),
        suppressed_ids=_read_ids(generation, "suppress_tokens", vocab_size),
        dtype=_DTYPES.get(str(settings.get("dtype", settings.get("torch_dtype"))), FLOAT32),
        quantization=read_quantization(settings),
    )


def _text_side(wrapper: Multimodal, outer: Settings) -> tuple[Family, dict[str, Any]]:
    text, known = Settings(outer.section("text_config"), outer.source), wrapper.text_families
    family = known[text.choice("model_type", known, next(iter(known)))]
    tied = wrapper.tied_by_default or text.flag("tie_word_embeddings")
    shared = ("eos_token_id", "dtype", "torch_dtype", *CONFIG_KEYS)
    values = {
        **text.values,
        **{key: outer.get(key) for key in shared if outer.get(key) is not None},
        "tie_word_embeddings": outer.flag("tie_word_embeddings", tied),
    }
    return replace(family, prefix=wrapper.prefix, unused=family.unused + wrapper.towers), values


def _read_ids(settings: Settings, key: str, vocab_size: int) -> tuple[int, ...]:
    value = settings.get(key, [])
    ids = value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        settings.refuse(key, "a token id or a list of them")
    # An id that the model cannot produce has no effect.
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < vocab_size)
