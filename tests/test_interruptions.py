"""Wherever an exception lands on the calling thread, it is as it was, and the next call works."""

import gc
import os
import random
import signal
import sys
import threading
import time

import numpy as np
import pytest
import threadpoolctl
from support.faults import MOST_POINTS, Fault, count_points, exchanges, in_last_tower
from support.machines import memory_policy

import towercore as tc
from towercore._kernels.runtime import Changes, Placement
from towercore.devices._worker import run_stages
from towercore.nn._frames import current_frame

# Python reports and drops an exception that lands in a finalizer.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")

X = np.ones((8, 1, 3), np.float32)


def pinned_stack():
    devices = tc.list_devices()
    cells = [tc.nn.GRUCell(f"gru{i}", 4) for i in range(2)]
    return tc.nn.StackedCell(
        "stack", [tc.nn.DeviceWrapper(None, c, devices[-i]) for i, c in enumerate(cells)]
    )


def on_a_node():
    """A machine with one node binds no memory in a scope, so this stands in for one."""
    placement = Placement((), tc.list_devices()[0].node or 0, False, 0)
    return Changes(lambda changes: changes.bind(placement))


def scopes(strategy):
    def run():
        with tc.trace(), strategy.scope(), tc.device("/cpu:0"), tc.device("SIM:1"), on_a_node():
            tc.nn.Linear("fit", 2)(X[0])
        with tc.MirroredStrategy(1):
            pass

    return run


def wrapped_cell(strategy):
    cell = pinned_stack()
    return lambda: cell((X[0], None))


def pipeline(strategy):
    rnn = tc.nn.RNN("rnn", pinned_stack())

    def run():
        (output, _), pullback = rnn.vjp(X)
        pullback(output)

    return run


def stream_step(strategy):
    stream = tc.nn.Stream(pinned_stack().build((X[0], None)))

    def run():
        stream.reset()
        stream.step(X[0])

    return run


@pytest.fixture(autouse=True)
def no_brief_pipeline(request):
    """With the usual thresholds, so small a stack would stay on one of its devices."""
    if pipeline in getattr(getattr(request.node, "callspec", None), "params", {}).values():
        request.getfixturevalue("small_thresholds")


def collective(strategy):
    def step():
        context = tc.current_tower_context()
        return context.all_reduce(context.merge_call(lambda _: 1))

    def run():
        assert strategy.for_each_tower(step).values == (2, 2)

    return run


def in_groups(strategy):
    return lambda: strategy.for_each_tower(exchanges)


def update(strategy):
    model = tc.nn.Linear("fit", 1).build(X[0])
    optimizer = tc.nn.SGD(model, 1.0)
    bias = model.parameters()["fit/bias"]

    def run():
        assert bias.value[0] == strategy.step
        with strategy.scope():
            optimizer.apply({"fit/bias": -np.ones(1)})
            strategy.for_each_tower(optimizer.apply, {"fit/bias": -np.ones(1)})

    return run


@pytest.fixture
def thread_state():
    blas = threadpoolctl.ThreadpoolController().select(user_api="blas")

    def state():
        return {
            "cpus": os.sched_getaffinity(0),
            "memory policy": memory_policy() if os.path.exists("/proc/self/numa_maps") else None,
            "threads": tc.get_num_threads(),
            "scopes": (tc.current_device(), tc.current_context(), current_frame.get()),
            "traces": len(tc.tracing._active),
            "allocator": np._core.multiarray.get_handler_name(),
            "blas": [library.get_num_threads() for library in blas.lib_controllers],
        }

    return state


WORKS = pytest.mark.parametrize(
    "work", [scopes, wrapped_cell, pipeline, stream_step, collective, in_groups, update]
)


@WORKS
@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
@pytest.mark.timeout(100 if MOST_POINTS < 100 else 3000)
def test_an_exception_at_any_line(work, kind, thread_state):
    strategy = tc.MirroredStrategy(2)
    run = work(strategy)
    run(), run()
    before, points = thread_state(), range(1, count_points(run) + 1)
    num_raised = 0
    for point in random.Random(0).sample(points, min(len(points), MOST_POINTS)):
        fault = Fault(kind, point)
        error = fault.run(run)
        assert thread_state() == before, fault.place
        assert error is None or type(error) is kind, fault.place
        num_raised += error is not None
        run()
    strategy.close()
    assert num_raised > min(len(points), MOST_POINTS) // 2


@pytest.mark.parametrize("sequential", [False, True])
@pytest.mark.timeout(100 if MOST_POINTS < 100 else 3000)
def test_an_exception_at_any_line_of_a_towers_collectives(sequential):
    with tc.MirroredStrategy(3, sequential=sequential) as strategy:
        points = range(1, in_last_tower(strategy, count_points, exchanges) + 1)
        errors = []
        for point in random.Random(0).sample(points, min(len(points), MOST_POINTS)):
            fault = Fault(MemoryError, point)
            errors.append(in_last_tower(strategy, fault.run, exchanges))
            assert errors[-1] is None or type(errors[-1]) is MemoryError, fault.place
            strategy.for_each_tower(exchanges)
    assert any(errors)


@pytest.fixture
def alarm():
    """A function that has Ctrl-C's exception raised after some seconds."""
    if sys.version_info[:2] == (3, 14):
        pytest.skip("this Python skips `__exit__` for a signal that comes just after `__enter__`")
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    yield lambda seconds: signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def interrupt(alarm, seconds, function):
    # Python drops an exception that lands in a finalizer, so the signal comes again in that case.
    while True:
        alarm(seconds)
        while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
            function()
        time.sleep(0.01)  # The signal may still be on its way.


@WORKS
@pytest.mark.timeout(100)
def test_real_signals_at_random_moments(work, thread_state, alarm):
    strategy = tc.MirroredStrategy(2)
    run = work(strategy)
    run()
    before, rng = thread_state(), random.Random(0)
    for _ in range(min(MOST_POINTS // 4, 500)):
        with pytest.raises(KeyboardInterrupt):
            interrupt(alarm, rng.uniform(1e-4, 5e-3), run)
        alarm(0)
        assert thread_state() == before
        run()
    strategy.close()


@pytest.mark.timeout(100)
def test_a_signal_while_threads_start_leaves_none_behind(alarm):
    def start_threads():
        with tc.MirroredStrategy(2) as strategy:
            strategy.for_each_tower(int)
        run_stages([(None, int)] * 2, int)

    before, rng = set(threading.enumerate()), random.Random(0)
    for _ in range(min(MOST_POINTS, 5000)):
        with pytest.raises(KeyboardInterrupt):
            interrupt(alarm, rng.uniform(1e-4, 2e-3), start_threads)
        alarm(0)
    gc.collect()
    for thread in set(threading.enumerate()) - before:
        thread.join(20)
        assert not thread.is_alive()
