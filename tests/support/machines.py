"""Made-up sysfs trees, fresh processes, and ways to ask Linux about threads."""

import ctypes
import os
import platform
import struct
import subprocess
import sys
import textwrap
from pathlib import Path

_SYSTEM_CALLS = {
    "x86_64": {
        "mbind": 237,
        "set_mempolicy": 238,
        "get_mempolicy": 239,
        "move_pages": 279,
        "sched_setaffinity": 203,
        "clone": 56,
        "clone3": 435,
    },
    "aarch64": {
        "mbind": 235,
        "set_mempolicy": 237,
        "get_mempolicy": 236,
        "move_pages": 239,
        "sched_setaffinity": 122,
        "clone": 220,
        "clone3": 435,
    },
}

_PRELUDE = """
import errno, os, threading, time
import numpy as np
import towercore as tc

def run_kernel():
    total = tc.reduce([np.ones(1 << 18, np.float32)] * 2)
    assert (total == 2).all()
    return total

def thread_ids():
    return {int(name) for name in os.listdir("/proc/self/task")}

def wait_for(condition):
    # A call does not wait for its helpers, so they may start, move or end after it has returned.
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)

def is_asleep(thread):
    try:
        with open(f"/proc/self/task/{thread}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] == "S"
    except OSError:
        return False

def settled_threads(count):
    own = threading.get_native_id()
    wait_for(lambda: len(ids := thread_ids()) == count and all(map(is_asleep, ids - {own})))
    return thread_ids()
"""


def write_files(root, files):
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return str(root)


def write_sysfs(root, nodes, cores=(), has_memory=None, distances=None):
    """`nodes` maps ids to CPUs; `cores` lists hyperthread siblings."""

    def listed(numbers):
        return ",".join(map(str, numbers))

    files = {"node/online": listed(nodes), "node/has_memory": listed(has_memory or nodes)}
    files |= {f"node/node{node}/cpulist": listed(cpus) for node, cpus in nodes.items()}
    files |= {f"node/node{node}/distance": row for node, row in (distances or {}).items()}
    for core in cores:
        files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": listed(core) for cpu in core}
    write_files(root / "sys/devices/system", files)
    return str(root)


def run_python(code, *, before="", launcher=(), **variables):
    """Run `before`, import towercore, then run `code`, in a process with no BLAS threads."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMP_", "GOMP_"))}
    environment |= {"OPENBLAS_NUM_THREADS": "1", **variables}
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    program = textwrap.dedent(before) + _PRELUDE + textwrap.dedent(code)
    command = [*launcher, sys.executable, "-c", program]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refuse(error, *calls):
    """Make these system calls fail in this process from now on, as a container's profile does."""
    load_number, jump_if_equal, finish, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    rules = [(load_number, 0, 0, 0)]
    for call in calls:
        number = _SYSTEM_CALLS[platform.machine()][call]
        rules += [(jump_if_equal, 0, 1, number), (finish, 0, 0, fail | error)]
    rules.append((finish, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, filter_mode = 38, 22, word(2)
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, filter_mode, program, word(0), word(0)) == 0


def memory_policy(thread="thread-self"):
    """The policy that Linux shows for a thread: "default", "prefer:1", "bind:0"."""
    with open(f"/proc/{thread}/numa_maps") as maps:
        return maps.readline().split()[1]


def page_nodes(array):
    """The nodes of all the pages of a contiguous array, without towercore's help."""
    size, start = os.sysconf("SC_PAGE_SIZE"), array.ctypes.data
    addresses = range(start // size * size, start + array.nbytes, size)
    count, word = len(addresses), ctypes.c_long
    pages, nodes = (ctypes.c_void_p * count)(*addresses), (ctypes.c_int * count)()
    number = word(_SYSTEM_CALLS[platform.machine()]["move_pages"])
    assert ctypes.CDLL(None).syscall(number, word(0), word(count), pages, None, nodes, word(0)) == 0
    return set(nodes)
