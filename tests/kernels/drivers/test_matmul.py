import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from towercore._kernels import runtime
from towercore._kernels.program import Panels, matmul, outer_sums

SIZES = st.sampled_from([1, 2, 3, 5, 6, 7, 16, 17, 65, 145, 270, 530])


@pytest.mark.parametrize("isa", runtime.available_isas())
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@settings(max_examples=15, derandomize=True, deadline=None)
@example(270, 530, 530, 3, True)
@example(0, 5, 7, 1, False)
@given(SIZES, SIZES, SIZES, st.integers(1, 3), st.booleans())
def test_products_of_small_integers_are_exact(isa, dtype, rows, depth, cols, team, ragged):
    rng = np.random.default_rng(0)
    a, b, d = (
        rng.integers(-3, 4, shape).astype(dtype)
        for shape in ((1, rows, depth), (cols, depth), (1, rows, cols))
    )
    active = rng.random((1, rows)) < (0.7 if ragged else 1)
    a[~active] = d[~active] = np.nan
    product = np.full((1, rows, cols + 1), 99, dtype)
    outer, sums = np.full((depth, cols + 1), 99, dtype), np.empty(cols, dtype)
    isa_before, before = runtime.active_isa(), runtime.thresholds()
    runtime.select_isa(isa)
    runtime.set_thresholds(1, 1, before["stream_bytes"])
    binding = runtime.Placement((), -1, False, team).bind()
    try:
        bias = np.arange(cols, dtype=dtype)
        matmul(a, Panels(b.T, bias), product[..., :-1], active)
        outer_sums(a, d, outer[:, :-1], sums, active)
    finally:
        binding.restore()
        runtime.set_thresholds(**before)
        runtime.select_isa(isa_before)
    np.testing.assert_array_equal(product[active][:, :-1], a[active] @ b.T + bias)
    np.testing.assert_array_equal(outer[:, :-1], a[active].T @ d[active])
    np.testing.assert_array_equal(sums, d[active].sum(0))
    for untouched in product[~active], product[..., -1], outer[:, -1]:
        assert (untouched == 99).all()


def test_arrays_that_do_not_fit_are_refused():
    panels, a = Panels(np.ones((3, 4))), np.ones((2, 2, 3))
    with pytest.raises(ValueError, match="expected contiguous rows"):
        matmul(a, panels, np.empty((2, 2, 5)))
    with pytest.raises(ValueError, match="packed for another shape, dtype"):
        matmul(a.astype(np.float32), panels, np.empty((2, 2, 4), np.float32))
