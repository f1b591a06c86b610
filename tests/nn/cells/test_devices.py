import itertools
import os
import threading

import numpy as np
import pytest
from support.cells import CELLS, BoundLeaky, Leaky, assert_close, assert_same, both_ways

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore.nn.program import _schedule

# With the usual thresholds, built-in cells this small would stay on one of their devices.
pytestmark = [pytest.mark.timeout(60), pytest.mark.usefixtures("small_thresholds")]
X = np.random.default_rng(0).standard_normal((40, 3, 4))


def watched(name, seen):
    return Leaky(name, 4, lambda phase: seen.add((name, phase, tc.current_device())))


def in_both_phases(**devices):
    return {(name, phase, d) for name, d in devices.items() for phase in ("forward", "backward")}


def on_own_devices(*cells):
    return [nn.DeviceWrapper(None, cell, f"SIM:{i}") for i, cell in enumerate(cells)]


def test_attributes():
    cell = nn.GRUCell("gru", 2)
    wrapper = nn.DeviceWrapper("pinned", cell)
    assert (wrapper.name, wrapper.cell, wrapper.device) == ("pinned", cell, "")
    assert wrapper.layer_type == str(wrapper) == "DeviceWrapper"
    assert wrapper.device_function(tc.OpSpecification("a", "Variable", "SIM:1")) == "SIM:1"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
def test_both_passes_run_on_the_devices_cores():
    device = [d for d in tc.list_devices() if "CPU" in d.name][-1]
    before, seen = os.sched_getaffinity(0), set()
    cell = Leaky("a", 4, lambda phase: seen.add((phase, frozenset(os.sched_getaffinity(0)))))
    wrapper = nn.DeviceWrapper("pinned", cell, device)
    both_ways(nn.RNN("rnn", wrapper), X)
    result, pullback = wrapper.vjp(nn.RNNTuple(X[0], wrapper.zero_state(3)))
    pullback(result)
    assert seen == {(phase, frozenset(device.cpus)) for phase in ("forward", "backward")}
    assert os.sched_getaffinity(0) == before


def test_weights_and_zero_state_are_made_on_the_device():
    seen = []

    class Noting(Leaky):
        def create_cell_without_context(self, mode, input_shape):
            seen.append(tc.current_device())
            return super().create_cell_without_context(mode, input_shape)

        def zero_state(self, batch_size, dtype=None):
            seen.append(tc.current_device())
            return super().zero_state(batch_size, dtype)

    cell = nn.StackedCell(None, [nn.DeviceWrapper(None, Noting("a", 2), "SIM:5")])
    cell.create_cell(nn.Mode.INFERENCE, (3,))
    cell.zero_state(1)
    assert seen == ["/device:SIM:5"] * 2


def test_a_sequence_switches_device_once_to_bind_and_once_for_each_pass(monkeypatch):
    entered, enter = [], tc.device.__enter__
    monkeypatch.setattr(tc.device, "__enter__", lambda self: entered.append(self) or enter(self))
    rnn = nn.RNN("rnn", nn.DeviceWrapper("pinned", Leaky("a", 4), "SIM:1"))
    both_ways(rnn, X)
    assert len(entered) == 3


def test_an_empty_name_inherits_the_device_even_for_a_later_pullback():
    seen = set()
    with tc.device("SIM:2"):
        result, pullback = nn.RNN("rnn", nn.DeviceWrapper("w", watched("a", seen))).vjp(X)
    pullback(result.output)
    assert seen == in_both_phases(a="/device:SIM:2")


def test_a_device_function_sees_each_variable_and_layer():
    ops, seen = set(), set()

    def place(op):
        ops.add((op.name, op.op_type))
        return "SIM:1" if "/b" in op.name else op.device

    stack = nn.StackedCell("stack", [watched("a", seen), watched("b", seen)])
    both_ways(nn.RNN(None, nn.DeviceWrapper("w", stack, "SIM:0", place)), X)
    assert seen == in_both_phases(a="/device:SIM:0", b="/device:SIM:1")
    assert ops == {
        ("w/stack", "StackedCell"),
        *[(f"w/stack/{name}", "Leaky") for name in "ab"],
        *[(f"w/stack/{name}/w", "Variable") for name in "ab"],
    }


def test_a_missing_device_is_refused():
    with pytest.raises(tc.DeviceError):
        nn.RNN("rnn", nn.DeviceWrapper("w", nn.GRUCell("a", 2), "/cpu:99999"))(X)


def test_towers_that_share_a_named_device_are_warned():
    def run(device):
        rnn = nn.RNN("rnn", nn.DeviceWrapper("w", nn.GRUCell("a", 2), device))
        with tc.MirroredStrategy(tc.simulated_devices(2)) as strategy:
            strategy.for_each_tower(rnn, X)

    run("")
    for device in "SIM:0", "SIM:7":
        with pytest.warns(RuntimeWarning, match=f"rnn/w: several towers share /device:{device}"):
            run(device)


@pytest.mark.parametrize("kind", CELLS)
def test_a_pipeline_changes_no_bit(kind):
    def run(wrap):
        cells = [CELLS[kind](name, 4) for name in "abc"]
        cells[1] = nn.DropoutWrapper(None, cells[1], input_rate=0.2, state_rate=0.2)
        cells[2] = nn.ResidualWrapper(None, cells[2])
        rnn = nn.RNN("rnn", nn.StackedCell("stack", wrap(*cells)), reverse=True)
        with tc.MirroredStrategy(1, seed=1):
            return both_ways(rnn, X, lengths=[40, 9, 0], resets=X[..., 0] > 1), rnn(X)

    assert_same(run(on_own_devices), run(lambda *cells: cells))


def meeting(name, barrier, at):
    """A cell that waits at `barrier` in its step number `at[phase]`."""
    counts = {"forward": 0, "backward": 0}

    def watch(phase):
        counts[phase] += 1
        if counts[phase] == at[phase]:
            barrier.wait(20)

    return Leaky(name, 4, watch)


def test_stages_run_at_the_same_time_in_both_passes():
    barrier = threading.Barrier(2)
    lower = meeting("a", barrier, {"forward": 20, "backward": 1})
    upper = meeting("b", barrier, {"forward": 1, "backward": 20})
    both_ways(nn.RNN("rnn", nn.StackedCell(None, on_own_devices(lower, upper))), X)
    assert not barrier.broken


def test_directions_run_at_the_same_time_in_both_passes():
    barrier = threading.Barrier(2)
    cells = [meeting(name, barrier, {"forward": 1, "backward": 1}) for name in "ab"]
    result = both_ways(nn.BidirectionalRNN("rnn", *on_own_devices(*cells)), X)
    assert_same(result, both_ways(nn.BidirectionalRNN("rnn", Leaky("a", 4), Leaky("b", 4)), X))


@pytest.mark.parametrize("failing", range(3))
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failing_stage_reaches_the_caller(failing, phase):
    def fail(now):
        if now == phase:
            raise ZeroDivisionError("in a stage")

    cells = [Leaky(name, 4) for name in "abc"]
    rnn, x = nn.RNN("rnn", nn.StackedCell(None, on_own_devices(*cells))), np.tile(X, (3, 1, 1))
    expected = both_ways(rnn, x)
    cells[failing].watch = fail
    with pytest.raises(ZeroDivisionError, match="in a stage"):
        both_ways(rnn, x)
    cells[failing].watch = None
    assert_same(both_ways(rnn, x), expected)


def test_pipelines_work_inside_towers():
    seen = set()

    def place(op):
        tower = tc.current_tower_context().tower_id
        return f"SIM:{10 * (tower + 1) + ('/b' in op.name)}" if "/s/" in op.name else op.device

    stack = nn.StackedCell("s", [watched("a", seen), watched("b", seen)])
    rnn = nn.RNN("rnn", nn.DeviceWrapper(None, stack, device_function=place))
    with tc.MirroredStrategy(tc.simulated_devices(2)) as strategy:
        results = strategy.for_each_tower(both_ways, rnn, X)
    assert {device[-2:] for _, _, device in seen} == {"10", "11", "20", "21"}
    for result in results.values:
        assert_close(result, both_ways(nn.RNN("rnn", stack), X), 0)


def test_a_trace_shows_each_cell_on_its_device():
    cells = on_own_devices(nn.GRUCell("a", 4), nn.GRUCell("b", 4))
    with tc.trace() as trace:
        both_ways(nn.RNN("rnn", nn.StackedCell(None, cells)), X)
    assert any("rnn/b (backward)" in line and "SIM:1" in line for line in str(trace).splitlines())


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("other", ["user", "pipeline", "fused"])
def test_a_failing_direction_stops_the_other(other, phase, monkeypatch):
    """The other direction is held in its first piece of work until the failure is known."""
    started, cancelled, pieces = threading.Event(), threading.Event(), []

    def fail(now):
        if now == phase:
            assert started.wait(20)
            raise ZeroDivisionError("in a direction")

    def hold(now):
        if now == phase:
            pieces.append(now)
            started.set()
            assert cancelled.wait(20)

    def noting(stages, cancel, run=_schedule.run_stages):
        return run(stages, lambda: (cancel(), cancelled.set()))

    monkeypatch.setattr(_schedule, "run_stages", noting)
    cell = Leaky("b", 4, hold)
    if other == "pipeline":
        cell = nn.StackedCell(None, [cell, nn.DeviceWrapper(None, Leaky("c", 4), "SIM:2")])
    elif other == "fused":
        cell, checks = nn.GRUCell("b", 4), itertools.count()

        def check(stop_if_cancelled=_schedule.stop_if_cancelled):
            stop_if_cancelled()
            if tc.current_device().endswith("1"):
                hold("forward" if next(checks) < len(X) - 1 else "backward")

        monkeypatch.setattr(kernels, "CHUNK_PRODUCTS", 1)
        monkeypatch.setattr(kernels, "SEGMENT_ROWS", 12)
        monkeypatch.setattr(_schedule.Schedule, "between_chunks", staticmethod(check))
    rnn = nn.BidirectionalRNN("rnn", *on_own_devices(Leaky("a", 4, fail), cell))
    with pytest.raises(ZeroDivisionError, match="in a direction"):
        both_ways(rnn, X)
    assert len(pieces) == 1


@pytest.mark.parametrize("steps", [0, 800])
@pytest.mark.parametrize("kind", ["lstm_full", "gru_after"])
def test_long_directions_on_two_devices_change_no_bit(kind, steps):
    x = np.tile(X, (20, 1, 1))[:steps]

    def run(wrap):
        rnn = nn.BidirectionalRNN("rnn", *wrap(CELLS[kind]("a", 4), CELLS[kind]("b", 4)))
        return both_ways(rnn, x, lengths=[steps, steps // 2, 0], resets=x[..., 0] > 1), rnn(x)

    assert_same(run(on_own_devices), run(lambda *cells: cells))


def test_step_backward_must_return_a_dict(monkeypatch):
    monkeypatch.setattr(BoundLeaky, "step_backward", lambda _, saved, d, state: (d, state, None))
    with pytest.raises(tc.InvalidArgumentError, match="rnn/a: expected a dict of gradients"):
        both_ways(nn.RNN("rnn", Leaky("a", 4)), X)


@pytest.mark.parametrize("name", ["/cpu:one", "cpu:0:1", "/cpu:0/cpu:1", "/cpu:-1", "cpu 0"])
def test_a_malformed_device_is_refused_at_construction(name):
    with pytest.raises(tc.DeviceError, match="pinned: malformed device name"):
        nn.DeviceWrapper("pinned", nn.GRUCell("gru", 2), name)
