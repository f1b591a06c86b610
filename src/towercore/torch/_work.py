"""Runs a process group's collectives in order, and hands out the handles that wait for them."""

import atexit
import collections
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from towercore.torch._gate import uncompiled

Job = Callable[[], list[Tensor]]

_DONE: "Future[None]" = Future()
_DONE.set_result(None)
_MAX_KEPT_BYTES = 1024
_dropped: "collections.deque[Work]" = collections.deque(maxlen=1024)


class Work(dist.Work):
    """The handle of a collective. Its result is the tensors that the collective has written."""

    def __init__(self, is_async: bool, outcome: "Future[None]") -> None:
        super().__init__()
        self._is_async, self._outcome = is_async, outcome
        self._outputs: list[Tensor] | None = None

    @uncompiled
    def __del__(self) -> None:
        """Keep the Python object alive, since C++ may still hold the handle, as DDP's `join` does.

        There is no way to ask, so the latest handles are all kept, without any large tensors.
        """
        if self._is_async and _dropped is not None:
            if not all(map(_is_small, self._outputs or ())):
                self._outputs = None
            _dropped.append(self)

    def _run(self, job: Job) -> None:
        try:
            self._outputs = job()
        except Exception as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    @uncompiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        """As in PyTorch, a timeout of zero means that only the group's own timeout applies."""
        try:
            if self._outcome is not _DONE:
                self._outcome.result(timeout.total_seconds() if timeout else None)
        except TimeoutError:
            raise dist.DistBackendError(f"the collective had not ended after {timeout}") from None
        return True

    @uncompiled
    def get_future(self) -> Any:
        ended: Any = torch.futures.Future()
        # Only an exception that a callback raises reaches PyTorch's C++ code as an error.
        future = ended.then(lambda _: self.result())
        self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future

    def is_completed(self) -> bool:
        return self._outcome.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._outcome.exception() if self._outcome.done() else None

    @uncompiled
    def result(self) -> list[Tensor]:
        self._outcome.result()
        if self._outputs is None:
            raise dist.DistBackendError("a collective's result was asked for after its handle went")
        return self._outputs


def _is_small(tensor: Tensor) -> bool:
    return not tensor.is_sparse and tensor.untyped_storage().nbytes() <= _MAX_KEPT_BYTES


def _run_now(job: Job, is_async: bool) -> Work:
    """Run a job on this thread, with no future, which would cost as much as a small collective."""
    work = Work(is_async, _DONE)
    try:
        work._outputs = job()
    except Exception as error:
        work._outcome = Future()
        work._outcome.set_exception(error)
    return work


class JobQueue:
    """Runs jobs in order on a thread. If none is pending, a synchronous caller runs its own.

    `stop` is called at the end of the program, and makes a job that waits for other ranks raise.
    """

    def __init__(self, stop: Callable[[], None]) -> None:
        self._stop, self._pid, self._lock = stop, os.getpid(), threading.Lock()
        self._jobs: queue.SimpleQueue[tuple[Work, Job] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[None] | None = None

    def submit(self, job: Job, is_async: bool) -> Work:
        if os.getpid() != self._pid:
            raise dist.DistBackendError("a process group cannot be used in a forked process")
        # A future's callback runs on the thread itself, and may wait for a further collective.
        is_in_callback = threading.current_thread() is self._thread
        if is_in_callback or not is_async:
            if is_in_callback:
                self._serve_pending()
            if self._last is None or self._last.done():
                return _run_now(job, is_async)
        work = Work(is_async, Future())
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="towercore-collectives", daemon=True
                )
                self._thread.start()
                atexit.register(self._at_exit)
            self._last = work._outcome
            self._jobs.put((work, job))
        return work

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _serve_pending(self) -> None:
        while not self._jobs.empty():
            if not self._run_next():
                self._jobs.put(None)
                return

    def _run_next(self) -> bool:
        item = self._jobs.get()
        if item is not None:
            item[0]._run(item[1])
        return item is not None

    def close(self) -> None:
        """Wait for the jobs that have been submitted, and end the thread."""
        thread = self._thread
        if thread is not None and os.getpid() == self._pid:
            self._jobs.put(None)
            if thread is not threading.current_thread():
                thread.join()
            self._thread = self._last = None
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        """PyTorch aborts the process if Python ends a thread that is inside one of its calls."""
        if os.getpid() == self._pid:
            self._stop()
            self.close()
