"""What a bug report needs: the build, the machine, and what the system did not grant."""

import os
from typing import Any

import numpy as np

from towercore._kernels import runtime
from towercore._process import prepare_thread
from towercore.devices._device import list_devices
from towercore.devices._machine import topology
from towercore.devices._memory import memory_node
from towercore.devices._threads import get_num_threads
from towercore.devices._topology import format_list, memory_bytes

_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY")
_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OPENBLAS_NUM_THREADS")
_VARIABLES = (*_BINDING_VARIABLES, *_COUNT_VARIABLES, "TOWERCORE_ISA")


def _notes() -> list[str]:
    notes = []
    cpus = set(topology().cpus)
    binding = [v for v in _BINDING_VARIABLES if os.environ.get(v, "").lower() not in ("", "false")]
    try:
        inherited = os.sched_getaffinity(os.getppid() or 1)
    except (AttributeError, OSError):
        inherited = cpus
    if binding and cpus < inherited:
        notes.append(
            f"{binding[0]} is set, and this process has CPUs {format_list(cpus)} of its parent's "
            f"{format_list(inherited)}: another library's OpenMP may have shrunk the affinity "
            "mask. Unset the variable, or restore the mask after your imports."
        )
    if memory_node(np.ones(1)) is None:
        notes.append("The system does not say where pages lie, so memory_node returns None.")
    return notes


def report_facts() -> dict[str, Any]:
    """The contents of the report, in types that JSON can hold."""
    import platform
    from importlib import metadata

    from threadpoolctl import threadpool_info

    try:
        version = metadata.version("towercore")
    except metadata.PackageNotFoundError:
        version = "unknown"
    prepare_thread()  # Otherwise, asking OpenMP for its limit could move this thread.
    machine = topology()
    return {
        "towercore": version,
        "python": platform.python_version(),
        "numpy": np.__version__,
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "isa": runtime.active_isa(),
        "available_isas": runtime.available_isas(),
        "openmp": runtime.openmp_version() or None,
        "threads": get_num_threads(),
        "cpus": machine.cpus,
        "cores": machine.cores,
        "quota": machine.quota,
        "memory_bytes": memory_bytes(),
        "nodes": [
            {"id": node, "cpus": cpus, "memory_node": machine.memory_of[node]}
            for node, cpus in machine.nodes.items()
        ],
        "devices": [
            {"name": d.name, "cpus": d.cpus, "node": d.node, "not_granted": d.not_granted}
            for d in list_devices()
        ],
        "libraries": threadpool_info(),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "notes": _notes(),
    }


def device_report() -> str:
    """Describe this process's build, cores, nodes and devices, and what was not granted.

    ``python -m towercore`` prints the same for a new process, and ``--json`` makes it JSON. Attach
    it to bug reports. Only this function can tell whether another library that the program has
    imported may have shrunk the affinity mask.

    Examples
    --------
    >>> "/device:CPU:0" in tc.device_report()
    True
    """
    facts = report_facts()

    def libraries(api: str) -> str:
        found = [
            f"{lib['prefix']} {lib['version'] or ''}".strip() + f" ({lib['num_threads']} threads)"
            for lib in facts["libraries"]
            if lib["user_api"] == api and lib["internal_api"] != "towercore"
        ]
        return ", ".join(found) or "no library found"

    rows = [
        ("towercore", "{towercore} (Python {python}, NumPy {numpy}, {system})".format(**facts)),
        ("instruction set", f"{facts['isa']} (available: {', '.join(facts['available_isas'])})"),
        ("OpenMP", f"{facts['openmp']}, {libraries('openmp')}" if facts["openmp"] else "none"),
        ("BLAS", libraries("blas")),
        ("nodes", format_list(node["id"] for node in facts["nodes"])),
        ("cores", f"{len(facts['cores'])} (CPUs {format_list(facts['cpus'])})"),
        ("quota", f"{facts['quota']:g} cores" if facts["quota"] else "none"),
        ("memory", f"{facts['memory_bytes'] / 2**30:.1f} GiB"),
        ("kernel threads", facts["threads"]),
        *(("environment", f"{name}={value}") for name, value in facts["environment"].items()),
    ]
    lines = [f"{label:<17}{text}" for label, text in rows]
    lines += ["", f"{'device':<17}{'node':<6}CPUs"]
    refusals: dict[str, list[str]] = {}
    for device in facts["devices"]:
        lines.append(f"{device['name']:<17}{device['node']:<6}{format_list(device['cpus']) or '-'}")
        for refusal in device["not_granted"]:
            refusals.setdefault(refusal, []).append(device["name"])
    for refusal, names in refusals.items():
        whom = "any device" if len(names) == len(facts["devices"]) else ", ".join(names)
        lines += ["", f"Not granted to {whom}: {refusal}"]
    for note in facts["notes"]:
        lines += ["", note]
    return "\n".join(lines)
