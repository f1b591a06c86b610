"""Collectives on trees, for programs that use no strategy."""

import contextlib
from time import perf_counter
from typing import Any

from towercore import _checks, tracing
from towercore._kernels.arrays.leaves import read
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.ops.copy import check_outputs
from towercore._kernels.ops.pack import pack_tree, unpack_tree
from towercore.distribute import _shards
from towercore.distribute._context import _axis_text
from towercore.distribute._mirrored import check_options
from towercore.distribute.mpi._channel import Channel, channel_of
from towercore.distribute.ranks._reduction import RankReduction
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer


def checked_timeout(channel: Channel, call: str, timeout: Any) -> float | None:
    """In seconds. If one rank's is refused, all ranks raise."""
    try:
        return _checks.timeout(timeout)
    except InvalidArgumentError as error:
        with channel.turn(None):
            channel.fail(error, call)
        raise


def _traced(channel: Channel, name: str) -> contextlib.AbstractContextManager[object]:
    start, before = perf_counter(), channel.waited_seconds

    def record() -> None:
        waited = channel.waited_seconds - before
        tracing._record("collective", f"mpi.{name}", start, perf_counter(), waited)

    stack = contextlib.ExitStack()
    stack.callback(record)
    return stack


_UNTRACED = contextlib.nullcontext()


def _span(channel: Channel, name: str) -> contextlib.AbstractContextManager[object]:
    return _traced(channel, name) if tracing._active else _UNTRACED


def _check_out(tree: Any, out: Any) -> None:
    """Refuse an `out` that could not receive `tree`."""
    layout = read(tree, "tree{at}", open_sparse=True).layout
    targets = read(out, "out{at}", like=layout, lenient=True)
    check_outputs([targets], "out{at}")
    targets.check_fit(layout, "out{at}")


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
    timeout = checked_timeout(channel, "all_reduce", timeout)
    with channel.turn(timeout), _span(channel, "all_reduce"):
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
    timeout = checked_timeout(channel, "broadcast", timeout)
    with channel.turn(timeout), _span(channel, "broadcast"):
        with channel.preparing("broadcast"):
            root = _checks.position(root, channel.size, "root")
        call = f"broadcast(root={root})"
        with channel.preparing(call):
            packed = pack_tree(tree, None) if channel.rank == root else None
        messages, have_out = zip(*channel.gather(call, (packed, out is not None)), strict=True)
        buffers, info = messages[root]
        if any(have_out):
            with channel.preparing(call):
                if out is not None:
                    _check_out(unpack_tree(buffers, info, None), out)
            channel.agree(call)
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
    timeout = checked_timeout(channel, "all_gather", timeout)
    with channel.turn(timeout), _span(channel, "all_gather"):
        with channel.preparing("all_gather"):
            structure = flatten(tree, False, _shards.is_shard_leaf)[1]
            _shards.axes_of(axis, flatten(tree, False, _shards.is_batch_leaf)[1])
            call = f"all_gather(axis={_axis_text(axis)})"
        joined = _shards.join(channel.gather(call, tree), axis, "rank")
        # The result has this rank's own containers.
        return structure.rebuild(flatten(joined, False, _shards.is_shard_leaf)[0])
