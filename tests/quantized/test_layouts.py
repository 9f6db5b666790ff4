"""The twins against float64, and cutting, joining and rounding at awkward sizes."""

import itertools
import tracemalloc

import numpy as np
import pytest

from pyruntime.checkpoints.quantized.config import ON_LOAD_SCHEMES
from pyruntime.checkpoints.quantized.rounding import quantize
from pyruntime.checkpoints.quantized.slicing import join, select
from pyruntime.dtypes import FLOAT32
from pyruntime.kernels.packed import Stack
from pyruntime.reference.packed import dequantize, multiply
from tests.packed import SCALE_TYPES, make_matrix
from tests.support import assert_close


@pytest.mark.parametrize("shape", [(1, 1, 16), (7, 45, 16), (33, 200, 128), (700, 1001, 1001)])
@pytest.mark.parametrize("kind", SCALE_TYPES)
def test_products_equal_float64(kind, shape):
    matrix, weights = make_matrix(kind, *shape)
    x = np.random.default_rng(0).standard_normal((3, shape[1]), np.float32)
    assert_close(dequantize(matrix), weights, 2e-7)
    assert_close(multiply(x, matrix), x @ weights.T, 2e-6)
    stack = Stack((matrix, weights[:1].astype(FLOAT32), matrix))
    assert_close(multiply(x, stack), x @ np.vstack([weights, weights[:1], weights]).T, 2e-6)


@pytest.mark.parametrize("group_size", [16, 45])
@pytest.mark.parametrize("kind", SCALE_TYPES)
def test_cutting_and_joining_change_no_weight(kind, group_size):
    matrix, _ = make_matrix(kind, 7, 45, group_size)
    whole = dequantize(matrix)
    for start, stop in itertools.combinations_with_replacement([0, 3, 8, 16, 21, 32, 45], 2):
        runs = [select(matrix, rows, range(start, stop)) for rows in (range(4, 7), range(2))]
        assert np.array_equal(dequantize(join(runs)), whole[[4, 5, 6, 0, 1], start:stop])


def test_a_product_never_unpacks_the_whole_matrix():
    matrix, x = make_matrix("zeros", 2048, 2048, 128)[0], np.ones((1, 2048), FLOAT32)
    tracemalloc.start()
    multiply(x, matrix)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2048 * 2048 * 2


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_rounding_is_to_the_nearest_code(size):
    weights = size * np.random.default_rng(0).standard_normal((9, 301), np.float32)
    weights[0], weights[1], weights[2, :128] = 0, np.abs(weights[1]), 0
    weights[3, 5] *= 1000

    errors = np.abs(dequantize(quantize(weights, ON_LOAD_SCHEMES["fp8"])) - weights)
    smallest_code = np.abs(weights).max(axis=1, keepdims=True) / 448 / 512
    assert (errors <= np.maximum(np.abs(weights) / 16, smallest_code / 2)).all()

    errors = np.abs(dequantize(quantize(weights, ON_LOAD_SCHEMES["int4"])) - weights)
    for group in (slice(0, 128), slice(128, 256), slice(256, None)):
        span = weights[:, group].max(axis=1, initial=0) - weights[:, group].min(axis=1, initial=0)
        assert (errors[:, group].max(axis=1) <= 0.51 * span / 15).all()
