"""One rank's share of a decode step over a million tokens on the 8B shape, without the links.

The projection adds an assumed cost for each collective. Nothing here runs on several GPUs.
"""

from collections.abc import Iterator

import cupy
import numpy as np

from pyruntime.backends.choice import create_backend
from pyruntime.checkpoints.loading import random_weights, weight_bytes
from pyruntime.checkpoints.weights import on_rank
from pyruntime.dtypes import BFLOAT16, FLOAT32
from pyruntime.kernels.arguments import PAGE_SIZE, Shard, TokenBatch, Window
from pyruntime.layers.step import LayerCache, Step
from pyruntime.models.architecture import read_architecture
from pyruntime.parallel.group import Group
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result
from scripts.benchmarks.shapes import SHAPES

CONTEXT = 2**20
ASSUMED_COLLECTIVE_MICROSECONDS = 15  # of about 8 KB over NVLink, where latency is all
COLLECTIVES_A_LAYER = 3


def run() -> Iterator[Result]:
    for ranks in (2, 4, 8):
        yield from _one_share(ranks)
        cupy.get_default_memory_pool().free_all_blocks()


def _one_share(ranks: int) -> list[Result]:
    config, group = read_architecture(SHAPES["8B"]), Group()
    group.shard = Shard(ranks - 1, ranks)  # holds the newest page; its collectives do nothing
    backend = create_backend("cuda", None, "bfloat16", BFLOAT16, 1)
    device, pages = backend.device, CONTEXT // PAGE_SIZE // ranks
    with device.activate():
        declared = on_rank(config.model, group.shard)
        model, sizes = random_weights(declared, device, BFLOAT16), config.sizes
        cache = timing.random_normal(
            (pages, 2, sizes.kv_heads, PAGE_SIZE, sizes.head_size), BFLOAT16
        )
        indices = ([0], [CONTEXT - 1], [np.random.default_rng(0).permutation(pages)])
        rows, positions, table = (device.upload(np.array(each, np.int32)) for each in indices)
        plans: dict[object, object] = {}
        batch = TokenBatch(rows, positions, table, group.shard, plans=plans)
        caches = [LayerCache(cache.copy(), Window(), batch) for _ in model.blocks]
        step = Step(backend, group, cupy.ones((1, CONTEXT), np.int32), caches)
        logits = device.empty((1, sizes.vocabulary), FLOAT32)

        def decode() -> None:
            plans.clear()
            with backend.scratch():
                backend.linear(model.forward(step), model.head, out=logits)

        decode()
        if not 0 < logits.get().std() < np.inf:
            raise AssertionError("expected finite logits")
        share = timing.median_microseconds(backend.capture(decode), device.stream) / 1e3
    read = (
        len(caches) * cache.nbytes + weight_bytes(declared, BFLOAT16) - model.embedding.table.nbytes
    )
    links = sizes.layers * COLLECTIVES_A_LAYER * ASSUMED_COLLECTIVE_MICROSECONDS / 1e3
    case = f"8B, 1M tokens, {ranks} ranks"
    return [
        Result(
            "Helix, one rank's share", case, "ms", share, limit=1e3 * read / timing.copy_bandwidth()
        ),
        Result("Helix, projected step", case, "ms", share + links),
    ]
