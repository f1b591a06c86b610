"""A checkpoint holds one whole step, whatever runs while it is saved."""

import itertools
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.layers import values

import towercore as tc
from towercore import nn
from towercore._kernels.runtime import get_attributes, set_attributes
from towercore.checkpoint import _file

pytestmark = pytest.mark.timeout(60)


def counter(names="abc"):
    """Under `advance`, each weight equals the step."""
    model = nn.Layer(None)
    for name in names:
        model.get_parameter(name, float, (), lambda *_: 0.0)
    return nn.SGD(model, 1.0, momentum=1e-30)


def advance(optimizer):
    optimizer.apply(dict.fromkeys(optimizer.model.parameters(), -1.0))


def whole_step(path):
    tensors, contents = _file.read(str(path))
    weights = {float(array) for name, array in tensors.items() if name.startswith("model/")}
    assert weights == set(contents["optimizer"]["updates"].values()) == {contents["step"]}
    return contents["step"]


def save_with_event(path, optimizer, line, event):
    """Run `event` before that line of those that a save runs until it writes. False if none is."""
    lines, before = itertools.count(), sys.gettrace()
    happened = []

    def trace(frame, kind, _):
        if frame.f_code is _file.write.__code__:
            sys.settrace(None)
        elif "towercore" in frame.f_code.co_filename:
            if kind == "line" and next(lines) == line:
                happened.append(event())
            return trace

    sys.settrace(trace)
    try:
        tc.checkpoint.save(path, optimizer.model, optimizer)
    finally:
        sys.settrace(before)
    return bool(happened)


def test_a_step_before_any_line_of_a_save(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    lags = set()
    with tc.DistributionStrategy() as strategy:
        optimizer = counter("ab")
        advance(optimizer)
        for line in itertools.count():
            if not save_with_event(path, optimizer, line, lambda: advance(optimizer)):
                break
            lags.add(strategy.step - whole_step(path))
    assert lags == {0, 1}


def test_a_step_that_creates_a_parameter_during_a_save(path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)

    def grow():
        optimizer.model.get_parameter("late", float, (), lambda *_: 0.0)
        advance(optimizer)

    found = set()
    for line in itertools.count():
        with tc.DistributionStrategy():
            optimizer = counter("a")
            if not save_with_event(path, optimizer, line, grow):
                break
        tensors, contents = _file.read(str(path))
        found.add((contents["step"], float(tensors.get("model/late", 0))))
    assert found == {(0, 0), (1, 1)}


def test_saves_from_a_thread_while_towers_train(path):
    with tc.MirroredStrategy(2) as strategy, ThreadPoolExecutor(1) as pool:
        optimizer = counter(map(str, range(100)))
        strategy.for_each_tower(advance, optimizer)

        def save_some():
            steps = set()
            with strategy.scope():
                while len(steps) < 5:
                    tc.checkpoint.save(path, optimizer.model, optimizer)
                    steps.add(whole_step(path))

        saving = pool.submit(save_some)
        while not saving.done():
            strategy.for_each_tower(advance, optimizer)
        saving.result()


@pytest.mark.parametrize("make", [tc.DistributionStrategy, lambda: tc.MirroredStrategy(1)])
def test_a_signal_in_mid_step_saves_the_random_streams_of_its_start(path, make):
    saved = threading.Event()

    def handler(*_):
        tc.checkpoint.save(path, optimizer.model, optimizer)
        saved.set()

    def draw():
        return tc.current_tower_context().rng.random()

    def interrupted():
        number = draw()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert saved.wait(30)
        return number

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with make() as strategy:
            optimizer = counter()
            advance(optimizer)
            drawn = strategy.for_each_tower(interrupted).values
            tc.checkpoint.load(path, optimizer.model, optimizer)
            assert (whole_step(path), strategy.for_each_tower(draw).values) == (1, drawn)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_merge_function_saves_the_random_streams_as_they_are(path):
    def draw():
        return tc.current_tower_context().rng.random()

    def save(_):
        tc.checkpoint.save(path, optimizer.model, optimizer)

    def step():
        draw()
        tc.current_tower_context().merge_call(save)
        return draw()

    with tc.MirroredStrategy(2) as strategy:
        optimizer = counter()
        drawn = strategy.for_each_tower(step).values
        tc.checkpoint.load(path, optimizer.model, optimizer)
        assert strategy.for_each_tower(draw).values == drawn


def test_between_calls_the_random_streams_go_on(path):
    with tc.MirroredStrategy(1) as strategy:
        optimizer = counter()

        def draw():
            return strategy.for_each_tower(lambda: tc.current_tower_context().rng.random()).values

        first = draw()
        tc.checkpoint.save(path, optimizer.model, optimizer)
        second = draw()
        tc.checkpoint.load(path, optimizer.model, optimizer)
        assert draw() == second != first


def test_an_extra_that_changes_during_the_save_does_not_damage_the_file(path, monkeypatch):
    extra, crc32 = np.zeros(8), _file.zlib.crc32

    def changing(*args):
        checksum = crc32(*args)
        extra[...] += 1
        return checksum

    with monkeypatch.context() as patch:
        patch.setattr(_file.zlib, "crc32", changing)
        tc.checkpoint.save(path, None, extra=extra)
    assert 0 < tc.checkpoint.load(path, None)[0] < extra[0]


def test_a_finalizer_never_sees_half_of_the_assignments():
    class Holder:
        pass

    class Old:
        def __del__(self):
            seen.append(get_attributes([(holder, "a"), (holder, "b")]))

    seen, holder = [], Holder()
    holder.a, holder.b = Old(), 0
    set_attributes([(holder, "a", 1), (holder, "b", 1)])
    assert seen == [[1, 1]]


def test_a_subclass_with_a_setattr_cannot_split_an_update():
    class Watched(nn.SGD):
        def __setattr__(self, name, value):
            seen.append((strategy.step, float(values(model)["a"])))
            super().__setattr__(name, value)

    with tc.DistributionStrategy() as strategy:
        seen, model = [], counter().model
        advance(Watched(model, 1.0))
    assert set(seen) <= {(0, 0), (1, 1)}
