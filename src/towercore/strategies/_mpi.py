"""`MPIStrategy`, which runs towers on pinned threads in each of several ranks."""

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
    """The devices of the rank at `position`, among `num_ranks` that may all use the same cores."""
    nodes = _cores_by_node(None)
    cores = [core for node in nodes for core in node]
    if devices is None:
        devices = max(1, usable_cores() // num_ranks)
    if num_ranks <= len(cores):
        own = _share_out(nodes, num_ranks)[position]
    else:
        own = [cores[position % len(cores)]]
        if not isinstance(devices, Iterable | Device) and _checks.integer(devices, "devices") == 1:
            # It is left unpinned, or else some cores would have more ranks than others.
            devices = simulated_devices(1)
    return tower_devices(devices, [cpu for core in own for cpu in core])


class MPIStrategy(ThreadedStrategy):
    """Runs towers in every rank of an MPI job, with the API of `MirroredStrategy`.

    Tower ids are global, and a `PerDevice` holds the values of this rank's towers. Ranks may have
    different numbers of towers. A merge function runs once in each rank.

    All ranks must make the same calls in the same order: the constructor (and so unpickling),
    `for_each_tower`, `reduce`, `gather`, `broadcast`, those on grids, `checkpoint.save` in the
    scope, and reading a `TowerLocalVariable` outside towers, in the scope or after it.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm, optional
        The default is ``COMM_WORLD``.
    devices : None, int, "numa" or list of str or Device
        This rank's towers, as for `MirroredStrategy`. Ranks that have the same host and affinity
        mask first share out its cores, and this applies to each share.
    packer : Packer, optional
        Packs the leaves of each reduction into the flat buffers that are sent.
    seed : int, optional
        Of parameters and random streams. All ranks take rank 0's, and the default is 0.
    timeout : float, optional
        The seconds that towers may take to reach their next collective, and that a rank waits
        for the others.
    sequential : bool
        Run this rank's towers one at a time, in order, for a debugger.

    Batches and results
    -------------------
    `distribute` takes the global batch, which must be the same on all ranks, or with
    ``per_rank=True`` each rank's own. It sends no message. The ranks' next call compares a digest
    of the global batch's structure, shapes and values: all of a leaf of up to 4 KiB, and a sample
    of a larger one. If they differ, all raise `TowerMismatchError` before any tower starts.

    `fetch` sends no message either, so one rank may call it alone. The ranks compare such a digest
    of their results as `for_each_tower` ends.

    All ranks get the same bits from a reduction, whatever the hosts or the transport. If each has
    the same power of two of towers, the bits equal those of one process with as many towers in all.

    One model on all ranks
    ----------------------
    Each new `Variable` gets rank 0's value before towers next run. From then on the ranks must
    change variables, the step and the optimizer alike. If one changes them alone, by `assign`,
    `load`, a new learning rate or `apply` outside the towers, the next `for_each_tower` or update
    raises `TowerMismatchError` on all ranks, and names what differs. The check reads only what has
    changed.

    Variables match by name, shape, dtype and order of creation. One that only some ranks make, such
    as a copy of the best model so far, is their own, and is never compared. So is one that a rank
    makes in the scope of a `MirroredStrategy` meanwhile, until an update on the ranks reads it.

    In the scope, rank 0 writes a checkpoint, and `extra` must be the same on all ranks. Outside it,
    whichever rank calls `save` writes. Every rank loads, and the file loads under any strategy. A
    checkpoint holds the random streams of all towers, but a pickled strategy holds only those of
    its own rank's, so each rank should load its own pickle.

    Failures
    --------
    - If a tower raises, every rank raises that exception, with a note that names the rank. The
      failing rank first waits for the others to reach a collective or return, and their
      ``ctx.cancelled`` turns true meanwhile. The strategy works afterwards.
    - The same holds if Ctrl-C comes or `timeout` expires while a rank's towers are at work,
      provided that the others come within half a second. Otherwise the communicator cannot be used
      again.
    - If an update in towers fails on one rank, no rank makes it.
    - If a load fails on one rank, it raises only there. If that is caught, the next
      `for_each_tower` finds that the ranks differ.

    Examples
    --------
    >>> def total():
    ...     with tc.mpi.MPIStrategy(devices=1) as strategy:
    ...         shards = strategy.distribute(np.arange(5), axis=0)
    ...         return int(strategy.reduce(strategy.for_each_tower(np.sum, shards)))
    >>> tc.mpi.launch(total, ranks=2)
    [10, 10]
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
        # For pickling. A count of devices suits any rank that loads it, but a list only this one.
        self._wanted = devices if devices is None or isinstance(devices, int | str) else list(own)
        if sum(counts[rank] for rank in neighbours) > self._staff.cores:
            self._staff.spin_seconds = 0.0  # With more towers than cores, spinning holds others up.
        self._staff.cores = max(1, self._staff.cores // len(neighbours))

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
        """Also has the ranks' next agreement compare a digest of a global batch."""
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
        by_path = _digests.combine(batch.structure, leaves)
        outline = Outline(by_path[()], batch.structure, batch.shapes, batch.axes, values)
        self._channel.link.note_batch(outline)
        cut = (batch.structure.keys(i) for i, axis in enumerate(batch.axes) if axis is not None)
        # A subtree differs between the towers if any leaf in it is cut.
        differs = dict.fromkeys(by_path, False)
        differs |= {path[:length]: True for path in cut for length in range(len(path) + 1)}
        return origin._replace(outline=outline, differs=differs)

    def distribute_batches(
        self, iterable: Iterable[Any], axis: Any, *, per_rank: bool = False, copy: bool = True
    ) -> Iterator[PerDevice[Any]]:
        """`distribute` each batch as it is needed, the last short one included.

        With `per_rank`, a rank that has run out gets shards of no rows, and so weight 0, until all
        have. A leaf whose axis is None then comes from a rank that still has a batch.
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
                    # The first rank that still has a batch sends the others an empty one like it.
                    sends = shards is not None and ranks.first == ranks.amounts.index(1)
                    own = [Batch(shards.values[0], axis).without_rows()] if shards and sends else []
                    (empty,) = ranks.all_values(own, last=True, is_tree=True)
            yield self.distribute(empty, axis, per_rank=True) if shards is None else shards

    def _configuration(self) -> dict[str, Any]:
        return {**super()._configuration(), "comm": self._comm, "devices": self._wanted}

    def __repr__(self) -> str:
        names = [device.name for device in self.devices]
        return f"{type(self).__name__}(rank {self.rank} of {self.num_ranks}, devices={names})"
