"""An error message is quick and short, however large the value that it quotes."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import towercore as tc
from towercore._quoting import quoted

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass
class Box:
    a: object
    b: object


def doubled(pair):
    """A tree of 2**60 leaves, which takes no memory."""
    tree = 1.5
    for _ in range(60):
        tree = pair(tree, tree)
    return tree


HUGE = {
    "lists": lambda: doubled(lambda a, b: [a, b]),
    "named tuples": lambda: doubled(Pair),
    "dicts": lambda: doubled(lambda a, b: collections.OrderedDict(a=a, b=b)),
    "dataclasses": lambda: doubled(Box),
    "objects": lambda: doubled(lambda a, b: types.SimpleNamespace(a=a, b=b)),
    "long list": lambda: [0.5] * 300_000,
    "text": lambda: "x" * 1_000_000,
    "integer": lambda: 10**10_000,
    "array": lambda: np.broadcast_to(0.5, (2,) * 24),
}
X = np.ones(4)
CALLS = {
    "halo": lambda value: tc.DistributionStrategy().shard(X, halo=value),
    "boundary": lambda value: tc.DistributionStrategy().shard(X, halo=1, boundary=value),
    "splits": lambda value: tc.partition(X, value),
    "axis": lambda value: tc.partition(X, 2, value),
    "uneven": lambda value: tc.partition(X, 2, uneven=value),
    "op": lambda value: tc.DistributionStrategy().reduce(X, value),
    "weights": lambda value: tc.reduce([X, X], weights=value),
    "weight": lambda value: tc.reduce([X], weights=[value]),
    "timeout": lambda value: tc.MirroredStrategy(timeout=value),
    "devices": lambda value: tc.MirroredStrategy(value),
    "device": lambda value: tc.empty(1, device=value),
    "dense_shape": lambda value: tc.IndexedSlices([0], [1], value),
    "units": lambda value: tc.nn.Linear("a", value),
    "mode": lambda value: tc.nn.Linear("a", 1)(X, value),
    "cell": lambda value: tc.nn.RNN("a", value),
    "rate": lambda value: tc.nn.SGD(tc.nn.Linear("a", 1), value),
    "dtype": lambda value: tc.nn.GRUCell("a", 1, dtype=value),
}


@pytest.mark.timeout(20, method="thread")
@pytest.mark.parametrize("kind", HUGE)
@pytest.mark.parametrize("call", CALLS)
def test_a_huge_argument_gets_a_short_refusal(call, kind):
    with pytest.raises(tc.TowercoreError) as refusal:
        CALLS[call](HUGE[kind]())
    assert len(str(refusal.value)) < 700


@pytest.mark.parametrize(
    "value", [None, -1.5, "a'b", b"\0", (1,), [(), {"a": 1}], {2}, np.ones(2), Box(1, "b"), float]
)
def test_a_small_value_is_shown_as_python_shows_it(value):
    assert quoted(value) == repr(value)
