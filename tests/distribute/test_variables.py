import pickle

import numpy as np
import pytest
from support.strategy_suite import in_towers

import towercore as tc


def test_a_value_is_a_read_only_snapshot():
    source = np.zeros(2, np.float32)
    variable = tc.Variable(source, name="w")
    before = variable.value
    source += 5
    variable.assign([1.0, 2.0])
    assert (before.tolist(), variable.value.tolist()) == ([0, 0], [1, 2])
    assert (variable.version, variable.dtype) == (1, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        variable.value[0] = 1
    copy = pickle.loads(pickle.dumps(variable))
    assert (copy.name, np.asarray(copy).tolist()) == ("w", [1, 2])


@pytest.mark.parametrize(
    ("value", "message"),
    [([1, 2, 3], r"shape \(2,\), got \(3,\)"), ([0.5, 1], "of int8"), ([300, 1], "of int8")],
)
def test_an_assignment_that_does_not_fit_changes_nothing(value, message):
    variable = tc.Variable(np.ones(2, np.int8))
    with pytest.raises(tc.InvalidArgumentError, match=message):
        variable.assign(value)
    assert (variable.value.tolist(), variable.version) == ([1, 1], 0)


def test_only_a_lone_tower_may_assign():
    variable = tc.Variable(0)
    with tc.MirroredStrategy(1) as strategy:
        strategy.for_each_tower(variable.assign, 1)
    with tc.MirroredStrategy(2) as strategy:
        with pytest.raises(tc.ContextError, match="inside one tower of 2"):
            strategy.for_each_tower(variable.assign, 2)
        strategy.update(variable, lambda v: v.value + 10)
    assert variable.value == 11


@pytest.mark.parametrize(("op", "expected"), [("sum", 6), ("mean", 2), ("min", 1), ("max", 3)])
def test_a_tower_local_variable_is_reduced_outside(op, expected):
    metric = tc.TowerLocalVariable(0.0, op)

    def tower(ctx):
        metric.assign_add(7)
        metric.reset()
        metric.assign_add(ctx.tower_id + 1)
        return metric.value

    with tc.MirroredStrategy(3) as strategy:
        assert in_towers(strategy, tower).values == (1, 2, 3)
    assert metric.value == expected
    metric.assign_add(1)
    assert metric.value == expected + 1
