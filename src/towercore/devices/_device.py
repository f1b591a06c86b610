"""Devices, and finding one by name."""

import os
import re
from collections.abc import Iterable
from typing import Any, Self

from towercore import _checks
from towercore._kernels.runtime import Placement
from towercore._quoting import quoted
from towercore.devices._machine import topology
from towercore.devices._spec import DeviceSpec
from towercore.devices._topology import Topology, format_list
from towercore.errors import DeviceError, InvalidArgumentError

MAX_SIMULATED = 1 << 16
_BUILT_IN = ("CPU", "NUMA", "SIM")

_made: dict[str, "Device"] = {}  # These were made by `Device()`. The keys are in lower case.
# The built-in devices by name, and the topology from which they were made.
_listed: tuple[Topology | None, dict[str, "Device"]] = (None, {})
_naming = [object()]  # The item is replaced whenever a name may have changed its meaning.


class Device:
    """Some CPUs and a memory node, under a name.

    Wherever a device is expected, its name works too, in any letter case, until a newer device
    takes that name. `list_devices` gives the built-in devices. ``CPU``, ``NUMA`` and ``SIM``
    devices pickle by name, and others with their CPUs and node.

    Parameters
    ----------
    name : str
        A word such as ``"left"``, or ``"/device:TYPE:N"`` with a type of your own.
    cpus : iterable of int, optional
        The operating system's CPU numbers, which are those of `node` by default. A device with no
        CPUs binds no thread.
    node : int, optional
        The NUMA node of its memory, which by default is that of `cpus` if they share one. If the
        node has no memory that this process may use, the nearest that has some serves. With one
        node there is nothing to choose, and memory is not bound.
    strict : bool
        By default a full node spills to others. A strict device never does, so Linux may kill the
        process when its node is full.

    Raises
    ------
    DeviceError
        If the node does not exist, or this process may not use one of the CPUs.

    Examples
    --------
    >>> first = tc.Device("first", cpus=tc.list_devices()[0].cpus)
    >>> with tc.device("first"):
    ...     tc.current_device()
    'first'
    """

    __slots__ = ("_asked_node", "_cpus", "_name", "_node", "_placement", "_strict", "_threads")

    def __init__(
        self,
        name: str,
        cpus: Iterable[int] | None = None,
        node: int | None = None,
        *,
        strict: bool = False,
    ) -> None:
        machine = topology()
        name = _checked_name(name)
        if node is not None and (node := _checks.integer(node, "node")) not in machine.memory_of:
            raise DeviceError(f"no node {node}: the nodes are {format_list(machine.memory_of)}")
        if cpus is None:
            cpus = () if node is None else machine.nodes.get(node, ())
        strict = _checks.flag(strict, "strict")
        self._fill(name, _checked_cpus(cpus, machine), node, strict, 0)
        if strict and self._node is None:
            raise InvalidArgumentError(f"strict=True needs a node, and {name} has none")
        _made[name.lower()] = self
        _naming[0] = object()

    def _fill(
        self, name: str, cpus: tuple[int, ...], node: int | None, strict: bool, threads: int
    ) -> Self:
        machine = topology()
        if node is None and len(nodes := machine.nodes_of(cpus)) == 1:
            node = nodes[0]
        self._name, self._cpus, self._strict, self._threads = name, cpus, strict, threads
        self._asked_node = node
        self._node = None if node is None else machine.memory_of[node]
        has_choice = len(set(machine.memory_of.values())) > 1
        target = self._node if has_choice and self._node is not None else -1
        self._placement = Placement(cpus, target, strict, threads)
        return self

    def _with_threads(self, threads: int) -> "Device":
        """The same device, with a kernel team of fixed size."""
        return new_device(self._name, self._cpus, self._asked_node, self._strict, threads)

    @property
    def name(self) -> str:
        """Its name, such as ``"/device:CPU:0"``."""
        return self._name

    @property
    def cpus(self) -> tuple[int, ...]:
        """The operating system's numbers for its CPUs."""
        return self._cpus

    @property
    def node(self) -> int | None:
        """The node that its memory comes from, or None if it has no single node."""
        return self._node

    @property
    def strict(self) -> bool:
        """Whether its memory may come from its node only."""
        return self._strict

    @property
    def simulated(self) -> bool:
        """Whether it binds nothing."""
        return not self._cpus and self._node is None

    @property
    def not_granted(self) -> tuple[str, ...]:
        """What the system refuses this device, in words. It is empty if nothing is refused.

        Everything still runs after a refusal. Without ``sched_setaffinity``, as on systems other
        than Linux, threads are not pinned. Without ``mbind`` and ``set_mempolicy``, as in many
        containers, new pages are first written from the device's CPUs. That puts them on its
        node, until Linux's NUMA balancing moves them.

        Reading this binds the calling thread to the device for a moment.
        """
        placement = self._placement
        binding = placement.bind()
        try:
            cpu_error, memory_error = placement.cpu_error, placement.memory_error
            pinned = self._cpus and not cpu_error
            missing = set(self._cpus) - os.sched_getaffinity(0) if pinned else set()
        finally:
            binding.restore()
        refused = []
        if cpu_error:
            refused.append(f"CPU binding ({os.strerror(cpu_error)}): threads are not pinned")
        if missing:
            refused.append(f"CPUs {format_list(missing)}: offline, or outside the cpuset")
        if self._asked_node != self._node:
            refused.append(
                f"memory on node {self._asked_node}, which has none for this process: "
                f"node {self._node} serves instead"
            )
        if memory_error:
            refused.append(
                f"memory policy ({os.strerror(memory_error)}): "
                "pages go to the node of the CPU that first writes them"
            )
        return tuple(refused)

    def _key(self) -> tuple[Any, ...]:
        return self._name, self._cpus, self._node, self._strict

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        # CPU:1 means the second core of whichever process loads it.
        if self._name.startswith(tuple(f"/device:{kind}:" for kind in _BUILT_IN)):
            return find, (self._name,)
        return _remake, (self._name, self._cpus, self._asked_node, self._strict)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        strict = ", strict=True" if self._strict else ""
        return f"Device({self._name!r}, cpus={self._cpus}, node={self._node}{strict})"


def new_device(
    name: str, cpus: tuple[int, ...], node: int | None, strict: bool = False, threads: int = 0
) -> Device:
    """Make a device without checking the arguments or registering its name.

    `threads`, unless 0, fixes the size of its kernels' team.
    """
    return Device.__new__(Device)._fill(name, cpus, node, strict, threads)


def _remake(name: str, cpus: tuple[int, ...], node: int | None, strict: bool) -> Device:
    """Stored pickles name this function."""
    return Device(name, cpus, node, strict=strict)


def _checked_name(name: str) -> str:
    if isinstance(name, str) and name.upper() not in _BUILT_IN and re.fullmatch(r"[\w.-]+", name):
        return name
    spec = DeviceSpec.parse(name)
    whole = spec.device_type is not None and spec.device_index is not None
    if spec.device_type in _BUILT_IN:
        raise InvalidArgumentError(f"{quoted(name)} is a built-in name: choose a type of your own")
    if not whole or (spec.job, spec.replica, spec.task) != (None, None, None):
        raise InvalidArgumentError(f"name must be a word or /device:TYPE:N, got {quoted(name)}")
    return str(spec)


def _checked_cpus(cpus: Iterable[int], machine: Topology) -> tuple[int, ...]:
    if not isinstance(cpus, Iterable) or isinstance(cpus, str | bytes):
        raise InvalidArgumentError(f"cpus must be a list of CPU numbers, got {quoted(cpus)}")
    usable, chosen = set(machine.cpus), set()
    for value in cpus:
        if (cpu := _checks.integer(value, "each of cpus")) not in usable:
            raise DeviceError(f"this process may use CPUs {format_list(usable)}, not {cpu}")
        chosen.add(cpu)
    return tuple(sorted(chosen))


def _built_in() -> dict[str, Device]:
    global _listed
    machine = topology()
    listed_for, devices = _listed
    if listed_for is not machine:
        # Hyperthreads share their vector units, so a core's kernels get one thread.
        cores = [
            new_device(f"/device:CPU:{index}", cpus, None, threads=1)
            for index, cpus in enumerate(machine.cores)
        ]
        nodes = [new_device(f"/device:NUMA:{n}", cpus, n) for n, cpus in machine.nodes.items()]
        devices = {device.name: device for device in cores + nodes}
        _listed, _naming[0] = (machine, devices), object()
    return devices


def naming() -> object:
    """A cache key, which is the same object for as long as every name means the same device."""
    _built_in()
    return _naming[0]


def made(name: str) -> Device | None:
    """The user-made device of exactly this name, in any letter case."""
    return _made.get(name.lower())


def find(name: str) -> Device:
    """The device that a word or ``/device:TYPE:N`` names. An index of ``*`` takes the first."""
    devices = _built_in()
    if found := devices.get(name) or made(name):
        return found
    kind, _, index = name.rpartition(":")
    if kind == "/device:SIM":
        return new_device(name.replace("*", "0"), (), None)
    known = [*devices.values(), *_made.values()]
    for device in known if index == "*" else ():
        if device.name.startswith(f"{kind}:"):
            return device
    names = [device.name for device in known]
    if (cores := len(topology().cores)) > 8:
        names[:cores] = [f"{names[0]} to {names[cores - 1]}"]
    raise DeviceError(
        f"no device {quoted(name)}: there are {', '.join(names)} and any /device:SIM:N"
    )


def list_devices() -> list[Device]:
    """A ``CPU`` device for each physical core that this process may use, then ``NUMA`` devices.

    A ``CPU`` device has all the hyperthreads of its core. A ``NUMA`` device has the usable cores
    of its node, which are none if the node is only memory. Without NUMA support there is one node,
    0. The devices follow the main thread's affinity mask, even if it changes after the import.

    Examples
    --------
    >>> tc.list_devices()[0].name
    '/device:CPU:0'
    """
    return list(_built_in().values())


def simulated_devices(count: int) -> list[Device]:
    """`count` devices that bind nothing, for trying a layout on any machine.

    Examples
    --------
    >>> [device.name for device in tc.simulated_devices(2)]
    ['/device:SIM:0', '/device:SIM:1']
    """
    count = _checks.between(count, 1, MAX_SIMULATED, "the number of devices")
    return [new_device(f"/device:SIM:{index}", (), None) for index in range(count)]
