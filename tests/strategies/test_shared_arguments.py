"""The search for a `PerDevice` among the arguments, which share whatever holds none."""

import collections
import dataclasses
import random
import threading
import tracemalloc
import types
from collections.abc import Mapping

import numpy as np
import pytest
import scipy.sparse

import towercore as tc

OWN = tc.PerDevice(["first", "second"])
Pair = collections.namedtuple("Pair", "a b")


@pytest.fixture
def seen():
    """What each of two towers gets for an argument."""
    with tc.MirroredStrategy(2, timeout=60) as strategy:
        yield lambda argument: strategy.for_each_tower(lambda x: x, argument).values


class Computed(Mapping):
    def __init__(self, compute, size=2):
        self.compute, self.size = compute, size

    def __getitem__(self, key):
        return self.compute(key)

    def __iter__(self):
        return iter(range(self.size))

    def __len__(self):
        return self.size


def random_tree(rng, depth):
    """A tree, and what the second tower should see of it."""
    if depth == 0 or rng.random() < 0.2:
        leaf = rng.choice([1, "s", None, 2.5, len, [], list(range(300))] * 3 + [OWN])
        return leaf, "second" if leaf is OWN else leaf
    make = rng.choice(
        [list, tuple, Pair._make]
        + [
            lambda items, kind=kind: kind(dict(enumerate(items)))
            for kind in (
                dict,
                collections.OrderedDict,
                collections.UserDict,
                types.MappingProxyType,
            )
        ]
    )
    return tuple(map(make, zip(*(random_tree(rng, depth - 1) for _ in "ab"), strict=True)))


def test_a_per_device_is_found_in_random_trees(seen):
    for seed in range(100):
        tree, expected = random_tree(random.Random(seed), 8)
        assert seen(tree)[1] == expected, seed


def test_only_the_containers_that_lead_to_it_are_copied(seen):
    ordered = collections.OrderedDict(a=OWN, b=list(range(1000)))
    ordered.move_to_end("a")
    got = seen(Pair(ordered, {"k": [1]}))[0]
    assert type(got) is Pair
    assert list(got.a.items()) == [("b", ordered["b"]), ("a", "first")]
    assert got.a["b"] is ordered["b"]
    assert ordered["a"] is OWN


def test_depth_and_size_have_no_limit(seen):
    deep = OWN
    for level in range(5000):
        deep = [deep] if level % 3 == 0 else (deep,)
    large = [0] * 5_000_000
    got, shared = seen((deep, large))[1]
    for _ in range(5000):
        (got,) = got
    assert got == "second"
    assert shared is large


@pytest.mark.parametrize("bottom", [OWN, len])
def test_a_container_that_is_reached_in_many_ways_is_opened_once(seen, bottom):
    doubled = bottom
    for _ in range(200):
        doubled = (doubled, [doubled])
    got = seen(doubled)[0]
    is_shared = got is doubled
    for level in range(200):
        got = got[0] if level % 2 else got[1][0]
    assert (got, is_shared) == (("first", False) if bottom is OWN else (len, True))


def test_a_container_may_hold_itself(seen):
    cycle = []
    cycle.append({"back": cycle})
    assert seen([cycle, OWN])[0][0] is cycle
    ring = ([], OWN)
    ring[0].append(ring)
    got = seen(ring)[1]
    assert got[1] == "second"
    assert got[0][0] is got


def test_mappings_that_fail_or_never_end_are_shared(seen):
    def endless(key):
        return Computed(endless)

    for mapping in (Computed(lambda key: 1 / key), Computed(endless), Computed(int, 10**15)):
        got = seen((mapping, OWN))[0]
        assert got[0] is mapping
        assert got[1] == "first"
    assert seen(Computed(lambda key: [key, OWN]))[1] == {0: [0, "second"], 1: [1, "second"]}


def test_mappings_of_numbers_or_arrays_are_not_read(seen, tmp_path, monkeypatch):
    np.savez(tmp_path / "a.npz", x=np.ones(2))
    reads = []
    with np.load(tmp_path / "a.npz") as archive:
        for mapping in (archive, scipy.sparse.dok_array(np.eye(2))):
            monkeypatch.setattr(type(mapping), "items", lambda self: reads.append(self) or ())
            assert seen([mapping])[0][0] is mapping
    assert not reads


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_a_dataclass_is_opened_and_copied_only_if_it_leads_to_a_value(seen, options):
    kind = dataclasses.make_dataclass("Holder", ["value", "other"], **options)
    shared = kind(1, [])
    first, second = seen(kind([OWN], shared))
    assert (type(first), first.value, second.value) == (kind, ["first"], ["second"])
    assert first.other is second.other is shared


def test_a_large_container_is_neither_sorted_nor_copied(seen):
    tables = [{(i * 7919 % 1009, i): [i] for i in range(100_000)}, list(map(str, range(100_000)))]
    seen(tables)
    tracemalloc.start()
    try:
        assert seen(tables)[0] is tables
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 100_000


def test_another_thread_may_change_a_shared_container(seen):
    items, table, done = [], {}, threading.Event()

    def change():
        while not done.is_set():
            items[:] = [type("New", (), {})() for _ in range(300)]
            table.update(enumerate(items))
            items.clear()
            table.clear()

    thread = threading.Thread(target=change)
    thread.start()
    try:
        for _ in range(50):
            assert seen((items, table, OWN))[1][2] == "second"
    finally:
        done.set()
        thread.join(60)
