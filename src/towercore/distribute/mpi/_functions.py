"""Collectives on trees, for programs that use no strategy."""

import contextlib
from typing import Any, NoReturn

from towercore import _checks
from towercore._kernels.collectives import all_gather as gathering
from towercore._kernels.collectives import all_reduce as reducing
from towercore._kernels.collectives import broadcast as broadcasting
from towercore._kernels.ops.reduce_plan import OPS
from towercore.distribute._collectives import checked_axis, reduction_name
from towercore.distribute._group import OUTSIDE
from towercore.distribute._mirrored import check_options
from towercore.distribute.mpi._channel import Channel, channel_of
from towercore.distribute.ranks._group import RankGroup
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer


def refuse(channel: Channel, call: str, error: BaseException, timeout: Any) -> NoReturn:
    """Raise on all ranks what is wrong with this one's arguments, which may be its timeout."""
    seconds = None
    with contextlib.suppress(InvalidArgumentError):
        seconds = _checks.timeout(timeout)
    with channel.turn(seconds):
        channel.fail(error, call)
    raise error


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
    try:
        word = op if type(op) is str else _checks.one_of(op, OPS, "op")
        call, group = reduction_name(word, weight is not None, False, OUTSIDE), channel.group
        seconds = None if timeout is None else _checks.timeout(timeout)
        if packer is not None:
            check_options(packer, None)
            group = RankGroup(channel, group.counts, (), packer, noun="rank")
    except BaseException as error:
        refuse(channel, "all_reduce", error, timeout)
    return channel.bring(group, call, reducing.all_reduce, word, (tree, weight, out), seconds)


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
    try:
        root, seconds = _checks.between(root, 0, channel.size - 1, "root"), _checks.timeout(timeout)
        call = f"broadcast(root={root}){OUTSIDE}"
        payload = tree if channel.rank == root else None, None, out
    except BaseException as error:
        refuse(channel, "broadcast", error, timeout)
    return channel.bring(channel.group, call, broadcasting.broadcast, root, payload, seconds)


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
    try:
        (axis, text), seconds = checked_axis(axis, "axis"), _checks.timeout(timeout)
        call, payload = f"all_gather(axis={text}){OUTSIDE}", (tree, None, out)
    except BaseException as error:
        refuse(channel, "all_gather", error, timeout)
    return channel.bring(channel.group, call, gathering.all_gather, axis, payload, seconds)
