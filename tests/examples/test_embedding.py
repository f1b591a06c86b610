import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def run(*command, cwd):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_cython_extension(tmp_path):
    run("meson", "setup", ".", ROOT / "examples/cython_extension", cwd=tmp_path)
    run("meson", "compile", cwd=tmp_path)
    script = (
        "import numpy as np, averaging\n"
        "a = np.arange(1e6)\n"
        "averaging.average(a, 3 * a, a)\n"
        "print((a == 2 * np.arange(1e6)).all())"
    )
    assert run(sys.executable, "-c", script, cwd=tmp_path) == "True\n"


def test_the_c_program_as_a_meson_superproject(tmp_path):
    project = shutil.copytree(ROOT / "examples/c_program", tmp_path / "project")
    shutil.copytree(ROOT / "src", project / "subprojects/towercore/src", symlinks=True)
    for name in ("meson.build", "meson.options"):
        shutil.copy(ROOT / name, project / "subprojects/towercore")
    run("meson", "setup", "build", "-Doptimization=1", cwd=project)
    run("meson", "compile", "-C", "build", cwd=project)
    assert run("build/channels", cwd=project).splitlines() == [
        "red 1 4, grey 3 6",
        "one value short: the shapes or item sizes of the arrays do not fit each other",
    ]
    assert not list((project / "build").rglob("*.pyx.c"))
