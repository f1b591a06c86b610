"""docs/api.md lists every public name and signature, so no change to them goes unseen.

After adding to the API, run this file with Python and PyTorch to rewrite the page. A program
written against a release must keep working, so a line may only gain optional arguments.
"""

from support.api_page import INTRODUCTION, MODULES, PAGE, section


def test_the_public_api_is_the_documented_one():
    """The tests of numba and of PyTorch check the last two sections, which need those."""
    page = PAGE.read_text().partition("\n## `tc.numba`")[0]
    assert "\n".join([INTRODUCTION, *map(section, MODULES)]).splitlines() == page.splitlines()


if __name__ == "__main__":
    PAGE.write_text("\n".join([INTRODUCTION, *map(section, [*MODULES, "tc.numba", "tc.torch"])]))
