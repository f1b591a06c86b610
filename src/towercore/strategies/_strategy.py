"""The methods that all strategies share, and the default strategy, which has one tower."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from towercore import _checks, _migration, _process, tracing
from towercore._kernels.arrays import OPS
from towercore._kernels.exchange import AllGather, Broadcast, Run, collective_of
from towercore._kernels.runtime import Changes, Event, ensure, insistent, set_attributes
from towercore.devices import simulated_devices
from towercore.devices._device import Device
from towercore.distribute import _context, _shards
from towercore.distribute._context import CrossTowerContext, InTowerContext, refuse_in_tower
from towercore.distribute._fetch import fetch
from towercore.distribute._group import LONE_GROUP, OUTSIDE, Group
from towercore.distribute._origins import Origin, lengths_in
from towercore.distribute._random import Progress, Streams
from towercore.distribute._values import Mirrored, PerDevice, origins_of, unwrap
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError

if TYPE_CHECKING:  # Grids are imported on first use, to keep `import towercore` quick.
    from towercore.grids._sharded import ShardedArray

_T = TypeVar("_T")
_NO_ORIGIN = Origin()


class DistributionStrategy:
    """The base of all strategies. By itself, it runs one tower on the calling thread.

    ``with strategy:`` makes it the current strategy, and the end of the outermost such block closes
    it for good. To use one in several blocks, write ``with strategy.scope():``, and call `close` at
    the end.

    Its methods are for code outside the towers, and for the function of a `merge_call`. Inside a
    tower they raise `ContextError`. A pickled or copied strategy equals its original, and goes on
    from the same step and random streams.

    Parameters
    ----------
    seed : int, optional
        The seed of parameters and random streams, from 0 to below ``2**8192``. The default is 0, so
        that runs repeat.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self._set_up(Group(tuple(simulated_devices(1)), None), seed)

    def _set_up(self, group: Group, seed: int | None) -> None:
        self._group = group
        streams = Streams(0 if seed is None else _checks.seed(seed, "seed"), 0)
        self._progress = Progress(os.urandom(16), 0, streams.state(), self)
        self._entered: dict[int, list[Any]] = {}  # the scopes of open `with` blocks, by thread

    @property
    def num_towers(self) -> int:
        """The number of towers, in all processes."""
        return self._group.size

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices of this process's towers."""
        return self._group.devices

    @property
    def seed(self) -> int:
        """The seed of parameters and random streams."""
        return self._progress.streams.seed

    @property
    def step(self) -> int:
        """The number of updates so far, which an optimizer advances.

        The random streams derive from it, so assigning to it replays that step's draws. One tower
        of several may not assign to it.
        """
        return self._progress.streams.step

    @step.setter
    def step(self, step: int) -> None:
        _context.refuse_in_one_tower_of_several("assigning to step")
        streams = Streams(self.seed, _checks.at_least(step, 0, "step"))
        _context.unless_left_behind(setattr, self._progress, "streams", streams)

    def scope(self) -> contextlib.AbstractContextManager[Self]:
        """A context manager that makes this the current strategy, and holds BLAS to one thread.

        Unlike ``with strategy:``, it leaves the strategy open.
        """
        return Changes(self._begin_scope)

    def _begin_scope(self, changes: Changes) -> Self:
        refuse_in_tower("scope")
        changes.defer(functools.partial(_process.release_blas, changes))
        _process.limit_blas(changes)
        CrossTowerContext(self)._begin_scope(changes)
        return self

    def close(self) -> None:
        """End the strategy's threads, if it has any, once any call in progress has finished.

        A strategy with threads then refuses to run its towers. Closing it again does nothing.
        """

    def __enter__(self) -> Self:
        """Enter `scope`. The strategy is closed when the last of its ``with`` blocks ends."""
        scope = Changes(self._begin_scope)
        try:
            self._entered.setdefault(threading.get_ident(), []).append(scope)
            scope.__enter__()
            return self
        except BaseException:
            self._leave(scope)
            raise

    @insistent
    def __exit__(self, *exc_info: object) -> Callable[[], object]:
        leave = functools.partial(self._leave, self._entered[threading.get_ident()][-1])
        return functools.partial(ensure, leave, self._close_if_unused)

    @insistent
    def _leave(self, scope: Changes) -> None:
        scope.__exit__()
        scopes = self._entered.get(threading.get_ident(), [])
        if scope in scopes:
            scopes.remove(scope)
        if not scopes:
            self._entered.pop(threading.get_ident(), None)

    def _close_if_unused(self) -> None:
        if not self._entered:
            self.close()

    def for_each_tower(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> PerDevice[_T]:
        """Call ``fn(*args, **kwargs)`` on all towers at the same time, and wait for them.

        Each tower gets its own value of a `PerDevice`, wherever that stands in the tuples, lists,
        mappings and dataclasses among the arguments. The containers that lead to it are copied for
        each tower, mappings as `dict`. Anything else is shared, as among threads. Each tower runs
        in a copy of the caller's Python context, so `np.errstate` reaches it. Calls on one strategy
        from several threads take turns.

        Returns
        -------
        PerDevice
            What `fn` returned on each of this process's towers.

        Raises
        ------
        BaseException
            The first exception that a tower raised, with a note that names the tower. The other
            towers are released from their collectives.
        TowerMismatchError
            If the towers make different calls, or one returns while others wait for it. The message
            has each tower's call and line. If their values differ in structure, shape or dtype, it
            names the tower and the leaf, and is also an `InvalidArgumentError`.
        TowerTimeoutError
            If the strategy's `timeout` expires. The message has the line that each tower is at.
        KeyboardInterrupt
            Within a second of Ctrl-C. An optimizer's update is then whole or absent.

        Notes
        -----
        The strategy works after any of these. Python cannot stop a thread, so a tower that is still
        in your code 5 seconds after a failure, or 0.3 after a timeout or Ctrl-C, is left behind. A
        note on the exception names it, and a new thread takes its place. It ends when it next calls
        a collective, assigns to a variable or to `step`, or asks for a random stream, and the
        generators that it holds are no longer the strategy's. It can end sooner by looking at
        `ctx.cancelled`.

        Wherever Ctrl-C lands, the thread's CPUs, allocator, scopes, BLAS limit and number of
        threads are afterwards as they were. Python 3.14 is an exception: there a signal that lands
        just as a ``with`` block begins skips the block's exit, in any library, and so can leave a
        scope open or a lock held.

        The search for a `PerDevice` copies nothing, so a large list or dict is cheap to share. It
        may have any size or depth, and may hold itself. The search does not read a SciPy DOK
        matrix, an open ``.npz`` file or an xarray `Dataset`. Any other mapping with an `items`
        method of its own is read through that method, up to 100 deep and 4,194,304 items in all. If
        the method raises, the mapping is shared as it is.

        Examples
        --------
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.for_each_tower(pow, tc.PerDevice([2, 3]), 2).values
        (4, 9)
        """
        refuse_in_tower("for_each_tower")
        group = self._group
        count = len(group.devices)
        met: list[PerDevice[Any]] = []
        with group.guard("for_each_tower"):
            _checks.function(fn, "fn")
            columns = [unwrap(arg, count, met) for arg in args] if args else []
            named = (
                {key: unwrap(value, count, met) for key, value in kwargs.items()} if kwargs else {}
            )
            origins = origins_of(met) if met else []
            origin = Origin(self._note_origins(origins)) if origins else _NO_ORIGIN
            run = self._run_towers(_traced(fn) if tracing._active else fn, columns, named, origin)
        if run.differs:
            origin = origin._replace(differs=run.differs)
        return PerDevice._of(run.results, group.devices, group.tower_ids, origin)

    def _run_towers(
        self, fn: Any, columns: list[list[Any]], named: dict[str, list[Any]], origin: Origin
    ) -> Run:
        """Run `fn` on each tower, with that tower's item of each list of arguments."""
        with Run(self, self._group, origin.lengths, Event(), 0, 1, None, None) as run:
            run.execute(fn, columns, named, InTowerContext, None, None, None)
        return run

    def _note_origins(self, origins: list[Origin]) -> frozenset[tuple[int, ...]]:
        """Return the shards' lengths, and have ranks compare any global batches behind them."""
        outlines = {each.outline.digest: each.outline for each in origins if each.outline}
        self._group.compare_batches(list(outlines.values()))
        return lengths_in(origins)

    def _origin_of(self, batch: _shards.Batch, lengths: tuple[int, ...], per_rank: bool) -> Origin:
        return Origin(frozenset([lengths] if lengths else []), True)

    def _own_values(self, value: Any, name: str) -> list[Any]:
        """The tree that each tower of this process sees in `value`, which holds a `PerDevice`."""
        met: list[PerDevice[Any]] = []
        values = unwrap(value, len(self._group.devices), met)
        if values[0] is value and self.num_towers > 1:
            raise InvalidArgumentError(f"{name} expects a PerDevice, got a {type(value).__name__}")
        if batches := [each._origin for each in met if each._origin and each._origin.outline]:
            self._note_origins(batches)
        return values

    def distribute(
        self, tree: Any, axis: Any, *, per_rank: bool = False, copy: bool = True
    ) -> PerDevice[Any]:
        """Cut a batch into a shard for each tower, in that tower's memory.

        The shards are consecutive, and their lengths differ by at most one, with the longer ones
        first. With fewer rows than towers, some are empty.

        Parameters
        ----------
        tree : tree
            The leaves that are cut must have the same length along their axes.
        axis : int, None or tree of them
            An entry may stand for a whole subtree. With None every tower gets all of it. There is
            no default, because time-major input would be cut along time.
        per_rank : bool
            Under MPI, whether each rank brings its own batch. Otherwise all must bring the same
            one, and each keeps its towers' shards of it.
        copy : bool
            If false, the shards of arrays are views, so a memmap stays on disk and a write to a
            shard reaches the batch.

        Returns
        -------
        PerDevice
            A tree for each of this process's towers.

        Notes
        -----
        - An array of any library gives NumPy arrays, and a quantity gives quantities.
        - A SciPy sparse matrix or array gives shards of the same format, except that BSR and DIA
          become CSR. They are never views.
        - A column gives lists. That is a list of numbers, strings, bytes, paths or dates, of which
          some may be None. It has one axis, so its entry is 0. Any tuple, and a list that holds an
          array, is a tree.
        - A list of lists that holds no array is refused, since it may be a list of samples or one
          of columns. Use an array or a tuple.
        - If a leaf's axis is None, arrays and columns are copied unless `copy` is false, and other
          objects are shared.

        Examples
        --------
        >>> batch = {"x": np.ones((5, 3)), "names": ["a", "b", "c"], "scale": 0.5}
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     shard = strategy.distribute(batch, {"x": 1, "names": 0, "scale": None}).values[0]
        >>> shard["x"].shape, shard["names"], shard["scale"]
        ((5, 2), ['a', 'b'], 0.5)
        """
        refuse_in_tower("distribute")
        per_rank, copy = _checks.flag(per_rank, "per_rank"), _checks.flag(copy, "copy")
        group, batch = self._group, _shards.Batch(tree, axis)
        count, first = (len(group.devices), 0) if per_rank else (group.size, group.tower_ids[0])
        origin = self._origin_of(batch, batch.lengths(count, first, len(group.devices)), per_rank)
        shards = batch.shards(count, first, group.placements, copy)
        return PerDevice._of(shards, group.devices, group.tower_ids, origin)

    def distribute_batches(
        self, iterable: Iterable[Any], axis: Any, *, per_rank: bool = False, copy: bool = True
    ) -> Iterator[PerDevice[Any]]:
        """An iterator that calls `distribute` on each batch as it is needed.

        The last batch is included even if it is short. Under MPI with `per_rank`, a rank that has
        run out of batches gets shards of no rows until all have.
        """
        refuse_in_tower("distribute_batches")
        try:
            batches = iter(iterable)
        except TypeError:
            raise InvalidArgumentError(
                f"expected an iterable of batches, got a {type(iterable).__name__}"
            ) from None
        per_rank, copy = _checks.flag(per_rank, "per_rank"), _checks.flag(copy, "copy")
        return (self.distribute(batch, axis, per_rank=per_rank, copy=copy) for batch in batches)

    def shard(
        self,
        x: Any,
        axis: Any = 0,
        *,
        num_splits: Any = None,
        halo: Any = 0,
        boundary: Any = None,
    ) -> ShardedArray:
        """Cut an array into a grid with a balanced block for each tower, in that tower's memory.

        It is called outside the towers, and under MPI by all ranks with the same arguments.

        Parameters
        ----------
        x : array or store
            Its dtype may be any of fixed size. A store is anything with a shape, a dtype and
            slicing, such as an h5py dataset, a netCDF variable or a Zarr array. Each process reads
            only its own blocks, in pieces of about 4 MiB, or of one chunk if that is larger.
        axis : int or tuple of int
            The axes to cut.
        num_splits : int or tuple of int, optional
            The number of blocks along each axis. Their product is the number of towers, which form
            the grid in row-major order. The sizes are those of a balanced `tc.partition`, so a
            block may be empty. The default is the grid with the least surface, among those that
            have room for the halos.
        halo : int or tuple of int
            The cells that a block also holds on both sides of each axis. They are filled from its
            neighbours, and may be no wider than a neighbour's interior.
        boundary : None, number, "wrap", "edge", "reflect" or "symmetric", or a tuple of those
            What the halos hold past the array's edge, as for `ctx.plan_halos`. None gives zeros.

        Returns
        -------
        ShardedArray

        Raises
        ------
        InvalidArgumentError
            On all ranks, if the grid does not match the towers, if a halo is too wide, or if a
            process's blocks would exceed the machine's memory. If the ranks' arguments differ, it
            is also a `TowerMismatchError`.

        Examples
        --------
        >>> with tc.MirroredStrategy(4) as strategy:
        ...     u = strategy.shard(np.ones((10, 7)), axis=(0, 1), halo=1)
        >>> u.num_splits, u.slices[3], u.values[3].shape
        ((2, 2), (slice(5, 10, None), slice(4, 7, None)), (7, 5))
        """
        from towercore.grids import _sharded

        refuse_in_tower("shard")
        return _sharded.shard(self, x, axis, num_splits, halo, boundary)

    def map_overlap(
        self,
        fn: Callable[[Any], Any],
        x: Any,
        depth: Any,
        axis: Any = 0,
        *,
        num_splits: Any = None,
        boundary: Any = None,
        out: Any = None,
    ) -> Any:
        """Run `fn` on overlapping blocks of arrays, on all towers, and join their interiors.

        If `fn` looks no further than `depth`, the result is ``fn(x)``, up to `fn`'s own rounding.
        With a `boundary`, it is the middle of `fn` of the padded array. On threads, `fn` runs in
        parallel only while it releases the GIL.

        It is called outside the towers. Under MPI all ranks call it with the same arguments, and
        each gets the whole result.

        Parameters
        ----------
        fn : function
            It takes blocks in the containers of `x`, which are copies that it may change, and
            returns an array or a tree of them. Those keep the places and the lengths of the axes
            that are cut, counted from the front. They may have any other axes and any dtypes. `fn`
            sees an empty block only if all of `x` is empty.
        x : array or store, or a tree of those that agree on the axes that are cut
            A store is anything with a shape, a dtype and slicing, such as an h5py dataset, a netCDF
            variable or a Zarr array. Only one thread at a time calls it.
        depth : int or tuple of int
            How far a block reaches into the others, on both sides of each axis. It may be wider
            than they are.
        axis : int or tuple of int
            The axes to cut. Cut all axes of a store, so that blocks can follow its chunks.
        num_splits : int or tuple of int, optional
            The number of blocks along each axis, with one in all for each tower. Tower i gets block
            i. By default there may be more and smaller blocks, as the notes say.
        boundary : None, number, "wrap", "edge", "reflect" or "symmetric", or a tuple of those
            What lies past the array's edge, as for `ctx.plan_halos`, but for blocks of any length.
            With None, blocks stop at the edge. A filter that wraps around needs "wrap".
        out : array, store or tree, optional
            Receives the result, and is returned. It has the result's containers, shapes and dtypes.
            It may be `x` itself, however that was opened or wrapped. Otherwise it must be apart
            from all that `x` reads: a view of `x` at other indices is refused, and so is an `x`
            that Dask computes from other cells of `out`. Any labels or names of dimensions must be
            those of `x`, and any unit must be that of `fn`'s results.

        Raises
        ------
        InvalidArgumentError
            On all ranks, if an argument is refused, and then nothing is written. It is also raised
            if `fn` changes an axis that is cut, or returns a shape or a dtype that `out` or another
            block does not have. In that case `out` may be partly written, as it may if `fn` or a
            store raises an exception, which all ranks then raise.

        Notes
        -----
        Without `num_splits`, the towers' blocks are halved into tiles of at most 2 MiB, as long as
        their sides stay at least 8 times `depth`, and up to 65,536 tiles. Tiles are made of whole
        chunks of a store. Within a process, a tower that is ahead takes more of them. The
        strategy's `timeout` applies to each tile.

        With `x` and `out` on disk, a process holds only a few tiles for each tower, the edges of
        one row of tiles, and whatever `fn` takes. Linux counts the pages of a memmap as resident
        too, but takes them back when it needs them.

        Under MPI every rank writes all of its `out`. Ranks may share a memmap or a Zarr array,
        since they write the same tiles in step. HDF5 lets only one process write to a file.

        Examples
        --------
        >>> def sum_of_three(block):
        ...     return np.convolve(block, [1, 1, 1], "same")
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.map_overlap(sum_of_three, np.arange(6), depth=1)
        array([ 1,  3,  6,  9, 12,  9])
        """
        from towercore.grids import _overlap

        refuse_in_tower("map_overlap")
        return _overlap.map_overlap(self, fn, x, depth, axis, num_splits, boundary, out)

    def gather(self, value: Any, axis: Any = ...) -> Any:
        """Join the towers' trees along `axis`, in order of tower. It undoes `distribute`.

        Parameters
        ----------
        value : PerDevice or ShardedArray, or a tree of them
            A `ShardedArray` needs no axis, and loses its halos.
        axis : int, None or tree of them
            Lengths may differ along it. A leaf whose axis is None is returned once, and is refused
            if it differs between towers.

        Notes
        -----
        Columns are joined as lists. Sparse leaves stay sparse, unless some tower's is dense. A
        tower with no rows may give ``[]`` or ``np.array([])``. A list of lists that holds no array
        is refused, as in `distribute`; `all_gather_object` collects such samples. Under MPI every
        rank makes the call, and gets the whole result.

        Examples
        --------
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.gather(tc.PerDevice([np.array([1, 2]), np.array([3])]), axis=0)
        array([1, 2, 3])
        """
        refuse_in_tower("gather")
        if type(value) is not PerDevice:
            from towercore.grids import _gathering

            if _gathering.holds_sharded_array(value):
                return _gathering.gather_each(self._group, value, axis, self._gather_trees)
        return self._gather_trees(value, axis)

    def _gather_trees(self, value: Any, axis: Any) -> Any:
        group = self._group
        with group.guard(f"gather(...){OUTSIDE}"):
            if axis is ...:
                raise TypeError("gather needs an axis for any value that is not a ShardedArray")
            gathering = collective_of(AllGather, OUTSIDE, (axis,))
            group.name_call(gathering.name.removeprefix("all_"))
            return group.run(
                gathering, self._own_values(value, "gather"), None, None, [None], True
            )[0]

    def reduce(self, value: Any, op: str = "sum", *, weights: Any = None) -> Any:
        """Reduce the towers' trees to one, by the rules of `tc.reduce`.

        Under MPI every rank makes the call, and gets the result.

        Parameters
        ----------
        value : PerDevice, or a tree of them
        op : {"sum", "mean", "min", "max", "prod"}
        weights : PerDevice or list of numbers, optional
            One for each tower of this process, for a sum or a mean.

        Examples
        --------
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     float(strategy.reduce(tc.PerDevice([1.0, 5.0]), "mean", weights=[3, 1]))
        2.0
        """
        refuse_in_tower("reduce")
        weights = weights.values if isinstance(weights, PerDevice) else weights
        with self._group.guard("reduce"):
            trees, op = self._own_values(value, "reduce"), _checks.one_of(op, OPS, "op")
            self._group.name_call(
                f"reduce({op!r}{', weights=...' * (weights is not None)}){OUTSIDE}"
            )
            return self._group.reduce(trees, op, weights, last=True)

    def broadcast(self, tree: Any) -> Mirrored[Any]:
        """Give each tower its own copy of a tree of arrays, and return them as a `Mirrored`.

        Under MPI every rank makes the call, and the copies are of rank 0's tree.
        """
        refuse_in_tower("broadcast")
        group = self._group
        with group.guard(f"broadcast(...){OUTSIDE}"):
            broadcast = collective_of(Broadcast, OUTSIDE, (0, group.size))
            copies = group.run(broadcast, [tree] * len(group.devices), last=True)
        return Mirrored._of(copies, group.devices, group.tower_ids)

    def fetch(self, value: Any) -> Any:
        """Return a tree with one value in place of each `PerDevice` and each variable.

        A `PerDevice` whose values differ is refused with `InvalidArgumentError`; NaN equals NaN. A
        `Mirrored` is not compared.

        Under MPI the ranks compare a digest of their results as `for_each_tower` ends, so one rank
        may fetch those alone. All ranks must take part in reading a `TowerLocalVariable`.
        """
        refuse_in_tower("fetch")
        return fetch(value, self._group.spans_processes)

    def update(self, variable: Variable, fn: Callable[..., Any], /, *args: Any) -> None:
        """Change a variable for all towers, by calling ``fn(variable, *args)`` once.

        `fn` assigns to the variable, or returns its new value. Each argument first goes through
        `fetch`, so it must be the same on all towers.

        Examples
        --------
        >>> v = tc.Variable(1.0)
        >>> tc.current_strategy().update(v, lambda variable, step: variable.value + step, 0.5)
        >>> float(v.value)
        1.5
        """
        refuse_in_tower("update")
        if not isinstance(variable, Variable):
            raise InvalidArgumentError(f"expected a Variable, got a {type(variable).__name__}")
        _checks.function(fn, "fn")
        version = variable.version
        result = fn(variable, *map(self.fetch, args))
        if result is not None and variable.version == version:
            variable.assign(result)

    def _generator(self, stream: str) -> np.random.Generator:
        """A new generator from the named stream of the running tower, or else of the first one."""
        context = _context.current_tower_context()
        tower = self._group.tower_ids[0] if context is None else context.tower_id
        return _context.unless_left_behind(self._progress.streams.fresh, tower, stream)

    def _random_state(self) -> dict[str, Any]:
        """The state of all towers' random streams. All ranks call this together, inside a guard."""
        own = self._progress.streams.state()
        for key in ("counts", "generators") if self._group.spans_processes else ():
            rows = [row for tower in self._group.tower_ids for row in own[key] if row[0] == tower]
            own[key] = self._group.all_values(rows)
        return own

    def _restore(self, step: int, random_state: Any) -> list[tuple[object, str, object]]:
        """The assignments that would give the strategy this step and random state."""
        streams = Streams.restored(_checks.at_least(step, 0, "step"), random_state)
        return [(self._progress, "streams", streams)]

    def _configuration(self) -> dict[str, Any]:
        """The constructor's arguments, from which a pickle makes the strategy again."""
        return {"seed": self.seed}

    def __reduce__(self) -> tuple[Any, ...]:
        streams = self._progress.streams
        progress = streams.step, streams.state()
        return _unpickle, (type(self), self._configuration(), self._progress.identity, progress)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DistributionStrategy):
            return False
        return self._progress.identity == other._progress.identity

    def __hash__(self) -> int:
        return hash(self._progress.identity)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(devices={[device.name for device in self.devices]})"


def _unpickle(
    kind: type[DistributionStrategy],
    configuration: dict[str, Any],
    identity: bytes,
    progress: tuple[int, Any] | None = None,
) -> DistributionStrategy:
    strategy = kind(**configuration)
    strategy._progress.identity = identity
    set_attributes(strategy._restore(*_migration.strategy_progress(strategy.seed, progress)))
    return strategy


def _traced(fn: Callable[..., _T]) -> Callable[..., _T]:
    name = getattr(fn, "__name__", type(fn).__name__)

    def traced(*args: Any, **kwargs: Any) -> _T:
        start, tower = perf_counter(), getattr(_context.current_context(), "tower_id", None)
        try:
            return fn(*args, **kwargs)
        finally:
            tracing._record("tower", name, start, perf_counter(), 0.0, tower)

    return traced


_DEFAULT = DistributionStrategy()
_DEFAULT._group = LONE_GROUP


def current_strategy() -> DistributionStrategy:
    """The strategy in whose scope or tower this runs.

    Outside any, it is a default one, which runs one tower on the calling thread.
    """
    context = _context.current_context()
    return _DEFAULT if context is None else context.strategy
