"""Runs the code in the README, the manual and the docstrings."""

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

import towercore as tc

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def with_marks(page):
    needs_peers = page.stem in ("embedding", "pytorch")
    return pytest.param(page, marks=[pytest.mark.peer] * needs_peers, id=page.name)


@pytest.mark.parametrize("page", [with_marks(p) for p in PAGES if python_blocks(p)])
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(python_blocks(page)))
    command = [sys.executable, "page.py"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=100
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(`+).*?\1", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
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
