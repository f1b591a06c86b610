"""The collectives that a tower calls, on its context or on a group."""

from __future__ import annotations

from typing import Any, NoReturn

from towercore import _checks
from towercore._kernels import exchange as kernels
from towercore._kernels.exchange import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Exchange,
    ReduceScatter,
    Route,
    Scan,
    Seat,
    Shift,
    bring,
)
from towercore.distribute._splits import split
from towercore.errors import ContextError


class Collectives:
    """The collectives that `InTowerContext` and `TowerGroup` share.

    A position, such as a root, is counted among the towers that take part.
    """

    _where = ""  # Error messages add this to the name of each call, to say which group made it.

    def _seat_for(self, name: str) -> Seat:
        """The calling tower's place at the meeting. Any other caller is refused."""
        raise NotImplementedError

    def all_reduce(self, tree: Any, op: str = "sum", *, weight: Any = None, out: Any = None) -> Any:
        """Reduce a tree over all towers, by the rules of `tc.reduce`.

        Every tower gets the same bits. A Python number comes back as an array with no dimensions.

        Parameters
        ----------
        tree : tree
            It has the same structure, shapes and dtypes on all towers.
        op : {"sum", "mean", "min", "max", "prod"}
        weight : number, optional
            This tower's weight in a sum or a mean, such as its number of rows. All towers give one,
            or none does. The values of a tower of weight 0 are not read.
        out : tree, optional
            Receives the result; `out=tree` is in place. All towers give one, or none does.

        Examples
        --------
        >>> def mean(shard):
        ...     ctx = tc.current_tower_context()
        ...     return float(ctx.all_reduce(shard.mean(), "mean", weight=len(shard)))
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.for_each_tower(mean, strategy.distribute(np.arange(5), axis=0)).values
        (2.0, 2.0)
        """
        return bring(self, AllReduce, (op, weight is not None, out is not None), tree, weight, out)

    def reduce_scatter(
        self, tree: Any, axis: Any, op: str = "sum", *, weight: Any = None, out: Any = None
    ) -> Any:
        """Reduce a tree over all towers, and return this tower's shard of the result.

        It has the bits of `all_reduce`, with the same `op` and `weight`, and is cut as by
        `distribute` along `axis`, an integer or a tree of them. `out` has the shard's shapes.
        """
        return bring(self, ReduceScatter, (op, axis, weight is not None), tree, weight, out)

    def all_gather(self, tree: Any, axis: Any, *, out: Any = None) -> Any:
        """Join all towers' trees along `axis`, in order of tower, and return the whole.

        `axis` is an integer or a tree of them, and lengths may differ along it. The leaves may be
        any that `DistributionStrategy.gather` takes. `out` has the shapes of the whole.
        """
        return bring(self, AllGather, (axis,), tree, None, out)

    def all_gather_object(self, value: Any) -> list[Any]:
        """A list of every tower's Python value, in order of tower.

        The values of towers in this process are shared. Those of other ranks travel as pickles.
        """
        seat, name = self._seat_for("all_gather_object"), f"all_gather_object(){self._where}"
        values: list[Any] = seat.meet(name, kernels.all_objects, None, value)
        return values

    def all_to_all(self, tree: Any, split_axis: Any, concat_axis: Any, *, out: Any = None) -> Any:
        """Send a piece of a tree to each tower, and join the pieces that arrive.

        The tree is cut along `split_axis` as by `distribute`, and tower i gets piece i. Pieces are
        joined along `concat_axis` in order of sender, and may differ in that length. Each axis is
        an integer or a tree of them.

        Examples
        --------
        >>> def transpose(rows):
        ...     return tc.current_tower_context().all_to_all(rows, 1, 0).tolist()
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     rows = strategy.distribute(np.arange(6).reshape(3, 2), axis=0)
        ...     strategy.for_each_tower(transpose, rows).values
        ([[0], [2], [4]], [[1], [3], [5]])
        """
        return bring(self, AllToAll, (split_axis, concat_axis), tree, None, out)

    def broadcast(self, tree: Any, root: int = 0, *, out: Any = None) -> Any:
        """A copy of tower `root`'s tree of arrays.

        All towers give the same `root`. The others' trees are not read, and may be None.
        """
        return bring(self, Broadcast, (root,), tree, None, out)

    def shift(self, tree: Any, offset: int = 1, *, wrap: bool = True, out: Any = None) -> Any:
        """A copy of the tree of the tower that is `offset` places before this one.

        All towers give the same `offset`, which may be negative, and their trees may differ in
        shape. With `wrap` the towers form a ring. Without it, a tower that has no sender gets None,
        and its `out` is untouched.
        """
        return bring(self, Shift, (offset, wrap), tree, None, out)

    def scan(self, tree: Any, op: str = "sum", *, inclusive: bool = True, out: Any = None) -> Any:
        """Reduce the trees of the towers up to this one, with the bits that `tc.reduce` gives.

        With ``inclusive=False`` this tower's own tree is left out. `op` must then be "sum" or
        "prod", and the first tower gets zeros or ones.

        Examples
        --------
        >>> def first_row(rows):
        ...     return int(tc.current_tower_context().scan(len(rows), inclusive=False))
        >>> with tc.MirroredStrategy(3) as strategy:
        ...     strategy.for_each_tower(first_row, strategy.distribute(np.ones(8), axis=0)).values
        (0, 3, 6)
        """
        return bring(self, Scan, (op, inclusive), tree, None, out)

    def route(self, tree: Any, to: Any) -> Any:
        """Send row i of every leaf to tower ``to[i]``, and return the rows that have arrived.

        They are in order of sender, and then of row. It serves particles, sorts and shuffles.

        Parameters
        ----------
        tree : tree
            Each leaf is an array, a list of items or a SciPy matrix, with ``len(to)`` rows. The
            number of rows may differ between towers, but their shape and dtype may not, except that
            strings are widened.
        to : array of int
            The destination of each row, from 0 to ``num_towers - 1``.

        Raises
        ------
        InvalidArgumentError
            On all towers, if any has a destination that is out of range, or a leaf of another
            length. The message names the row.

        Examples
        --------
        >>> def by_parity(numbers):
        ...     return tc.current_tower_context().route(numbers, numbers % 2).tolist()
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.for_each_tower(by_parity, strategy.distribute(np.arange(7), axis=0)).values
        ([0, 2, 4, 6], [1, 3, 5])
        """
        return bring(self, Route, (), tree, to, None)

    def plan_halos(
        self,
        blocks: Any,
        width: Any,
        axis: Any = 0,
        *,
        num_splits: Any = None,
        boundary: Any = None,
    ) -> Exchange:
        """Check once that the towers' blocks form a grid, and return a plan that fills their halos.

        A halo is the outer cells of a block, which hold copies of its neighbours' cells, corners
        included. The other cells are its interior. Planning is a collective, and writes nothing.

        Parameters
        ----------
        blocks : array, or tree of arrays
            Each is writable, and has this tower's interior with a halo on both sides of each
            `axis`. Shapes and dtypes may differ from leaf to leaf. Blocks need not come from
            `shard`, or be balanced. But two neighbours may differ only in their length along the
            axis on which they touch, and no two blocks may share memory.
        width : int or tuple of int
            The width of the halos on each axis. It may be no more than a neighbour's interior.
        axis : int or tuple of int
            The axes along which the whole array is cut.
        num_splits : int or tuple of int, optional
            The number of blocks along each axis. Their product is the number of towers, which form
            the grid in row-major order. It is needed if there are several axes.
        boundary : None, number, "wrap", "edge", "reflect" or "symmetric", or a tuple of those
            What lies past the array's edge on each axis, as the notes show. With None, nothing is
            written there. An axis whose ends differ takes ``{"low": ..., "high": ...}``, but it
            wraps at both ends or at neither.

        Returns
        -------
        Exchange

        Raises
        ------
        InvalidArgumentError
            On all towers, if any has a bad argument, such as a halo that is too wide. If the
            towers' arguments differ, or their blocks form no grid, it is also a
            `TowerMismatchError`.

        Notes
        -----
        The boundaries have the names of `numpy.pad`, which differ from SciPy's:

        | boundary | left of `a b c d` | SciPy's mode | shortest interior |
        |---|---|---|---|
        | "wrap" | `c d` | "wrap" | `width` |
        | "edge" | `a a` | "nearest" | 1 |
        | "reflect" | `c b` | "mirror" | `width + 1`, at the array's edge |
        | "symmetric" | `b a` | "reflect" | 1 |
        | a number | that number | "constant" | 0 |

        A number must fit the dtype, up to a float's rounding. As in `numpy.pad`, axes fill in
        ascending order, so a corner past two edges follows the later axis. An axis that wraps has
        no edges.

        Examples
        --------
        >>> def two_fields():
        ...     ctx = tc.current_tower_context()
        ...     fields = {"h": np.full(3, ctx.tower_id), "u": np.full(3, 5 + ctx.tower_id)}
        ...     halos = ctx.plan_halos(fields, 1, boundary={"low": 0, "high": "edge"})
        ...     halos.fill(fields)
        ...     return fields["u"].tolist()
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.for_each_tower(two_fields).values
        ([0, 5, 6], [5, 6, 6])
        """
        seat, name = self._seat_for("plan_halos"), "plan_halos(...)" + self._where
        plan = kernels.plan_halos(seat, name, blocks, width, axis, num_splits, boundary)
        return kernels.exchange_of(seat, plan, bool(self._where))

    def plan_ghosts(self, x: Any, wanted: Any) -> Exchange:
        """Return a plan by which this tower holds ghosts: copies of rows that other towers own.

        It serves sparse matrices and meshes. The plan's `fill` copies the owners' rows to the
        ghosts, and its `add_back` adds the ghosts to the owners' rows. Planning is a collective,
        and writes nothing.

        Parameters
        ----------
        x : array, or tree of arrays
            Each is writable, and has the tower's own rows and then a ghost row for each item of
            `wanted`. The number of rows may differ between towers, but their shape and dtype may
            not.
        wanted : array of int
            The number of the row that each ghost copies. Own rows are numbered through the towers
            in order, from 0. The numbers may come in any order, may repeat, and may be the tower's
            own.

        Returns
        -------
        Exchange

        Raises
        ------
        InvalidArgumentError
            On all towers, if any wants a row that is out of range, or has arrays of unequal length.

        Examples
        --------
        >>> def with_the_ends(own):
        ...     x = np.append(own, [0, 0])
        ...     tc.current_tower_context().plan_ghosts(x, [3, 0]).fill(x)
        ...     return x.tolist()
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     rows = strategy.distribute(np.array([5, 6, 7, 8]), axis=0)
        ...     strategy.for_each_tower(with_the_ends, rows).values
        ([5, 6, 8, 5], [7, 8, 8, 5])
        """
        seat, name = self._seat_for("plan_ghosts"), "plan_ghosts(...)" + self._where
        return kernels.exchange_of(
            seat, kernels.plan_ghosts(seat, name, x, wanted), bool(self._where)
        )

    def exchange_halo(
        self,
        block: Any,
        width: Any,
        axis: Any = 0,
        *,
        num_splits: Any = None,
        boundary: Any = None,
    ) -> None:
        """Fill the halos of a block, or of a tree of blocks, from its neighbours, in place.

        It is `plan_halos` and one `fill`, and has the arguments and the errors of `plan_halos`.
        Every call checks all towers' blocks again, so a loop does better to keep a plan.

        Examples
        --------
        >>> def with_neighbours():
        ...     ctx = tc.current_tower_context()
        ...     block = np.full(4, ctx.tower_id)
        ...     ctx.exchange_halo(block, 1, boundary=-1)
        ...     return block.tolist()
        >>> with tc.MirroredStrategy(3) as strategy:
        ...     strategy.for_each_tower(with_neighbours).values
        ([-1, 0, 0, 1], [0, 1, 1, 2], [1, 2, 2, -1])
        """
        seat, name = self._seat_for("exchange_halo"), "exchange_halo(...)" + self._where
        kernels.fill_once(
            seat, kernels.plan_halos(seat, name, block, width, axis, num_splits, boundary)
        )

    def barrier(self) -> None:
        """Wait until all towers have called this."""
        self._seat_for("barrier").meet(f"barrier(){self._where}", kernels.barrier, None, None)

    def split(self, color: int) -> TowerGroup:
        """Return a `TowerGroup` of the towers that give the same integer, in order of id.

        The group lasts until `for_each_tower` returns. In one such call, a tower may be in up to
        4,096 different groups.

        Examples
        --------
        >>> def sum_of_pair():
        ...     ctx = tc.current_tower_context()
        ...     return int(ctx.split(ctx.tower_id // 2).all_reduce(ctx.tower_id))
        >>> with tc.MirroredStrategy(4) as strategy:
        ...     strategy.for_each_tower(sum_of_pair).values
        (1, 1, 5, 5)
        """
        color, seat = _checks.integer(color, "color"), self._seat_for("split")
        seat, serial = seat.meet(f"split(...){self._where}", split, seat.tower.run, color)
        group = object.__new__(TowerGroup)
        group._seat = seat
        group._where = f" in the group of towers {_listed(group.tower_ids)} from split {serial}"
        return group


class TowerGroup(Collectives):
    """Some of the towers, which meet independently of the others. `ctx.split` makes one.

    Each tower has its own object, which only it may use, and which cannot be copied or pickled. It
    has the collectives of `InTowerContext`, with the same rules, except for `merge_call`. Roots,
    offsets and destinations count positions within the group. Towers that wait for each other in
    different groups raise `TowerMismatchError`.

    Under MPI, a group whose ranks are all on one host meets in shared memory. A rank has room for
    eight such groups in one `for_each_tower`, of up to 64 ranks each. Any other group sends
    messages between all of its ranks.
    """

    _seat: Seat

    def __init__(self) -> None:
        raise ContextError("a TowerGroup is made by a tower, with ctx.split(color)")

    @property
    def index(self) -> int:
        """This tower's position in the group."""
        return int(self._seat.meeting.group.first + self._seat.index)

    @property
    def size(self) -> int:
        """The number of towers in the group, in all processes."""
        return len(self.tower_ids)

    @property
    def tower_ids(self) -> tuple[int, ...]:
        """The ids of the group's towers, in ascending order."""
        members: tuple[int, ...] = self._seat.meeting.group.members
        return members

    def _seat_for(self, name: str) -> Seat:
        if not self._seat.is_mine():
            raise ContextError(
                f"a group's {name} must be called by tower {self.tower_ids[self.index]} itself, "
                "during the for_each_tower that made the group"
            )
        return self._seat

    def __reduce__(self) -> NoReturn:
        raise TypeError("a TowerGroup cannot be pickled or copied, since it ends with its towers")

    def __repr__(self) -> str:
        return f"TowerGroup(index={self.index}, tower_ids={self.tower_ids})"


def _listed(ids: tuple[int, ...]) -> str:
    return ", ".join(map(str, ids if len(ids) <= 8 else (*ids[:3], "...", ids[-1])))
