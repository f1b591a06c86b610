"""An exception at any line of a save or a load leaves the state before or the state after."""

import random

import numpy as np
import pytest
from support.faults import MOST_POINTS, Fault, count_points
from support.layers import values

import towercore as tc
from towercore import nn

pytestmark = pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])


def points_of(function):
    """A sample of the lines, and all of the last ones, where the change is made."""
    function()
    points = range(1, count_points(function) + 1)
    sample = random.Random(0).sample(points, min(MOST_POINTS, len(points)))
    return sorted({*sample, *points[-15:]})


@pytest.fixture
def optimizer(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    with tc.DistributionStrategy():
        optimizer = nn.Adam(nn.Linear("fit", 2).build(np.ones(3)), 0.5)
        optimizer.apply({"fit/bias": np.ones(2)})
        yield optimizer


def test_an_exception_at_any_line_of_a_save(path, optimizer, kind):
    def save():
        tc.checkpoint.save(path, optimizer.model, optimizer, np.ones(2))

    points, found = points_of(save), set()
    new = path.read_bytes()
    for point in points:
        path.write_bytes(b"old")
        fault = Fault(kind, point)
        assert isinstance(fault.run(save), kind), fault.place
        assert list(path.parent.iterdir()) == [path], fault.place
        found.add(path.read_bytes())
    assert found == {b"old", new}


def test_an_exception_at_any_line_of_a_load(path, optimizer, kind):
    def load():
        tc.checkpoint.load(path, optimizer.model, optimizer)

    def state():
        bias = values(optimizer.model)["fit/bias"]
        slot = optimizer._moments_by_path()["fit/bias"]
        return tc.current_strategy().step, optimizer.learning_rate, bias[0], slot.updates

    tc.checkpoint.save(path, optimizer.model, optimizer)
    saved, outcomes = state(), set()
    for point in points_of(load):
        optimizer.learning_rate = 0.25
        optimizer.apply({"fit/bias": np.ones(2)})
        before, fault = state(), Fault(kind, point)
        assert isinstance(fault.run(load), kind), fault.place
        assert state() in (before, saved), fault.place
        outcomes.add(state() == saved)
    assert outcomes == {False, True}
