"""Decode and prefill attention over shuffled pages, 32 heads on 8 of size 128."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import cupy
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from pyruntime import paged_attention, to_torch
from pyruntime.dtypes import BFLOAT16, ceil_div
from pyruntime.kernels.arguments import PAGE_SIZE
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
# (batch, context): FlashInfer's microseconds, recorded on an H200 by the same method.
DECODE_SHAPES = {(1, 1024): 9.2, (1, 131_072): 139.7, (64, 2048): 136.0, (256, 1024): 265.3}
PREFILL_LENGTHS = (4096, 32_768)
CHUNKS = ((16, 65_536), (512, 32_768))  # (queries, context)


def run() -> Iterator[Result]:
    for (batch, context), recorded in DECODE_SHAPES.items():
        peers = {"FlashInfer (recorded)": recorded}
        yield _time_decode(f"{batch} x {context:,}", [context] * batch, peers)
    for case, contexts in _uneven_mixes().items():
        yield _time_decode(case, contexts, {})
    for length in PREFILL_LENGTHS:
        yield _time_prefill(f"{length:,} tokens", [(length, length)], with_peer=True)
    for queries, context in CHUNKS:
        yield _time_prefill(f"the last {queries} of {context:,}", [(queries, context)])
    yield _time_prefill("3,072 beside 32 x 32", [(3072, 3072)] + [(32, 32)] * 32)


def _uneven_mixes() -> dict[str, list[int]]:
    random = np.random.default_rng(0)
    heavy_tailed = np.minimum(128 * (1 + random.pareto(1.0, 256)), 131_072)
    return {
        "65,536 beside 63 x 192": [65_536] + [192] * 63,
        "4 x 30,000 beside 252 x 300": [30_000] * 4 + [300] * 252,
        "48, uniform up to 8,192": random.integers(1, 8193, 48).tolist(),
        "256, Pareto from 128": heavy_tailed.astype(int).tolist(),
    }


class _Batch:
    """Sequences of (queries, context), whose queries are their last tokens."""

    def __init__(self, sequences: Sequence[tuple[int, int]]) -> None:
        self._sequences = sequences
        pages = np.array([ceil_div(context, PAGE_SIZE) for _, context in sequences])
        table = np.zeros((len(pages), pages.max()), np.int32)
        table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(0).permutation(
            pages.sum()
        )
        counts = [queries for queries, _ in sequences]
        positions = np.concatenate([np.arange(end - count, end) for count, end in sequences])
        rows = np.repeat(np.arange(len(counts)), counts)
        q = timing.random_normal((sum(counts), HEADS, HEAD_SIZE), BFLOAT16)
        cache = timing.random_normal((pages.sum(), 2, KV_HEADS, PAGE_SIZE, HEAD_SIZE), BFLOAT16)
        self._arrays = (q, cache, cupy.asarray(table), cupy.asarray(positions, np.int32))
        self._rows = cupy.asarray(rows, np.int32) if max(counts) > 1 else None

    def attend(self) -> Any:
        return paged_attention(*self._arrays, rows=self._rows)

    def dense_calls(self) -> Iterator[Callable[[], torch.Tensor]]:
        """torch's attention over a dense copy of each sequence's keys."""
        q, cache, table, _ = map(to_torch, self._arrays)
        for row, queries in enumerate(q.split([count for count, _ in self._sequences])):
            count, context = self._sequences[row]
            pages = cache[table[row, : ceil_div(context, PAGE_SIZE)].long()].permute(1, 2, 0, 3, 4)
            keys, values = pages.reshape(2, 1, KV_HEADS, -1, HEAD_SIZE)[..., :context, :]
            yield partial(
                scaled_dot_product_attention,
                *(queries.transpose(0, 1)[None], keys, values),
                attn_mask=causal_lower_right(count, context),
                enable_gqa=True,
            )

    def check(self, what: str) -> None:
        expected = torch.cat([call()[0].transpose(0, 1) for call in self.dense_calls()])
        timing.check_close(self.attend(), expected.float().cpu().numpy(), 1e-2, what)


def _time_decode(case: str, contexts: list[int], peers: dict[str, float]) -> Result:
    moved = sum(contexts) * KV_HEADS * HEAD_SIZE * 4
    sequences = [(1, context) for context in contexts]
    batches = [_Batch(sequences) for _ in range(timing.count_input_sets(moved))]
    batches[0].check(f"decode attention, {case}")
    time = timing.graph_microseconds(timing.repeated([batch.attend for batch in batches]))
    limit = moved / timing.copy_bandwidth() * 1e6
    return Result("Decode attention", case, "us", time, peers, limit)


def _time_prefill(case: str, sequences: list[tuple[int, int]], with_peer: bool = False) -> Result:
    batches = [_Batch(sequences) for _ in range(2)]
    batches[0].check(f"prefill attention, {case}")
    pairs = sum(count * (context - (count - 1) / 2) for count, context in sequences)
    megaflop = 4e-6 * pairs * HEADS * HEAD_SIZE  # a microsecond, this is TFLOP/s
    speed = megaflop / timing.graph_microseconds([batch.attend for batch in batches])
    peers = {}
    if with_peer:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            dense = [call for batch in batches for call in batch.dense_calls()]
            peers["torch flash"] = megaflop / timing.torch_graph_microseconds(dense)
    return Result("Prefill attention", case, "TFLOP/s", speed, peers)
