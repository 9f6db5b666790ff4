"""Reads the settings of config.json that many families share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyruntime.checkpoints.files import Settings
from pyruntime.dtypes import ceil_div
from pyruntime.errors import InvalidArgument
from pyruntime.kernels.arguments import Activation
from pyruntime.layers.rotary import TRAINED_LENGTH, RotaryTable, read_rotary
from pyruntime.layers.sizes import ExpertSizes, LatentSizes, Sizes

MAX_LAYERS = 4096
MAX_HEAD_SIZE = 4096
MAX_EXPERTS = 1 << 17  # in all layers together

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Config(Settings):
    """`spellings` maps a usual key to the one that holds its value here."""

    def __init__(
        self,
        values: Mapping[str, Any],
        spellings: Mapping[str, str],
        max_sequence_length: int | None,
    ) -> None:
        super().__init__(values, "config.json")
        self._spellings = spellings
        self._max_sequence_length = max_sequence_length

    def _key(self, usual: str) -> str:
        return self._spellings.get(usual, usual)

    def of_layer(self, layer: int, keys: Sequence[str], default: Mapping[str, Any]) -> "Config":
        """With the layer's own values of `keys`: per_layer_config's, or else `default`."""
        own = default
        if self.get("per_layer_config") is not None:
            by_layer = self.section("per_layer_config")
            entries = (each for name, each in by_layer.items() if _is_number(name, layer))
            own = next(entries, {})
            if not isinstance(own, dict) or not own.keys() <= set(keys):
                self.refuse("per_layer_config", f"only {' and '.join(keys)} for each layer")
        return Config({**self.values, **own}, self._spellings, self._max_sequence_length)

    @functools.cached_property
    def sizes(self) -> Sizes:
        key = self._key
        hidden, heads = self.count(key("hidden_size")), self.count(key("num_attention_heads"))
        kv_heads = self.count("num_key_value_heads", heads)
        if heads % kv_heads:
            self.refuse("num_key_value_heads", f"a divisor of the {heads} attention heads")
        if self.get(key("head_dim")) is None and hidden % heads:
            self.refuse(key("hidden_size"), f"a multiple of the {heads} attention heads")
        return Sizes(
            vocabulary=self.count("vocab_size"),
            hidden=hidden,
            intermediate=self.count(key("intermediate_size"), 4 * hidden),
            layers=self.count(key("num_hidden_layers"), most=MAX_LAYERS),
            heads=heads,
            kv_heads=kv_heads,
            head_size=self.count(key("head_dim"), hidden // heads, most=MAX_HEAD_SIZE),
            activation=_ACTIVATIONS[self.choice(key("hidden_act"), _ACTIVATIONS)],
            norm_eps=self.number(key("rms_norm_eps")),
        )

    @functools.cached_property
    def expert_sizes(self) -> ExpertSizes:
        key = self._key
        count = self.count(key("num_local_experts"), most=MAX_EXPERTS // self.sizes.layers)
        top_k = self.count(key("num_experts_per_tok"), most=count)
        return ExpertSizes(count, top_k, self.count(key("moe_intermediate_size")))

    def expert_groups(self) -> tuple[int, int]:
        """The number of groups, and how many of them a token's experts may come from."""
        experts, groups = self.expert_sizes, self.count("n_group", 1)
        if experts.count % groups:
            self.refuse("n_group", f"a divisor of the {experts.count} experts")
        least = ceil_div(experts.top_k, experts.count // groups)
        return groups, self.count("topk_group", 1, least=least, most=groups)

    @functools.cached_property
    def latent_sizes(self) -> LatentSizes:
        return LatentSizes(
            query_rank=self.count("q_lora_rank") if self.get("q_lora_rank") else None,
            latent=self.count("kv_lora_rank", most=MAX_HEAD_SIZE),
            plain=self.count("qk_nope_head_dim", most=MAX_HEAD_SIZE),
            rotary=self.count("qk_rope_head_dim", most=MAX_HEAD_SIZE),
            value=self.count("v_head_dim", most=MAX_HEAD_SIZE),
        )

    @property
    def max_positions(self) -> int:
        return self.count(self._key("max_position_embeddings"))

    def rotary_settings(self) -> Settings:
        """Those of all layers under their current names, in transformers' order of precedence."""
        key = "rope_scaling" if self.get("rope_scaling") else "rope_parameters"
        section = self.section(key)
        if any(isinstance(value, dict) for value in section.values()):
            self.refuse(key, "one set of rotary settings for all layers")
        values = {
            "rope_type": section.get("type"),
            "rope_theta": self.get("rope_theta"),
            "partial_rotary_factor": self.get("partial_rotary_factor"),
            **section,
            TRAINED_LENGTH: self.get(TRAINED_LENGTH, section.get(TRAINED_LENGTH)),
        }
        return Settings(values, self.source)

    def rotary(self, values: Mapping[str, Any] | None = None, partial: bool = False) -> RotaryTable:
        """The table for `values`, or for the settings of all layers.

        Only with `partial` may a part of each head stay still, as other families ignore that key.
        """
        rope = self.rotary_settings() if values is None else Settings(values, self.source)
        width = head_size = self.sizes.head_size
        if rope.get("rope_type") != "proportional":  # whose table covers the whole head
            if not partial:
                rope.require("partial_rotary_factor", 1)
            width = int(head_size * rope.number("partial_rotary_factor", 1))
        if width % 2 or not 0 < width <= head_size:
            raise InvalidArgument(
                f"config.json: the rotary part of a head needs an even size, up to {head_size}, "
                f"got {width}"
            )
        return read_rotary(rope, width, self.max_positions, self._max_sequence_length)

    def windows(
        self, sliding: bool = True, slides: Callable[[int], bool] = lambda layer: True
    ) -> list[int | None]:
        """Each layer's sliding window. Without layer_types, `slides` says which layers have one."""
        layers, size = self.sizes.layers, None
        if sliding and self.get("sliding_window") is not None:
            size = self.count("sliding_window")
        known = ["full_attention", "sliding_attention"] if size else ["full_attention"]
        kinds = self.layer_kinds("layer_types", known)
        if kinds is None:
            return [size if size and slides(layer) else None for layer in range(layers)]
        return [None if kind == "full_attention" else size for kind in kinds]

    def layer_kinds(self, key: str, known: Sequence[str]) -> list[str] | None:
        """The list under `key`, which has one of `known` for each layer, if there is such a key."""
        kinds, layers = self.get(key), self.sizes.layers
        is_listed = isinstance(kinds, list) and len(kinds) == layers
        if kinds is not None and not (is_listed and all(kind in known for kind in kinds)):
            self.refuse(key, f"{' or '.join(known)} for each of {layers} layers")
        return kinds


def _is_number(key: object, number: int) -> bool:
    """transformers pads the layers' numbers with zeros."""
    return str(key).lstrip("0") == str(number).lstrip("0")
