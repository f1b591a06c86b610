"""Calls that are too short for the scopes and the pipeline of their cells' devices."""

import ctypes
import os
import threading

import numpy as np
import pytest
from support.cells import assert_same, both_ways

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore._kernels import runtime
from towercore.nn.program._sweep import Sweep

CORES = [device for device in tc.list_devices() if "CPU" in device.name][:2]
X = np.random.default_rng(0).standard_normal((30, 2, 4))
pytestmark = [pytest.mark.timeout(60), pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")]
current_cpu = ctypes.CDLL(None).sched_getcpu


@pytest.fixture
def places(monkeypatch):
    """Gets the thread, the CPU and the size of the team each time that operations are run."""
    seen = []

    def note():
        seen.append((threading.get_ident(), current_cpu(), runtime.team_threads()))

    monkeypatch.setattr(Sweep, "complete", lambda self: note() or kernels.ProgramRun.complete(self))
    monkeypatch.setattr(Sweep, "advance", lambda *a: note() or kernels.ProgramRun.advance(*a))
    return seen


def on_cores():
    return [nn.DeviceWrapper(None, nn.GRUCell(f"gru{i}", 4), core) for i, core in enumerate(CORES)]


def test_a_step_goes_to_its_device_and_back(places):
    cell = on_cores()[1]
    with tc.device(CORES[0]):
        for _ in range(3):
            cell((X[0], None))
            assert os.sched_getaffinity(0) == set(CORES[0].cpus)
    assert [(cpu in CORES[1].cpus, team) for _, cpu, team in places] == [(True, 1)] * 3


def test_a_streams_step_goes_to_its_device_and_back():
    def switches():
        with open("/proc/thread-self/status") as status:
            return sum(int(line.split()[1]) for line in status if "ctxt_switches" in line)

    stream = nn.Stream(on_cores()[1].build((X[0], None)), 2)
    with tc.device(CORES[0]):
        stream.step(X[0])
        before = switches()
        for row in X:
            stream.step(row)
        assert switches() - before >= 2 * len(X)
        assert os.sched_getaffinity(0) == set(CORES[0].cpus)


@pytest.mark.parametrize("core", CORES, ids=str)
@pytest.mark.parametrize("is_stack", [True, False])
def test_a_brief_sequence_stays_on_the_device_that_the_thread_is_on(core, is_stack, places):
    cells = on_cores()
    rnn = (
        nn.RNN(None, nn.StackedCell(None, cells)) if is_stack else nn.BidirectionalRNN(None, *cells)
    )
    with tc.device(core):
        rnn(X)
    here = threading.get_ident()
    assert [(thread, cpu in core.cpus) for thread, cpu, _ in places] == [(here, True)] * (
        2 - is_stack
    )


def test_a_long_sequence_uses_both_devices(places):
    nn.RNN(None, nn.StackedCell(None, on_cores()))(np.ones((2000, 64, 4)))
    assert all(any(cpu in core.cpus for _, cpu, _ in places) for core in CORES)


def test_brief_calls_change_no_bit_and_leave_the_thread_as_it_was():
    before = os.sched_getaffinity(0), runtime.team_threads()
    bare = [wrapper.cell for wrapper in on_cores()]
    assert_same(*(both_ways(nn.RNN(None, nn.StackedCell(None, c)), X) for c in (on_cores(), bare)))
    assert (os.sched_getaffinity(0), runtime.team_threads()) == before
