"""Collectives on trees, for programs that use no strategy."""

from typing import Any

from towercore._kernels.arrays import as_integer
from towercore._kernels.pack import pack_tree, unpack_tree
from towercore.distribute import _shards
from towercore.distribute._context import _axis_text
from towercore.distribute._mirrored import check_options
from towercore.distribute.mpi._channel import channel_of
from towercore.distribute.mpi._reduction import RankReduction
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer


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
        Makes the buckets that are sent. The default aggregates leaves of up to 64 KiB.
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
    with channel.turn(check_options(None, timeout)):
        if packer is not None:
            with channel.preparing("all_reduce"):
                check_options(packer, None)
        reduction = RankReduction(channel, [1] * channel.size, packer, op, "rank")
        weights, outs = None if weight is None else [weight], None if out is None else [out]
        return reduction.run([tree], weights, [None], outs)[0]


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
    with channel.turn(check_options(None, timeout)):
        with channel.preparing("broadcast"):
            root = as_integer(root, "root")
            if not 0 <= root < channel.size:
                raise InvalidArgumentError(f"root must be in [0, {channel.size - 1}], got {root}")
        call = f"broadcast(root={root})"
        with channel.preparing(call):
            packed = pack_tree(tree, None) if channel.rank == root else None
        buffers, info = channel.gather(call, packed)[root]
        return unpack_tree(buffers, info, out)


def all_gather(tree: Any, axis: Any, *, comm: Any = None, timeout: float | None = None) -> Any:
    """Join all ranks' trees along `axis`, in order of rank.

    Parameters
    ----------
    tree : tree
        Its leaves may differ from rank to rank in their length along the axis.
    axis : int or tree of int
    comm : mpi4py.MPI.Intracomm, optional
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.all_gather(np.arange(2), axis=0)  # doctest: +SKIP
    array([0, 1])
    """
    channel = channel_of(comm)
    with channel.turn(check_options(None, timeout)):
        trees = channel.gather(f"all_gather(axis={_axis_text(axis)})", tree)
        return _shards.join(trees, axis, "rank")
