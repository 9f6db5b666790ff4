import argparse
import re

import pytest

from pyruntime.cli import doctor
from pyruntime.errors import MissingDependency
from pyruntime.memory.cuda import gpu_present

GPU_CHECKS = ["CuPy", "GPU", "Bindings", "NVRTC", "Headers", "cuBLAS"]


def run_doctor(capsys):
    parser = argparse.ArgumentParser()
    doctor.add_parser(parser.add_subparsers())
    args = parser.parse_args(["doctor"])
    status = args.run(args)
    output = capsys.readouterr().out
    rows = re.findall(r"^(ok|FAILED|absent|skipped) +(\w+)", output, re.MULTILINE)
    return status, {name: outcome for outcome, name in rows}, output


@pytest.mark.skipif(gpu_present(), reason="needs a machine with no GPU")
def test_without_a_gpu_nothing_unchecked_is_called_ok(capsys):
    status, outcomes, output = run_doctor(capsys)
    assert status == 0
    assert {outcomes[name] for name in [*GPU_CHECKS, "NCCL"]} == {"skipped"}
    assert (outcomes["Driver"], outcomes["TensorRT"]) == ("absent", "ok")
    assert "nvidia-smi" in output and "only the cpu back end" in output


@pytest.mark.gpu
def test_a_working_install_passes(capsys):
    status, outcomes, output = run_doctor(capsys)
    assert (status, {outcomes[name] for name in ["Driver", *GPU_CHECKS]}) == (0, {"ok"}), output


def test_a_missing_mpi_library_is_optional_and_has_a_fix(capsys, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", "libabsent.so")
    (check,) = (check for check in doctor.checks() if check.name == "MPI")
    assert doctor.report(check)
    found, fix = capsys.readouterr().out.splitlines()
    assert found.startswith("absent") and "Open MPI" in fix


def test_a_broken_requirement_fails_with_its_cause_and_one_fix(capsys):
    def find():
        raise MissingDependency("x cannot be imported: run this") from OSError("no\n  libx.so")

    assert not doctor.report(doctor.Check("X", find, "run that", needs_gpu=False))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "FAILED X x cannot be imported: no libx.so",
        "fix: run that",
    ]
