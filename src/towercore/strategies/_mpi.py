"""Towers on pinned threads, in each of several ranks."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from towercore import _checks
from towercore.devices._device import Device, simulated_devices
from towercore.devices._layout import _cores_by_node, _share_out, tower_devices, usable_cores
from towercore.distribute import _digests
from towercore.distribute._context import refuse_in_tower
from towercore.distribute._group import Group, check_packer
from towercore.distribute._metrics import note_run_on_ranks
from towercore.distribute._mirror import Mirror
from towercore.distribute._origins import UNKNOWN, Origin, Outline
from towercore.distribute._shards import Batch
from towercore.distribute._values import PerDevice
from towercore.distribute.mpi._channel import channel_of
from towercore.distribute.mpi._courier import Courier
from towercore.distribute.mpi._library import library
from towercore.packing import Packer
from towercore.strategies._mirrored import ThreadedStrategy


def rank_devices(devices: Any, position: int, num_ranks: int) -> tuple[Device, ...]:
    """The towers of one of `num_ranks` ranks that may all use this process's cores."""
    nodes = _cores_by_node(None)
    cores = [core for node in nodes for core in node]
    if devices is None:
        devices = max(1, usable_cores() // num_ranks)
    if num_ranks <= len(cores):
        own = _share_out(nodes, num_ranks)[position]
    else:
        own = [cores[position % len(cores)]]
        if not isinstance(devices, Iterable | Device) and _checks.integer(devices, "devices") == 1:
            devices = simulated_devices(1)  # pinned, some cores would have more ranks than others
    return tower_devices(devices, [cpu for core in own for cpu in core])


class MPIStrategy(ThreadedStrategy):
    """Runs towers in every rank of an MPI job, with the API of `MirroredStrategy`.

    Tower ids are global, and a `PerDevice` holds this rank's towers. All ranks must make the
    strategy, and then the same calls on it in the same order.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm, optional
        The default is ``COMM_WORLD``.
    devices : None, int, "numa" or list of str or Device
        This rank's towers, as for `MirroredStrategy`. Ranks that have the same host and affinity
        mask first share out its cores.
    packer : Packer, optional
        Makes the buckets that are sent.
    seed : int, optional
        Of parameters and random streams. All ranks take rank 0's, and the default is 0.
    timeout : float, optional
        The seconds that towers may take to reach their next collective, and that a rank waits
        for the others.
    sequential : bool
        Run this rank's towers one at a time, in order, for a debugger.

    Examples
    --------
    >>> with tc.mpi.MPIStrategy(devices=2) as strategy:  # doctest: +SKIP
    ...     shards = strategy.distribute(np.arange(5), axis=0)
    ...     int(strategy.reduce(strategy.for_each_tower(np.sum, shards)))
    10
    """

    def __init__(
        self,
        comm: Any = None,
        devices: int | str | Sequence[str | Device] | None = None,
        *,
        packer: Packer | None = None,
        seed: int | None = None,
        timeout: float | None = None,
        sequential: bool = False,
    ) -> None:
        self._comm, self._channel = comm, channel_of(comm)
        channel, ranks = self._channel, self._channel.group
        with ranks.guard("MPIStrategy()", timeout):
            channel.share_out_cores(library().Get_processor_name())
            neighbours, timeout = channel.neighbours, _checks.timeout(timeout)
            check_packer(packer)
            sequential = _checks.flag(sequential, "sequential")
            seed = 0 if seed is None else _checks.seed(seed, "seed")
            own = rank_devices(devices, neighbours.index(channel.rank), len(neighbours))
            counts, seeds = zip(*ranks.all_values([(len(own), seed)]), strict=True)
            link = channel.link if channel.size > 1 else None
            group = Group(own, packer, link=link, counts=list(counts))
            self._set_up_threads(group, seeds[0], timeout, sequential)
            if link is not None:
                group.mirror = Mirror(ranks, self._progress)
                weakref.finalize(self, group.mirror.close)
                group.mirror.check()
        # A count suits any rank that unpickles it, and a list of devices only this one.
        self._wanted = devices if devices is None or isinstance(devices, int | str) else list(own)
        if sum(counts[rank] for rank in neighbours) > self._crew.cores:
            self._crew.spin_seconds = 0.0
        self._crew.cores = max(1, self._crew.cores // len(neighbours))

    @property
    def rank(self) -> int:
        """This process's rank in the communicator."""
        return self._channel.rank

    @property
    def num_ranks(self) -> int:
        """The size of the communicator."""
        return self._channel.size

    def _begin_run(self) -> Courier | None:
        if not self._group.mirror:
            return None
        self._group.mirror.check()
        note_run_on_ranks(self._group)
        return Courier(self._channel)

    def close(self) -> None:
        """End the towers' threads, once any call in progress has finished."""
        super().close()
        if self._group.mirror:
            self._group.mirror.close()

    def _origin_of(self, batch: Batch, lengths: tuple[int, ...], per_rank: bool) -> Origin:
        origin = super()._origin_of(batch, lengths, per_rank)
        if self.num_ranks == 1:
            return origin
        if per_rank:
            return origin._replace(differs=UNKNOWN.differs)
        values = list(map(_digests.digest, batch.leaves))
        forms = zip(values, batch.shapes, batch.axes, strict=True)
        leaves = [
            hash((own, shape or (), -1 if axis is None else axis)) for own, shape, axis in forms
        ]
        parts = _digests.combine(batch.structure, leaves)
        outline = Outline(parts[()], batch.structure, batch.shapes, batch.axes, values)
        self._channel.link.note_batch(outline)
        cut = (batch.structure.keys(i) for i, axis in enumerate(batch.axes) if axis is not None)
        differs = dict.fromkeys(parts, False)
        differs |= {path[:length]: True for path in cut for length in range(len(path) + 1)}
        return origin._replace(outline=outline, differs=differs)

    def distribute_batches(
        self, iterable: Iterable[Any], axis: Any, *, per_rank: bool = False, copy: bool = True
    ) -> Iterator[PerDevice[Any]]:
        """`distribute` each batch as it is needed, the last short one included.

        With `per_rank`, a rank that has run out gets shards of no rows until all have.
        """
        refuse_in_tower("distribute_batches")
        shards = super().distribute_batches(iterable, axis, per_rank=per_rank, copy=copy)
        return self._until_all_run_out(shards, axis) if per_rank else shards

    def _until_all_run_out(
        self, batches: Iterator[PerDevice[Any]], axis: Any
    ) -> Iterator[PerDevice[Any]]:
        ranks = self._channel.group
        while True:
            with ranks.guard("distribute_batches(per_rank=True)", self._timeout):
                shards = next(batches, None)
                if ranks.agree(shards is None, shards is not None, last=True):
                    if shards is None:
                        return
                else:
                    lends = shards is not None and ranks.first == ranks.amounts.index(1)
                    own = [Batch(shards.values[0], axis).without_rows()] if shards and lends else []
                    (model,) = ranks.all_values(own, last=True, is_tree=True)
            yield self.distribute(model, axis, per_rank=True) if shards is None else shards

    def _configuration(self) -> dict[str, Any]:
        return {**super()._configuration(), "comm": self._comm, "devices": self._wanted}

    def __repr__(self) -> str:
        names = [device.name for device in self.devices]
        return f"{type(self).__name__}(rank {self.rank} of {self.num_ranks}, devices={names})"
