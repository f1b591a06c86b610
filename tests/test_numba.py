"""towercore.numba, in functions that numba compiles."""

import ctypes
import doctest
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.ranks import launch
from support.strategy_suite import in_towers

import towercore as tc

pytestmark = [pytest.mark.peer, pytest.mark.timeout(200)]

PROGRAM = """
import sys
import numba
import numpy as np
import towercore as tc
from towercore.numba import add_back, all_reduce, barrier, fill, num_towers, tower_id

@numba.njit(nogil=True, cache=True)
def work(plan, a, b, op):
    a[0], b[0] = tower_id() + 0.5, num_towers() * tower_id()
    barrier()
    fill(plan, (a, b))
    add_back(plan, (a, b))
    total, most, least = a.copy(), b.copy()[::-1], a.copy()
    all_reduce(total)
    all_reduce(most, "max")
    all_reduce(least, op=op)
    return total, most, least

def tower(function):
    ctx = tc.current_tower_context()
    a, b = np.zeros(2, "f4"), np.zeros((3, 2), "i2").T
    plan = ctx.plan_ghosts({"b": b, "none": None, "a": a}, [(ctx.tower_id + 1) % 3])
    results = [each.tolist() for each in function(plan, a, b, "min")]
    assert results == [[9, 4.5], [[6] * 3, [12] * 3], [1, 0.5]], results

with tc.mpi.MPIStrategy(devices=1) if "ranks" in sys.argv else tc.MirroredStrategy(3) as strategy:
    for function in work, work.py_func:
        strategy.for_each_tower(tower, function)
print("loaded" if work.stats.cache_hits else "compiled")
"""


@pytest.fixture
def njit():
    import numba

    return numba.njit


def test_docstring_examples():
    failed, attempted = doctest.testmod(tc.numba, extraglobs={"tc": tc, "np": np})
    assert (failed, attempted > 0) == (0, True)


def test_towers_may_compile_the_first_use_and_take_no_keys_for_it():
    program = """
import ctypes, numba, numpy as np, towercore as tc

def next_key():
    ctypes.CDLL(None).pthread_key_create(ctypes.byref(key := ctypes.c_uint()), None)
    return key.value

def tower(fill):
    x = np.full(3, tc.current_tower_context().tower_id)
    fill(tc.current_tower_context().plan_halos(x, 1, boundary="wrap"), x)
    return x.tolist()

with tc.MirroredStrategy(2) as strategy:
    for _ in range(2):
        before, fill = next_key(), numba.njit(lambda plan, x: tc.numba.fill(plan, x))
        assert strategy.for_each_tower(tower, fill).values == ([1, 0, 1], [0, 1, 0])
    assert next_key() == before + 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_cached_function_works_in_another_process_and_on_ranks(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONWARNINGS": "error"}
    output = subprocess.check_output([sys.executable, program], env=environment, text=True)
    assert output == "compiled\n"
    status, output = launch(3, program, "ranks")
    assert (status, output.count("loaded")) == (0, 3), output


@pytest.mark.parametrize("nogil", [True, False])
def test_a_loop_raises_once_another_tower_has_failed(njit, nogil):
    @njit(nogil=nogil)
    def loop(plan, x, steps):
        while steps:
            tc.numba.fill(plan, x)
            steps -= 1

    def tower(ctx):
        x = np.full(3, ctx.tower_id)
        try:
            loop(ctx.plan_halos(x, 1, boundary="wrap"), x, 10 if ctx.tower_id else -1)
        except tc.TowercoreError as error:
            caught.append((str(error), x.tolist()))
        raise KeyError("the cause")

    caught = []
    with tc.MirroredStrategy(2) as strategy, pytest.raises(KeyError, match="the cause"):
        in_towers(strategy, tower)
    assert caught == [
        ("the call of for_each_tower has failed, and will raise the cause", [1, 0, 1])
    ]


def test_a_loop_goes_on_while_another_thread_holds_the_gil(njit):
    @njit(nogil=True)
    def loop(plan, x, flags):
        while not flags[0]:
            tc.numba.fill(plan, x)
            tc.numba.add_back(plan, x)
            flags[1] += 1
            flags[0] = flags[2]
            tc.numba.all_reduce(flags[:1], "max")

    def tower(ctx):
        loop(ctx.plan_ghosts(x := np.zeros(2), [1 - ctx.tower_id]), x, flags[ctx.tower_id])

    flags = np.zeros((2, 3), int)
    with tc.MirroredStrategy(2) as strategy, ThreadPoolExecutor(1) as caller:
        call = caller.submit(in_towers, strategy, tower)
        # On a busy machine a tower may sleep in a long wait, for which it needs the GIL.
        for _ in range(10):
            start = int(flags[0, 1])
            while not (flags[0, 1] > start + 100 or call.done()):
                time.sleep(0.01)
            before = int(flags[0, 1])
            ctypes.PyDLL(None).usleep(200_000)  # which keeps the GIL
            if (steps := flags[0, 1] - before) > 100:
                break
        flags[:, 2] = 1
        call.result()
    assert steps > 100


def test_refusals(njit):
    from numba import TypingError

    fill = njit(lambda plan, x: tc.numba.fill(plan, x))
    add_twice = njit(lambda plan, x: tc.numba.add_back(plan, (x, x)))
    reduce = njit(lambda x, op: tc.numba.all_reduce(x, op))

    def tower(ctx):
        plan = ctx.plan_halos(x := np.ones(3), 1)
        for other in x[1:], x.view(int):
            with pytest.raises(tc.InvalidArgumentError, match="planned shapes and dtypes"):
                fill(plan, other)
        for own, op in (x, "total"), (x[ctx.tower_id :], "sum"), (x.view(int), "mean"):
            with pytest.raises(tc.InvalidArgumentError, match="all_reduce needs"):
                reduce(own, op)
        with pytest.raises(tc.InvalidArgumentError, match="for different arrays"):
            add_twice(ctx.plan_ghosts((x, x.copy()), [0]), x)
        assert x.tolist() == [1, 1, 1]
        return plan

    with tc.MirroredStrategy(2) as strategy:
        plan = in_towers(strategy, tower).values[0]
    count = njit(lambda: tc.numba.num_towers())
    for call in (
        count,
        count.py_func,
        lambda: fill(plan, np.ones(3)),
        lambda: reduce(np.ones(3), "sum"),
    ):
        with pytest.raises(tc.ContextError, match="by a tower itself"):
            call()
    for odd in 1.0, np.broadcast_to(1.0, 3):
        with pytest.raises(TypingError, match="works in place"):
            reduce(odd, "sum")
