"""Where Linux says that threads run and pages lie. `.ci/numa` runs these on emulated nodes."""

import os
from pathlib import Path

import numpy as np
import pytest
from support.machines import memory_policy, page_nodes, run_python

import towercore as tc
from towercore.devices._topology import parse_list

NODES = [device for device in tc.list_devices() if ":NUMA:" in device.name]
WITH_CPUS = [device for device in NODES if device.cpus]
SIZES = [1 << 10, 1 << 16]  # of float64, either side of the size from which results are pooled

pytestmark = [
    pytest.mark.numa,
    pytest.mark.skipif(
        len(WITH_CPUS) < 2 or len({device.node for device in NODES}) < 2,
        reason="needs several NUMA nodes",
    ),
]
each_node = pytest.mark.parametrize("device", NODES, ids=str)


def away_from(device):
    """A scope on another node, so that first touch cannot give the right answer by luck."""
    return tc.device(next(other for other in NODES if other.node != device.node))


@each_node
def test_devices_match_sysfs(device):
    folder, number = Path("/sys/devices/system/node"), int(device.name.rpartition(":")[2])
    cpus = set(parse_list((folder / f"node{number}/cpulist").read_text()))
    assert set(device.cpus) == cpus & os.sched_getaffinity(0)
    with_memory = parse_list((folder / "has_memory").read_text())
    assert device.node in with_memory
    if number in with_memory:
        assert (device.node, device.not_granted) == (number, ())
    else:
        assert f"node {device.node} serves instead" in device.not_granted[0]


@each_node
def test_a_scope_binds_and_restores(device):
    outside = os.sched_getaffinity(0), memory_policy()
    with tc.device(device.name):
        inside = (set(device.cpus) or outside[0], f"prefer:{device.node}")
        assert (os.sched_getaffinity(0), memory_policy()) == inside
        with pytest.raises(KeyError), away_from(device):
            raise KeyError
        assert (os.sched_getaffinity(0), memory_policy()) == inside
    assert (os.sched_getaffinity(0), memory_policy()) == outside


@each_node
@pytest.mark.parametrize("size", SIZES)
def test_new_arrays_are_local_even_if_memory_was_just_freed_elsewhere(device, size):
    with away_from(device):
        for _ in range(3):
            tc.reduce([np.ones(size)] * 2)
    with tc.device(device):
        arrays = [np.ones(size), tc.reduce([np.ones(size)] * 2)]
    for array in arrays:
        assert page_nodes(array) == {device.node} == {tc.memory_node(array)}


@each_node
@pytest.mark.parametrize("size", [3, *SIZES])
def test_arrays_are_placed_from_another_node(device, size):
    with away_from(device):
        empty = tc.empty(size, device=device)
        empty[:] = 1
        copy = tc.to_device([np.ones(size)], device)[0]
    assert page_nodes(empty) == page_nodes(copy) == {device.node}


def test_small_arrays_of_several_nodes_never_share_a_page():
    arrays = []
    for device in NODES * 3:
        with tc.device(device):
            arrays += [(device, np.ones(600)) for _ in range(200)]
            arrays += [(device, tc.reduce([np.ones(3)] * 2)) for _ in range(20)]
        del arrays[::2]
    assert all(page_nodes(array) == {device.node} for device, array in arrays)


@each_node
def test_strict_binding_on_request(device):
    with tc.device(tc.Device("strict", node=device.node, strict=True)):
        assert memory_policy() == f"bind:{device.node}"
        assert page_nodes(np.ones(1 << 16)) == {device.node}


@pytest.mark.parametrize("size", [12, *SIZES])
def test_partition_puts_each_part_on_its_device(size):
    devices = NODES + NODES[::-1]
    parts = tc.partition(np.ones((size, len(devices))), len(devices), 1, devices=devices)
    assert [page_nodes(part) for part in parts] == [{device.node} for device in devices]


def test_the_team_follows_its_device_and_first_touch_serves_a_container():
    # One process for both, because starting Python under emulation is slow.
    run_python("""
        from support.machines import memory_policy, page_nodes, refuse

        def bindings():
            return {
                (frozenset(os.sched_getaffinity(thread)), memory_policy(f"self/task/{thread}"))
                for thread in thread_ids()
            }

        nodes = [d for d in tc.list_devices() if ":NUMA:" in d.name and d.cpus]
        outside = bindings()
        tc.set_num_threads(2)
        for device in nodes:
            with tc.device(device):
                run_kernel()
                assert len(thread_ids()) == 2
                wait_for(lambda: bindings() == {(frozenset(device.cpus), f"prefer:{device.node}")})
            run_kernel()
            wait_for(lambda: bindings() == outside)

        refuse(errno.EPERM, "mbind", "set_mempolicy", "get_mempolicy")
        for device, other in zip(nodes, nodes[1:] + nodes[:1]):
            assert "memory policy (Operation not permitted)" in device.not_granted[-1]
            with tc.device(other):
                copy = tc.to_device(np.ones(30_000), device)
            with tc.device(device):
                made = np.ones(50_000)
            if "serves instead" not in device.not_granted[0]:
                assert page_nodes(copy) == page_nodes(made) == {device.node}
    """)
