"""The weight-only products of the `cuda` back end against their twin."""

import dataclasses

import numpy as np
import pytest

from pyruntime.backends import cuda
from pyruntime.dtypes import BFLOAT16, FLOAT16
from pyruntime.kernels import fp8_linear, loader, packed_hopper, packed_linear, packed_matrix
from pyruntime.kernels.arguments import Linear
from pyruntime.kernels.packed import Fp8Matrix, Stack
from pyruntime.memory.cuda import cupy
from pyruntime.memory.device import CudaDevice
from pyruntime.reference import linear as twin
from pyruntime.reference.packed import dequantize
from tests.kernels.test_linear import LAYERS, make_layer, normal, on_gpu
from tests.packed import FORMATS, make_matrix
from tests.support import HALF_TYPES, TOLERANCE, assert_close, poison_pool, to_gpu

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _activations_stay_as_they_are(monkeypatch):
    monkeypatch.setattr(fp8_linear, "serves", lambda layer, target: False)


def small_matrix(kind, group_size, rows, columns, dtype):
    """With weights as small as a real model's."""
    matrix, weights = make_matrix(kind, rows, columns, group_size)
    name = "scales" if kind == "fp8" else "row_factors"
    shrunk = getattr(matrix, name) / np.float32(weights.std() * columns**0.5)
    return dataclasses.replace(matrix, dtype=dtype, **{name: shrunk})


def matrix_to_gpu(matrix):
    if isinstance(matrix, np.ndarray):
        return to_gpu(matrix)
    if isinstance(matrix, Stack):
        return Stack(tuple(map(matrix_to_gpu, matrix.matrices)))
    arrays = {
        name: to_gpu(array.view(np.uint8) if array.itemsize == 1 else array)
        for name, array in vars(matrix).items()
        if isinstance(array, np.ndarray)
    }
    if isinstance(matrix, Fp8Matrix):
        arrays["scales"] = to_gpu(matrix.scales.T.copy()).T
    return dataclasses.replace(matrix, **arrays)


def check(name, weight, token_counts):
    random, device, dtype = np.random.default_rng(0), CudaDevice(), weight.dtype
    backend, features = cuda.CudaBackend(device, dtype, max_tokens=2048), weight.shape[1]
    plain = make_layer(random, dtype, features, **LAYERS[name])
    layer = dataclasses.replace(plain, weight=weight)
    with device.activate():
        gpu_layer = dataclasses.replace(on_gpu(plain), weight=matrix_to_gpu(weight))
        for tokens in token_counts:
            x = normal(random, dtype, tokens, features, scale=3)
            residual, delta, host, gpu = None, None, layer, gpu_layer
            if not layer.float32_output and tokens % 2:
                residual = normal(random, dtype, tokens, layer.out_features)
            if not layer.float32_output and tokens % 3 == 0:
                delta = normal(random, dtype, tokens, len(weight))
                host, gpu = layer.without_norm, gpu_layer.without_norm
            expected = twin.linear(x, host, residual, delta)
            x, residual, delta = map(to_gpu, (x, residual, delta))
            with poison_pool():
                assert_close(backend.linear(x, gpu, residual, delta), expected, TOLERANCE[dtype])


def check_format(name, kind, group_size, columns, dtype, token_counts):
    check(name, small_matrix(kind, group_size, LAYERS[name]["rows"], columns, dtype), token_counts)


@pytest.mark.parametrize("dtype", HALF_TYPES)
@pytest.mark.parametrize(("kind", "group_size"), FORMATS)
class TestFormats:
    def test_fused_products(self, kind, group_size, dtype):
        counts = (1, 8, 9, 33) if dtype == BFLOAT16 else (3, 31, 129)
        check_format("gated", kind, group_size, 576 if dtype == FLOAT16 else 8384, dtype, counts)

    def test_unpacking_rounds_once(self, kind, group_size, dtype):
        for size in (group_size, 24, 45):
            matrix = small_matrix(kind, size, 23, 1064, dtype)
            with poison_pool():
                rows = packed_matrix.unpack(matrix_to_gpu(matrix), range(2, 21))
            assert_close(rows, dequantize(matrix)[2:21].astype(dtype), 1e-4)


@pytest.mark.parametrize("name", ["plain", "qkv", "gelu", "head", "unit offset", "tall gated"])
def test_every_kind_of_layer(name):
    check_format(name, "zeros", 128, 320, BFLOAT16, (1, 6, 17, 64, 127, 300))


@pytest.mark.parametrize(("kind", "group_size"), [("fp8", 128), ("int4", 128), ("nvfp4", 16)])
def test_without_hoppers_instructions(portable, kind, group_size):
    check_format("qkv", kind, group_size, 2336, BFLOAT16, (1, 15, 32, 63))


def test_one_block_takes_all_the_columns_when_the_tiles_fill_the_gpu(monkeypatch):
    target = dataclasses.replace(loader.current_target(), multiprocessors=1)
    monkeypatch.setattr(packed_hopper, "current_target", lambda: target)
    check_format("gated", "int4", 128, 2368, BFLOAT16, (32, 65, 257))


@pytest.mark.parametrize(("name", "kind"), [("gated", "zeros"), ("head", "fp8")])
def test_a_block_streams_many_tiles_past_each_slab_of_few_tokens(monkeypatch, name, kind):
    target = dataclasses.replace(loader.current_target(), multiprocessors=2)
    monkeypatch.setattr(packed_linear, "current_target", lambda: target)
    check_format(name, kind, 128, 18_752, BFLOAT16, range(1, 9))


@pytest.mark.parametrize("name", ["plain", "gated", "head"])
def test_cublas_takes_many_tokens_and_irregular_matrices_in_pieces(monkeypatch, name):
    monkeypatch.setattr(cuda, "_UNPACKED_WEIGHTS", 1 << 12)
    check_format(name, "zeros", 64, 192, BFLOAT16, (1025, 1026))
    check_format(name, "fp8", 24, 72, FLOAT16, (1, 2, 70))


def test_a_stack_of_layouts_through_our_kernels_and_cublas():
    plain = normal(np.random.default_rng(1), BFLOAT16, 64, 128, scale=0.1)
    packed = [
        small_matrix(kind, 32, rows, 128, BFLOAT16) for kind, rows in (("fp8", 200), ("int4", 64))
    ]
    check("qkv", Stack((packed[0], plain, packed[1])), (1, 3, 20, 70))


def test_fused_projections_keep_their_own_scales():
    matrix = make_matrix("nvfp4", 32, 32, 16)[0]
    matrix.codes[:], matrix.scales[:], matrix.row_factors[:] = 0x22, 1, np.repeat([0.25, 1], 16)
    layer = Linear(matrix_to_gpu(dataclasses.replace(matrix, dtype=FLOAT16)))
    out = cuda.CudaBackend(CudaDevice(), FLOAT16, 8).linear(cupy.ones((1, 32), FLOAT16), layer)
    assert out.get().tolist() == [[8] * 16 + [32] * 16]
