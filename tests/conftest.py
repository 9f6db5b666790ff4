import functools
import gc
import os
from pathlib import Path

import pytest

from pyruntime.memory.cuda import cupy, gpu_present
from pyruntime.memory.lifetimes import release_finished
from tests.gate import Gate
from tests.tiny import save_tiny


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail every GPU test that would be skipped"
    )
    parser.addoption(
        "--large-models", action="store_true", help="also run tests that download gigabytes"
    )
    parser.addoption(
        "--exact-allocations",
        action="store_true",
        help="bypass CuPy's pool, so that memcheck sees every overrun",
    )


def pytest_configure(config):
    if config.getoption("exact_allocations"):
        cupy.cuda.set_allocator(None)
    if workers := config.getoption("numprocesses", None):
        # Otherwise torch and NumPy start a thread for every core in every worker.
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // workers)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_present():
        pytest.skip("no NVIDIA GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("gpu") and item.config.getoption("require_gpu"):
        report.outcome = "failed"
        report.longrepr = f"--require-gpu forbids this skip: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Maps a name of tests/tiny.py to its checkpoint's folder and its transformers model."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_tiny(name, folder)

    return save


@pytest.fixture(scope="session")
def hub_model():
    """Maps a hub id to a folder: the one of that name in $PYRUNTIME_TEST_MODELS, or a download."""

    def find(repo, patterns=("*.json", "*.safetensors", "*.jinja")):
        if folder := os.environ.get("PYRUNTIME_TEST_MODELS"):
            return Path(folder, repo.split("/")[-1])
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(repo, allow_patterns=list(patterns)))

    return find


@pytest.fixture
def collector_off():
    """For tests that look for pauses: a full collection stops this process for about a second."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def gate():
    cupy.cuda.Device().synchronize()
    release_finished(wait=True)
    gate = Gate()
    yield gate
    gate.open()
    cupy.cuda.Device().synchronize()


@pytest.fixture
def side():
    return cupy.cuda.Stream(non_blocking=True)
