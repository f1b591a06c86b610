"""Sharing out a machine's cores among towers."""

import math
from collections.abc import Iterable, Sequence
from itertools import count as count_up
from typing import TypeVar

import numpy as np

from towercore import _checks
from towercore._kernels.runtime import default_threads
from towercore._quoting import quoted
from towercore.devices._device import Device, list_devices, made, simulated_devices
from towercore.devices._machine import topology
from towercore.devices._scope import resolve
from towercore.devices._spec import DeviceSpec
from towercore.errors import DeviceError, InvalidArgumentError

_T = TypeVar("_T")
_Core = tuple[int, ...]


def usable_cores() -> int:
    """The physical cores in the affinity mask, or the cgroup's quota if that is less."""
    machine = topology()
    return min(len(machine.cores), math.ceil(machine.quota or len(machine.cores)))


def _device_of(cpus: Iterable[int]) -> Device:
    """The built-in device with exactly these CPUs, or else a ``GROUP``."""
    wanted = tuple(sorted(cpus))
    for device in list_devices():
        if device.cpus == wanted:
            return device
    names = (f"/device:GROUP:{index}" for index in count_up())
    name = next(name for name in names if (taken := made(name)) is None or taken.cpus == wanted)
    return Device(name, wanted)


def cores_of(device: Device) -> tuple[Device, ...]:
    """A device for each core of `device`, or just itself if it has one core or none."""
    cpus = set(device.cpus)
    cores = [shared for core in topology().cores if (shared := cpus.intersection(core))]
    return tuple(map(_device_of, cores)) if len(cores) > 1 else (device,)


def _split(items: Sequence[_T], count: int) -> list[Sequence[_T]]:
    return [items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count)]


def _share_out(nodes: list[list[_Core]], count: int) -> list[Sequence[_Core]]:
    """Divide the cores into `count` lists. Each is within one node, or is made of whole nodes."""
    if count <= len(nodes):
        return [[core for node in run for core in node] for run in _split(nodes, count)]
    towers = [1] * len(nodes)
    for _ in range(count - len(nodes)):
        towers[max(range(len(nodes)), key=lambda i: len(nodes[i]) / (towers[i] + 1))] += 1
    return [run for node, n in zip(nodes, towers, strict=True) for run in _split(node, n)]


def _cores_by_node(cpus: Iterable[int] | None) -> list[list[_Core]]:
    """For each node that has any of `cpus`, its cores. None stands for all usable CPUs."""
    machine = topology()
    allowed = set(machine.cpus if cpus is None else cpus)
    nodes = []
    for own in machine.nodes.values():
        usable = allowed.intersection(own)
        cores = [tuple(cpu for cpu in core if cpu in usable) for core in machine.cores]
        if usable:
            nodes.append([core for core in cores if core])
    if not nodes:
        raise DeviceError(f"this process may use none of the CPUs {sorted(allowed)}")
    return nodes


def _resolve_all(devices: Iterable[object]) -> list[Device]:
    found = []
    for name in devices:
        device = resolve(name) if isinstance(name, str | Device | DeviceSpec) and name else None
        if device is None:
            raise InvalidArgumentError(
                f"devices: expected a device or its name, got {quoted(name)}"
            )
        if device in found:
            raise InvalidArgumentError(
                f"devices: {device} is listed twice; for more towers than cores, give a count"
            )
        found.append(device)
    if not found:
        raise InvalidArgumentError("devices: expected at least one device, got none")
    return found


def _choose(devices: object, nodes: list[list[_Core]]) -> list[Device]:
    num_cores = sum(map(len, nodes))
    if isinstance(devices, str) and devices.lower() == "numa":
        # NUMA devices are listed last, so a node of one core gets its NUMA name.
        whole = {device.cpus: device for device in list_devices()}
        cpus = [tuple(sorted(cpu for core in node for cpu in core)) for node in nodes]
        return [whole.get(own) or _device_of(own) for own in cpus]
    if isinstance(devices, str | bytes | Device | set | frozenset):
        raise InvalidArgumentError(
            f'devices must be None, a count, "numa" or a list of devices, got {quoted(devices)}'
        )
    if np.iterable(devices):
        return _resolve_all(devices)
    if devices is None:
        devices = min(num_cores, usable_cores())
    count = _checks.at_least(devices, 1, "devices")
    if count > num_cores:
        return simulated_devices(count)
    # Under a quota the towers still share out all cores: were each container on a host to pin
    # its two towers to the first two cores, those would be the only busy ones.
    return [_device_of(cpu for core in run for cpu in core) for run in _share_out(nodes, count)]


def tower_devices(devices: object, cpus: Iterable[int] | None = None) -> tuple[Device, ...]:
    """The devices that a strategy's `devices` argument stands for, using only `cpus` if given."""
    nodes = _cores_by_node(cpus)
    chosen = _choose(devices, nodes)
    # Under a quota, or on simulated devices, a tower's CPUs would allow it too many threads. So
    # such towers get equal shares of the usable cores.
    budget = min(sum(map(len, nodes)), usable_cores())
    share = max(1, min(budget // len(chosen), default_threads()))
    limited = usable_cores() < len(topology().cores)
    return tuple(
        device._with_threads(min(share, len(device.cpus) or share))
        if not device._threads and (limited or not device.cpus)
        else device
        for device in chosen
    )
