"""Jobs and cache layouts without an executor."""

from pyruntime.dtypes import FLOAT32
from pyruntime.kernels.arguments import Window
from pyruntime.kvcache.layout import CacheLayout
from pyruntime.requests.job import JobLimits

EVERYTHING = Window()


def job_limits(
    architecture, dtype=FLOAT32, length=1024, max_beam_width=4, window=EVERYTHING, ranks=1
):
    specs = [block.mixer.cache for block in architecture.model.blocks]
    cache = CacheLayout.of(specs, dtype, length, window, ranks)
    return JobLimits(architecture, dtype, length, max_beam_width, cache, cache_frames=2**30)
