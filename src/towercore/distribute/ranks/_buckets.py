"""The flat arrays that one rank sends in a reduction, and that the totals come back in."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.dtypes import native
from towercore._kernels.arrays.layout import Layout, digest_of
from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.arrays.memory import empty
from towercore._kernels.ops.pack import new_packed, slots_of, views_of
from towercore._kernels.ops.pack_plan import packer_plan
from towercore.distribute.ranks._exchange import Pair
from towercore.packing import AggregateSmallTensorsPacker, Packer

# Past 64 KiB, a leaf's own messages cost less than copying it into a bucket and out again.
_DEFAULT_PACKER = AggregateSmallTensorsPacker(max_bytes=1 << 16, max_groups=1 << 16)


class Buckets:
    """Room for the leaves of `layout`. Fill `slots`, `close` it, exchange `pairs`, and `open` it.

    A large leaf of `lender` is sent from where it is, and if `in_place` its total returns there.
    """

    def __init__(
        self, layout: Layout, packer: Packer | None, lender: Leaves | None, in_place: bool
    ) -> None:
        self._layout, self._packer = layout, _DEFAULT_PACKER if packer is None else packer
        # A user's packer gets every leaf as an array of its own, and packs those.
        self._is_built_in = type(self._packer) is AggregateSmallTensorsPacker
        chosen: Any = self._packer
        limits = (chosen.max_bytes, chosen.max_groups) if self._is_built_in else (-1, 1)
        self._plan = packer_plan(layout, *limits)
        self._sources = new_packed(self._plan, lender)
        self._may_overwrite = lender is None or in_place
        self.slots = slots_of(self._plan, self._sources)

    def close(self) -> int:
        """Returns a digest of what will be sent."""
        sources = self._targets = self._sources
        if not self._is_built_in:  # It may keep its buckets, or pay no heed to `out`.
            packed, self._info = self._packer.pack([sources])
            sources = [None if bucket is None else _sendable(bucket) for bucket in packed[0]]
            self._targets = [x if x is None else empty(x.shape, x.dtype) for x in sources]
        elif not self._may_overwrite:
            self._targets = new_packed(self._plan, None, sources)
        both = zip(sources, self._targets, strict=True)
        self.pairs: list[Pair] = [pair for pair in both if pair[0] is not None]
        if self._packer is _DEFAULT_PACKER:
            return self._layout.digest
        sent = [(source.size, source.dtype.str) for source, _ in self.pairs]
        return digest_of(repr((self._layout.digest, sent)))

    def open(self) -> None:
        """Make `slots` those of the totals."""
        if not self._is_built_in:
            self._targets = list(self._packer.unpack([self._targets], self._info)[0])
        if self._targets is not self._sources:
            self.slots = slots_of(self._plan, self._targets)

    def views(self) -> list[Any]:
        """The totals as arrays, once it is open."""
        return views_of(self._plan, self._targets)


def _sendable(bucket: Any) -> Any:
    array = np.asarray(bucket)
    return np.require(array, native(array.dtype), ["C", "A"])
