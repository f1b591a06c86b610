"""Threads that other code starts in a tower do not stay on that tower's cores."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.machines import run_python

import towercore as tc

pytestmark = pytest.mark.skipif(tc.get_num_threads() < 2, reason="needs two cores")


def mask_in(pool):
    return pool.submit(os.sched_getaffinity, 0).result(30)


def test_a_pool_that_starts_in_a_tower_has_all_cpus_after_the_call():
    with ThreadPoolExecutor(1) as pool, tc.MirroredStrategy(["/cpu:0"]) as strategy:
        (during,) = strategy.for_each_tower(mask_in, pool).values
        assert during == set(strategy.devices[0].cpus)
        assert mask_in(pool) == os.sched_getaffinity(0)
        assert strategy.for_each_tower(os.sched_getaffinity, 0).values == (during,)


def test_a_pool_that_starts_in_a_stage_of_a_pipeline_has_all_cpus_after_the_call():
    class Bound(tc.nn.BoundCell):
        output_shape = state_shape = (1,)

        def step(self, x, state):
            mask_in(pool)
            return x, state, None

    class Cell(tc.nn.RNNCell):
        def create_cell_without_context(self, mode, input_shape):
            return Bound()

    cells = [tc.nn.DeviceWrapper(None, Cell(None), f"/cpu:{i}") for i in range(2)]
    with ThreadPoolExecutor(1) as pool:
        tc.nn.BidirectionalRNN("rnn", *cells)(np.ones((3, 1, 1)))
        assert mask_in(pool) == os.sched_getaffinity(0)


def test_threads_that_were_pinned_on_purpose_stay_so():
    cpus, done, entered = set(tc.list_devices()[0].cpus), threading.Event(), threading.Event()

    def stay():
        with tc.device("/cpu:0"):
            entered.set()
            done.wait(30)

    scoped = threading.Thread(target=stay)
    with ThreadPoolExecutor(1) as pool, tc.MirroredStrategy(["/cpu:0"]) as strategy:
        strategy.for_each_tower(int)
        pool.submit(os.sched_setaffinity, 0, cpus).result(30)
        strategy.for_each_tower(lambda: (scoped.start(), entered.wait(30)))
        masks = mask_in(pool), os.sched_getaffinity(scoped.native_id)
        done.set()
    scoped.join()
    assert masks == (cpus, cpus)


@pytest.mark.peer
@pytest.mark.parametrize("first_use", ["count()", ""])
def test_numba_keeps_to_a_towers_device(first_use):
    program = f"""
import numba

@numba.njit(parallel=True, nogil=True)
def ids(out):
    for i in numba.prange(len(out)):
        out[i] = numba.get_thread_id()
    return out

def count():
    return len(set(ids(np.zeros(1000, int))))

def in_turn():
    context = tc.current_tower_context()
    first = context.tower_id == 0 and count()
    context.barrier()
    return first or count()

{first_use}
with tc.MirroredStrategy(["/cpu:0", "/cpu:1"]) as strategy:
    assert strategy.for_each_tower(in_turn).values == (1, 1)
assert count() == 8
"""
    run_python(program, NUMBA_THREADING_LAYER="omp", NUMBA_NUM_THREADS="8")


@pytest.mark.peer
def test_towers_do_not_start_numbas_threads():
    run_python("""
import numba, pytest

with tc.MirroredStrategy(2) as strategy:
    strategy.for_each_tower(int)
with pytest.raises(ValueError, match="not initialized"):
    numba.threading_layer()
""")


def test_a_thread_that_takes_anothers_place_has_all_cpus_after_the_call():
    def replace():
        old.shutdown()
        while os.path.exists(f"/proc/self/task/{thread}"):
            os.sched_yield()
        return mask_in(new)

    with ThreadPoolExecutor(1) as old, ThreadPoolExecutor(1) as new:
        thread = old.submit(threading.get_native_id).result(30)
        with tc.MirroredStrategy(["/cpu:0"], timeout=60) as strategy:
            assert strategy.for_each_tower(replace).values != (mask_in(new),)
