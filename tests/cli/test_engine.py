import argparse
import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto

from pyruntime.cli.engine import add_parser
from pyruntime.engine.build import build_engine
from pyruntime.errors import InvalidArgument
from tests.engine import models


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYRUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    models.double(tmp_path / "m.onnx", TensorProto.BFLOAT16)
    return tmp_path


def engine(command):
    parser = argparse.ArgumentParser()
    add_parser(parser.add_subparsers())
    args = parser.parse_args(["engine", *command.split()])
    assert args.run(args) == 0


def test_build_writes_the_engine_of_its_profiles(folder, capsys):
    engine("build m.onnx -o m.engine --profile x=0x4:2x4:8x4 --profile x=16x4")
    expected = build_engine("m.onnx", [models.ROWS[0], {"x": [(16, 4)] * 3}])
    assert (folder / "m.engine").read_bytes() == expected
    assert capsys.readouterr().out.startswith(f"m.engine: {len(expected):,} bytes")


def test_a_failure_inside_tensorrt_is_one_line(folder, pytestconfig):
    (folder / "m.onnx").write_text("not a model")
    command = ["engine", "build", folder / "m.onnx", "-o", folder / "m.engine"]
    result = subprocess.run(
        [sys.executable, "-m", "pyruntime", *command],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and "onnx_path: TensorRT cannot read" in line


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("build m.onnx -o m.engine", "x: expected a profile"),
        ("build m.onnx -o m.engine --profile x", "expected NAME=MIN:OPT:MAX"),
        ("build m.onnx -o m.engine --profile x=1x4,x=2x4", "once for each input"),
        ("build m.onnx -o m.engine --profile x=onex4", "x: expected shapes like"),
        ("build m.onnx -o m.engine --profile x=1x4:2x4", r"\(min, opt, max\)"),
        ("build m.onnx -o ./m.onnx --profile x=1x4", "got the input m.onnx"),
        ("build m.onnx -o absent/m.engine", "an existing folder"),
        ("build m.onnx -o .", "expected a file"),
        ("inspect absent.engine", "cannot read absent.engine"),
        ("run m.engine x.npy", "expected NAME=FILE.npy"),
        ("run m.engine x=absent.npy", "x: cannot read absent.npy"),
        ("run m.engine x=m.onnx", "x: cannot read m.onnx as a .npy file"),
        ("run m.engine -o m.engine", "got the input m.engine"),
    ],
)
def test_bad_arguments_are_refused_and_lose_nothing(folder, command, message):
    (folder / "m.engine").write_bytes(b"earlier work")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(InvalidArgument, match=message):
        engine(command)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.gpu
def test_build_inspect_and_run(capsys):
    engine("build m.onnx -o m.engine --profile x=1x4:2x4:8x4")
    engine("inspect m.engine")
    text = capsys.readouterr().out
    assert "input x: bfloat16 (-1, 4)" in text and "profile 0, x: (1, 4) to (8, 4)" in text
    engine("inspect m.engine --json")
    report = json.loads(capsys.readouterr().out)
    assert report["profiles"] == [{"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}]
    assert report["outputs"][0]["dtype"] == "bfloat16"

    x = np.arange(12, dtype=np.float32).reshape(4, 3).T  # saved in Fortran order
    np.save("x.npy", x)
    engine("run m.engine x=x.npy -o out.npz")
    assert capsys.readouterr().out == "y: bfloat16 (3, 4)\n"
    np.testing.assert_array_equal(np.load("out.npz")["y"], 2 * x, strict=True)
    with pytest.raises(InvalidArgument, match="z: expected one of x"):
        engine("run m.engine z=x.npy")
    np.save("x.npy", x.astype(np.float64))
    with pytest.raises(InvalidArgument, match="x: expected dtype bfloat16, got float64"):
        engine("run m.engine x=x.npy")
