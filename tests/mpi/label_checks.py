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
        for usual in (FRAME, GRID, VALUES * u.km, Q(VALUES, "km")):
            assert call({"k": usual})["k"].tolist() == expected.tolist()
        with pytest.warns(UserWarning, match="the label 'r'"):
            call(FRAME.rename(columns={"q": "r"}) if RANK == LAST else FRAME)
print(f"rank {RANK} passed", flush=True)
