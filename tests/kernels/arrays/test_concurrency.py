import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import towercore as tc

pytestmark = pytest.mark.timeout(60)


def test_several_threads_may_call_at_once(team_of):
    def work(number):
        with team_of(1 + number % 2):
            for step in range(8):
                x = np.arange(120_000).reshape(-1, 4) + number * step
                parts = tc.partition(x, 4, 1)
                tree = tc.unpack(*tc.pack({f"{number}.{i}": parts[i] for i in range(4)}))
                totals = tc.all_reduce([tree, tree], weights=[3, -1])
                assert np.array_equal(tc.unpartition(list(totals[1].values()), 1), 2 * x)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_threads_may_replace_what_the_caches_hold():
    """Without the GIL, a reference that two threads replace at once would be dropped twice."""

    def work(number):
        outs = [np.empty(3) for _ in range(600)]
        for step in range(5000):
            assert tc.reduce([[1, 2.0], [3, 4.0]]) == [4, 6.0]  # classes that take turns
            tc.pack(np.empty((number, step, 0)))  # new layouts, which displace others
            out = outs[step % 560 :][:40]  # new addresses, for one plan
            tc.unpack([np.full(120, float(step))], info, out=out)
            assert out[-1][-1] == step

    info = tc.pack([np.empty(3)] * 40)[1]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: tc.pack(x, out=y),
        lambda x, y: tc.partition(x, 1, out=[y]),
        lambda x, y: tc.reduce([x, x], out=y),
    ],
    ids=["pack", "partition", "reduce"],
)
def test_a_large_call_lets_other_threads_run(call):
    """With switching off, the other thread gets the GIL only if a call gives it up."""
    x, y = np.ones(1 << 19), np.ones(1 << 19)
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        other.start()
        gate.release()
        for _ in range(2000):
            call(x, y)
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_list_may_be_refilled_while_it_is_packed():
    values, done = [], threading.Event()

    def churn():
        while not done.wait(1e-4):
            values[:] = [np.full(1 << 17, 7.0) for _ in range(4)]

    other = threading.Thread(target=churn)
    other.start()
    try:
        packs = 0
        while packs < 30:
            for buffer in tc.pack(values)[0]:
                assert (buffer == 7).all()
                packs += 1
    finally:
        done.set()
        other.join()
