import os

import pytest
from support.machines import write_sysfs

import towercore as tc
from towercore.devices import _device, _machine
from towercore.devices._topology import read_topology


@pytest.fixture(autouse=True)
def _forget_user_devices(monkeypatch):
    monkeypatch.setattr(_device, "_made", {})


@pytest.fixture
def cores():
    """Two CPU devices that really bind."""
    found = [device for device in tc.list_devices() if ":CPU:" in device.name]
    if len(found) < 2 or not hasattr(os, "sched_setaffinity"):
        pytest.skip("needs two cores and thread affinity")
    return found[:2]


@pytest.fixture
def pretend(monkeypatch, tmp_path):
    """Makes towercore believe in another machine, on which nothing should be bound."""

    def install(nodes, *, mask=None, quota=None, **sysfs):
        tc.list_devices()  # brings the real topology up to date, so that it is not read again
        root = write_sysfs(tmp_path, nodes, **sysfs)
        topology = read_topology(set(mask or set().union(*nodes.values())), root)
        monkeypatch.setattr(_machine, "_topology", topology._replace(quota=quota))

    return install
