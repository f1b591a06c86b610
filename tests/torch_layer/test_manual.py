"""The example and the docstrings that need PyTorch."""

import doctest
import importlib
import pkgutil
import runpy
from pathlib import Path

import pytest
import torch
from support.torchrun import run, torchrun

import towercore as tc

EXAMPLE = Path(__file__).parents[2] / "examples/pytorch_model.py"

pytestmark = [pytest.mark.peer, pytest.mark.timeout(300)]


def test_the_example_learns_what_plain_pytorch_does(tmp_path):
    program = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    model = program["train"](program["Adder"](), program["batches"](60))
    want = model(*next(program["batches"](1))).item()
    assert want < 0.6
    outputs = [run(EXAMPLE, way, "--steps=60", cwd=tmp_path) for way in ("cells", "towers")]
    outputs.append(torchrun(2, EXAMPLE, "backend", "--steps=60", cwd=tmp_path))
    assert [float(each.removeprefix("loss ")) for each in outputs] == [
        pytest.approx(want, 0.01)
    ] * 3


def test_docstring_examples():
    names = [found.name for found in pkgutil.walk_packages(tc.torch.__path__, "towercore.torch.")]
    results = [doctest.testmod(importlib.import_module(n), extraglobs={"tc": tc}) for n in names]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 3
