"""`linear` by our fused kernels for few tokens, and by cuBLAS for many."""

import functools
from collections.abc import Sequence

from pyruntime.backends.gpu import GpuBackend
from pyruntime.dtypes import Array
from pyruntime.kernels import linear as fused
from pyruntime.kernels import linear_hopper
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.cublas import Cublas
from pyruntime.kernels.loader import KernelSpec, current_target
from pyruntime.memory.cuda import cupy


class CudaBackend(GpuBackend):
    name = "cuda"

    @functools.cached_property
    def _cublas(self) -> Cublas:
        return Cublas(self.device)  # slow to start, and a short prompt does without it

    def linear(
        self,
        x: Array,
        layer: Linear,
        residual: Array | None = None,
        delta: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        few_tokens = x.shape[0] <= fused.max_tokens(layer)
        if layer.norm and not (few_tokens and fused.folds(layer.norm)):
            x, layer = self.normalize(x, layer.norm), layer.without_norm
        if few_tokens:
            return fused.linear(x, layer, residual, delta, out)
        if x.shape[0] <= linear_hopper.max_tokens(layer, current_target()):
            return linear_hopper.linear(x, layer, residual, delta, out)

        product_only = layer.bias is None and delta is None and layer.activation is None
        if product_only and residual is not None and out is None:
            self._cublas.multiply(x, layer.weight, residual, layer.scale, add=True)
            return residual
        if product_only and residual is None:
            if out is None:
                out = cupy.empty((x.shape[0], layer.out_features), layer.out_dtype)
            self._cublas.multiply(x, layer.weight, out, layer.scale)
            return out
        product = cupy.empty((x.shape[0], layer.weight.shape[0]), x.dtype)
        self._cublas.multiply(x, layer.weight, product)
        return fused.epilogue(product, layer, residual, delta, out)

    def graph_sizes(self, max_rows: int, has_runs: bool) -> Sequence[int]:
        if has_runs:  # these steps are rarer, and every graph costs time at start-up
            sizes = [16, *range(64, max_rows, 64)]
        else:
            sizes = [1, 2, 4, 8, 16, 24, 32, 48, *range(64, max_rows, 32)]
        return [size for size in sizes if size < max_rows] + [max_rows]

    def warm_up_sizes(self) -> Sequence[int]:
        return [self.max_tokens]

    def linear_kernels(self, layer: Linear) -> list[KernelSpec]:
        folded = layer if layer.norm and fused.folds(layer.norm) else layer.without_norm
        target = current_target()
        return [*fused.specs(folded, target), *linear_hopper.specs(layer, target)]
