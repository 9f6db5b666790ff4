"""Decode attention over shuffled pages of a latent cache, with DeepSeek's sizes."""

from collections.abc import Iterator

import cupy
import numpy as np

from pyruntime.dtypes import BFLOAT16
from pyruntime.kernels.arguments import PAGE_SIZE, TokenBatch, Window
from pyruntime.kernels.attention import attend
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result

KEY_SIZE, VALUE_SIZE, SCALE = 576, 512, 0.07
SHAPES = ((64, 8192), (4, 131_072))  # (batch, context)


def run() -> Iterator[Result]:
    for batch, context in SHAPES:
        case, keys = f"{batch} x {context:,}", batch * context
        limit = 2 * keys * KEY_SIZE / timing.copy_bandwidth() * 1e6
        yield Result("Latent decode, 16 heads", case, "us", _time(batch, context, 16), limit=limit)
        speed = 2e-6 * keys * 128 * (KEY_SIZE + VALUE_SIZE) / _time(batch, context, 128)
        yield Result("Latent decode, 128 heads", case, "TFLOP/s", speed)


def _time(rows: int, context: int, heads: int) -> float:
    """As in a model, the calls share a plan."""
    table = np.random.default_rng(0).permutation(rows * context // PAGE_SIZE).reshape(rows, -1)
    cache = timing.random_normal((table.size, 1, 1, PAGE_SIZE, KEY_SIZE), BFLOAT16)
    queries = timing.random_normal((rows, heads, KEY_SIZE), BFLOAT16)
    positions, out = (
        cupy.full(rows, context - 1, np.int32),
        cupy.empty_like(queries[..., :VALUE_SIZE]),
    )
    batch = TokenBatch(None, positions, cupy.asarray(table, np.int32), plans={})
    time = timing.graph_microseconds(
        [lambda: attend(queries, cache, batch, Window(), SCALE, out)] * 10
    )
    keys = cache[batch.page_table[0]].reshape(context, KEY_SIZE).astype(np.float32)
    weights = cupy.exp(SCALE * queries[0].astype(np.float32) @ keys.T)
    expected = weights @ keys[:, :VALUE_SIZE] / weights.sum(1, keepdims=True)
    timing.check_close(out[0], expected, 1e-2, f"latent decode with {heads} heads")
    return time
