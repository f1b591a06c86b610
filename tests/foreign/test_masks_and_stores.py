"""No call that converts or writes an array drops its mask, its labels or its unit."""

import pickle

import numpy as np
import pytest

import towercore as tc

pytestmark = pytest.mark.peer

VALUES = np.arange(8.0).reshape(4, 2)
MASKED = np.ma.array(VALUES, mask=VALUES == 3)


@pytest.fixture
def strategy():
    with tc.MirroredStrategy(2, timeout=60) as strategy:
        yield strategy


@pytest.fixture(params=["masked", "list", "dask", "netcdf", "wrapper"])
def wrap(request, tmp_path):
    import dask.array
    import netCDF4

    def variable(values):
        name = f"v{len(file.variables)}"
        file.createVariable(name, "f8", ("y", "x"), fill_value=-9999)[...] = values
        return file[name]

    def wrapper(values):
        return type("Wrapper", (), {"__array__": lambda *_, **__: values})()

    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("y", 4)
        file.createDimension("x", 2)
        yield {
            "masked": lambda values: values,
            "list": list,
            "dask": lambda values: dask.array.from_array(values, chunks=2, asarray=False),
            "netcdf": variable,
            "wrapper": wrapper,
        }[request.param]


CALLS = {
    "partition": lambda s, x: tc.partition(x, 1)[0],
    "reduce": lambda s, x: tc.reduce([x]),
    "pack": lambda s, x: tc.pack(x)[0][0].reshape(4, 2),
    "distribute": lambda s, x: (
        s.gather(s.distribute(x, 0), 0) if not isinstance(x, list) else tc.reduce([x])
    ),
    "shard": lambda s, x: s.shard(x).gather(),
    "map_overlap": lambda s, x: np.asarray(s.map_overlap(lambda part: part, x, 1)),
    "Variable": lambda s, x: tc.Variable(x).value,
    "loss": lambda s, x: 4 * tc.nn.mean_squared_error(x, 0 * VALUES)[1],
}


@pytest.mark.parametrize("call", CALLS)
def test_a_mask_is_noticed_and_one_that_hides_nothing_is_no_obstacle(strategy, wrap, call):
    with pytest.raises(tc.InvalidArgumentError, match="mask would be lost"):
        CALLS[call](strategy, wrap(MASKED))
    assert np.array_equal(CALLS[call](strategy, wrap(np.ma.array(VALUES))), VALUES)


def test_a_packed_netcdf_variable_is_read_as_it_unpacks_and_states_its_unit(strategy, tmp_path):
    import netCDF4

    with netCDF4.Dataset(tmp_path / "data.nc", "w") as file:
        file.createDimension("y", 8)
        kelvin, celsius = (file.createVariable(name, "i2", ("y",)) for name in ("a", "b"))
        for variable, unit in [(kelvin, "K"), (celsius, "degC")]:
            variable.scale_factor, variable.units = 0.5, unit
            variable[...] = np.arange(8) / 2
        assert strategy.map_overlap(np.negative, kelvin, 1).tolist() == list(-np.arange(8) / 2)
        with pytest.raises(tc.InvalidArgumentError, match=r"'degC', but .* 'K'"):
            tc.reduce([kelvin, celsius])


def test_a_lazy_view_can_be_filtered_into_the_store_that_it_reads(strategy, tmp_path, monkeypatch):
    import dask.array
    import zarr
    from scipy.ndimage import uniform_filter

    monkeypatch.setattr("towercore.grids._tiling.TILE_BYTES", 1000)
    x = np.random.default_rng(0).random((40, 50))
    store = zarr.create_array(tmp_path / "x", data=x, chunks=(16, 20))
    lazy = dask.array.from_zarr(store) * 2
    strategy.map_overlap(lambda block: uniform_filter(block, 3), lazy, 1, (0, 1), out=store)
    np.testing.assert_allclose(store[...], uniform_filter(2 * x, 3))


@pytest.fixture(params=["astropy", "pint"])
def units(request):
    import astropy.units
    import pint

    if request.param == "astropy":
        return astropy.units.m, astropy.units.km
    registry = pint.UnitRegistry()
    return registry.m, registry.km


COLLECTIVES = {
    "all_reduce": lambda c, x, **o: c.all_reduce(x, "mean", **o),
    "reduce_scatter": lambda c, x, **o: c.reduce_scatter(x, 0, **o),
    "scan": lambda c, x, **o: c.scan(x, inclusive=False, **o),
    "all_gather": lambda c, x, **o: c.all_gather(x, 0, **o),
    "all_to_all": lambda c, x, **o: c.all_to_all(x, 0, 0, **o),
    "broadcast": lambda c, x, **o: c.broadcast(x, **o),
    "shift": lambda c, x, **o: c.shift(x, **o),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_returns_quantities_and_refuses_an_out_of_other_units(strategy, units, name):
    def run(x, make_out=None):
        context = tc.current_tower_context()
        return COLLECTIVES[name](context, x, out=make_out and make_out())

    m, km = units
    bare = strategy.for_each_tower(run, VALUES).values
    for got, expected in zip(strategy.for_each_tower(run, VALUES * m).values, bare, strict=True):
        assert (got == expected * m).all()
        assert type(got) is type(VALUES * m)
    strategy.for_each_tower(run, VALUES * m, lambda: bare[0] * m)
    for x in (VALUES * m, VALUES):
        with pytest.raises(tc.InvalidArgumentError, match="same units"):
            strategy.for_each_tower(run, x, lambda: bare[0] * km)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_refuses_an_out_of_other_labels(strategy, name):
    import xarray as xr

    def run(out_labels):
        context = tc.current_tower_context()
        bare = COLLECTIVES[name](context, VALUES)
        x, out = (
            xr.DataArray(values, {"x": labels}, ("y", "x"))
            for values, labels in [(VALUES, ["p", "q"]), (bare, out_labels)]
        )
        COLLECTIVES[name](context, x, out=out)

    strategy.for_each_tower(run, ["p", "q"])
    with pytest.raises(tc.InvalidArgumentError, match="the label"):
        strategy.for_each_tower(run, ["q", "p"])


def test_cuts_and_copies_of_a_quantity_are_quantities(strategy, units):
    m, km = units
    x = VALUES * m
    grid = (
        pickle.loads(pickle.dumps(strategy.shard(x))) if hasattr(x, "unit") else strategy.shard(x)
    )
    for pieces in (
        strategy.distribute(x, 0).values,
        strategy.distribute(x, 0, copy=False).values,
        tc.partition(x, 2),
        grid.reshard(1).reshard(0).values,
    ):
        assert (pieces[1] == x[2:]).all()
    squares = grid.with_values(strategy.for_each_tower(np.square, grid)).gather()
    for whole in (squares, strategy.map_overlap(np.square, x, 1), tc.to_device(x**2, "/cpu:0")):
        assert (whole == x**2).all()
    rows = tc.IndexedSlices([1, 1], x[:2], (2, 2))
    assert (tc.reduce([rows, rows]).to_dense()[1] == [4, 8] * m).all()
    for refused in (
        lambda: tc.partition(x, 1, out=[VALUES * km]),
        lambda: strategy.map_overlap(np.square, x, 1, out=VALUES * m),
        lambda: tc.reduce([x, x], "prod", out=x),
    ):
        with pytest.raises(tc.InvalidArgumentError, match="same units"):
            refused()


def test_a_table_is_cut_into_tables(strategy):
    from astropy import table, units

    stars = table.QTable({"name": ["a", "b", "c"], "dec": [30.0, 60.0, 90.0] * units.deg})
    sines = strategy.for_each_tower(lambda own: np.sin(own["dec"]), strategy.distribute(stars, 0))
    np.testing.assert_allclose(strategy.gather(sines, 0), [0.5, 0.75**0.5, 1])


def test_what_can_hold_only_bare_numbers_refuses_units_and_labels(units, tmp_path):
    import pandas as pd

    x, series = VALUES * units[0], pd.Series([1.0, 2.0], ["a", "b"])
    for call in (
        lambda: tc.Variable(x),
        lambda: tc.TowerLocalVariable(VALUES).assign_add(x),
        lambda: tc.partition([x, x], 2),
        lambda: tc.checkpoint.save(tmp_path / "x", None, extra=x),
        lambda: tc.checkpoint.save(tmp_path / "x", None, extra=series),
    ):
        with pytest.raises(tc.InvalidArgumentError, match="would lose"):
            call()
    for call in (lambda a, b: tc.partition([a, b], 2), tc.nn.mean_squared_error):
        with pytest.raises(tc.InvalidArgumentError, match="the label"):
            call(series, series[::-1])
    tc.checkpoint.save(tmp_path / "x", None, extra=series.reset_index(drop=True))


@pytest.mark.timeout(20)
def test_lists_that_stand_for_a_huge_array_are_refused_quickly():
    rows = [1.5]
    for _ in range(50):
        rows = [rows, rows]
    with pytest.raises(tc.InvalidArgumentError, match="more than"):
        tc.partition(rows, 2)


def test_map_overlap_refuses_an_x_that_reads_out_at_other_indices(strategy):
    import dask.array
    import xarray
    import zarr

    square, store = np.arange(16.0).reshape(4, 4), zarr.array(VALUES)
    lazy = dask.array.from_zarr(zarr.open_array(store.store))
    for x, out in [
        (xarray.DataArray(square).T, square),
        (lazy[::-1], store),
        (lazy - lazy.mean(), store),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match="other indices"):
            strategy.map_overlap(np.copy, x, 1, out=out)
    strategy.map_overlap(np.negative, lazy, 1, out=store)
    np.testing.assert_equal(store[:], -VALUES)


def test_a_netcdf_out_keeps_its_dimensions_its_unit_and_its_range(strategy, tmp_path):
    import netCDF4
    from astropy import units

    with netCDF4.Dataset(tmp_path / "file.nc", "w") as file:
        file.createDimension("x", 2), file.createDimension("y", 2)
        out, turned = (file.createVariable(dims, "f8", tuple(dims)) for dims in ("xy", "yx"))
        packed, ones = file.createVariable("packed", "i2", ("x", "y")), np.ones((2, 2))
        out.units, packed.scale_factor = "meter", 0.01
        out[:] = turned[:] = packed[:] = ones
        refused = {
            "dimension 'x'": lambda: strategy.map_overlap(np.negative, turned, 1, out=out),
            "units='meter'": lambda: strategy.shard(2 * ones * units.km).gather(out=out),
            "cannot hold": lambda: strategy.map_overlap(lambda b: 1000 * b, packed, 1, out=packed),
        }
        for message, call in refused.items():
            with pytest.raises(tc.InvalidArgumentError, match=message):
                call()
        np.testing.assert_equal([out[:].data, packed[:].data], [ones, ones])
        strategy.shard(2 * ones * units.m).gather(out=out)
        assert (out[:] == 2).all()


def test_a_metric_refuses_values_whose_labels_differ(strategy):
    import pandas

    values = tc.PerDevice(pandas.Series([1.0, 2.0], list(index)) for index in ("ab", "ba"))
    with pytest.raises(tc.InvalidArgumentError, match="label"):
        strategy.for_each_tower(tc.TowerLocalVariable(np.zeros(2)).assign_add, values)
