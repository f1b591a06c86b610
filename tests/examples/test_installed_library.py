"""`meson install` without Python gives a library that a C program finds through pkg-config."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.saved_streams import STORED, end_to_end, frames

import towercore as tc

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def run(*command, cwd, **variables):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    env = {**os.environ, "PATH": path, **variables}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build")
    run("meson", "setup", ".", ROOT, "-Dpython=disabled", "-Doptimization=1", cwd=folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "pkg_config_flags", "link_flags"),
    [("shared", [], []), ("static", [], []), ("both", ["--static"], ["-static"])],
    ids=["shared", "static", "both, linked statically"],
)
def test_the_c_program_against_an_installed_copy(
    kind, pkg_config_flags, link_flags, build, tmp_path
):
    prefix = tmp_path / "a prefix"
    options = [f"--prefix={prefix}", "--libdir=lib", f"-Ddefault_library={kind}"]
    run("meson", "configure", *options, cwd=build)
    run("meson", "install", cwd=build)
    libraries = {"shared": ["so"], "static": ["a"], "both": ["a", "so"]}[kind]
    assert sorted(str(path.relative_to(prefix)) for path in prefix.rglob("*.*")) == [
        "include/towercore.h",
        *(f"lib/libtowercore.{suffix}" for suffix in libraries),
        "lib/pkgconfig/towercore.pc",
    ]

    def pkg_config(*flags):
        search = str(prefix / "lib/pkgconfig")
        return shlex.split(
            run("pkg-config", *flags, "towercore", cwd=tmp_path, PKG_CONFIG_PATH=search)
        )

    assert pkg_config("--modversion") == [tc.__version__]
    flags = pkg_config("--cflags", "--libs", *pkg_config_flags)
    run("cc", ROOT / "examples/c_program/channels.c", *flags, *link_flags, cwd=tmp_path)
    search = str(prefix / "lib") if kind == "shared" else ""
    assert run("./a.out", cwd=tmp_path, LD_LIBRARY_PATH=search).startswith("red 1 4, grey 3 6\n")


def test_the_c_stream_example(build, tmp_path):
    run(
        "meson",
        "configure",
        f"--prefix={tmp_path}",
        "--libdir=lib",
        "-Ddefault_library=static",
        cwd=build,
    )
    run("meson", "install", cwd=build)
    search = str(tmp_path / "lib/pkgconfig")
    run(
        "meson",
        "setup",
        "example",
        ROOT / "examples/c_stream",
        cwd=tmp_path,
        PKG_CONFIG_PATH=search,
    )
    run("meson", "compile", "-C", "example", cwd=tmp_path)
    path, xs = STORED / "graph.stream", frames("graph", 5, 1)
    command = [tmp_path / "example/filter", path]
    lines = subprocess.check_output(command, input=end_to_end(xs, 2).tobytes()).splitlines()
    expected = end_to_end(tc.nn.Stream.load(path).run(xs), 2)[:, 0]
    np.testing.assert_array_equal(np.loadtxt(lines, np.float32), expected)
    refused = subprocess.run([command[0], __file__], capture_output=True, text=True)
    assert (refused.returncode, refused.stderr) == (
        1,
        "filter: the file is damaged, or is no saved stream\n",
    )


def test_a_subproject_installs_nothing(tmp_path):
    project = shutil.copytree(ROOT / "examples/c_program", tmp_path / "project")
    shutil.copytree(ROOT / "src", project / "subprojects/towercore/src", symlinks=True)
    for name in ("meson.build", "meson.options"):
        shutil.copy(ROOT / name, project / "subprojects/towercore")
    run("meson", "setup", "build", "--force-fallback-for=towercore", cwd=project)
    assert json.loads(run("meson", "introspect", "--installed", "build", cwd=project)) == {}
