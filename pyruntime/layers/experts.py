"""A mixture of experts: a router sends each token to a few of many gated MLPs."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pyruntime.backends.base import Backend
from pyruntime.checkpoints.stacks import ExpertStacks
from pyruntime.checkpoints.weights import Split, Weight
from pyruntime.dtypes import Array
from pyruntime.errors import InvalidArgument
from pyruntime.kernels import experts as experts_kernel
from pyruntime.kernels import route
from pyruntime.kernels.arguments import ClampedGlu, ExpertMlps, Linear, Norm, Routing
from pyruntime.kernels.linear import folds
from pyruntime.kernels.loader import KernelSpec, current_target
from pyruntime.layers.block import check_gpu_sizes
from pyruntime.layers.linears import joined_linear
from pyruntime.layers.lora_targets import LoraTarget
from pyruntime.layers.mlp import Mlp
from pyruntime.layers.sizes import ExpertSizes, Sizes
from pyruntime.layers.step import Step


@dataclass(frozen=True)
class Experts:
    norm: Norm
    router: Linear  # a norm of its own takes the place of the one above
    routing: Routing
    mlps: ExpertMlps
    shared: Mlp | None  # which every token passes too
    stacks: ExpertStacks

    @classmethod
    def declare(
        cls,
        module: str,
        sizes: Sizes,
        norm: Norm,
        experts: ExpertSizes,
        routing: Routing,
        *,
        router: str = "gate",
        projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
        shared: Mlp | None = None,
        bias: bool = False,
        clamp: ClampedGlu | None = None,
        interleaved: bool = False,
    ) -> Self:
        """`router` lies inside `module`. The gate, up and down `projections` lie in each expert."""
        count, width, hidden = experts.count, experts.width, sizes.hidden
        each = [
            Mlp.declare(
                f"{module}.experts.{expert}",
                replace(sizes, intermediate=width),
                None,
                up=projections[:2],
                down=projections[2],
                bias=bias,
            )
            for expert in range(count)
        ]
        up, down = _stacked([mlp.up for mlp in each]), _stacked([mlp.down for mlp in each])
        logits = joined_linear([f"{module}.{router}"], [count], hidden, Split.ALL, bias, False)
        return cls(
            norm,
            replace(logits, bias=None, float32_output=True),
            replace(routing, logit_bias=logits.bias),
            ExpertMlps(replace(up, clamp=clamp), down, count),
            shared,
            ExpertStacks(f"{module}.experts", projections, count, width, hidden, interleaved),
        )

    def __call__(self, step: Step, layer: int, hidden: Array, residual: Array | None) -> Array:
        backend, own, x = step.backend, self._with_folded_norm, hidden
        if own is None or len(hidden) > experts_kernel.UNSORTED_TOKENS:
            own, x = self, backend.normalize(hidden, self.norm)
        logits = backend.linear(hidden if own.router.norm else x, own.router)
        chosen, weights = backend.route(logits, self.routing, step.caches[layer].batch.rows)
        if self.shared:
            residual = self.shared(step, layer, x, residual)
        return backend.mix_experts(x, own.mlps, chosen, weights, residual, self.shared is not None)

    @functools.cached_property
    def _with_folded_norm(self) -> Self | None:
        """For a token or two, a kernel less is worth applying the norm in each first product."""
        if not folds(self.norm) or self.shared:  # which may overwrite the input, as its residual
            return None

        def normed(linear: Linear) -> Linear:
            return replace(linear, norm=linear.norm or self.norm)

        mlps = replace(self.mlps, up=normed(self.mlps.up))
        return replace(self, router=normed(self.router), mlps=mlps)

    @property
    def activation_width(self) -> int:
        routed = self.routing.top_k * (self.stacks.width + self.stacks.hidden)
        return max(routed, self.shared.activation_width if self.shared else 0)

    def check(self, ranks: int, on_gpu: bool) -> None:
        if not on_gpu:
            return
        check_gpu_sizes(hidden_size=self.stacks.hidden, moe_intermediate_size=self.stacks.width)
        for what, count, most in (
            ("experts in a layer", self.mlps.count, route.MAX_EXPERTS),
            ("experts for a token", self.routing.top_k, route.MAX_TOP_K),
            ("groups of experts", self.routing.groups, route.MAX_GROUPS),
        ):
            if count > most:
                raise InvalidArgument(f"model: the GPU takes at most {most} {what}, got {count}")

    def kernels(self, backend: Backend) -> list[KernelSpec]:
        own = self._with_folded_norm or self
        return [
            *backend.linear_kernels(self.router),
            *backend.linear_kernels(own.router),
            *route.specs(self.mlps.count, self.routing),
            *experts_kernel.specs(own.mlps, current_target()),
            *(self.shared.kernels(backend) if self.shared else ()),
        ]

    def lora_targets(self) -> dict[int, LoraTarget]:
        return self.shared.lora_targets() if self.shared else {}


def _stacked(linears: Sequence[Linear]) -> Linear:
    """One layer with the rows of each in turn."""

    def rows_of(weights: list[Any]) -> Weight:
        return replace(weights[0], parts=tuple(part for each in weights for part in each.parts))

    first = linears[0]
    bias = first.bias and rows_of([each.bias for each in linears])
    return replace(first, weight=rows_of([each.weight for each in linears]), bias=bias)
