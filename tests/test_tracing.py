import json

import numpy as np
import pytest

import towercore as tc
from towercore import tracing


@pytest.fixture
def uneven(monkeypatch):
    """Two towers that run for 10 ms, of which tower 0 waits 6."""
    monkeypatch.setattr(tracing, "perf_counter", lambda: 100.0)
    with tc.trace() as t:
        for tower, waited in enumerate([0.006, 0.0]):
            monkeypatch.setattr(tracing.threading, "get_native_id", lambda n=tower: 50 + n)
            with tc.device(f"/sim:{tower}"):
                tracing._record("layer", "lstm", 100.001, 100.002)
                tracing._record("collective", "all_reduce", 100.002, 100.009, waited, tower)
                tracing._record("tower", "step", 100.0, 100.01, tower=tower)
    return t


def test_the_table_shows_the_straggler(uneven):
    assert [line.split() for line in str(uneven).splitlines()[1:]] == [
        ["tower", "step", "0", "/device:SIM:0", "1", "4.000", "6.000"],
        ["tower", "step", "1", "/device:SIM:1", "1", "10.000", "0.000", "straggler"],
        ["collective", "all_reduce", "0", "/device:SIM:0", "1", "1.000", "6.000"],
        ["collective", "all_reduce", "1", "/device:SIM:1", "1", "7.000", "0.000"],
        ["layer", "lstm", "0", "/device:SIM:0", "1", "1.000", "0.000"],
        ["layer", "lstm", "1", "/device:SIM:1", "1", "1.000", "0.000"],
    ]


def test_a_tower_that_starts_late_is_the_straggler():
    assert tracing._stragglers(busy=[0.6, 0.4], waited=[3.0, 0.0]) == [False, True]
    assert tracing._stragglers(busy=[1.0, 1.1, 1.0], waited=[0.1, 0.0, 0.1]) == [False] * 3
    assert tracing._stragglers(busy=[1.0], waited=[0.0]) == [False]


def test_save_writes_chrome_trace_json(uneven, tmp_path):
    uneven.save(tmp_path / "trace.json")
    records = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {r["tid"]: r["args"]["name"] for r in records if r["ph"] == "M"}
    assert tracks == {50: "tower 0 /device:SIM:0", 51: "tower 1 /device:SIM:1"}
    (span,) = (r for r in records if r.get("cat") == "collective" and r["tid"] == 50)
    assert span["ph"] == "X"
    assert (span["ts"], span["dur"], span["args"]["waited_us"]) == pytest.approx((2e3, 7e3, 6e3))


def test_towers_collectives_and_layers_are_recorded():
    layer = tc.nn.Linear("dense", 2)

    def step():
        return tc.current_tower_context().all_reduce(layer(np.ones((1, 3))))

    devices = tc.simulated_devices(2)
    with tc.MirroredStrategy(devices, timeout=30) as strategy:
        with tc.trace() as t:
            strategy.for_each_tower(step)
        strategy.for_each_tower(step)
    assert sorted((e.kind, e.tower, e.device) for e in t.events) == [
        (kind, tower, device.name)
        for kind in ("collective", "layer", "tower")
        for tower, device in enumerate(devices)
    ]
    assert all(0 <= e.waited <= e.duration for e in t.events)
    assert any(e.waited for e in t.events)


def test_traces_nest_and_are_bounded():
    layer, x = tc.nn.Linear("dense", 2), np.ones((1, 3))
    with tc.trace(max_events=2) as outer:
        layer(x)
        with tc.trace() as inner:
            layer(x)
        layer(x)
    assert (len(outer.events), len(inner.events)) == (2, 1)
    assert "1 later events were dropped" in str(outer)


def test_an_error_ends_the_trace():
    with pytest.raises(tc.ContextError, match="already running"), tc.trace() as t, t:
        pass
    assert not tracing._active
    assert str(t).split()[0] == "kind"


@pytest.mark.parametrize("max_events", [0, 1.5, None, True])
def test_bad_limits(max_events):
    with pytest.raises(tc.InvalidArgumentError, match="max_events"):
        tc.trace(max_events)
