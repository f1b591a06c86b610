"""The pinned thread that runs a tower, or a stage of a pipeline."""

import _thread
import contextlib
import contextvars
import functools
import os
import threading
from _queue import SimpleQueue  # The module `queue` would add a millisecond to the import.
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from towercore import _process
from towercore._kernels import runtime
from towercore._kernels.runtime import Event, Jobs, ensure
from towercore.devices import _scope, _started_threads
from towercore.devices._device import Device

SPIN_SECONDS = 200e-6
"""How long a thread spins before it sleeps: a few times the cost of being woken."""

POLL_SECONDS = 0.05
"""The longest native wait of a calling thread. Python runs signal handlers only between waits."""

_IDLE_SECONDS = 1.0  # A pipeline's spare worker ends after being idle for this long.


class Worker:
    """A daemon thread, bound to a device once, that runs jobs in order. Jobs must not raise.

    `num_threads`, unless 0, is the size of its kernels' team and of other libraries' teams. After
    each idle second, `retire` is called and returns whether the thread should end. If the thread
    fails to bind itself, `start` raises its exception.
    """

    def __init__(
        self,
        device: Device | None,
        name: str,
        num_threads: int = 0,
        spin_seconds: float = SPIN_SECONDS,
        retire: "Callable[[Worker], bool] | None" = None,
    ) -> None:
        self.jobs = Jobs()
        self.submit = self.jobs.submit
        self._has_started = False
        self._cpus = () if device is None else device.cpus
        own = 0 if device is None else device._threads or len(device.cpus)
        self._max_threads = num_threads or own or 1
        self._followers: set[int] = set()  # Its jobs started these threads, which keep its CPUs.
        self._started: SimpleQueue[BaseException | None] = SimpleQueue()
        serve = functools.partial(self._serve, spin_seconds, retire)
        # The context is empty, because on free-threaded Python a thread inherits its creator's.
        self.thread = threading.Thread(
            target=contextvars.Context().run,
            args=(self._live, device, num_threads, serve),
            name=name,
            daemon=True,
        )

    def start(self, keep: "Callable[[Worker], object]") -> None:
        """Start the thread, and pass the worker to `keep`. If interrupted, end the thread."""
        kept: list[object] = []

        def start_and_keep() -> None:
            # An exception from a signal handler can corrupt `Thread.start`. Handlers run only on
            # the main thread, so a temporary thread makes the call.
            _thread.start_new_thread(self._start_thread, ())
            if (error := self._started.get()) is not None:
                raise error
            kept.extend(map(keep, [self]))  # No handler runs in here if `keep` is compiled.

        ensure(start_and_keep, lambda: None if kept else self.close())

    def _start_thread(self) -> None:
        try:
            self.thread.start()
        except BaseException as error:
            self._started.put(error)

    def unpin_started(self, new_threads: Iterable[int]) -> None:
        """Give all CPUs to those of these threads that its jobs have started.

        A worker that may use several threads has teams of its own among them, which must stay on
        its device. So its threads keep its CPUs until it ends.
        """
        started = _started_threads.pinned_to(self._cpus, new_threads)
        if self._max_threads == 1:
            _started_threads.unpin(started)
        else:
            self._followers = {*_started_threads.pinned_to(self._cpus, self._followers), *started}

    def close(self) -> None:
        """End the thread after the jobs that it has."""
        self.submit(None)

    def _live(self, device: Device | None, num_threads: int, serve: Callable[[], None]) -> None:
        try:
            with contextlib.nullcontext() if device is None else _scope.device(device):
                if num_threads:
                    runtime.Placement((), -1, False, num_threads).bind()
                _process.confine_thread(self._max_threads)
                self._has_started = True
                self._started.put(None)
                while True:
                    try:
                        return serve()
                    except MemoryError:  # Later jobs would wait for ever if the thread ended.
                        continue
        except BaseException as error:
            if self._has_started:
                raise
            self._started.put(error)
        finally:
            _started_threads.unpin(_started_threads.pinned_to(self._cpus, self._followers.copy()))

    def _serve(self, spin_seconds: float, retire: "Callable[[Worker], bool] | None") -> None:
        while not self.jobs.serve(spin_seconds, -1 if retire is None else _IDLE_SECONDS):
            if retire and retire(self):
                return


# The idle workers of pipelines, by device.
_spare: dict[object, list[Worker]] = {}
os.register_at_fork(after_in_child=_spare.clear)


def _retire(spare: list[Worker], worker: Worker) -> bool:
    try:
        spare.remove(worker)
    except ValueError:  # A lease has just taken it.
        return False
    return True


class _Lease:
    """Borrows a worker for one stage. No signal can leave it both unheld and not spare."""

    def __init__(self, device: Device | None) -> None:
        self._device, self._num_threads = device, 0
        key: object = device
        if device is None or not device.cpus:  # It runs where its caller may, on one thread.
            mask = frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
            key, self._num_threads = (device, mask), 1
        self._spare = _spare.setdefault(key, [])
        self._held: list[Worker] = []

    def take(self) -> Worker:
        try:
            # This is one compiled call, so no signal handler runs between the pop and the append.
            self._held.extend(map(list.pop, [self._spare]))
        except IndexError:
            retire = functools.partial(_retire, self._spare)
            worker = Worker(self._device, "towercore-stage", self._num_threads, retire=retire)
            worker.start(self._held.append)
        return self._held[0]

    def give_back(self) -> None:
        """Make the worker spare again. Only the worker's own thread calls this."""
        if self._held:
            self._spare.append(self._held.pop())

    def end(self) -> None:
        for worker in self._held.copy():
            worker.submit(self.give_back)


def run_stages(
    stages: Sequence[tuple[Device | None, Callable[[], Any]]], cancel: Callable[[], object]
) -> list[Any]:
    """Run functions at the same time, each on its device and in a copy of the caller's context.

    On a failure or Ctrl-C, `cancel` must make the others end soon. The first error is raised.
    """
    results: list[Any] = [None] * len(stages)
    errors: list[BaseException] = []
    running: set[int] = set()
    workers: list[Worker] = []
    census = _started_threads.Census()
    leases, done = [_Lease(device) for device, _ in stages], Event()

    def call(index: int) -> None:
        runtime.place_new_arrays()
        _process.prepare_thread()
        results[index] = stages[index][1]()

    def run(index: int, context: contextvars.Context) -> None:
        try:
            context.run(call, index)
        except BaseException as error:
            errors.append(error)
            cancel()
        leases[index].give_back()
        running.discard(index)
        done.post()

    def wait(max_polls: float) -> None:
        while max_polls > 0:
            seen = done.count
            if not running:
                return
            max_polls -= not done.wait(seen, 0, POLL_SECONDS)

    def start_and_wait() -> None:
        census.new_threads()
        for index, lease in enumerate(leases):
            workers.append(worker := lease.take())
            running.add(index)
            worker.submit(functools.partial(run, index, contextvars.copy_context()))
        wait(float("inf"))

    def stop_the_rest() -> None:
        for lease in leases:
            lease.end()
        if running:
            cancel()
            wait(0.5 / POLL_SECONDS)
        if new_threads := census.new_threads():
            for worker in workers:
                worker.unpin_started(new_threads)

    ensure(start_and_wait, stop_the_rest)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # The traceback refers to this frame, which would make a cycle.
    return results
