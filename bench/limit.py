"""The bandwidth limit: limit.c, compiled for this machine and timed beside the contestants."""

import ctypes
import os
import shlex
import subprocess
import tempfile
import time
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np

from bench.contest import THREAD_COUNTS, Contestant

LOOPS = ("memcpy", "streaming stores", "add")  # In the order of limit.c.


def compile_library(source: Path, *flags: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, source.name).with_suffix(".so")
        compiler = shlex.split(os.environ.get("CC", "cc"))
        command = [*compiler, "-O3", "-march=native", "-shared", "-fPIC", *flags]
        subprocess.run([*command, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


@cache
def compiled():
    repeat = compile_library(Path(__file__).with_suffix(".c"), "-fopenmp").repeat
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    repeat.argtypes = [ctypes.c_int, pointer, pointer, size, ctypes.c_int, size]
    repeat.restype = None
    return repeat


@lru_cache(maxsize=1)
def buffers(nbytes):
    # Written once, since untouched pages all read from one page of zeros.
    pair = [np.full(nbytes // 4 + 16, 1, np.float32).view(np.uint8) for _ in range(2)]
    return [raw[-raw.ctypes.data % 64 :] for raw in pair]


def clock(loop, nbytes, threads, calls):
    repeat = compiled()
    a, b = (buffer.ctypes.data for buffer in buffers(nbytes))
    start = time.perf_counter()
    repeat(LOOPS.index(loop), a, b, nbytes, threads, calls)
    return time.perf_counter() - start


def contestants(loops, nbytes):
    return [
        Contestant(loop, clock=partial(clock, loop, max(64, nbytes), threads))
        for loop in loops
        for threads in THREAD_COUNTS
    ]


def copy_limits(nbytes):
    """The ways to copy ``nbytes``."""
    return contestants(LOOPS[:2], nbytes)


def sum_limits(nbytes):
    """The ways to replace two buffers of ``nbytes`` with their sum."""
    return contestants(LOOPS[2:], nbytes)
