import importlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from support.ranks import launch

import towercore as tc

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
        "averaging.average_rows(np.stack([a, 3 * a]), a)\n"
        "print((a == 4 * np.arange(1e6)).all())"
    )
    assert run(sys.executable, "-c", script, cwd=tmp_path) == "True\n"


def test_the_compiled_loop_on_threads_and_on_ranks(tmp_path):
    run("meson", "setup", ".", ROOT / "examples/compiled_loop", "-Doptimization=0", cwd=tmp_path)
    run("meson", "compile", cwd=tmp_path)
    script = shutil.copy(ROOT / "examples/compiled_loop/solve.py", tmp_path)
    on_threads = run(sys.executable, script, cwd=tmp_path)
    assert "the middle is at 50.0 degrees" in on_threads
    assert launch(3, script, "--mpi", cwd=tmp_path) == (0, on_threads)


def test_the_memoryview_forms(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("memoryviews.pyx"), tmp_path)
    project = (ROOT / "examples/cython_extension/meson.build").read_text()
    (tmp_path / "meson.build").write_text(project.replace("averaging", "memoryviews"))
    run("meson", "setup", "build", "-Doptimization=0", cwd=tmp_path)
    run("meson", "compile", "-C", "build", cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "build")
    views = importlib.import_module("memoryviews")
    ok, mismatch, unsupported = 0, 2, 3

    rows, buffer = np.arange(6, dtype="f4").reshape(3, 2).T, np.zeros(8, "f4")[::2]
    assert views.pack(rows, buffer, np.array([1, 3])) == ok
    assert buffer.tolist() == [0, 1, 3, 5]
    assert views.unpack(rows, buffer, np.array([3, 1])) == ok
    assert rows.tolist() == [[0, 1, 3], [5, 3, 5]]
    assert views.pack(rows[:, :2], buffer, None) == ok
    assert buffer.tolist() == [0, 1, 5, 3]
    for lengths in ([4, 0], [4], [1, 1]):
        assert views.pack(rows, buffer, np.array(lengths)) == mismatch

    whole, parts = np.arange(1, 7, dtype="i2").reshape(2, 3), np.ones((2, 2, 2), "i2")
    assert views.partition(whole, 1, parts) == ok
    assert parts.tolist() == [[[1, 2], [4, 5]], [[3, 0], [6, 0]]]
    back = np.zeros((3, 2), "i2").T
    assert views.unpartition(back, 1, parts) == ok
    assert back.tolist() == whole.tolist()

    total, mean, maximum = 0, 1, 3
    for dtype in ("i2", "u1", "f4", "c16"):
        rows = np.array([[1, 200], [3, 4]], dtype)
        assert views.reduce(total, rows, rows[0], np.array([1.0, 2.0])) == ok
        assert rows[0].tolist() == [7, 208]
        assert views.reduce(mean, rows, rows[0], np.ones(3)) == mismatch
    for dtype, largest in [("i2", 1), ("u1", 255)]:
        rows = np.array([[1], [-1]]).astype(dtype)
        assert views.reduce(mean, rows, rows[0], None) == unsupported
        assert (views.reduce(maximum, rows, rows[0], None), rows[0, 0]) == (ok, largest)

    with tc.MirroredStrategy(2) as strategy:
        wholes = [np.arange(5.0**ndim).reshape((5,) * ndim) for ndim in (1, 2, 3)]
        sharded = [strategy.shard(whole, -1, halo=1) for whole in wholes]
        assert strategy.for_each_tower(views.wrap_last_axis, *sharded).values == (ok, ok)
    for whole, u in zip(wholes, sharded, strict=True):
        assert np.array_equal(u.values[1], whole[..., [2, 3, 4, 0]])

    def with_plans():
        ctx = tc.current_tower_context()
        arrays = [np.full((2,) * ndim, 1.0 + ctx.tower_id) for ndim in (1, 2, 3)]
        plans = tuple(ctx.plan_ghosts(x, [1 - ctx.tower_id]) for x in arrays)
        assert views.fill_and_add_back(plans[::-1], *arrays) != ok
        assert views.fill_and_add_back(plans, *arrays) == ok
        return [(*np.unique(x[0]), *np.unique(x[1])) for x in arrays]

    with tc.MirroredStrategy(2) as strategy:
        assert strategy.for_each_tower(with_plans).values == ([(2, 2)] * 3, [(4, 1)] * 3)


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


def test_the_snippets_in_the_manual_compile_without_a_warning(tmp_path):
    page = (ROOT / "docs/embedding.md").read_text()
    for language, name in [("c", "stream.c"), ("cython", "average.pyx")]:
        (tmp_path / name).write_text(re.search(f"```{language}\n(.*?)```", page, re.DOTALL)[1])
    run(sys.executable, "-m", "cython", "average.pyx", cwd=tmp_path)
    includes = [f"-I{folder}" for folder in (tc.get_include(), sysconfig.get_path("include"))]
    run("cc", "-fsyntax-only", "-Werror", *includes, "stream.c", "average.c", cwd=tmp_path)
