import pytest

import towercore as tc
from towercore.devices._layout import cores_of, tower_devices, usable_cores


def names(devices):
    return [device.name.removeprefix("/device:") for device in devices]


def cpus(devices):
    return [device.cpus for device in devices]


def test_the_default_is_a_tower_per_physical_core(pretend):
    pretend({0: [0, 2], 1: [1, 3]}, cores=[(0, 2), (1, 3)])
    assert names(tower_devices(None)) == ["CPU:0", "CPU:1"]
    assert names(tower_devices("numa")) == ["NUMA:0", "NUMA:1"]
    assert names(tower_devices(3)) == ["SIM:0", "SIM:1", "SIM:2"]


@pytest.mark.parametrize("count", range(1, 13))
def test_a_count_shares_out_every_core_along_node_boundaries(pretend, count):
    nodes = {0: {0, 3, 6, 9, 10, 11}, 2: {1, 4}, 3: set(), 7: {2, 5, 7, 8}}
    pretend(nodes)
    towers = tower_devices(count)
    assert len(set(names(towers))) == count
    assert sorted(cpu for tower in towers for cpu in tower.cpus) == list(range(12))
    for own in map(set, cpus(towers)):
        assert all(own <= node or node <= own or not own & node for node in nodes.values())
    assert tower_devices([tower.name for tower in towers]) == towers


def test_larger_nodes_get_more_towers(pretend):
    pretend({0: range(6), 1: [6, 7]})
    assert cpus(tower_devices(4)) == [(0, 1), (2, 3), (4, 5), (6, 7)]


def test_a_quota_limits_towers_and_their_teams(pretend):
    pretend({0: range(8)}, quota=1.5)
    towers = tower_devices(None)
    assert usable_cores() == 2
    assert cpus(towers) == [(0, 1, 2, 3), (4, 5, 6, 7)]
    assert [tower._threads for tower in towers] == [1, 1]


def test_simulated_towers_do_not_each_take_the_machine():
    with tc.device(tower_devices(len(tc.list_devices()))[0]):
        assert tc.get_num_threads() == 1


def test_a_rank_gets_only_its_cpus(pretend):
    pretend({0: [0, 1, 2], 1: [3, 4, 5]})
    assert names(tower_devices(None, [2, 3])) == ["CPU:2", "CPU:3"]
    assert cpus(tower_devices("numa", [1, 2, 3])) == [(1, 2), (3,)]


def test_cores_of(pretend):
    pretend({0: [0, 1], 1: [2, 3, 4, 5]}, cores=[(0, 1), (2, 3), (4, 5)])
    assert names(cores_of(tc.list_devices()[-1])) == ["CPU:1", "CPU:2"]
    assert names(cores_of(tc.simulated_devices(1)[0])) == ["SIM:0"]


@pytest.mark.parametrize(
    "devices", [0, -2, True, 1.5, 10**9, "/cpu:0", [], [""], [0], {"/cpu:0"}, ["cpu:0", "/CPU:0"]]
)
def test_bad_arguments(devices):
    with pytest.raises(tc.InvalidArgumentError, match="devices"):
        tower_devices(devices)
