import collections
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.layouts import refused

import towercore as tc
from towercore._kernels.arrays import flatten, map_leaves

Pair = collections.namedtuple("Pair", "left right")
Other = collections.namedtuple("Other", "up down")

trees = st.recursive(
    st.none() | st.integers(),
    lambda parts: (
        st.lists(parts, max_size=3)
        | st.tuples(parts, parts)
        | st.builds(Pair, parts, parts)
        | st.dictionaries(st.sampled_from(["a", "b", 1, 2.5, None, (1, "a")]), parts, max_size=4)
    ),
    max_leaves=12,
)


@given(trees)
def test_a_tree_is_rebuilt_as_it_was(tree):
    leaves, structure = flatten(tree)
    assert repr(structure.rebuild(list(leaves))) == repr(tree)
    assert structure.flatten(tree, "tree") == leaves
    assert [eval("tree" + structure.path(i), {"tree": tree}) for i in range(len(leaves))] == leaves


def test_mappings_match_by_key():
    backwards = collections.OrderedDict(b=2, a=1)
    assert flatten(backwards)[0] == [1, 2]
    assert tc.reduce([{"a": 10, "b": 20}, backwards, types.MappingProxyType(backwards)]) == {
        "a": 12,
        "b": 24,
    }


def test_mappings_with_the_same_first_and_last_keys_are_told_apart():
    assert flatten({"b": 0, "a": 1, "c": 2})[0] == [1, 0, 2]
    assert flatten({"b": 0, "z": 1, "c": 2})[0] == [0, 2, 1]


def test_map_leaves_skips_none():
    assert map_leaves(str, {"a": (1, None)}) == {"a": ("1", None)}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"w": [1]}, {"w": 1}, "input 1 at ['w']: expected a list of 1, got a leaf (int)"),
        ([1], [[1]], "input 1 at [0]: expected a leaf, got a list of 1"),
        ([1], (1,), "expected a list of 1, got a tuple of 1"),
        ({"a": 1}, collections.defaultdict(int, b=1), "expected the key 'a'"),
        ({"a": 1}, {"a": 1, "b": 1}, "expected no key 'b'"),
        (Pair(1, 2), Other(1, 2), "expected the fields ('left', 'right')"),
    ],
)
def test_a_mismatch_names_its_place(first, second, message):
    with refused(message):
        tc.reduce([first, second])


def test_a_tree_that_contains_itself_is_refused():
    loop = {"a": [np.ones(1)]}
    loop["a"].append(loop)
    with refused("the tree contains itself"):
        tc.pack(loop)
    with refused("input 1 at ['a'][1]: expected a leaf"):
        tc.reduce([{"a": [np.ones(1), 1.0]}, loop])


def test_limits_on_depth_and_size():
    deep, wide = 1.0, [np.ones(1)] * 1024
    for _ in range(100):
        deep = [deep]
    assert tc.unpack(*tc.pack(deep)) == deep
    with refused("nested more than 100 deep"):
        tc.pack([deep])
    for _ in range(50):
        wide = [wide, wide]
    with refused("more than 4194304 nodes"):
        tc.pack(wide)
