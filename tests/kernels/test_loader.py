"""The kernel cache and the install, as a new process meets them."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

MERGE = """
import numpy as np
from pyruntime import helix_post_process
from pyruntime.memory.cuda import cupy

o, stats = cupy.asarray(np.full((2, 1, 8), 3, "f2")), cupy.asarray(np.ones((2, 1, 1, 2), "f4"))
print(helix_post_process(o, stats).get().sum())
"""


def start(cache, before=""):
    environment = {
        **os.environ,
        "CUPY_CACHE_DIR": str(cache),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", before + MERGE]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def last_line(process):
    return process.communicate()[0].splitlines()[-1]


def test_processes_share_a_cache_and_rebuild_a_damaged_one(tmp_path):
    assert [last_line(each) for each in [start(tmp_path), start(tmp_path)]] == ["24.0"] * 2
    (entry,) = tmp_path.glob("*.cubin")
    whole, written = entry.read_bytes(), entry.stat().st_mtime_ns
    assert (last_line(start(tmp_path)), entry.stat().st_mtime_ns) == ("24.0", written)
    entry.write_bytes(whole[: len(whole) // 2])
    assert last_line(start(tmp_path)) == "24.0"
    assert len(entry.read_bytes()) == len(whole)


def test_a_cache_that_cannot_be_written_costs_a_warning():
    output = start("/proc").communicate()[0]
    assert "compiling in memory" in output and output.endswith("24.0\n")


def test_a_cache_that_cannot_be_made_is_named():
    assert "point CUPY_CACHE_DIR elsewhere" in last_line(start("/proc/cache"))


@pytest.mark.parametrize(
    ("visible", "outcome"), [("0", "cupy cannot be imported"), ("", "chose cpu")]
)
def test_without_cupy_auto_falls_back_only_if_there_is_no_gpu(tmp_path, visible, outcome):
    program = f"""
import os, sys
sys.modules["cupy"], os.environ["CUDA_VISIBLE_DEVICES"] = None, {visible!r}
from pyruntime.backends.choice import resolve_name
sys.exit("chose " + resolve_name("auto"))
"""
    assert outcome in last_line(start(tmp_path, program))


def test_without_cupy_the_error_has_the_install_command(tmp_path):
    line = last_line(start(tmp_path, "import sys; sys.modules['cupy'] = None"))
    assert "MissingDependency: cupy cannot be imported: run pip install '.[cuda1" in line
