"""Saves each checkpoint with logits.npy: transformers' logits on its dequantised weights."""

import contextlib
import multiprocessing
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from scripts.quantized_fixtures.recipes import DENSE, WITH_EXPERTS
from scripts.quantized_fixtures.reference import reference_logits
from scripts.quantized_fixtures.source import dense, with_experts

TESTS = Path(__file__).parents[2] / "tests/quantized"
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors")


def save_checkpoint(make_source, writer, target):
    target.mkdir(parents=True, exist_ok=True)
    # Some writers leave logs in the current folder.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        writer(make_source(), Path(scratch))
        for file in Path(scratch).iterdir():
            if file.name in KEPT_FILES:
                shutil.copyfile(file, target / file.name)


def save_logits(make_source, target):
    np.save(target / "logits.npy", reference_logits(make_source(), target))


def run_apart(step, *arguments):
    """In a process of its own, because the writers replace transformers' classes of experts."""
    process = multiprocessing.get_context("fork").Process(target=step, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"{step.__name__} failed for {arguments[-1]}")


for name in sys.argv[1:] or [*DENSE, *WITH_EXPERTS]:
    if name in DENSE:
        make_source, writer, target = dense, DENSE[name], TESTS / "written" / name
    else:
        family, width, writer = WITH_EXPERTS[name]
        make_source, target = partial(with_experts, family, width), TESTS / "written_experts" / name
    run_apart(save_checkpoint, make_source, writer, target)
    run_apart(save_logits, make_source, target)
