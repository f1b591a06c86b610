"""A shortage of memory on a worker's own thread leaves no caller waiting."""

import threading

import pytest

import towercore as tc
from towercore.devices._worker import Worker, run_stages

pytestmark = pytest.mark.timeout(20)


def short_of_memory(*args):
    raise MemoryError


def test_a_thread_that_cannot_set_itself_up_fails_the_call_and_the_next_works(monkeypatch):
    with tc.MirroredStrategy(2) as strategy:
        with monkeypatch.context() as patch:
            patch.setattr("towercore._process.confine_thread", short_of_memory)
            patch.setattr("towercore.devices._worker._spare", {})
            with pytest.raises(MemoryError):
                strategy.for_each_tower(int)
            with pytest.raises(MemoryError):
                run_stages([(None, int)], int)
        assert strategy.for_each_tower(int).values == (0, 0)


def test_a_worker_outlives_a_job_that_is_short_of_memory():
    worker, done = Worker(None, "worker"), threading.Event()
    worker.start(id)
    worker.submit(short_of_memory)
    worker.submit(done.set)
    worker.close()
    worker.thread.join()
    assert done.is_set()
