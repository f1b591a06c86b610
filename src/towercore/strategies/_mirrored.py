"""Runs towers on pinned threads: `MirroredStrategy`, and the base that it shares with MPI's."""

import functools
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from towercore import _checks, _process
from towercore._kernels.exchange import Run
from towercore._kernels.runtime import Event, Jobs, ensure, unscoped_threads
from towercore.devices._device import Device
from towercore.devices._layout import tower_devices, usable_cores
from towercore.devices._started_threads import Census
from towercore.devices._worker import SPIN_SECONDS, Worker
from towercore.distribute._context import InTowerContext, refuse_in_tower
from towercore.distribute._group import Group, check_packer
from towercore.distribute._origins import Origin
from towercore.distribute._turns import Turns
from towercore.errors import ContextError
from towercore.packing import Packer
from towercore.protocol.failures import RETURNED
from towercore.strategies import _torch_modes, _torch_random
from towercore.strategies._strategy import DistributionStrategy


class _Staff:
    """A strategy's worker threads, one for each tower.

    It must not refer to the strategy, because it is closed when that is garbage collected.
    """

    def __init__(self, group: Group) -> None:
        self.workers: list[Worker | None] = [None] * len(group.devices)
        self.cores = usable_cores()
        self.spin_seconds = SPIN_SECONDS if len(group.devices) <= self.cores else 0.0
        self.closed = False
        self._devices, self._tower_ids = group.devices, group.tower_ids
        self.forget_threads()
        _staffs.add(self)

    def forget_threads(self) -> None:
        """Start with no threads, as the child of a fork must, since it inherits none."""
        self.workers = [None] * len(self.workers)
        self.lock, self.event = threading.RLock(), Event()
        self.jobs: tuple[Jobs, ...] = ()  # each worker's queue; empty while any worker is missing
        self.busy = False
        self.census = Census()

    def fill_vacancies(self) -> tuple[Jobs, ...]:
        """Start a worker for each tower that has none, and return all workers' queues."""
        for local, device in enumerate(self._devices):
            if self.workers[local] is None:
                share = 0 if device.cpus else max(1, unscoped_threads() // len(self._devices))
                name = f"towercore-tower-{self._tower_ids[local]}"
                keep = functools.partial(self.workers.__setitem__, local)
                Worker(device, name, share, self.spin_seconds).start(keep)
        self.jobs = tuple(worker.jobs for worker in self.workers if worker)
        return self.jobs

    def unpin_started(self) -> None:
        """Unpin any threads that the towers' code has started, which inherited a tower's CPUs."""
        if new_threads := self.census.new_threads():
            for worker in filter(None, self.workers):
                worker.unpin_started(new_threads)

    def dismiss(self, local_ids: Sequence[int]) -> list[Worker]:
        """Tell these towers' workers to end, and return them. It does not wait for them."""
        self.jobs = ()
        dismissed = [worker for local in local_ids if (worker := self.workers[local])]
        for worker in dismissed:
            worker.close()
        for local in local_ids:
            self.workers[local] = None
        return dismissed

    def close(self) -> list[Worker]:
        self.closed = True
        return self.dismiss(range(len(self.workers)))


_staffs: weakref.WeakSet[_Staff] = weakref.WeakSet()


def _after_fork() -> None:
    for staff in _staffs:
        staff.forget_threads()


os.register_at_fork(after_in_child=_after_fork)


class ThreadedStrategy(DistributionStrategy):
    """Runs each of this process's towers on a thread, which starts with the first call."""

    def _set_up_threads(
        self, group: Group, seed: int | None, timeout: float | None, sequential: bool
    ) -> None:
        self._set_up(group, seed)
        self._timeout, self._sequential, group.timeout = timeout, sequential, timeout
        self._staff = _Staff(group)
        if len(group.devices) > 1:
            _torch_random.watch()
        weakref.finalize(self, self._staff.close)

    def _run_towers(
        self, fn: Any, columns: list[list[Any]], named: dict[str, list[Any]], origin: Origin
    ) -> Run:
        staff, group, fn = self._staff, self._group, _torch_modes.inheriting(fn)
        with staff.lock:
            if staff.busy or staff.closed:
                state = "closed" if staff.closed else "running, so a merge function cannot start it"
                raise ContextError(f"for_each_tower: the strategy is {state}")
            jobs = staff.jobs or staff.fill_vacancies()
            for each in jobs if staff.spin_seconds else ():
                each.wake()
            staff.census.refresh()
            turns = Turns(group) if self._sequential else None
            options = staff.event, staff.spin_seconds, staff.cores, turns, self._begin_run()
            run = Run(self, group, origin.lengths, *options)

            def serve() -> None:
                _process.limit_blas(run)
                staff.busy = True
                with run:
                    run.execute(
                        fn,
                        columns,
                        named,
                        InTowerContext,
                        _process.prepare_thread,
                        jobs,
                        self._timeout,
                    )
                    if group.spans_processes:
                        group.name_call(RETURNED)
                        run.differs = group.compare(run.results[0])

            def clean_up() -> None:
                staff.busy = False
                _process.release_blas(run)
                staff.unpin_started()
                if stuck := run.abandon():  # These are still in user code, and need new threads.
                    self._progress.streams.detach()
                    staff.dismiss(stuck)

            ensure(serve, clean_up)
        return run

    def _begin_run(self) -> Any:
        """Get ready for a call of `for_each_tower`. Under MPI, this returns the run's courier."""
        return None

    def close(self) -> None:
        """End the towers' threads, once any call in progress has finished."""
        refuse_in_tower("close")
        with self._staff.lock:
            if self._staff.busy:
                raise ContextError("close: the strategy is running this merge function")
            for worker in self._staff.close():
                worker.thread.join()
            self._group.wiring = None

    def _configuration(self) -> dict[str, Any]:
        return {
            "devices": list(self.devices),
            "packer": self._group.packer,
            "seed": self.seed,
            "timeout": self._timeout,
            "sequential": self._sequential,
        }


class MirroredStrategy(ThreadedStrategy):
    """Runs a tower on each of several devices of this machine, each on a thread of its own.

    The threads start with the first call, and end when the strategy is closed or garbage collected.
    A forked child starts its own. In a tower BLAS has one thread, and numba, PyTorch and other
    users of OpenMP have no more than the tower's device. Towers follow their caller's rounding mode
    and flushing of subnormal numbers. The methods are those of `DistributionStrategy`.

    Under a cgroup's CPU quota, the default is a tower for each core of the quota. Those towers
    share out all the cores in the affinity mask, so that containers on one host do not crowd onto
    the same few.

    Parameters
    ----------
    devices : None, int, "numa" or list of str or Device
        None gives a tower for each usable core, "numa" one for each memory node, and a list one for
        each device. A number gives that many towers, which share out the cores. If they outnumber
        the cores, they are on simulated devices, which are not pinned.
    packer : Packer, optional
        Packs the values of `all_reduce`, `reduce_scatter`, `reduce` and an optimizer's updates. The
        built-in one changes no bits and makes no copy, since threads need no aggregates and ranks
        lay them out as they send them. A subclass's own `pack` and `unpack` are called.
    seed : int, optional
        The seed of parameters and random streams. The default is 0, so that runs repeat.
    timeout : float, optional
        The seconds that each tower may take to get through its next collective, including any wait
        for the others, or to return. By default there is no limit.
    sequential : bool
        Run one tower at a time, in order, for a debugger. Each runs until it has to wait for
        another. The results are the same.

    Examples
    --------
    >>> with tc.MirroredStrategy(2) as strategy:
    ...     shards = strategy.distribute(np.arange(5), axis=0)
    ...     int(strategy.reduce(strategy.for_each_tower(np.sum, shards)))
    10
    """

    def __init__(
        self,
        devices: int | str | Sequence[str | Device] | None = None,
        *,
        packer: Packer | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        sequential: bool = False,
    ) -> None:
        check_packer(packer)
        timeout = _checks.timeout(timeout)
        sequential = _checks.flag(sequential, "sequential")
        self._set_up_threads(Group(tower_devices(devices), packer), seed, timeout, sequential)
