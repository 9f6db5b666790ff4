"""The error for a model that is too large for its GPU, with what would fit instead."""

import numpy as np

from pyruntime.checkpoints.loading import weight_bytes
from pyruntime.checkpoints.quantized.config import ON_LOAD, ON_LOAD_SCHEMES, Quantization
from pyruntime.checkpoints.quantized.plan import packed_bytes, plan_packed
from pyruntime.errors import OutOfMemory
from pyruntime.layers.model import Model
from pyruntime.models.packed_weights import random_sources


def model_bytes(planned: Model, dtype: np.dtype) -> int:
    return weight_bytes(planned, dtype) + packed_bytes(planned)


def too_large(gpu: int, planned: Model, dtype: np.dtype, needed: int, free: int) -> OutOfMemory:
    """`needed` includes the weights of `planned`."""
    weights = model_bytes(planned, dtype)
    room, advice = free - (needed - weights), [f"The weights take {weights:,} bytes"]
    if room > 0:
        advice[0] += f", and there is room for {room:,}"
    if weights < free:
        advice.append("A lower kv_cache_bytes, max_batch_size or max_step_tokens makes more room")
    if room > 0 and not packed_bytes(planned):
        advice += _quantization_that_fits(planned, dtype, room)
    return OutOfMemory(
        f"GPU {gpu} has too little memory: {needed:,} bytes are needed for the weights, working "
        f"memory and KV cache, and {free:,} are free. {'. '.join(advice)}"
    )


def _quantization_that_fits(model: Model, dtype: np.dtype, room: int) -> list[str]:
    for name, scheme in ON_LOAD_SCHEMES.items():
        sources = random_sources(model, Quantization(ON_LOAD, (scheme,)), prefix="")
        if (size := model_bytes(plan_packed(model, sources), dtype)) <= room:
            return [f'With quantization="{name}" on the cuda back end the weights take {size:,}']
    return [f'Even with quantization="{name}" they would take {size:,}']
