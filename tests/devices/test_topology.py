import os

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machines import write_files, write_sysfs

import towercore as tc
from towercore.devices._cgroups import cpu_quota
from towercore.devices._topology import format_list, memory_bytes, parse_list, read_topology


def described():
    return {d.name.removeprefix("/device:"): (d.cpus, d.node) for d in tc.list_devices()}


@given(st.sets(st.integers(0, 40)))
def test_cpu_lists_round_trip(numbers):
    assert parse_list(format_list(numbers)) == sorted(numbers)


def test_cpu_lists_are_the_kernels():
    assert format_list([8, 0, 1, 2, 3, 10, 11]) == "0-3,8,10-11"
    assert parse_list("junk") == []


@pytest.mark.parametrize("siblings", [[(0, 1), (2, 3)], [(0, 2), (1, 3)]])
def test_both_numberings_of_hyperthreads(pretend, siblings):
    pretend({0: range(4)}, cores=siblings)
    assert described() == {
        "CPU:0": (siblings[0], 0),
        "CPU:1": (siblings[1], 0),
        "NUMA:0": ((0, 1, 2, 3), 0),
    }


def test_the_mask_hides_cores_siblings_and_nodes(pretend):
    pretend({0: [0, 1], 1: [2, 3, 4, 5]}, cores=[(0, 1), (2, 3), (4, 5)], mask=[3, 4, 5])
    assert described() == {"CPU:0": ((3,), 1), "CPU:1": ((4, 5), 1), "NUMA:1": ((3, 4, 5), 1)}


def test_a_large_machine_with_gaps_in_node_ids(pretend):
    ids = [0, 8, 250, 255]
    nodes = {
        node: [cpu + half for cpu in range(48 * i, 48 * i + 48) for half in (0, 192)]
        for i, node in enumerate(ids)
    }
    pretend(nodes, cores=[(cpu, cpu + 192) for cpu in range(192)])
    devices = described()
    assert len(devices) == 192 + 4
    assert devices["CPU:191"] == ((191, 383), 255)
    assert devices["NUMA:8"] == (tuple(sorted(nodes[8])), 8)
    with pytest.raises(tc.DeviceError, match=r"CPU:0 to /device:CPU:191, .*NUMA:250"):
        tc.empty(1, device="/numa:1")


def test_memory_comes_from_the_nearest_node_that_has_some(pretend):
    pretend({0: [0], 2: [1], 5: [], 7: []}, has_memory=[0, 5], distances={2: "30 10 20 11"})
    devices = described()
    assert devices["NUMA:2"] == devices["CPU:1"] == ((1,), 5)
    assert devices["NUMA:5"] == ((), 5)
    assert "NUMA:7" not in devices


def test_a_cpuset_can_forbid_a_nodes_memory(tmp_path):
    root = write_sysfs(tmp_path, {0: [0], 1: [1]})
    write_files(tmp_path, {"proc/self/status": "Mems_allowed:\t2\nMems_allowed_list:\t1\nx:\t0"})
    assert read_topology({0, 1}, root).memory_of == {0: 1, 1: 1}


def test_without_sysfs_there_is_one_node(tmp_path):
    assert read_topology({0, 5}, str(tmp_path)) == (((0,), (5,)), {0: (0, 5)}, {0: 0}, None)


def version_2(path, **limits):
    return {
        "proc/self/cgroup": f"0::{path}",
        "proc/self/mountinfo": "30 23 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw",
        **{f"cg/{folder.replace('_', '/')}/cpu.max": text for folder, text in limits.items()},
    }


def version_1(path, top, folder, quota):
    return {
        "proc/self/cgroup": f"5:cpuset:/other\n4:cpu,cpuacct:{path}\n0::/",
        "proc/self/mountinfo": f"1 2 0:3 {top} /c\\040g rw - cgroup cgroup rw,cpu,cpuacct",
        f"c g/{folder}/cpu.cfs_quota_us": quota,
        f"c g/{folder}/cpu.cfs_period_us": 100000,
    }


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (version_2("/a/b", a_b="250000 100000"), 2.5),
        (version_2("/a/b", a="50000 100000", a_b="400000 100000"), 0.5),
        (version_2("/a/b", a="max 100000", a_b="max 100000", c="1000 1000"), None),
        (version_2("/", _="200000 100000"), 2),
        (version_2("/a", a="1 0"), None),
        (version_1("/job/step", "/", "job", 300000), 3),
        (version_1("/docker/1f", "/docker/1f", ".", 150000), 1.5),
        (version_1("/docker/1f/in", "/docker/1f", "in", 100000), 1),
        (version_1("/job", "/", "job", -1), None),
        ({"proc/self/cgroup": "junk", "proc/self/mountinfo": "junk"}, None),
    ],
)
def test_cpu_quota(tmp_path, files, expected):
    assert cpu_quota(write_files(tmp_path, files)) == expected


def test_memory_is_the_least_of_ram_and_cgroup_limits(tmp_path):
    root = write_files(tmp_path, version_2("/a/b") | {"cg/a/b/memory.max": "max"})
    assert memory_bytes(root) == os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    write_files(tmp_path, {"cg/a/memory.max": 1 << 20})
    assert memory_bytes(root) == 1 << 20
