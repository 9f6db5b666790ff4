"""Your own kernel, a TensorRT engine and the Helix merge, on one stream and with no copies.

Needs a GPU, TensorRT and onnx.
"""

import tempfile
from pathlib import Path

import cupy
import numpy as np
import onnx

from pyruntime import TllmRuntime, build_engine, helix_post_process, load_kernels

SHARDS, TOKENS, HEADS, HEAD_SIZE = 4, 3, 2, 64

FILL = r"""
#include <cuda_fp16.h>

// Every value of shard i becomes i.
extern "C" __global__ void fill(half* out, int shard_size) {
  out[blockIdx.x * shard_size + threadIdx.x] = __int2half_rn(blockIdx.x);
}
"""
DOUBLE = """
<ir_version: 9, opset_import: ["": 20]>
doubler (float16[4, 3, 128] x) => (float16[4, 3, 128] y) { y = Add(x, x) }
"""

with tempfile.TemporaryDirectory() as folder:
    onnx.save(onnx.parser.parse_model(DOUBLE), Path(folder, "double.onnx"))
    runtime = TllmRuntime(build_engine(Path(folder, "double.onnx")))
fill = load_kernels(FILL, "fill")["fill"]

with runtime.stream:
    parts = cupy.empty((SHARDS, TOKENS, HEADS * HEAD_SIZE), np.float16)
    fill(SHARDS, parts[0].size, parts, parts[0].size)
    doubled = runtime(x=parts)["y"]
    # With equal statistics, the merge is the mean of the shards: (0 + 2 + 4 + 6) / 4.
    stats = cupy.ones((SHARDS, TOKENS, HEADS, 2), np.float32)
    merged = helix_post_process(doubled, stats).get()

assert (merged == 3).all()
print(merged.shape, merged[0, :4])
