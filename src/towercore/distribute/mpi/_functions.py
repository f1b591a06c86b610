"""Collectives on trees, for programs that use no strategy."""

import contextlib
from collections.abc import Iterator
from functools import partial
from time import perf_counter
from typing import Any

from towercore import _checks, tracing
from towercore._kernels.collectives import all_gather as gathering
from towercore._kernels.collectives import broadcast as broadcasting
from towercore._kernels.collectives.all_reduce import reduce_trees
from towercore._kernels.ops.reduce_plan import OPS
from towercore._kernels.runtime.guard import Changes
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._collectives import checked_axis, reduction_name
from towercore.distribute._group import OUTSIDE
from towercore.distribute._mirrored import check_options
from towercore.distribute.mpi._channel import Channel, channel_of
from towercore.distribute.ranks._group import RankGroup
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer

_HERE: list[Placement | None] = [None]


def checked_timeout(channel: Channel, call: str, timeout: Any) -> float | None:
    """In seconds. If one rank's is refused, all ranks raise."""
    try:
        return _checks.timeout(timeout)
    except InvalidArgumentError as error:
        with channel.turn(None):
            channel.fail(error, call)
        raise


@contextlib.contextmanager
def _traced(channel: Channel, name: str) -> Iterator[None]:
    start, before = perf_counter(), channel.waited_seconds
    try:
        yield
    finally:
        waited = channel.waited_seconds - before
        tracing._record("collective", f"mpi.{name}", start, perf_counter(), waited)


def _turn(channel: Channel, name: str, timeout: Any) -> contextlib.AbstractContextManager[object]:
    turn = channel.turn(None if timeout is None else checked_timeout(channel, name, timeout))
    if not tracing._active:
        return turn

    def begin(changes: Changes) -> None:
        for part in (turn, _traced(channel, name)):
            changes.make(part.__enter__, partial(part.__exit__, None, None, None))

    return Changes(begin)


def all_reduce(
    tree: Any,
    op: str = "sum",
    *,
    comm: Any = None,
    weight: Any = None,
    packer: Packer | None = None,
    out: Any = None,
    timeout: float | None = None,
) -> Any:
    """Reduce a tree over all ranks. Each gets the bits that `tc.reduce` would give.

    Parameters
    ----------
    tree : tree
        Of the same structure, shapes and dtypes on all ranks, in any layout.
    op : {"sum", "mean", "min", "max", "prod"}
    comm : mpi4py.MPI.Intracomm, optional
        The default is ``COMM_WORLD``.
    weight : number, optional
        This rank's weight, such as its number of rows. All ranks give one, or none does.
    packer : Packer, optional
        Makes the buckets that are sent. It is faster to do without, even for small leaves.
    out : tree, optional
        Receives the result; ``out=tree`` is in place, and the fastest.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.all_reduce({"w": np.ones(2)}, "mean", weight=32)  # doctest: +SKIP
    {'w': array([1., 1.])}
    """
    channel = channel_of(comm)
    with _turn(channel, "all_reduce", timeout):
        try:
            word = op if type(op) is str else _checks.one_of(op, OPS, "op")
            call, group = reduction_name(word, weight is not None, False, OUTSIDE), channel.group
            if packer is not None:
                check_options(packer, None)
                group = RankGroup(channel, group.counts, (), packer, noun="rank")
        except BaseException as error:
            channel.fail(error, "all_reduce")
            raise
        weights, outs = None if weight is None else [weight], None if out is None else [out]
        return reduce_trees(group, call, [tree], word, weights, _HERE, outs)[0]


def broadcast(
    tree: Any, root: int = 0, *, comm: Any = None, out: Any = None, timeout: float | None = None
) -> Any:
    """A copy of rank `root`'s tree, on every rank.

    Parameters
    ----------
    tree : tree
        Read only on `root`, so the others may give None.
    root : int
    comm : mpi4py.MPI.Intracomm, optional
    out : tree, optional
        Receives the result; ``out=tree`` is in place.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.broadcast([np.arange(2)])  # doctest: +SKIP
    [array([0, 1])]
    """
    channel = channel_of(comm)
    with _turn(channel, "broadcast", timeout):
        with channel.preparing("broadcast"):
            root = _checks.position(root, channel.size, "root")
        payload = tree if channel.rank == root else None, None, out
        call = f"broadcast(root={root}){OUTSIDE}"
        return broadcasting.broadcast(channel.group, call, [payload], root)[0]


def all_gather(
    tree: Any, axis: Any, *, comm: Any = None, out: Any = None, timeout: float | None = None
) -> Any:
    """Join all ranks' trees along `axis`, in order of rank.

    Parameters
    ----------
    tree : tree
        Its leaves may differ from rank to rank in their length along the axis.
    axis : int or tree of int
    comm : mpi4py.MPI.Intracomm, optional
    out : tree, optional
        Receives the result.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.all_gather(np.arange(2), axis=0)  # doctest: +SKIP
    array([0, 1])
    """
    channel = channel_of(comm)
    with _turn(channel, "all_gather", timeout):
        with channel.preparing("all_gather"):
            axis, text = checked_axis(axis, "axis")
        call = f"all_gather(axis={text}){OUTSIDE}"
        return gathering.all_gather(channel.group, call, [(tree, None, out)], axis)[0]
