import re

import pytest

from pyruntime.dtypes import BFLOAT16
from pyruntime.executor.fitting import model_bytes, too_large
from pyruntime.models.architecture import read_architecture

GB = 10**9
LLAMA_7B = read_architecture({"model_type": "llama"}).model


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (12 * GB, r'room for 10,000,000,000\. With quantization="fp8" .* take 7,00\d,\d{3},\d{3}$'),
        (6 * GB, r'room for 4,000,000,000\. With quantization="int4" .* take 3,9\d\d,\d{3},\d{3}$'),
        (
            3 * GB,
            r"The weights take 13,476,831,232 bytes, and there is room for 1,000,000,000\. "
            r'Even with quantization="int4" they would take 3,9\d\d,\d{3},\d{3}$',
        ),
        (1 * GB, r"1,000,000,000 are free\. The weights take 13,476,831,232 bytes$"),
        (14 * GB, r'12,000,000,000\. A lower kv_cache_bytes, .* room\. With quantization="fp8"'),
    ],
)
def test_the_error_has_the_size_and_what_would_fit(free, advice):
    needed = model_bytes(LLAMA_7B, BFLOAT16) + 2 * GB
    message = str(too_large(0, LLAMA_7B, BFLOAT16, needed, free))
    assert re.search(r"[\d,]{14} bytes are needed.* [\d,]+ are free", message)
    assert re.search(advice, message)
