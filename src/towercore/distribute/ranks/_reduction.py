"""Reduces trees over all towers of all ranks: within each rank, and then across them."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from towercore._kernels.arrays.keys import literal_key
from towercore._kernels.arrays.layout import Form, Layout, layout_of
from towercore._kernels.arrays.leaves import read_list
from towercore._kernels.arrays.results import allocate
from towercore._kernels.ops.copy import check_outputs, put_leaf, transfer
from towercore._kernels.ops.reduce import Reduction, compare_meanings, round_into
from towercore._kernels.ops.reduce_plan import OPS, ReducePlan, reduce_plan
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.ranks._agreement import digest_of_meanings, reconcile
from towercore.distribute.ranks._buckets import Buckets
from towercore.distribute.ranks._exchange import exchange
from towercore.distribute.ranks._transport import Transport
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer

_MAX_EXPONENT = 40  # past which the kernel rescales the weights of a mean
_UNSETTLED = 0  # the digest of a rank that has to see the others' trees


def _adds_exactly(weight: float) -> bool:
    """Whether the ranks' weights can be summed in any order, as those of rows can."""
    return 0 <= weight <= 2.0**24 and weight.is_integer()


def _replaced(layout: Layout, changes: Mapping[int, Form | None]) -> Layout:
    """The layout with other forms at some positions."""
    if not changes:
        return layout
    forms = [changes.get(index, form) for index, form in enumerate(layout.forms())]
    return layout_of(layout.structure, forms)


class RankReduction:
    """One reduction. `counts` has the number of towers of each rank.

    The ranks compare digests of their layouts. Only if those differ do they exchange the layouts
    themselves, and fill their buckets anew.
    """

    def __init__(
        self, transport: Transport, counts: list[int], packer: Packer | None, op: str, noun: str
    ) -> None:
        self._transport, self._counts, self._packer = transport, counts, packer
        self._op, self._noun, self._first = op, noun, sum(counts[: transport.rank])

    def run(
        self,
        trees: list[Any],
        weights: Any,
        placements: Sequence[Placement | None],
        outs: list[Any] | None,
    ) -> list[Any]:
        """A tree for each of `placements`: `outs`, or else new ones there."""
        with self._transport.transfer():
            sparse, result = self._exchange(trees, weights, outs)
        results = self._deliver(result, sparse, placements)
        return results if outs is None else outs

    def _exchange(
        self, trees: list[Any], weights: Any, outs: list[Any] | None
    ) -> tuple[dict[int, Any], Layout]:
        """Leave the totals in the buckets. Returns the sparse ones, and the result's layout."""
        transport, op = self._transport, self._op
        call = f"all_reduce({literal_key(op)!r}{'' if weights is None else ', weight=...'})"
        with transport.preparing(call):
            local = self._local = self._first_stage(trees, weights)
            self._outputs = None if outs is None else local.read_outs(outs)
            meanings, plan, weights = local.meanings(self._outputs), local.plan, local.weights
            compare_meanings(op, meanings)
            is_settled = self._check_outputs(plan) and not self._hides_gaps()
            parts = self._fill(plan, weights, {}), plan.common.digest, digest_of_meanings(meanings)
            digest = sum(parts) % (1 << 63)
        records = transport.agree(call, digest if is_settled else _UNSETTLED, self._amount())
        is_settled = all(record.digest == digest != _UNSETTLED for record in records)
        amounts = [record.amount for record in records]
        divisor, takes_part = sum(amounts), [amount != 0 for amount in amounts]

        zeros: dict[int, float] = {}
        if math.isnan(divisor):
            weights, divisor, takes_part = self._weigh(call)
        if not is_settled:
            gaps = self._gaps()
            layout, shared_gaps, meanings = reconcile(
                transport, call, op, plan.common, gaps, meanings
            )
            plan = reduce_plan(OPS.index(op), [layout], None, local.name, ValuesMismatch)
            # Adding -0.0 changes no bit, but a reduction of nothing at all must come out as 0.0.
            is_negated = op == "mean" and divisor < 0
            zeros = {i: 0.0 if i in shared_gaps and not is_negated else -0.0 for i in gaps}
        if op == "mean" and (divisor == 0 or not math.isfinite(divisor)):
            raise InvalidArgumentError(
                f"the weights of a mean must not be all 0 or sum to {divisor:g}"
            )
        if not is_settled or weights is not local.weights:
            with transport.preparing(call):
                local.check_weights(plan)
                compare_meanings(op, {} if is_settled else meanings)
                digest = self._fill(plan, weights, zeros)
            if any(record.digest != digest for record in transport.agree(call, digest)):
                raise ValuesMismatch("the ranks' packers made different buckets")

        sparse, result = self._reduce_sparse(call, plan)
        if sparse or not is_settled:
            with transport.preparing(call):
                for out in self._outputs or ():
                    out.check_fit(result, "out{at}")
            transport.agree(call)
        exchange(transport, self._buckets.pairs, op, divisor if op == "mean" else 1, takes_part)
        return sparse, result

    def _first_stage(self, trees: list[Any], weights: Any) -> Reduction:
        local = Reduction(
            self._op,
            weights,
            len(trees),
            noun=self._noun,
            first=self._first,
            mismatch=ValuesMismatch,
            is_first_stage=True,
        )
        local.read_inputs(trees)
        return local

    def _check_outputs(self, plan: ReducePlan) -> bool:
        """Refuse now, on all ranks, what this rank could not write after the exchange.

        Returns False if only the other ranks' leaves can tell whether the outputs fit.
        """
        if self._outputs is None:
            return True
        check_outputs(self._outputs, "out{at}")
        try:
            for out in self._outputs:
                out.check_fit(plan.result, "out{at}")
        except InvalidArgumentError:
            return False
        return True

    def _gaps(self) -> set[int]:
        """The leaves that are None on each of this rank's towers that counts."""
        local = self._local
        counted = compress(local.inputs, local.weights) if local.weights else local.inputs
        columns = [layout.forms() for layout in {leaves.layout for leaves in counted}]
        indices = range(local.plan.common.count)
        return {index for index in indices if not any(column[index] for column in columns)}

    def _hides_gaps(self) -> bool:
        """Whether this rank counts, but has some leaf only on towers that do not."""
        weights, common = self._local.weights, self._local.plan.common
        if not weights or all(weights) or not any(weights):
            return False
        return len(self._gaps()) > common.forms().count(None)

    def _amount(self) -> float:
        """This rank's total weight, or NaN if the ranks have to see each tower's."""
        weights = self._local.weights
        if weights is None:
            return len(self._local.inputs)
        return sum(weights) if all(map(_adds_exactly, weights)) else math.nan

    def _weigh(self, call: str) -> tuple[Any, float, list[bool]]:
        """This rank's weights, the divisor, and the ranks that count, as one process has them."""
        weights, divisor = self._local.weights, 0.0
        by_rank = self._transport.gather(call, weights)
        for weight in (weight for own in by_rank for weight in own):
            divisor += weight  # `sum` would compensate for rounding, and the kernel does not
        exponent = math.frexp(divisor)[1] - 1
        if self._op == "mean" and abs(exponent) > _MAX_EXPONENT:
            weights = [math.ldexp(weight, -exponent) for weight in by_rank[self._transport.rank]]
            divisor = math.ldexp(divisor, -exponent)
        return weights, divisor, [any(own) for own in by_rank]

    def _fill(self, plan: ReducePlan, weights: Any, zeros: dict[int, float]) -> int:
        """Put this rank's part of the dense leaves in buckets, and return their digest.

        `zeros` has what to send for each leaf to which it adds nothing.
        """
        local, outputs = self._local, self._outputs
        in_place = outputs is not None and outputs[0].is_at(local.inputs[0])
        left_out = dict.fromkeys([*plan.sparse, *zeros])
        if left_out or weights is not local.weights:
            trees = [
                plan.common.structure.rebuild([left_out.get(*item) for item in enumerate(x.values)])
                for x in local.inputs
            ]
            local = self._first_stage(trees, weights)
        # A rank's lone tree is sent as it is, unless it has to be weighted or widened.
        is_staged = weights is not None or max(self._counts) > 1 or plan.result is not plan.common
        self._is_rounded = is_staged and plan.first_stage is not plan.result
        sent = _replaced(plan.first_stage if is_staged else plan.common, dict.fromkeys(plan.sparse))
        buckets = Buckets(sent, self._packer, None if is_staged else local.inputs[0], in_place)
        if is_staged:
            local.write([buckets.slots])
        else:
            transfer(local.plan.common, buckets.slots, local.inputs[0])
        if zeros:
            fillers = [
                _zeros(form, zeros[index]) if form and index in zeros else None
                for index, form in enumerate(sent.forms())
            ]
            source = read_list(fillers, "zeros")
            transfer(source.layout, buckets.slots, source)
        self._buckets, self._sent = buckets, sent
        return buckets.close()

    def _reduce_sparse(self, call: str, plan: ReducePlan) -> tuple[dict[int, Any], Layout]:
        """Every rank gets all towers' rows, and reduces them as one process would.

        Also returns the result's layout, in which a leaf is dense if any tower's is.
        """
        if not plan.sparse:
            return {}, plan.result
        local, structure = self._local, plan.common.structure
        columns = [leaves.arrays() for leaves in local.inputs]
        own = [{index: column[index] for index in plan.sparse} for column in columns]
        by_rank = self._transport.gather(call, (own, local.weights))
        trees = [
            structure.rebuild(list(map(leaves.get, range(structure.num_leaves))))
            for towers, _ in by_rank
            for leaves in towers
        ]
        weights = local.weights and [weight for _, each in by_rank for weight in each]
        whole = Reduction(self._op, weights, len(trees), noun=self._noun, mismatch=ValuesMismatch)
        totals = structure.flatten(whole.run(trees, [None])[0], "the total")
        forms = whole.plan.result.forms()
        result = _replaced(plan.result, {index: forms[index] for index in plan.sparse})
        return {index: totals[index] for index in plan.sparse}, result

    def _deliver(
        self,
        result: Layout,
        sparse: dict[int, Any],
        placements: Sequence[Placement | None],
    ) -> list[Any]:
        buckets, outputs = self._buckets, self._outputs
        buckets.open()
        is_here = len(placements) == 1 and (placements[0] is None or placements[0].node < 0)
        if outputs is None and is_here and not self._is_rounded:
            values = buckets.views()
            for index, total in sparse.items():
                values[index] = total
            return [result.structure.rebuild(values)]
        targets = outputs or [allocate(result, placement) for placement in placements]
        if self._is_rounded:
            round_into(self._op, targets, buckets.slots)
        for target, placement in zip(targets, placements, strict=True):
            if not self._is_rounded:
                transfer(self._sent, target, buckets.slots)
            for index, total in sparse.items():
                put_leaf(target, index, total, placement)
        return [] if outputs else [result.structure.rebuild(each.values) for each in targets]


def _zeros(form: Form, zero: float) -> Any:
    value = complex(zero, zero) if form.dtype.kind == "c" else zero
    return np.broadcast_to(np.array(value).astype(form.dtype), form.shape)
