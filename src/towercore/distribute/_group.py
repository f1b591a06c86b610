"""The towers of a strategy, and the ways in which they combine values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.ops.reduce import Reduction
from towercore._kernels.ops.survey import Survey, survey
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute._mismatch import ValuesMismatch
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer

Surveys = tuple[Survey | None, Survey | None]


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
        if self.packer is None:
            return self._reduction(op, weights).run(trees, placements, outs)
        try:
            total = self._reduce_packed(self.packer, trees, op, weights)
        except InvalidArgumentError:
            # A packer knows values by number. If they are at fault, this names tower and path.
            self._reduction(op, weights).run(trees, [None])
            raise
        if outs is None and placements == [None]:
            return [total]
        return Reduction("prod", None, 1).run([total], placements, outs)  # of one input: a copy

    def survey(self, tree: Any, out: Any) -> Surveys | None:
        """What a tower can do for `reduce_surveyed` before it meets the others, if that helps."""
        if self.packer is not None or self.spans_processes:
            return None
        found = survey(tree)
        return found, found if out is tree or found is None else survey(out)

    def reduce_surveyed(self, surveys: Sequence[Surveys], op: str, weights: Any) -> bool:
        """The short way into the towers' outs. False, with nothing done, if `reduce` is needed."""
        inputs, outputs = map(list, zip(*surveys, strict=True))
        return self._reduction(op, weights).run_surveyed(inputs, outputs)

    def _reduction(self, op: str, weights: Any) -> Reduction:
        first, count = self.tower_ids[0], len(self.devices)
        return Reduction(op, weights, count, label="tower", first=first, mismatch=ValuesMismatch)

    def _reduce_packed(self, packer: Packer, trees: list[Any], op: str, weights: Any) -> Any:
        leaves, structure = flatten(trees[0])
        grouped = [leaves, *(structure.flatten(tree, "tree") for tree in trees[1:])]
        if op == "mean":  # unpack expects the dtypes that pack was given
            grouped = [[_as_mean_dtype(leaf) for leaf in leaves] for leaves in grouped]
        packed, info = packer.pack(grouped)
        total = self._reduction(op, weights).run(list(packed), [None])
        return structure.rebuild(list(packer.unpack(total, info)[0]))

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


def _as_mean_dtype(leaf: Any) -> Any:
    if leaf is None or isinstance(leaf, IndexedSlices):
        return leaf
    array = as_array(leaf, "tree")
    return array.astype(np.float64) if array.dtype.kind in "biu" else array
