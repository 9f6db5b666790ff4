"""What a family's file provides."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyruntime.layers.model import Model
from pyruntime.models.config import Config


@dataclass(frozen=True)
class Family:
    declare: Callable[[Config], Model]
    # What transformers assumes when config.json leaves a key out.
    defaults: Mapping[str, Any]
    # The usual key -> this family's, where they differ.
    spellings: Mapping[str, str] = field(default_factory=dict)
    # The same, for usual keys that transformers also takes, and then prefers.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Before every declared name but the head's. A checkpoint may leave out or reorder its words.
    prefix: str = "model."
    # Pieces of stored names -> the declared ones, where writers differ.
    renames: Mapping[str, str] = field(default_factory=dict)
    # Patterns for the starts of stored names that are known to be of no use.
    unused: tuple[str, ...] = ()
    unused_by_config: Callable[[Config], Iterable[str]] = lambda config: ()  # more of them
    reads_per_layer_config: bool = False
    tokenizer_class: str | None = None  # if tokenizer_config.json names none
    forces_tokenizer_class: bool = False  # or whichever it names, as transformers has it
    overflows_float16: bool = False


@dataclass(frozen=True)
class Multimodal:
    """A checkpoint with towers for other media beside a text model, which alone is run."""

    text_families: Mapping[str, Family]  # by text_config's model_type; the first is the default
    prefix: str
    towers: tuple[str, ...]
    tied_by_default: bool
