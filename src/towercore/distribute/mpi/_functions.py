"""Collectives on trees, for programs that use no strategy."""

from typing import Any

from towercore._kernels.exchange import AllGather, AllReduce, Broadcast
from towercore.distribute._group import check_packer
from towercore.distribute.mpi._channel import channel_of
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

    It follows `tc.reduce`'s rules for dtypes, weights, None and `IndexedSlices`. A weight or a
    packer costs a local copy.

    Parameters
    ----------
    tree : tree
        Of the same structure, shapes and dtypes on all ranks. Strides may differ.
    op : {"sum", "mean", "min", "max", "prod"}
    comm : mpi4py.MPI.Intracomm, optional
        The default is ``COMM_WORLD``.
    weight : number, optional
        This rank's weight, such as its number of rows. All ranks give one, or none does.
    packer : Packer, optional
        Packs the leaves into the flat buffers that are sent.
    out : tree, optional
        Receives the result; ``out=tree`` is in place, and the fastest.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.launch(lambda: tc.mpi.all_reduce({"w": np.ones(2)}), ranks=2)
    [{'w': array([2., 2.])}, {'w': array([2., 2.])}]
    """
    ranks = channel_of(comm).group
    if not (packer is None or isinstance(packer, Packer)):
        with ranks.guard("all_reduce"):
            check_packer(packer)
    return ranks.call(
        AllReduce, (op, weight is not None, False), tree, weight, out, packer, timeout
    )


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
        The default is ``COMM_WORLD``.
    out : tree, optional
        Receives the result; ``out=tree`` is in place.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.launch(lambda: tc.mpi.broadcast([np.arange(2)]), ranks=2)
    [[array([0, 1])], [array([0, 1])]]
    """
    ranks = channel_of(comm).group
    return ranks.call(Broadcast, (root, ranks.size), tree, None, out, None, timeout)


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
        The default is ``COMM_WORLD``.
    out : tree, optional
        Receives the result.
    timeout : float, optional
        The seconds to wait for the other ranks.

    Examples
    --------
    >>> tc.mpi.launch(lambda: tc.mpi.all_gather(np.arange(2), axis=0), ranks=2)
    [array([0, 1, 0, 1]), array([0, 1, 0, 1])]
    """
    return channel_of(comm).group.call(AllGather, (axis,), tree, None, out, None, timeout)
