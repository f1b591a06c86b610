"""The reference shows every public name and signature, so no change to them goes unseen.

A program written against a release must keep working, so a signature may only gain optional
arguments.
"""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
GENERATOR = runpy.run_path(str(FOLDER / "generate.py"))
STEMS = [
    pytest.param(stem, marks=[pytest.mark.peer] * (stem in ("numba", "torch")))
    for stem in GENERATOR["PAGES"]
]


@pytest.mark.parametrize("stem", STEMS)
def test_the_reference_is_what_the_docstrings_say(stem):
    written = (FOLDER / f"{stem}.md").read_text()
    assert GENERATOR["page"](stem).splitlines() == written.splitlines(), "run `make reference`"
