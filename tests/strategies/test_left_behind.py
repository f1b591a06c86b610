"""Unusual exceptions, towers that outlive their call, and copies of a strategy."""

import copy
import dataclasses
import pickle
import threading

import numpy as np
import pytest

import towercore as tc

pytestmark = pytest.mark.timeout(60)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    index: int


class UnprintableError(BaseException):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("make", [lambda: FrozenError(7), UnprintableError])
@pytest.mark.parametrize("in_merge", [False, True])
def test_any_exception_reaches_the_caller(make, in_merge):
    error = make()

    def fail(*_):
        raise error

    def step():
        context = tc.current_tower_context()
        if in_merge:
            context.merge_call(fail)
        elif context.tower_id:
            fail()
        context.barrier()

    with tc.MirroredStrategy(2) as strategy:
        with pytest.raises(type(error)) as caught, strategy.scope():
            strategy.for_each_tower(step)
        assert caught.value is error
        assert strategy.for_each_tower(lambda: 1).values == (1, 1)


def test_a_long_loop_can_end_itself():
    ended = []

    def step():
        context = tc.current_tower_context()
        assert not context.cancelled
        context.barrier()
        if context.tower_id:
            raise KeyError
        while not context.cancelled:
            pass
        ended.append(pickle.loads(pickle.dumps(context)))

    with tc.MirroredStrategy(2) as strategy, pytest.raises(KeyError):
        strategy.for_each_tower(step)
    assert [(context.tower_id, context.cancelled) for context in ended] == [(0, False)]


def test_a_long_sequence_ends_when_its_call_has_failed():
    rnn, x = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", 256)), np.ones((500, 32, 8), np.float32)
    reached = []

    def step():
        context = tc.current_tower_context()
        if context.tower_id:
            raise KeyError
        while not context.cancelled:
            pass
        reached.append("the start")
        rnn(x)
        reached.append("the end")

    with tc.MirroredStrategy(2) as strategy, pytest.raises(KeyError):
        strategy.for_each_tower(step)
    assert reached == ["the start"]


ACTIONS = {
    "assign": lambda variable, local: variable.assign(1.0),
    "assign_add": lambda variable, local: local.assign_add(1),
    "reset": lambda variable, local: local.reset(),
    "rng": lambda variable, local: tc.current_tower_context().rng.random(),
    "step": lambda variable, local: setattr(tc.current_strategy(), "step", 9),
}


@pytest.mark.parametrize("action", ACTIONS)
def test_a_tower_that_was_left_behind_changes_nothing(action):
    variable, local = tc.Variable(0.0), tc.TowerLocalVariable(0)
    go, done, went_on = threading.Event(), threading.Event(), []

    def stuck():
        rng = tc.current_tower_context().rng
        local.assign(5)
        go.wait()
        try:
            rng.random()
            ACTIONS[action](variable, local)
            went_on.append(True)
        finally:
            done.set()

    def draw():
        return tc.current_tower_context().rng.random()

    with tc.MirroredStrategy(1) as fresh:
        expected = fresh.for_each_tower(draw).values
    with tc.MirroredStrategy(1, timeout=0.2) as strategy:
        with pytest.raises(tc.TowerTimeoutError):
            strategy.for_each_tower(stuck)
        go.set()
        assert done.wait(30)
        assert (went_on, variable.value, local.value, strategy.step) == ([], 0, 5, 0)
        assert strategy.for_each_tower(draw).values == expected


@pytest.mark.parametrize("duplicate", [copy.copy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_step_and_the_streams(duplicate):
    def draw():
        return tc.current_tower_context().rng.random()

    with tc.MirroredStrategy(2, seed=3) as strategy:
        strategy.step = 4
        strategy.for_each_tower(draw)
        with duplicate(strategy) as twin:
            assert twin.step == 4
            assert twin.for_each_tower(draw).values == strategy.for_each_tower(draw).values


def test_a_scope_still_decorates_a_function():
    strategy = tc.DistributionStrategy()
    inside = strategy.scope()(tc.current_strategy)
    assert inside() is inside() is strategy is not tc.current_strategy()


def test_a_tower_left_in_an_initializer_holds_up_no_other_layer():
    release = threading.Event()

    class Slow(tc.nn.Layer):
        def forward_without_context(self, x, mode):
            return self.get_parameter("w", float, (), lambda *_: release.wait(50))

    with tc.MirroredStrategy(2, timeout=0.2) as strategy, pytest.raises(tc.TowerTimeoutError):
        strategy.for_each_tower(Slow("slow"), np.ones(1))
    with tc.MirroredStrategy(2, timeout=20) as strategy:
        strategy.for_each_tower(tc.nn.Linear("other", 1), np.ones((1, 1)))
    release.set()


def test_a_copy_does_not_spawn_the_same_generators_again():
    def draw():
        return tc.current_tower_context().rng.spawn(1)[0].random()

    with tc.MirroredStrategy(2) as strategy:
        strategy.for_each_tower(draw)
        with copy.copy(strategy) as twin:
            assert twin.for_each_tower(draw).values == strategy.for_each_tower(draw).values
