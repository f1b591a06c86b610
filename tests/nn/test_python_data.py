"""Python containers and dataclasses, kept on a layer or passed between layers."""

import collections
import dataclasses
import types
import weakref

import numpy as np
import pytest

import towercore as tc
from towercore import nn

X = np.ones((1, 2))


@dataclasses.dataclass
class Fields:
    value: object


class Giving(nn.Layer):
    """Gives one value as its output, and as its input's gradient."""

    def __init__(self, value):
        super().__init__(None)
        self.value = value

    def vjp_without_context(self, input, mode):
        return self.value, lambda d_output: (self.value, {})


def test_sublayers_are_found_in_order_at_any_depth():
    a, b, c, d, e = (nn.Linear(name, 1, use_bias=False).build(X) for name in "abcde")
    layer, deep = nn.Layer(None), c
    for _ in range(3000):
        deep = [deep, deep]
    layer.ordered = collections.OrderedDict(b=b, a=a)
    layer.ordered.move_to_end("b")
    layer.vocabulary = {**{str(i): i for i in range(1000)}, "deep": deep}
    layer.proxy, layer.record = weakref.proxy(d), Fields(e)
    assert list(layer.parameters()) == [f"{name}/kernel" for name in "abcde"]


def test_a_sublayer_that_is_added_to_a_large_container_is_found():
    layer = nn.Layer(None)
    layer.table = dict.fromkeys(range(1000), 0)
    assert not layer.parameters()
    layer.table[500] = (nn.Linear("a", 1, use_bias=False).build(X),)
    assert list(layer.parameters()) == ["a/kernel"]


@pytest.mark.parametrize(
    "holder",
    [
        dataclasses.make_dataclass("Slotted", ["value"], slots=True),
        lambda layer: types.SimpleNamespace(value=layer),
        lambda layer: types.MappingProxyType({"value": layer}),
        lambda layer: collections.deque([layer]),
        lambda layer: {layer},
    ],
)
def test_a_sublayer_is_found_in_any_container(holder):
    layer = nn.Layer(None)
    layer.parts = [holder(nn.Linear("a", 1, use_bias=False).build(X))]
    assert list(layer.parameters()) == ["a/kernel"]


def test_gradients_in_dataclasses_add_by_field():
    gradient = {"fields": Fields([X, Fields(X)])}
    _, pullback = (Giving(gradient) + Giving(gradient)).vjp(X)
    first, inner = pullback([X, X])[0]["fields"].value
    assert first.tolist() == inner.value.tolist() == [[2, 2]]


def test_map_gives_its_vjp_a_dataclass_as_it_was_before_fn_ran():
    def spoil(record):
        record.value += 1
        return X

    given = []
    mapped = Giving(Fields(X.copy())).map(spoil, lambda value, d: given.append(value) or d)
    mapped.vjp(X, tc.nn.Mode.TRAINING)[1](X)
    assert given[0].value.tolist() == X.tolist()
