"""Pickles name private modules, and those of a release must load in every later one."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from support.pickled import TREE, X, train

import towercore as tc


@pytest.fixture(params=["0.1.0"])
def stored(request):
    return pickle.loads(Path(__file__).with_name(f"{request.param}.pickle").read_bytes())


def test_pack_information(stored):
    data, buffers = stored["pack"]
    info = pickle.loads(data)
    assert info == tc.pack(TREE)[1]
    np.testing.assert_equal(tc.unpack(buffers, info), TREE)


def test_a_packer_and_its_information(stored):
    data, packed = stored["packer"]
    packer, info = pickle.loads(data)
    assert (packer.max_bytes, packer.max_groups) == (64, 3)
    np.testing.assert_equal(list(packer.unpack(packed, info)[0]), [X[0], X, X[1]])


def test_indexed_slices(stored):
    assert pickle.loads(stored["slices"]).to_dense()[:, 0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_an_optimizer_and_its_model_train_on(stored, name):
    data, outputs = stored[name]
    with tc.MirroredStrategy(1):
        optimizer = pickle.loads(data)
        np.testing.assert_allclose([train(optimizer) for _ in outputs], outputs, rtol=1e-9)


def test_a_model_that_was_not_built(stored):
    assert pickle.loads(stored["unbuilt"])(X).state.h.shape == (4, 2)


def test_combinators(stored):
    data, outputs = stored["heads"]
    for got, expected in zip(pickle.loads(data)(X), outputs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_a_variable(stored):
    variable = pickle.loads(stored["variable"])
    assert (variable.name, variable.trainable, variable.value.tolist()) == ("v", False, [1, 2, 3])


def test_devices(stored):
    if 0 not in tc.list_devices()[0].cpus:
        pytest.skip("one of the devices names CPU 0")
    core, simulated, own = pickle.loads(stored["devices"])
    assert (core, simulated) == (tc.list_devices()[0], tc.simulated_devices(2)[1])
    assert (own.name, own.cpus) == ("own", (0,))


@pytest.mark.skipif(tc.get_num_threads() < 2, reason="the strategy names two cores")
def test_a_strategy_and_its_shards(stored):
    with pickle.loads(stored["strategy"]) as strategy:
        assert (strategy.num_towers, strategy.seed) == (2, 7)
        assert strategy.for_each_tower(np.sum, pickle.loads(stored["shards"])).values == (3, 7)
