"""Labels, units and masks on their way through the public calls, in one process and on towers."""

import numpy as np
import pytest

import towercore as tc
from towercore.foreign.meaning import unit_in

pytestmark = pytest.mark.peer
pd = pytest.importorskip("pandas")
xr = pytest.importorskip("xarray")
u = pytest.importorskip("astropy.units")
Q = pytest.importorskip("pint").UnitRegistry().Quantity

VALUES = np.arange(4.0).reshape(2, 2)
FRAME = pd.DataFrame(VALUES, columns=["p", "q"])
GRID = xr.DataArray(VALUES, {"y": [10, 20]}, ("x", "y"))


def on_towers(call, **options):
    def run(trees):
        with tc.MirroredStrategy(2, timeout=60, **options) as strategy:
            return call(strategy, tc.PerDevice(trees))

    return run


def in_towers(call, **options):
    def run(strategy, trees):
        return strategy.for_each_tower(lambda t: call(tc.current_tower_context(), t), trees).values[
            0
        ]

    return on_towers(run, **options)


SUMS = {
    "reduce": tc.reduce,
    "all_reduce": lambda trees: tc.all_reduce(trees)[0],
    "strategy.reduce": on_towers(lambda strategy, trees: strategy.reduce(trees)),
    "ctx.all_reduce": in_towers(lambda ctx, tree: ctx.all_reduce(tree)),
    "with a packer": in_towers(
        lambda ctx, tree: ctx.all_reduce(tree), packer=tc.AggregateSmallTensorsPacker()
    ),
}
JOINS = {
    "unpartition": lambda trees: {"k": tc.unpartition([tree["k"] for tree in trees], 0)},
    "gather": on_towers(lambda strategy, trees: strategy.gather(trees, 0)),
    "ctx.all_gather": in_towers(lambda ctx, tree: ctx.all_gather(tree, 0)),
}
CALLS = {**SUMS, **JOINS}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("leaf", [FRAME, GRID, VALUES * u.m, Q(VALUES, "m")])
def test_inputs_that_agree_give_an_array_in_their_unit(name, leaf):
    got = CALLS[name]([{"k": leaf}, {"k": leaf.copy()}])["k"]
    if isinstance(leaf, u.Quantity | Q):
        assert (type(got), unit_in(got)) == (type(leaf), unit_in(leaf))
        got = got.magnitude if isinstance(got, Q) else got.value
    assert type(got) is np.ndarray
    assert got.tolist() == (2 * VALUES if name in SUMS else np.vstack([VALUES] * 2)).tolist()


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(
    ("first", "second", "remedy"),
    [
        (FRAME, FRAME[["q", "p"]], "reindex"),
        (GRID, GRID.T, "transpose"),
        (VALUES * u.km, VALUES * u.m, "same units"),
        (VALUES, Q(VALUES, "m"), "same units"),
        (FRAME[["p"]], pd.DataFrame({"p": pd.array([0.5, None])}), "fillna"),
    ],
)
def test_inputs_that_disagree_are_refused_by_path(name, first, second, remedy):
    place = r"parts\[1\]" if name == "unpartition" else r"1.* at \['k'\]"
    with pytest.raises(tc.InvalidArgumentError, match=f"{place}.*{remedy}"):
        CALLS[name]([{"k": first}, {"k": second}])


@pytest.mark.parametrize("name", CALLS)
def test_other_labels_are_refused(name):
    with pytest.raises(tc.InvalidArgumentError, match="the label 'r'"):
        CALLS[name]([{"k": FRAME}, {"k": FRAME.rename(columns={"q": "r"})}])


@pytest.mark.parametrize("name", JOINS)
def test_a_join_takes_any_rows_and_a_bare_empty_piece(name):
    assert JOINS[name]([{"k": FRAME}, {"k": FRAME[::-1]}])["k"][:, 0].tolist() == [0, 2, 2, 0]
    assert (JOINS[name]([{"k": np.array([])}, {"k": [1, 2] * u.m}])["k"] == [1, 2] * u.m).all()


def test_a_product_takes_any_units_and_an_input_of_weight_0_needs_none():
    assert tc.reduce([2 * u.km, 3 * u.s], "prod") == 6 * u.km * u.s
    assert tc.reduce([2 * u.km, 0.0], "mean", weights=[1, 0]) == 2 * u.km


@pytest.mark.parametrize(("dim", "expected"), [(0, [[1], [2]]), (-1, [[1, 2], [1, 2]])])
def test_the_partitioned_outputs_of_a_quantity_are_quantities(dim, expected):
    outputs = tc.PartitionedOutput.create([1, 2] * u.m, 2, dim)
    assert [output.to_value(u.m).tolist() for output in outputs] == expected
    with pytest.raises(tc.InvalidArgumentError, match="same units"):
        tc.PartitionedOutput.create([1, 2] * u.m, 2, dim, out=[row * u.s for row in expected])


def test_packing_and_cutting_refuse_only_a_lossy_conversion():
    batch = {"frame": FRAME, "shuffled": FRAME[::-1], "length": Q(VALUES, "m")}
    lossy = {"frame": pd.DataFrame({"id": [2**60 + 1], "x": [0.5]})}
    assert tc.pack(batch)[0][0].size == 12
    with tc.MirroredStrategy(2) as strategy:
        assert strategy.distribute(batch, 0).values[1]["shuffled"].tolist() == [[0, 1]]
        for call in (tc.pack, lambda tree: strategy.distribute(tree, 0)):
            with pytest.raises(tc.InvalidArgumentError, match=r"\['frame'\]: the column 'id'"):
                call(lossy)


def test_equal_numbers_in_other_units_are_not_one_value():
    for call in (lambda s, value: s.fetch(value), lambda s, value: s.gather(value, None)):
        with pytest.raises(tc.InvalidArgumentError, match="same units"):
            on_towers(call)([VALUES * u.km, VALUES * u.m])
