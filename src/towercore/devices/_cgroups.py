"""The limits that control groups, version 1 or 2, put on this process."""

import math
import posixpath
from collections.abc import Iterator


def read_text(path: str) -> str:
    """The contents of a kernel file, or "" where there is none."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="surrogateescape").strip()
    except OSError:
        return ""


def _folders(controller: str, root: str) -> Iterator[str]:
    """The folder of this process's group, and of each visible parent, in both versions."""
    groups = {}
    for line in read_text(f"{root}/proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = path
    for line in read_text(f"{root}/proc/self/mountinfo").splitlines():
        mount, _, system = (part.split() for part in line.partition(" - "))
        if len(mount) < 5 or len(system) < 3 or system[0] not in groups:
            continue
        if system[0] == "cgroup" and controller not in system[2].split(","):
            continue
        top, folder = (field.replace("\\040", " ") for field in mount[3:5])
        yield root + folder
        # A container has its own group mounted as the top, and may still be told the host's path.
        below = posixpath.relpath(groups[system[0]] or "/", top).split("/")
        if below[0] not in (".", ".."):
            for name in below:
                folder = f"{folder}/{name}"
                yield root + folder


def cpu_quota(root: str = "") -> float | None:
    """The tightest CPU quota, in cores. Tests give a `root` that holds their own /proc and /sys."""
    quotas = []
    for folder in _folders("cpu", root):
        fields = read_text(f"{folder}/cpu.max").split() or [
            read_text(f"{folder}/cpu.cfs_{name}_us") for name in ("quota", "period")
        ]
        if len(fields) == 2 and all(field.isdecimal() and int(field) for field in fields):
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas, default=None)


def memory_limit_bytes(root: str = "") -> float:
    """The tightest memory limit, which is infinite or enormous if there is none."""
    limits = (
        read_text(f"{folder}/{name}")
        for folder in _folders("memory", root)
        for name in ("memory.max", "memory.limit_in_bytes")
    )
    return min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)
