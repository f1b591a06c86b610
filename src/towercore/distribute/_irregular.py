"""The collectives of trees that the compiled schedules hand over.

Such a tree has sparse leaves, columns, labels or units, or it does not fit the other towers' and
the cause has to be put into words. Each method gets the trees and the outs of the towers here.
"""

from typing import Any, NoReturn

from towercore._kernels.arrays.leaves import read
from towercore._kernels.arrays.meaning import Labelled, Meaning, compare, meaning_of
from towercore._kernels.arrays.results import allocate
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.collectives.all_reduce import reduce_trees
from towercore._kernels.collectives.delivery import deliver
from towercore._kernels.collectives.roster import Roster
from towercore._kernels.ops.copy import copy_tree
from towercore._kernels.ops.reduce import Reduction
from towercore.distribute import _shards
from towercore.distribute._mismatch import ValuesMismatch


class IrregularCollectives(Roster):
    """They stand on two exchanges of Python values, which in one process move nothing."""

    def all_values(self, call: str, values: list[Any]) -> list[Any]:
        """The values of all towers, in every process, in order of tower."""
        return values

    def swap_values(self, call: str, rows: list[dict[int, Any]]) -> list[list[Any]]:
        """What was sent to each tower here, in order of sender. A row maps receivers to values."""
        here = range(self.first, self.first + len(self.placements))
        return [[row[to] for row in rows if to in row] for to in here]

    def broadcast_irregular(
        self, call: str, trees: list[Any], outs: list[Any], root: int
    ) -> list[Any]:
        tree = self.all_values(call, trees)[root]

        def copies() -> list[Any]:
            _compare_labels([tree] * len(outs), outs)
            return copy_tree(tree, self.placements)

        return deliver(self, call, copies, outs, True)

    def shift_irregular(
        self, call: str, trees: list[Any], outs: list[Any], senders: list[int]
    ) -> list[Any]:
        rows = [
            {senders.index(sender): tree} if sender in senders else {}
            for sender, tree in enumerate(trees, self.first)
        ]
        received = self.swap_values(call, rows)

        def copies() -> list[Any]:
            _compare_labels([got[0] if got else None for got in received], outs)
            both = zip(received, self.placements, strict=True)
            return [copy_tree(got[0], [placement])[0] if got else None for got, placement in both]

        return deliver(self, call, copies, outs, False)

    def all_gather_irregular(
        self, call: str, trees: list[Any], outs: list[Any], axis: Any
    ) -> list[Any]:
        everyones = self.all_values(call, trees)

        def copies() -> list[Any]:
            whole = self._join(everyones, axis, trees[0])
            _compare_labels(trees, outs, axis)
            return _shards.split(whole, None, 1, 0, self.placements)

        return deliver(self, call, copies, outs, True)

    def all_to_all_irregular(
        self, call: str, trees: list[Any], outs: list[Any], split_axis: Any, concat_axis: Any
    ) -> list[Any]:
        with self.preparing(call):
            rows = [dict(enumerate(_pieces(tree, split_axis, self.size))) for tree in trees]
        received = zip(self.swap_values(call, rows), trees, self.placements, strict=True)

        def joins() -> list[Any]:
            _compare_labels(trees, outs, split_axis, concat_axis)
            return [
                _shards.split(self._join(pieces, concat_axis, own), None, 1, 0, [placement])[0]
                for pieces, own, placement in received
            ]

        return deliver(self, call, joins, outs, False)

    def reduce_scatter_irregular(
        self, call: str, trees: list[Any], outs: list[Any], op: str, weights: Any, axis: Any
    ) -> list[Any]:
        (total,) = reduce_trees(self, call, trees, op, weights, [None])

        def shards() -> list[Any]:
            _compare_labels(trees, outs, axis)
            return _shards.split(total, axis, self.size, self.first, self.placements, False)

        return deliver(self, call, shards, outs, False)

    def scan_irregular(
        self, call: str, trees: list[Any], outs: list[Any], op: str, inclusive: bool
    ) -> list[Any]:
        everyones = self.all_values(call, trees)

        def reduction_of(count: int) -> Reduction:
            return Reduction(op, None, count, noun=self.noun, mismatch=ValuesMismatch)

        def prefixes() -> list[Any]:
            whole = reduction_of(self.size)
            (total,) = whole.run(everyones, [None])  # refuses a tree that no prefix includes
            _compare_labels(trees, outs)
            return [
                reduction_of(count).run(everyones[:count], [placement])[0]
                if count
                else _identity(whole, total, op, placement)
                for count, placement in enumerate(self.placements, self.first + inclusive)
            ]

        return deliver(self, call, prefixes, outs, False)

    def refuse_halos(self, call: str, requests: list[Any]) -> NoReturn:
        with self.transfer():
            everyones = self.all_values(call, requests)
        from towercore.distribute import _halo_rules

        _halo_rules.refuse([_halo_rules.Request(*each) for each in everyones], self.noun)

    def _join(self, trees: list[Any], axis: Any, own: Any) -> Any:
        """Another rank's containers may have arrived as stand-ins, so it takes those of `own`."""
        whole = _shards.join(trees, axis, self.noun)
        if self.link is None:
            return whole
        structure = flatten(own, False, _shards.is_shard_leaf)[1]
        leaves, theirs = flatten(whole, False, _shards.is_shard_leaf)
        # Keys that have no order of their own may sort differently in each process.
        order = structure.spread(theirs.rebuild(list(range(len(leaves)))), "the result")
        return structure.rebuild([leaves[index] for index in order])


def _compare_labels(trees: list[Any], outs: list[Any], *cut_axes: Any) -> None:
    """Refuse an `out` with other labels than its tree, except on axes that are cut or joined.

    `deliver` compares its units with the result's, and refuses one of another structure.
    """
    for tree, out in zip(trees, outs, strict=True):
        if tree is None or out is None:
            continue
        leaves, structure = flatten(tree, False, _shards.is_batch_leaf)
        targets = flatten(out)[0]
        if len(targets) != len(leaves):
            continue
        axes = [_shards.axes_of(axis, structure) for axis in cut_axes]
        for index, meanings in enumerate(
            zip(map(meaning_of, leaves), map(meaning_of, targets), strict=True)
        ):
            labels = [each and Meaning(each.axes, None, each.stated_unit) for each in meanings]
            names = structure.name("tree", index), structure.name("out", index)
            compare(labels, names.__getitem__, joined_axes=tuple(own[index] for own in axes))


def _pieces(tree: Any, axis: Any, count: int) -> list[Any]:
    """Views that keep the labels and units of the whole, for the receiver to compare."""
    meanings = list(map(meaning_of, flatten(tree, False, _shards.is_batch_leaf)[0]))
    batch = _shards.Batch(tree, axis, same_length=False)
    batch.units.clear()  # They go with the labels.
    pieces = batch.shards(count, 0, [None] * count, copies=False)
    if not any(meanings):
        return pieces
    rows = [flatten(piece, False, _shards.is_shard_leaf)[0] for piece in pieces]
    return [
        batch.structure.rebuild(
            [x if m is None else Labelled(x, m) for x, m in zip(row, meanings, strict=True)]
        )
        for row in rows
    ]


def _identity(reduction: Reduction, total: Any, op: str, placement: Any) -> Any:
    """The reduction of no trees. A sparse leaf is None, which counts as zeros."""
    leaves = allocate(reduction.plan.result, placement)
    for value in leaves.values:
        if value is not None:
            value.fill(op == "prod")
    return leaves.result(None if op == "prod" else read(total, "the total{at}").units())
