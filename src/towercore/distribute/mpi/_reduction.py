"""Reduces trees over all towers of all ranks: within each rank, and then across them."""

import math
from collections.abc import Iterator
from itertools import compress
from operator import is_
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.memory import empty
from towercore._kernels.arrays.sparse import IndexedSlices
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.ops.copy import copy, copy_into
from towercore._kernels.ops.reduce import Reduction, finish
from towercore._kernels.ops.survey import Survey, survey
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.mpi._channel import Channel, digest_of
from towercore.distribute.mpi._exchange import Pair, exchange
from towercore.distribute.mpi._keys import plain_key
from towercore.distribute.mpi._routine import Routine, adds_exactly, recall, remember
from towercore.distribute.mpi._signature import (
    Signature,
    all_arrays,
    check_target,
    dtype_of,
    read_leaves,
    reconcile,
    shape_of,
    signature_of,
)
from towercore.errors import InvalidArgumentError
from towercore.packing import AggregateSmallTensorsPacker, Packer

# Past 64 KiB, a leaf's own messages cost less than copying it into a bucket and out again.
_DEFAULT_PACKER = AggregateSmallTensorsPacker(max_bytes=1 << 16, max_groups=1 << 16)

_MAX_EXPONENT = 40  # past which the kernel rescales the weights of a mean


def _is_here(placements: list[Placement | None]) -> bool:
    """Whether one result is wanted, on no particular node."""
    return len(placements) == 1 and (placements[0] is None or placements[0].node < 0)


class RankReduction:
    """One reduction. `counts` has the number of towers of each rank."""

    def __init__(
        self, channel: Channel, counts: list[int], packer: Packer | None, op: str, label: str
    ) -> None:
        self._channel, self._counts, self._op, self._label = channel, counts, op, label
        self._packer = _DEFAULT_PACKER if packer is None else packer
        self._first = sum(counts[: channel.rank])
        self._zeros: dict[int, float] = {}  # what this rank sends for each of its gaps

    def run(
        self,
        trees: list[Any],
        weights: Any,
        placements: list[Placement | None],
        outs: list[Any] | None,
    ) -> list[Any]:
        """A tree for each of `placements`: `outs`, or else new ones there."""
        channel = self._channel
        call = f"all_reduce({plain_key(self._op)!r}{'' if weights is None else ', weight=...'})"
        records = None
        with channel.preparing(call):
            plain = self._survey(trees, placements, outs)
            routine = plain and recall(plain, self._op)
            filled = plain and routine and routine.fill(plain, weights, outs is not None)
        if plain and routine and filled:
            pairs, weight = filled
            records = channel.agree(call, routine.digest, weight)
            amounts = [record.amount for record in records if record.digest == routine.digest]
            if len(amounts) == channel.size and sum(amounts) > 0:  # NaN for fractional weights
                self._exchange(pairs, sum(amounts), [amount != 0 for amount in amounts])
                result = routine.deliver(pairs, plain, outs is not None)
                return outs or [result]
        with channel.preparing(call):
            self._read(trees, weights, outs)
            digest = self._fill_buckets(self._weights)
            if plain and not routine and not self._is_widened():
                remember(Routine(plain, self._op, self._own.digest, self._packer))
            gaps = self._gaps()
            if gaps and any(self._weights or ()):
                digest ^= digest_of(repr(gaps))
            if self._awaited:  # only comparing the trees tells if `out` is right to have these
                digest ^= digest_of(f"out {self._awaited}")
        records = records or channel.agree(call, digest, self._plain_weight())
        amounts = [record.amount for record in records]
        divisor, takes_part = sum(amounts), [amount != 0 for amount in amounts]

        weights, refill = self._weights, False
        if any(record.digest != digest for record in records):
            self._signature, refill = reconcile(channel, call, self._own, self._op), True
        if math.isnan(divisor):
            weights, divisor, takes_part = self._weigh(call)
            refill |= weights is not self._weights
        if self._op == "mean" and (divisor == 0 or not math.isfinite(divisor)):
            raise InvalidArgumentError(
                f"the weights of a mean must not be all 0 or sum to {divisor:g}"
            )
        negated = self._op == "mean" and divisor < 0
        if weights is not None and (self._signature is not self._own or negated):
            # Adding -0.0 changes no bit, but a reduction of nothing at all must come out as 0.0.
            empty_sums = set(gaps).intersection(*channel.gather(call, gaps))
            self._zeros = {i: 0.0 if i in empty_sums and not negated else -0.0 for i in gaps}
            refill = True
        if refill:
            with channel.preparing(call):
                if self._signature is not self._own:  # other ranks have leaves that this one lacks
                    for out in outs or ():
                        targets = self._structure.flatten(out, "out", lenient=True)
                        self._check_out(targets, False, self._signature)
                digest = self._fill_buckets(weights)
            if any(record.digest != digest for record in channel.agree(call, digest)):
                raise ValuesMismatch("the ranks' packers made different buckets")

        sparse = self._reduce_sparse(call)
        if sparse:
            with channel.preparing(call):
                for out in outs or ():
                    self._check_sparse_out(out, sparse)
            channel.agree(call)
        self._exchange(self._pairs, divisor, takes_part)
        return self._deliver(sparse, placements, outs)

    def _exchange(self, pairs: list[Pair], divisor: float, takes_part: list[bool]) -> None:
        with self._channel.transfer():
            op = self._op
            exchange(self._channel, pairs, op, divisor if op == "mean" else 1, takes_part)

    def _is_widened(self) -> bool:
        return self._op == "mean" and self._own.has_integers

    def _survey(
        self, trees: list[Any], placements: list[Placement | None], outs: list[Any] | None
    ) -> Survey | None:
        """The tree, if this is a call that a `Routine` could serve."""
        if self._packer is not _DEFAULT_PACKER or max(self._counts) > 1 or len(placements) > 1:
            return None
        if outs is None:
            return survey(trees[0]) if _is_here(placements) else None
        return survey(trees[0]) if outs[0] is trees[0] else None

    def _local(self, weights: Any, partial: bool) -> Reduction:
        return Reduction(
            self._op,
            weights,
            self._counts[self._channel.rank],
            label=self._label,
            first=self._first,
            mismatch=ValuesMismatch,
            partial=partial,
        )

    def _read(self, trees: list[Any], weights: Any, outs: list[Any] | None) -> None:
        if isinstance(weights, Iterator):
            weights = list(weights)
        self._local(weights, True)  # checks the op and the weights
        self._weights = None if weights is None else [_checks.weight(w, "weight") for w in weights]
        leaves, self._structure = flatten(trees[0])
        names = [f"{self._label} {self._first + local}" for local in range(len(trees))]
        self._columns = [leaves] + [
            self._structure.flatten(tree, name, ValuesMismatch)
            for tree, name in zip(trees[1:], names[1:], strict=True)
        ]
        dense = all_arrays(leaves)
        for local, column in enumerate(self._columns):
            if not (dense and (column is leaves or all_arrays(column))):
                self._columns[local] = read_leaves(column, self._structure, names[local])
        self._signature = self._own = signature_of(self._structure, self._columns, dense)
        self._writes_input = False
        self._awaited: list[int] = []  # leaves that are None here, but not in `out`
        for local, out in enumerate(outs or ()):
            in_place = out is trees[local] and not self._is_widened()
            targets = (
                leaves
                if in_place and not local
                else self._structure.flatten(out, "out", lenient=True)
            )
            self._check_out(targets, in_place, self._own)
            self._writes_input = len(trees) == 1 and (in_place or all(map(is_, targets, leaves)))

    def _check_out(self, targets: list[Any], in_place: bool, own: Signature) -> None:
        """Refuse now, on all ranks, what this rank could not write after the exchange."""
        structure, given = self._structure, targets
        if not all_arrays(targets):
            targets = [None if isinstance(leaf, IndexedSlices) else leaf for leaf in targets]
        # Reducing one input into itself changes nothing, but checks that it can be written.
        tree = structure.rebuild(list(targets))
        Reduction("prod", None, 1, label=self._label, first=self._first).run([tree], [None], [tree])
        if in_place:
            return
        widened = self._op == "mean" and own.has_integers
        if all_arrays(targets) and not widened:
            shapes, dtypes = list(map(shape_of, targets)), list(map(dtype_of, targets))
            if shapes == own.shapes and dtypes == own.dtypes:
                return
        for index, target in enumerate(read_leaves(targets, structure, "out")):
            shape, dtype = own.shapes[index], own.dtypes[index]
            if shape is None and given[index] is not None:
                if own is not self._own:
                    raise InvalidArgumentError(
                        f"{structure.name('out', index)}: expected None, as on all ranks, "
                        f"got a {type(given[index]).__name__}"
                    )
                self._awaited.append(index)
            if shape is None or index in own.sparse:
                continue  # the other ranks' leaves decide what the result is
            dtype = np.dtype(np.float64) if widened and dtype.kind in "biu" else dtype
            if target is None or (target.shape, target.dtype.name) != (shape, dtype.name):
                got = "no array" if target is None else f"{target.shape} and {target.dtype}"
                raise InvalidArgumentError(
                    f"{structure.name('out', index)}: expected shape {shape} and dtype {dtype}, "
                    f"got {got}"
                )

    def _gaps(self) -> list[int]:
        """With weights, the leaves that are None on each of this rank's towers that counts."""
        if self._weights is None:
            return []
        counted = list(compress(self._columns, self._weights))
        if any(map(all_arrays, counted)):
            return []
        indices = range(self._structure.num_leaves)
        return [index for index in indices if all(column[index] is None for column in counted)]

    def _plain_weight(self) -> float:
        """This rank's total weight, or NaN if the ranks have to see each tower's."""
        if self._weights is None:
            return len(self._columns)
        return sum(self._weights) if all(map(adds_exactly, self._weights)) else math.nan

    def _weigh(self, call: str) -> tuple[Any, float, list[bool]]:
        """This rank's weights, the divisor, and the ranks that count, as one process has them."""
        by_rank = self._channel.gather(call, self._weights)
        weights, divisor = self._weights, 0.0
        for weight in (weight for own in by_rank for weight in own):
            divisor += weight  # `sum` would compensate for rounding, and the kernel does not
        exponent = math.frexp(divisor)[1] - 1
        if self._op == "mean" and abs(exponent) > _MAX_EXPONENT:
            weights = [math.ldexp(weight, -exponent) for weight in by_rank[self._channel.rank]]
            divisor = math.ldexp(divisor, -exponent)
        return weights, divisor, [any(own) for own in by_rank]

    def _dense_columns(self) -> list[list[Any]]:
        """Without sparse leaves, and with zeros for those that only other ranks have."""
        signature = self._signature
        if signature is self._own and not signature.sparse:
            return self._columns
        columns = [list(column) for column in self._columns]
        for index, shape in enumerate(signature.shapes):
            if shape is not None and self._own.shapes[index] is None:
                dtype = signature.dtypes[index]
                zero = np.zeros((), dtype)  # adding -0.0 changes no bit of any number
                for column in columns:
                    column[index] = np.broadcast_to(zero if dtype.kind == "b" else -zero, shape)
        for column in columns:
            for index in signature.sparse:
                column[index] = None
        return columns

    def _fill_buckets(self, weights: Any) -> int:
        """Returns a digest of what will be sent."""
        signature, columns = self._signature, self._dense_columns()
        self._is_staged = (
            weights is not None
            or max(self._counts) > 1
            or (self._op == "mean" and signature.has_integers)
        )
        values = columns[0]
        if self._is_staged:
            trees = [self._structure.rebuild(list(column)) for column in columns]
            values = flatten(self._local(weights, True).run(trees, [None])[0])[0]
            for index, zero in self._zeros.items():
                if (value := values[index]) is not None:
                    value[...] = complex(zero, zero) if value.dtype.kind == "c" else zero
        else:
            self._check_dtypes()
            if not self._own.is_native:
                values = [
                    value if value is None else value.astype(dtype, copy=False)
                    for value, dtype in zip(values, signature.dtypes, strict=True)
                ]
        # Another packer may keep its buckets, or pay no heed to `out`.
        built_in = type(self._packer) is AggregateSmallTensorsPacker
        self._is_direct = self._writes_input and built_in and values is self._columns[0]
        reusable = self._is_direct or (self._is_staged and built_in)
        packed, self._info = self._packer.pack([values])
        self._buckets: list[Any] = []
        self._pairs: list[Pair] = []
        for bucket in packed[0]:
            target = None
            if bucket is not None:
                source = target = np.asarray(bucket)
                if not source.flags.c_contiguous:
                    source = target = copy(source)
                elif not reusable:
                    target = empty(source.shape, source.dtype)
                self._pairs.append((source, target))
            self._buckets.append(target)
        if self._packer is _DEFAULT_PACKER:
            return signature.digest
        sent = [(source.size, source.dtype.str) for source, _ in self._pairs]
        return digest_of(repr((signature.digest, sent)))

    def _check_dtypes(self) -> None:
        """What the local stage would refuse, for leaves that are sent as they are."""
        own = self._own
        if self._op not in own.checked_ops:
            probes = [None if dtype is None else np.empty(0, dtype) for dtype in own.dtypes]
            self._local(None, True).run([self._structure.rebuild(probes)], [None])
            own.checked_ops.add(self._op)

    def _reduce_sparse(self, call: str) -> dict[int, Any]:
        """Every rank gets all towers' rows, and reduces them as one process would."""
        indices = self._signature.sparse
        if not indices:
            return {}
        own = [{index: column[index] for index in indices} for column in self._columns]
        by_rank = self._channel.gather(call, (own, self._weights))
        trees = [
            self._structure.rebuild(list(map(leaves.get, range(self._structure.num_leaves))))
            for towers, _ in by_rank
            for leaves in towers
        ]
        weights = self._weights and [weight for _, each in by_rank for weight in each]
        reduction = Reduction(
            self._op, weights, len(trees), label=self._label, mismatch=ValuesMismatch
        )
        total = flatten(reduction.run(trees, [None])[0])[0]
        return {index: total[index] for index in indices}

    def _check_sparse_out(self, out: Any, results: dict[int, Any]) -> None:
        """A result is dense if any tower's leaf is, which no rank knows beforehand."""
        targets = self._structure.flatten(out, "out", lenient=True)
        for index, result in results.items():
            check_target(result, targets[index], self._structure.name("out", index))

    def _deliver(
        self, sparse: dict[int, Any], placements: list[Placement | None], outs: list[Any] | None
    ) -> list[Any]:
        if self._is_direct and outs is not None:
            if self._info is not None:
                self._packer.unpack([self._buckets], self._info, [self._columns[0]])
                return outs
            # The leaves may be aggregates of the caller's, which `unpack` would refuse.
            for leaf, bucket in zip(self._columns[0], self._buckets, strict=True):
                if bucket is not leaf:
                    copy_into(leaf, bucket)
            return outs
        leaves = list(self._packer.unpack([self._buckets], self._info)[0])
        for index in self._signature.halves if self._is_staged else ():
            if (wide := leaves[index]) is not None:
                leaves[index] = empty(wide.shape, self._signature.dtypes[index])
                finish("sum", [wide], 1, leaves[index])
        for index, leaf in sparse.items():
            leaves[index] = leaf
        total = self._structure.rebuild(leaves)
        if outs is None and _is_here(placements):
            return [total]
        return Reduction("prod", None, 1).run([total], placements, outs)  # of one input: a copy
