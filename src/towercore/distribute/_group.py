"""The towers of a strategy, and the ways in which they combine values."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.leaves import read
from towercore._kernels.ops.copy import copy_leaves, copy_tree
from towercore._kernels.ops.reduce import Reduction, compare_meanings
from towercore._kernels.runtime.sync import set_attributes
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute import _shards
from towercore.distribute._mismatch import ValuesMismatch
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer


class Group:
    """Towers in one process. A subclass spans several, by overriding `reduce` and what follows it.

    The tower that leads a collective calls its method, with what each tower brought, and gets each
    one's result. Lists have an item for each tower of this process, unless a method says otherwise.
    """

    spans_processes = False
    """If so, the methods are collective, and run only on the thread that called the strategy."""

    def __init__(
        self,
        devices: tuple[Device, ...],
        packer: Packer | None,
        first: int = 0,
        size: int | None = None,
    ) -> None:
        self.devices, self.packer = devices, packer
        self.tower_ids = tuple(range(first, first + len(devices)))
        self.size = len(devices) if size is None else size
        self.placements: list[Placement | None] = [device._placement for device in devices]

    def all_reduce(self, op: str, payloads: list[Any]) -> list[Any]:
        trees, weights, outs = map(list, zip(*payloads, strict=True))
        return self.reduce(trees, op, _given(weights), self.placements, _given(outs))

    def reduce_scatter(self, op: str, axis: Any, payloads: list[Any]) -> list[Any]:
        trees, weights = map(list, zip(*payloads, strict=True))
        total = self.reduce(trees, op, _given(weights), [None])[0]
        return _shards.split(total, axis, self.size, self.tower_ids[0], self.placements, False)

    def all_gather(self, axis: Any, trees: list[Any]) -> list[Any]:
        whole = _shards.join(self.all_values(trees), axis)
        return _shards.split(whole, None, 1, 0, self.placements)

    def broadcast(self, root: int, trees: list[Any]) -> list[Any]:
        return copy_tree(self.all_values(trees)[root], self.placements)

    def barrier(self, payloads: list[Any]) -> list[Any]:
        return payloads

    def mean_gradients(self, payloads: list[Any]) -> dict[str, Any]:
        """A path that a tower lacks counts as zeros there."""
        grads, weights = map(list, zip(*payloads, strict=True))
        if self.size == 1:
            check_lone_weight(weights[0])
            return dict(grads[0])
        paths = self.all_paths(list(dict.fromkeys(path for tree in grads for path in tree)))
        trees = [{path: tree.get(path) for path in paths} for tree in grads]
        mean: dict[str, Any] = self.reduce(trees, "mean", _given(weights), [None])[0]
        return mean

    def reduce(
        self,
        trees: list[Any],
        op: str,
        weights: Any,
        placements: list[Placement | None],
        outs: list[Any] | None = None,
    ) -> list[Any]:
        """The reduction over all towers, once for each of `placements`."""
        reduction = self._reduction(op, weights)
        if self.packer is None:
            return reduction.run(trees, placements, outs)
        reduction.read_inputs(trees)  # This names towers and paths, which a packer cannot.
        outputs = None if outs is None else reduction.read_outs(outs)
        if outputs is not None:
            reduction.check_outputs(outputs)
        compare_meanings(op, reduction.meanings(outputs))
        packed, info = self.packer.pack(_in_result_dtypes(reduction))
        totals = self._reduction(op, reduction.weights).run(list(packed), [None])
        result = reduction.plan.result
        total = result.structure.rebuild(list(self.packer.unpack(totals, info)[0]))
        if outs is None or outputs is None:
            return [total] if placements == [None] else copy_tree(total, placements)
        leaves = read(total, "the packer's result{at}")
        leaves.check_fit(result, "the packer's result{at}")
        for output in outputs:
            copy_leaves(output, leaves)
        return outs

    def _reduction(self, op: str, weights: Any) -> Reduction:
        first, count = self.tower_ids[0], len(self.devices)
        return Reduction(op, weights, count, noun="tower", first=first, mismatch=ValuesMismatch)

    def all_values(self, values: list[Any]) -> list[Any]:
        """The values of all towers, in every process, in order of tower."""
        return values

    def all_paths(self, paths: list[str]) -> list[str]:
        """The paths for which any process has a gradient."""
        return paths

    def agree(self, call: str, describe: Callable[[], list[str]]) -> None:
        """Check that all processes make this call. `describe` gives a line for each tower."""

    def share_failure(self, error: BaseException) -> None:
        """Tell the other processes, which wait for this one's next call, that it has failed."""

    def preparing_commit(self) -> AbstractContextManager[None]:
        """Work towards a `commit`. If it fails in one process, that commit fails in the others."""
        return nullcontext()

    def commit(self, assignments: list[tuple[object, str, object]]) -> None:
        """Make all of the assignments in every process, or none in any."""
        set_attributes(assignments)

    def once(self, function: Callable[[], object]) -> None:
        """Call `function` in one process. If it fails, all do."""
        function()


def _given(values: list[Any]) -> list[Any] | None:
    """For an argument that all towers give, or none."""
    return None if values[0] is None else values


def check_lone_weight(weight: Any) -> None:
    if weight is not None and _checks.weight(weight, "weight") == 0:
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
