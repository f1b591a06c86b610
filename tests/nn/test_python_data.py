"""Python containers and dataclasses, kept on a layer or passed between layers."""

import collections
import dataclasses
import weakref

import numpy as np

import towercore as tc
from towercore import nn

X = np.ones((1, 2))


@dataclasses.dataclass
class Fields:
    value: object


class Summed(Fields):
    def __add__(self, other):
        return "its own sum"


class Giving(nn.Layer):
    """Gives one value as its output, and as its input's gradient."""

    def __init__(self, value):
        super().__init__(None)
        self.value = value

    def vjp_without_context(self, input, mode):
        return self.value, lambda d_output: (self.value, {})


def test_sublayers_are_found_in_order_at_any_depth():
    a, b, c, d, hidden = (nn.Linear(name, 1, use_bias=False).build(X) for name in "abcde")
    layer, deep = nn.Layer(None), c
    for _ in range(3000):
        deep = [deep, deep]
    layer.ordered = collections.OrderedDict(b=b, a=a)
    layer.ordered.move_to_end("b")
    layer.vocabulary = {**{str(i): i for i in range(1000)}, "deep": deep}
    layer.proxy, layer.record = weakref.proxy(d), Fields(hidden)
    assert list(layer.parameters()) == [f"{name}/kernel" for name in "abcd"]


def test_a_sublayer_that_is_added_to_a_large_container_is_found():
    layer = nn.Layer(None)
    layer.table = dict.fromkeys(range(1000), 0)
    assert not layer.parameters()
    layer.table[500] = (nn.Linear("a", 1, use_bias=False).build(X),)
    assert list(layer.parameters()) == ["a/kernel"]


def test_gradients_in_dataclasses_add_by_field_unless_they_have_an_addition():
    gradient = {"fields": Fields([X, Summed(X)]), "own": Summed(X)}
    _, pullback = (Giving(gradient) + Giving(gradient)).vjp(X)
    total, _ = pullback([X, X])
    assert total["own"] == total["fields"].value[1] == "its own sum"
    assert total["fields"].value[0].tolist() == [[2, 2]]


def test_map_gives_its_vjp_the_very_dataclass():
    record, given = Fields(X), []
    mapped = Giving(record).map(lambda value: X, lambda value, d: given.append(value) or d)
    mapped.vjp(X, tc.nn.Mode.TRAINING)[1](X)
    assert given[0] is record
