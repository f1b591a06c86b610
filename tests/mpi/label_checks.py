"""Checks that labels and units are compared between ranks. Every rank runs each."""

import astropy.units as u
import numpy as np
import pandas as pd
import pint
import pytest
import xarray as xr
from job import LAST, RANK, SIZE

import towercore as tc

VALUES = np.arange(4.0).reshape(2, 2)
FRAME = pd.DataFrame(VALUES, columns=["p", "q"])
GRID = xr.DataArray(VALUES, dims=("x", "y"))
Q = pint.UnitRegistry().Quantity

with tc.mpi.MPIStrategy(devices=1, timeout=60) as strategy:
    joins = [
        lambda tree: tc.mpi.all_gather(tree, 0),
        lambda tree: strategy.gather(tc.PerDevice([tree]), 0),
    ]
    sums = [tc.mpi.all_reduce, lambda tree: strategy.reduce(tc.PerDevice([tree]))]
    for call in joins + sums:
        expected = np.vstack([VALUES] * SIZE) if call in joins else SIZE * VALUES
        for usual, odd, remedy in [
            (FRAME, FRAME[["q", "p"]], "reindex"),
            (GRID, GRID.T, "transpose"),
            (VALUES * u.km, VALUES * u.m, "same units"),
            (Q(VALUES, "km"), VALUES, "same units"),
            (FRAME[["p"]], pd.DataFrame({"p": pd.array([0.5, None])}), "fillna"),
        ]:
            with pytest.raises(tc.InvalidArgumentError, match=rf"{LAST} at \['k'\].*{remedy}"):
                call({"k": odd if RANK == LAST else usual})
        for usual in (FRAME, GRID):
            assert call({"k": usual})["k"].tolist() == expected.tolist()
        for unit in (u.km, Q(1, "km")):
            assert (call({"k": VALUES * unit})["k"] == expected * unit).all()
        with pytest.raises(tc.InvalidArgumentError, match="the label 'r'"):
            call(FRAME.rename(columns={"q": "r"}) if RANK == LAST else FRAME)
    for unit, other in [(u.m, u.km), (Q(1, "m"), Q(1, "km"))]:
        assert tc.mpi.broadcast(None if RANK else 2.0 * unit) == 2 * unit
        assert tc.mpi.all_reduce(2.0 * unit if RANK else 0) == 2 * LAST * unit
        assert tc.mpi.all_reduce(2.0 * unit, "prod") == (2 * unit) ** SIZE
        assert (strategy.map_overlap(np.square, VALUES * unit, 0) == (VALUES * unit) ** 2).all()
        for call in (tc.mpi.broadcast, tc.mpi.all_reduce):
            with pytest.raises(tc.InvalidArgumentError, match="same units"):
                call(VALUES * unit, out=VALUES * (other if RANK == LAST else unit))
print(f"rank {RANK} passed", flush=True)
