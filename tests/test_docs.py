"""Runs the programs in the README and the manual, and the examples in the docstrings.

Each block of `python` is a whole program, and the block of `text` that follows it is what it
prints, where `...` stands for anything. A first line of `# mpiexec -n 2 python program.py` runs it
on ranks.
"""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.ranks import launch

import towercore as tc

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [
    *MANUAL,
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/reference/*.md"),
]
PROGRAM = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
WITHOUT_PEERS = {*sys.stdlib_module_names, "mpi4py", "numpy", "safetensors", "scipy", "towercore"}
MODELS = os.environ.get("TOWERCORE_TEST_MODELS")


def programs():
    for page in MANUAL:
        for number, (code, output) in enumerate(PROGRAM.findall(page.read_text()), 1):
            imported = set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE))
            needs_peers = imported - WITHOUT_PEERS or "load_onnx" in code
            marks = [pytest.mark.peer if needs_peers else pytest.mark.slow]
            if "silero_vad" in code and not MODELS:
                marks.append(pytest.mark.skip("needs the published models"))
            yield pytest.param(code, output, marks=marks, id=f"{page.stem}-{number}")


def run(code, folder):
    (folder / "program.py").write_text(code)
    for model in Path(MODELS).iterdir() if MODELS else ():
        (folder / model.name).symlink_to(model)
    if ranks := re.match(r"# mpiexec -n (\d+) ", code):
        status, output = launch(int(ranks[1]), "program.py", cwd=folder)
        assert status == 0, output
        return output
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "program.py"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("code", "expected"), list(programs()))
def test_a_program_prints_what_its_page_says(code, expected, tmp_path):
    assert expected, "show what the program prints"
    printed = run(code, tmp_path)
    assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed


def test_every_environment_variable_is_in_the_manual():
    sources = [path for path in (ROOT / "src").rglob("*") if path.suffix in (".py", ".pxi", ".c")]
    text = "".join(path.read_text() for path in sources)
    names = set(re.findall(r'"((?:TOWERCORE|G?OMP|KMP|PMIX?|OMPI|SLURM|MKL|NUMBA)_[A-Z_]+)"', text))
    listed = (ROOT / "docs" / "troubleshooting.md").read_text()
    assert "TOWERCORE_ISA" in names
    assert [name for name in sorted(names) if f"`{name}`" not in listed] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def modules_under(package):
    """Without those that need numba or PyTorch, whose own tests run their examples."""
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not found.name.endswith(
            ("libtowercore", "towercore.torch", "towercore.numba", "numba_type")
        ):
            yield (module := importlib.import_module(found.name))
            yield from modules_under(module) if found.ispkg else ()


@pytest.mark.slow
def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = tc.current_strategy().step
    results = []
    for module in modules_under(tc):
        tc.current_strategy().step = 0
        results.append(doctest.testmod(module, extraglobs={"tc": tc, "np": np}))
    tc.current_strategy().step = step
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 50
