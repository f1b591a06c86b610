"""The cores and memory nodes that this process may use, from sysfs."""

import os
from collections.abc import Iterable
from typing import NamedTuple

from towercore.devices._cgroups import cpu_quota, memory_limit_bytes, read_text


class Topology(NamedTuple):
    """The part of the machine that this process may use."""

    cores: tuple[tuple[int, ...], ...]
    """The usable CPUs of each physical core, in order of each core's lowest CPU."""
    nodes: dict[int, tuple[int, ...]]
    """The usable CPUs of each node, which are none for a node that is only memory."""
    memory_of: dict[int, int]
    """For every node, the nearest one with usable memory, which is usually itself."""
    quota: float | None
    """The cgroup's CPU quota, in cores."""

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core))

    def nodes_of(self, cpus: Iterable[int]) -> list[int]:
        wanted = set(cpus)
        return [node for node, own in self.nodes.items() if not wanted.isdisjoint(own)]


def parse_list(text: str) -> list[int]:
    """Read the kernel's list format, "0-3,8". Anything else counts as empty."""
    try:
        spans = [[int(end) for end in span.split("-")] for span in text.split(",")]
    except ValueError:
        return []
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def format_list(numbers: Iterable[int]) -> str:
    """The inverse of `parse_list`."""
    spans: list[list[int]] = []
    for number in sorted(numbers):
        if spans and spans[-1][-1] == number - 1:
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return ",".join("-".join(map(str, span)) for span in spans)


def process_cpus() -> set[int]:
    """The affinity mask of the main thread."""
    try:
        return os.sched_getaffinity(os.getpid())
    except (AttributeError, OSError):
        return set(range(os.cpu_count() or 1))


def _read_cores(mask: set[int], root: str) -> tuple[tuple[int, ...], ...]:
    cores, left = [], set(mask)
    for cpu in sorted(mask):
        if cpu in left:
            path = f"{root}/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            core = left & {cpu, *parse_list(read_text(path))}
            cores.append(tuple(sorted(core)))
            left -= core
    return tuple(cores)


def _usable_memory(online: list[int], root: str) -> list[int]:
    nodes = parse_list(read_text(f"{root}/sys/devices/system/node/has_memory")) or online
    allowed = read_text(f"{root}/proc/self/status").partition("Mems_allowed_list:")[2].split()
    return [node for node in nodes if allowed and node in parse_list(allowed[0])] or nodes


def read_topology(mask: set[int], root: str = "") -> Topology:
    """Describe the CPUs in `mask`. Without sysfs, each CPU is a core and there is one node."""
    folder = f"{root}/sys/devices/system/node"
    online = parse_list(read_text(f"{folder}/online")) or [0]
    with_memory = _usable_memory(online, root)
    cpus = {node: set(parse_list(read_text(f"{folder}/node{node}/cpulist"))) for node in online}
    cpus[online[0]] |= mask.difference(*cpus.values())
    nodes = {
        node: tuple(sorted(own & mask))
        for node, own in cpus.items()
        if own & mask or (not own and node in with_memory)
    }
    memory_of = {}
    for node in online:
        row = [] if node in with_memory else read_text(f"{folder}/node{node}/distance").split()
        distances = {node: 0, **dict(zip(online, map(int, row), strict=False))}
        memory_of[node] = min((distances.get(other, 255), other) for other in with_memory)[1]
    return Topology(_read_cores(mask, root), nodes, memory_of, cpu_quota(root))


def installed_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_bytes(root: str = "") -> int:
    """The memory that this process may use: the machine's, or its cgroup's limit."""
    return int(min(installed_bytes(), memory_limit_bytes(root)))
