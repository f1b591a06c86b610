"""The towers of a strategy, and the ways in which they combine values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from towercore._kernels.arrays.leaves import read
from towercore._kernels.ops.copy import copy_leaves, copy_tree
from towercore._kernels.ops.reduce import Reduction, compare_meanings
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute._mismatch import ValuesMismatch
from towercore.packing import Packer


class Group:
    """Towers in one process. A subclass spans several, by overriding the methods.

    Lists have an item for each tower of this process, unless a method says otherwise.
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

    def once(self, function: Callable[[], object]) -> None:
        """Call `function` in one process. If it fails, all do."""
        function()


def _in_result_dtypes(reduction: Reduction) -> list[list[Any]]:
    """Each input's values. A packer expects one dtype on all devices, and the same at unpack."""
    result = reduction.plan.result
    grouped = [list(leaves.values) for leaves in reduction.inputs]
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
