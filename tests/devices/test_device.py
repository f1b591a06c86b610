import os
import pickle

import pytest

import towercore as tc


def test_devices_pickle_as_equal_values():
    own = tc.Device("/device:mine:0", tc.list_devices()[0].cpus, strict=True)
    devices = [*tc.list_devices(), *tc.simulated_devices(2), own, tc.Device("nowhere")]
    copies = pickle.loads(pickle.dumps(devices))
    assert copies == devices
    assert len({*copies, *devices}) == len(devices)


def test_a_built_in_device_unpickles_by_name(pretend):
    pickled = pickle.dumps(tc.list_devices()[0])
    pretend({3: [40, 41]})
    assert pickle.loads(pickled).cpus == (40,)


def test_a_user_made_device_binds_by_object_and_by_name(cores):
    own = tc.Device("/Device:Big:2", cpus=iter(cores[1].cpus))
    assert (own.name, own.node, own.simulated) == ("/device:BIG:2", cores[1].node, False)
    for name in (own, "big:2", "/device:BIG:*"):
        with tc.device(name) as entered:
            assert entered is own
            assert os.sched_getaffinity(0) == set(cores[1].cpus)


def test_cpus_and_node_default_to_each_other(pretend):
    pretend({0: [0, 1], 4: [2, 3]})
    assert tc.Device("a", node=4).cpus == (2, 3)
    assert tc.Device("a", cpus=[3]).node == 4
    assert tc.Device("a", cpus=[1, 2]).node is None


def test_simulated_devices():
    devices = tc.simulated_devices(300)
    assert len(set(devices)) == 300
    assert all(d.simulated and d.cpus == () and d.node is None for d in devices)
    assert devices[0].not_granted == ()
    assert not any(d.simulated for d in tc.list_devices())


@pytest.mark.parametrize("count", [0, -1, 1.0, True, "2", 10**12])
def test_bad_counts(count):
    with pytest.raises(tc.InvalidArgumentError):
        tc.simulated_devices(count)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "/cpu:7"}, tc.InvalidArgumentError, "built-in name"),
        ({"name": ""}, tc.InvalidArgumentError, "a word or"),
        ({"name": "/job:w/big:0"}, tc.InvalidArgumentError, "a word or"),
        ({"name": 3}, tc.InvalidArgumentError, "device name"),
        ({"cpus": range(10**12)}, tc.DeviceError, "may use CPUs"),
        ({"cpus": [-1]}, tc.DeviceError, "not -1"),
        ({"cpus": 0}, tc.InvalidArgumentError, "list of CPU numbers"),
        ({"cpus": [0.0]}, tc.InvalidArgumentError, "integer"),
        ({"node": 5000}, tc.DeviceError, "no node 5000"),
        ({"strict": True}, tc.InvalidArgumentError, "needs a node"),
        ({"strict": "no"}, tc.InvalidArgumentError, "True or False"),
    ],
)
def test_a_refused_device_takes_no_name(arguments, error, message):
    with pytest.raises(error, match=message):
        tc.Device(**{"name": "bad", **arguments})
    with pytest.raises(tc.DeviceError, match="no device 'bad'"):
        tc.empty(1, device="bad")
