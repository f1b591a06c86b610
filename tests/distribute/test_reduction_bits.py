"""Reductions give the bits that they always have."""

import pytest
from support import reduction_bits

import towercore as tc

QUICK = (1, 2, 3, 7)


@pytest.mark.timeout(120)
@pytest.mark.parametrize(
    "count", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in range(1, 17)]
)
def test_the_hashes_are_those_of_the_last_release(count):
    with tc.MirroredStrategy(count) as strategy:
        reduction_bits.assert_unchanged(strategy, [count])
