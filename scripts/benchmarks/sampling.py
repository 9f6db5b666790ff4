"""Times the decoder's whole step on 128,256 float32 logits: python -m scripts.benchmarks.sampling

The logits are normal with standard deviation 3, in 8 sets that one CUDA graph runs through.
"""

import functools
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np
import torch

from pyruntime.decoding.batch import BatchDecoder
from pyruntime.decoding.settings import DecodeSettings
from pyruntime.memory.device import CudaDevice, Device, HostDevice
from scripts.benchmarks import timing
from scripts.benchmarks.results import Result

VOCAB_SIZE = 128_256
BATCH_SIZES = (1, 32, 256)
NUM_SETS = 8
HISTORY = 2000  # tokens at the start, half of them prompt
POSITIONS = 8192  # every timed step appends a token
CHECKED_ROWS = 3

CASES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-k 50, top-p 0.9": {"top_k": 50, "top_p": 0.9},
    "top-p 0.9": {"temperature": 1.0, "top_p": 0.9},
}
PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.2}
# FlashInfer 0.6.18 on an H200 by the same method, for each batch size. It takes minutes to compile.
RECORDED_FLASHINFER = {"top-k 50, top-p 0.9": (51, 66, 137), "top-p 0.9": (51, 76, 232)}


def _started(device: Device, seeds: list[int], options: dict[str, Any]) -> BatchDecoder:
    """A decoder that allows beams, as the executor's does, with a request for each seed."""
    decoder = BatchDecoder(device, len(seeds), POSITIONS, VOCAB_SIZE, max_beam_width=4)
    for row, seed in enumerate(seeds):
        settings = DecodeSettings.create(
            {"random_seed": seed, **options},
            vocab_size=VOCAB_SIZE,
            max_new_tokens=POSITIONS - HISTORY,
        )
        history = np.random.default_rng(seed).integers(VOCAB_SIZE, size=HISTORY)
        decoder.start(row, history.tolist(), HISTORY // 2, settings)
    return decoder


def _check(decoder: BatchDecoder, logits: Any, rows: Any, options: dict[str, Any]) -> None:
    checked = np.unique(np.linspace(0, len(rows) - 1, CHECKED_ROWS).astype(int)).tolist()
    decoder.step(logits, rows)
    ours = decoder.report()()
    twin = _started(HostDevice(), checked, options)
    twin.step(np.stack([logits[row].get() for row in checked]), np.arange(len(checked)))
    expected = twin.report()()
    for index, row in enumerate(checked):
        if ours.of(row).tokens != expected.of(index).tokens:
            raise AssertionError(f"{options}, row {row}: {ours.of(row)}, not {expected.of(index)}")


def _step_microseconds(device: Device, sets: list[Any], options: dict[str, Any]) -> float:
    batch = len(sets[0])
    with device.activate():
        decoder = _started(device, list(range(batch)), options)
        rows = device.upload(np.arange(batch, dtype=np.int32))
        _check(decoder, sets[0], rows, options)
        calls = [functools.partial(decoder.step, logits, rows) for logits in sets]
        elapsed = timing.graph_microseconds(timing.repeated(calls))
        report = decoder.report()()
    if any(report.of(row).finish_reason for row in range(batch)):
        raise AssertionError("a row finished while it was being timed")
    return elapsed


def run() -> Iterator[Result]:
    device = CudaDevice()
    torch.manual_seed(0)
    for column, batch in enumerate(BATCH_SIZES):
        tensors = [3 * torch.randn(batch, VOCAB_SIZE, device="cuda") for _ in range(NUM_SETS)]
        sets = [cupy.from_dlpack(tensor) for tensor in tensors]
        torch.cuda.synchronize()
        for name, options in CASES.items():
            if name in RECORDED_FLASHINFER:
                peers = {"FlashInfer (recorded)": float(RECORDED_FLASHINFER[name][column])}
            else:
                calls = [functools.partial(torch.argmax, tensor, dim=1) for tensor in tensors]
                peers = {"torch.argmax": timing.torch_graph_microseconds(timing.repeated(calls))}
            case, plain = f"{name}, batch {batch}", _step_microseconds(device, sets, options)
            penalised = _step_microseconds(device, sets, options | PENALTIES)
            yield Result("Sampling", case, "us", plain, peers)
            yield Result("Sampling with penalties", case, "us", penalised, {"without": plain})


if __name__ == "__main__":
    print(*run(), sep="\n")
