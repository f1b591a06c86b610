"""Checkpoints with no model, and loading only the weights."""

import numpy as np
import pytest
from support.layers import values

import towercore as tc
from towercore import nn


@pytest.fixture(autouse=True)
def strategy():
    with tc.MirroredStrategy(1) as own:
        yield own


def holding(**arrays):
    model = nn.Layer("m")
    for name, array in arrays.items():
        model.get_parameter(name, array.dtype, array.shape, lambda *_, array=array: array)
    return model


@pytest.fixture
def saved(path):
    """Every weight is 1, at step 1."""
    with tc.MirroredStrategy(1, seed=5):
        optimizer = nn.SGD(holding(**dict.fromkeys("abcd", np.zeros(2))), 1.0, 0.5)
        optimizer.apply(dict.fromkeys(optimizer.model.parameters(), -np.ones(2)))
        tc.checkpoint.save(path, optimizer.model, optimizer, extra={"x": np.arange(3)})
    return path


def test_no_model(path, strategy):
    tc.checkpoint.save(path, None, extra={"centres": np.eye(2), "round": 3})
    strategy.step = 7
    np.testing.assert_equal(tc.checkpoint.load(path, None), {"centres": np.eye(2), "round": 3})
    assert strategy.step == 7
    model = holding(a=np.zeros(2))
    with pytest.raises(tc.InvalidArgumentError, match="'model/m/a' is missing"):
        tc.checkpoint.load(path, model)
    for function in tc.checkpoint.save, tc.checkpoint.load:
        with pytest.raises(tc.InvalidArgumentError, match="an optimizer without its model"):
            function(path, None, nn.SGD(model))


def test_the_extra_of_a_whole_checkpoint(saved, strategy):
    np.testing.assert_equal(tc.checkpoint.load(saved, None), {"x": np.arange(3)})
    assert (strategy.step, strategy.seed) == (0, 0)


def test_weights_alone(saved, strategy):
    model = holding(**dict.fromkeys("abcd", np.zeros(2)))
    optimizer = nn.SGD(model, 2.0, 0.5)
    for _ in range(2):
        optimizer.apply({"m/a": np.ones(2)})
    assert tc.checkpoint.load_weights(saved, model) == ([], [])
    assert (strategy.step, strategy.seed) == (2, 0)
    optimizer.apply({"m/a": np.zeros(2)})
    assert [value[0] for value in values(model).values()] == [1 - 2.0 * 0.75, 1, 1, 1]


def test_weights_that_do_not_all_fit(saved):
    model = holding(a=np.zeros(2), b=np.zeros(3), c=np.zeros(2, "f4"), e=np.zeros(2))
    assert tc.checkpoint.load_weights(saved, model, strict=False) == (
        ["m/b", "m/c", "m/e"],
        ["m/b", "m/c", "m/d"],
    )
    assert [value[0] for value in values(model).values()] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (dict.fromkeys("abcde", 2), "'model/m/e' is missing"),
        (dict.fromkeys("abc", 2), "no parameter for the tensor 'model/m/d'"),
        ({**dict.fromkeys("abc", 2), "d": 3}, r"'model/m/d': expected shape \(3,\)"),
        ({}, "unbuilt model"),
    ],
)
def test_a_strict_refusal_changes_nothing(saved, lengths, message):
    model = holding(**{name: np.zeros(length) for name, length in lengths.items()})
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.checkpoint.load_weights(saved, model)
    assert not any(value.any() for value in values(model).values())


def test_damage_and_bad_calls_are_refused_even_if_not_strict(saved, strategy):
    model = holding(a=np.zeros(2))
    with pytest.raises(tc.InvalidArgumentError, match="model must be a Layer"):
        tc.checkpoint.load_weights(saved, None, strict=False)
    with pytest.raises(tc.InvalidArgumentError, match="strict must be"):
        tc.checkpoint.load_weights(saved, model, strict="no")
    with pytest.raises(tc.ContextError, match="outside for_each_tower"):
        strategy.for_each_tower(tc.checkpoint.load_weights, saved, model, strict=False)
    saved.write_bytes(saved.read_bytes().replace(np.ones(2).tobytes(), bytes(16), 1))
    with pytest.raises(tc.InvalidArgumentError, match="'model/m/a' is damaged"):
        tc.checkpoint.load_weights(saved, model, strict=False)
