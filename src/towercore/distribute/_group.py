"""The towers of a strategy or of a `split`, and what is done for them outside the collectives."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.leaves import read
from towercore._kernels.collectives.all_reduce import reduce_trees
from towercore._kernels.collectives.link import Link
from towercore._kernels.ops.copy import copy_leaves, copy_tree
from towercore._kernels.ops.reduce import Reduction, compare_meanings
from towercore._kernels.ops.reduce_plan import OPS
from towercore._kernels.runtime.sync import set_attributes
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute._deadlock import Position
from towercore.distribute._irregular import IrregularCollectives
from towercore.distribute._mismatch import ValuesMismatch
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer

OUTSIDE = " outside towers"  # ends the name of a call that no tower makes
_NOTHING = nullcontext()


class Courier(Protocol):
    """Carries messages for the groups of one run that span processes."""

    positions: dict[int, Position]

    def branch(self, tags: dict[int, int]) -> Any: ...
    def tell(self, positions: dict[int, Position]) -> None: ...
    def serve(self, is_over: bool) -> float: ...


class Group(IrregularCollectives):
    """Towers in one process. A subclass spans several, by overriding `turn` and what follows it.

    `members` has the ids of all the towers, and `tower_ids` those of the ones here. Lists have an
    item for each tower here, unless a method says otherwise.
    """

    spans_processes = False

    def __init__(
        self,
        devices: tuple[Device, ...],
        packer: Packer | None,
        members: tuple[int, ...] | None = None,
        noun: str = "tower",
        link: Link | None = None,
        counts: list[int] | None = None,
    ) -> None:
        placements: list[Placement | None] = [device._placement for device in devices] or [None]
        counts = counts or [len(placements)]
        super().__init__(link, counts, placements, packer, noun, ValuesMismatch)
        self.devices, self.members = devices, members or tuple(range(self.size))
        self.tower_ids = self.members[self.first : self.first + len(placements)]

    def reduce(self, trees: list[Any], op: str, weights: Any) -> Any:
        """One copy of the reduction over all towers, for the strategy's caller."""
        with self.turn():
            with self.preparing("reduce"):
                op = _checks.one_of(op, OPS, "op")
            call = f"reduce({op!r}{'' if weights is None else ', weights=...'}){OUTSIDE}"
            return reduce_trees(self, call, trees, op, weights, [None])[0]

    def mean_gradients(self, call: str, payloads: list[Any]) -> dict[str, Any]:
        """A path that a tower lacks counts as zeros there."""
        grads, weights = map(list, zip(*payloads, strict=True))
        if self.size == 1:
            check_lone_weight(weights[0])
            return dict(grads[0])
        paths = self.all_paths(call, list(dict.fromkeys(path for tree in grads for path in tree)))
        trees = [{path: tree.get(path) for path in paths} for tree in grads]
        given = None if weights[0] is None else weights
        mean: dict[str, Any] = reduce_trees(self, call, trees, "mean", given, [None])[0]
        return mean

    def reduce_packed(
        self,
        trees: list[Any],
        op: str,
        weights: Any,
        placements: list[Placement | None],
        outs: list[Any] | None,
    ) -> list[Any]:
        """A reduction in one process, through the user's packer."""
        reduction = self.reduction(op, weights)
        reduction.read_inputs(trees)  # This names towers and paths, which a packer cannot.
        outputs = None if outs is None else reduction.read_outs(outs)
        if outputs is not None:
            reduction.check_outputs(outputs)
        units = compare_meanings(op, reduction.meanings(outputs))
        packed, info = self.packer.pack(_in_result_dtypes(reduction))
        totals = self.reduction(op, reduction.weights).run(list(packed), [None])
        result = reduction.plan.result
        total = result.structure.rebuild(list(self.packer.unpack(totals, info)[0]))
        if outs is None or outputs is None:
            total = read(total, "the packer's result{at}").result(units) if units else total
            return [total] if placements == [None] else copy_tree(total, placements)
        leaves = read(total, "the packer's result{at}")
        leaves.check_fit(result, "the packer's result{at}")
        for output in outputs:
            copy_leaves(output, leaves)
        return outs

    def subgroup(self, tags: dict[int, int], courier: Courier | None) -> Group:
        """Of the towers whose ids are the keys. Each has offered a tag for the group's messages."""
        devices = tuple(self.devices[tower - self.first] for tower in tags)
        return Group(devices, self.packer, tuple(tags), "member")

    def turn(self) -> AbstractContextManager[None]:
        """The strategy's caller holds this while it, or its towers, reach other processes."""
        return _NOTHING

    def new_courier(self) -> Courier | None:
        return None

    def has_failed_elsewhere(self) -> bool:
        """Whether another process waits to report a failure. Asking also lets messages move."""
        return False

    def all_objects(self, call: str, values: list[Any]) -> list[Any]:
        """Like `all_values`, for values that are no trees and keep their own types."""
        return values

    def all_paths(self, call: str, paths: list[str]) -> list[str]:
        """The paths for which any process has a gradient."""
        return paths

    def agree(self, call: str) -> None:
        """Check that all processes make this call."""

    def compare(self, call: str, tree: Any) -> dict[Any, bool]:
        """Agree, and learn whether the processes differ in each part of a tree, by its path."""
        return {}

    def check_mirrored(
        self, call: str, optimizer: Any, parameters: dict[str, Any], amount: float
    ) -> set[float]:
        """Check that all processes have the state that an update reads. Returns their amounts."""
        return {amount}

    def share_failure(self, error: BaseException) -> None:
        """Tell the other processes, which wait for this one's next call, that it has failed."""

    def preparing_commit(self) -> AbstractContextManager[None]:
        """Work towards a `commit`. If it fails in one process, that commit fails in the others."""
        return _NOTHING

    def commit(self, assignments: list[tuple[object, str, object]], digest: int) -> None:
        """Make the assignments in every process if all have this digest, or else in none."""
        set_attributes(assignments)

    def once(self, function: Callable[[], object]) -> None:
        """Call `function` in one process. If it fails, all do."""
        function()


def check_lone_weight(weight: Any) -> None:
    if weight is not None and _checks.number(weight, "weight") == 0:
        raise InvalidArgumentError("the weights of a mean must not be all 0, got [0]")


def _in_result_dtypes(reduction: Reduction) -> list[list[Any]]:
    """Each input's values. A packer expects one dtype on all devices, and the same at unpack."""
    result = reduction.plan.result
    grouped = [
        leaves.arrays() if leaves.meanings() else list(leaves.values) for leaves in reduction.inputs
    ]
    for tower, leaves in enumerate(reduction.inputs):
        if leaves.layout is result:
            continue
        counts = reduction.weights is None or reduction.weights[tower] != 0
        forms = zip(leaves.layout.forms(), result.forms(), strict=True)
        for index, (own, wanted) in enumerate(forms):
            if own and wanted and not own.is_sparse and own.dtype != wanted.dtype:
                array = leaves.array(index) if counts else np.zeros(own.shape)
                grouped[tower][index] = array.astype(wanted.dtype)
    return grouped
