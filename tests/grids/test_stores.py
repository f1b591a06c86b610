"""Sources and outs on disk, and checkpoints."""

import numpy as np
import pytest
from scipy import ndimage
from support.grid_suite import Store, assert_same, numbered
from support.ranks import launch
from support.strategy_suite import in_towers

import towercore as tc
from towercore.grids import _storage, _tiling

pytestmark = pytest.mark.timeout(200)


def memmap(path, x=None):
    if x is not None:
        np.save(path / "x.npy", x)
    return np.load(path / "x.npy", "r+")


def hdf5(path, x=None):
    import h5py

    file = h5py.File(path / "x.h5", "a")
    return (
        file["x"] if x is None else file.create_dataset("x", data=x, chunks=(9, 7), compression=1)
    )


def zarr_array(path, x=None):
    import zarr

    if x is None:
        return zarr.open_array(path / "x.zarr", mode="r+")
    return zarr.create_array(path / "x.zarr", data=x, chunks=(9, 7))


libraries = pytest.mark.parametrize(
    "store", [memmap, *(pytest.param(each, marks=pytest.mark.peer) for each in (hdf5, zarr_array))]
)


@pytest.fixture
def strategy(monkeypatch):
    monkeypatch.setattr(_storage, "PIECE_BYTES", 1000)
    monkeypatch.setattr(_tiling, "TILE_BYTES", 1000)
    with tc.MirroredStrategy(4) as strategy:
        yield strategy


@libraries
@pytest.mark.parametrize("dtype", ["f8", ">i4"])
def test_from_a_file_into_a_file(store, dtype, strategy, tmp_path):
    (tmp_path / "out").mkdir()
    x = numbered((41, 35), dtype)
    source, out = store(tmp_path, x), store(tmp_path / "out", np.zeros_like(x))
    u = strategy.shard(source, (0, 1), halo=2, boundary="wrap")
    assert np.array_equal(u.values[0], np.pad(x, 2, "wrap")[:25, :22])
    assert u.gather(out) is out
    assert np.array_equal(out[...], x)
    for boundary, mode in [(None, "nearest"), ("wrap", "wrap"), ("reflect", "mirror")]:

        def fn(block, mode=mode):
            return ndimage.median_filter(block, 3, mode=mode)

        assert strategy.map_overlap(fn, source, 1, (0, 1), boundary=boundary, out=out) is out
        assert np.array_equal(out[...], fn(x))


@libraries
def test_an_out_may_be_the_source_opened_again(store, strategy, tmp_path, monkeypatch):
    monkeypatch.setattr(_tiling, "TILE_BYTES", 64)
    x = numbered((20, 20))
    source = store(tmp_path, x)
    for out in (source, store(tmp_path)):
        strategy.map_overlap(
            lambda b: np.roll(b, 1, (0, 1)), source, 1, (0, 1), boundary="wrap", out=out
        )
    assert np.array_equal(source[...], np.roll(x, 2, (0, 1)))


def test_one_file_may_hold_the_source_and_the_out(strategy, tmp_path):
    x = numbered((20, 2))
    strategy.map_overlap(np.negative, memmap(tmp_path, x)[:, 0], 1, out=memmap(tmp_path)[:, 1])
    assert_same(np.load(tmp_path / "x.npy")[:, 1], -x[:, 0])
    (tmp_path / "link.npy").hardlink_to(tmp_path / "x.npy")
    with pytest.raises(tc.InvalidArgumentError, match="out overlaps x"):
        strategy.map_overlap(
            abs, np.load(tmp_path / "link.npy", "r")[::-1], 1, out=memmap(tmp_path)
        )


@pytest.mark.parametrize("attribute", ["chunks", "shards"])
@pytest.mark.parametrize("axis", [0, (0, 1)])
def test_each_chunk_of_an_out_is_written_once(attribute, axis, strategy):
    writes = np.zeros((5, 4), int)

    class Watched(Store):
        def __setitem__(self, region, values):
            writes[tuple(slice(span.start // 20, -(-span.stop // 20)) for span in region)] += 1
            super().__setitem__(region, values)

    x = numbered((95, 70))
    out = Watched(np.zeros_like(x), (5, 5))
    setattr(out, attribute, (20, 20))
    strategy.shard(x, axis).gather(out)
    strategy.map_overlap(np.negative, x, 1, axis, out=out)
    assert (writes == 2).all()
    assert_same(out.array, -x)


@pytest.mark.peer
def test_units_and_dimensions_are_compared(strategy):
    import xarray as xr
    from astropy import units

    x, out = np.ones((4, 4)) * units.m, np.zeros((4, 4)) * units.km
    blocks = tc.PerDevice([x.copy(), x.copy(), x.to("km"), x.copy()])
    rows, columns = (xr.DataArray(np.ones((4, 4)), dims=list(dims)) for dims in ("yx", "xy"))
    for message, call in {
        "the unit 'km', but x": lambda: strategy.map_overlap(abs, x, 1, out=out),
        "the unit 'km', but a ShardedArray": lambda: strategy.shard(x).gather(out),
        "unit=km on tower 2": lambda: in_towers(
            strategy, lambda c, b: c.exchange_halo(b, 1), blocks
        ),
        "dimension": lambda: strategy.map_overlap(abs, rows, 1, out=columns),
    }.items():
        with pytest.raises(tc.InvalidArgumentError, match=message):
            call()
    assert not out.value.any()


@pytest.mark.peer
def test_ranks_may_write_to_one_zarr_array(tmp_path):
    zarr_array(tmp_path, np.zeros((41, 35), int))
    program = (
        "import numpy as np, towercore as tc, zarr\n"
        "x, out = np.arange(41 * 35).reshape(41, 35), zarr.open_array('x.zarr', mode='r+')\n"
        "with tc.mpi.MPIStrategy(devices=2) as strategy:\n"
        "    strategy.shard(x, (0, 1)).gather(out)\n"
        "    assert (strategy.shard(out, 1).gather() == x).all()\n"
        "    strategy.map_overlap(np.negative, x, 1, (0, 1), out=out)\n"
        "    assert (out[...] == -x).all()\n"
    )
    assert launch(3, "-c", program, cwd=tmp_path) == (0, "")


@pytest.mark.peer
def test_ranks_store_each_chunk_of_a_zarr_array_once(tmp_path):
    program = """
import collections, os
import h5py, numpy as np, pytest, towercore as tc, zarr
from mpi4py.MPI import COMM_WORLD as WORLD

class Counting(zarr.storage.LocalStore):
    async def set(self, key, *args, **options):
        written.append(key)
        await super().set(key, *args, **options)

x, written = 1 + np.arange(41 * 35).reshape(41, 35), []
with tc.mpi.MPIStrategy(devices=2) as strategy:
    u = strategy.shard(x, (0, 1), halo=1)
    for name, count in ("chunks", 25), ("shards", 6):
        written.clear()
        path = os.path.abspath(name) if WORLD.rank else name
        u.store(out := zarr.open_array(Counting(path), mode="r+"))
        assert (out[...] == x).all()
        counts = collections.Counter(WORLD.allreduce(written))
        assert list(counts.values()) == [1] * count and 0 < len(written) < count, counts
    zipped = zarr.storage.ZipStore(f"{WORLD.rank}.zip", mode="w")
    with zipped, h5py.File(f"{WORLD.rank}.h5", "w") as file:
        for message, out in {
            "in the memory of one rank": zarr.create_array({}, data=0 * x),
            "is a zip file": zarr.create_array(zipped, shape=x.shape, dtype=int),
            "different arguments": zarr.create_array(f"{WORLD.rank}.zarr", data=0 * x),
            "only one process can write": file.create_dataset("x", data=0 * x),
        }.items():
            with pytest.raises(tc.InvalidArgumentError, match=message):
                u.store(out)
            assert not out[...].any()
"""
    import zarr

    for name, shards in ("chunks", None), ("shards", (18, 21)):
        zarr.create_array(tmp_path / name, shape=(41, 35), dtype=int, chunks=(9, 7), shards=shards)
    assert launch(3, "-c", program, cwd=tmp_path) == (0, "")


@pytest.mark.peer
def test_tensors_and_labelled_arrays(strategy):
    import pandas as pd
    import torch
    import xarray as xr

    x = numbered((9, 5))
    for source in (torch.tensor(x), pd.DataFrame(x), xr.DataArray(x), x.tolist()):
        assert_same(strategy.shard(source, (0, 1), halo=1).gather(), x)
        for out in (torch.zeros(5, 9, dtype=int).T, xr.DataArray(np.zeros_like(x))):
            assert strategy.map_overlap(torch.tensor, source, 1, out=out) is out
            assert np.array_equal(out, x)
    with pytest.raises(tc.InvalidArgumentError, match="out overlaps x"):
        strategy.map_overlap(abs, xr.DataArray(x[::-1]), 1, out=x)


def test_a_store_is_read_in_small_pieces_of_whole_chunks(strategy):
    regions = []

    class Watched(Store):
        def __getitem__(self, region):
            regions.append(region)
            return super().__getitem__(region)

    x = numbered((40, 100))
    assert_same(strategy.shard(Watched(x, (5, 10))).gather(), x)
    assert max(x[region].nbytes for region in regions) == 800
    assert all(rows.start % 5 == columns.start % 10 == 0 for rows, columns in regions)


def test_a_store_that_gives_other_values_than_it_declares_is_refused(strategy):
    store = Store(np.ones(8))
    store.dtype = "S2"
    with pytest.raises(tc.InvalidArgumentError, match=r"a slice of x: .*S2, got .* float64"):
        strategy.shard(store)


def test_a_checkpoint_is_sharded_anew_for_any_towers(strategy, tmp_path):
    x, path = numbered((9, 7), "f4"), tmp_path / "run.safetensors"
    tc.checkpoint.save(path, None, extra={"u": strategy.shard(x, (0, 1), halo=2), "step": 3})
    with tc.MirroredStrategy(3) as other:
        extra = tc.checkpoint.load(path, None)
        assert_same(extra["u"], x)
        assert_same(other.shard(extra["u"], 1).values[2], x[:, 5:])
