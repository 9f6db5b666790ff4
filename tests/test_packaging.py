import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_a_wheel_built_from_the_sdist_holds_every_module_and_kernel(tmp_path):
    project = tmp_path / "project"
    for folder in ("pyruntime", "cuda_src"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("*.pyc"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        shutil.copy(file, project)
    expected = {
        f"pyruntime/{file.relative_to(project)}".replace("pyruntime/pyruntime/", "pyruntime/")
        for file in project.glob("*/**/*")
        if file.is_file()
    }
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, project]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
