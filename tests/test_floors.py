"""The import linter reads no Cython, so this checks the extension modules against its floors."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
KERNELS = ROOT / "src" / "towercore" / "_kernels"
CONTRACT = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"][
    "contracts"
][0]
FLOORS = [layer.split(" | ") for layer in CONTRACT["layers"]]
MODULES = sorted(path.stem for path in KERNELS.glob("*.pyx"))
# The compiled modules are in `_kernels`, and each is just under the floor that is named here.
UNDER = {"program": "devices", "exchange": "devices", "arrays": "protocol", "runtime": "foreign"}
ORDER = ["runtime", "arrays", "exchange", "program"]


def imports_in(paths):
    text = "".join(path.read_text() for path in paths)
    found = re.findall(r"^\s*from towercore\.([\w.]+) c?import", text, re.MULTILINE)
    for names in re.findall(r"^\s*from towercore import (.*)", text, re.MULTILINE):
        found += names.split(", ")
    for name in re.findall(r"^\s*from towercore\._kernels import (\w+)", text, re.MULTILINE):
        found.append(f"_kernels.{name}")
    return set(found) - {"_kernels"}


def floors_under(name):
    index = next(i for i, floor in enumerate(FLOORS) if name in floor)
    return {each for floor in FLOORS[index + 1 :] for each in floor}


def modules_among(names):
    return {name for name in MODULES if f"_kernels.{name}" in names}


@pytest.mark.parametrize("module", MODULES)
def test_a_compiled_module_imports_only_what_is_under_it(module):
    names = imports_in([*KERNELS.glob(f"{module}.p[xy][dx]"), *KERNELS.glob(f"{module}/*.pxi")])
    assert {name.partition(".")[0] for name in names} <= floors_under(UNDER[module]) | {"_kernels"}
    assert modules_among(names) <= set(ORDER[: ORDER.index(module)])


def test_what_the_exchange_imports_does_not_import_it():
    names = imports_in((KERNELS.parent / "protocol").glob("*.py"))
    assert modules_among(names) == {"runtime", "arrays"}


def test_the_kernels_hold_no_python():
    assert [path.name for path in KERNELS.rglob("*.py")] == ["__init__.py"]
