"""The reductions across ranks that all_reduce.pyx hands over.

They have a packer, sparse leaves, labels, units, or unusual keys, numbers or weights, or the ranks'
trees differ. The dense leaves still go through the compiled schedule.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np

from towercore._kernels.arrays.layout import Form, Layout, digest_of, layout_of
from towercore._kernels.arrays.leaves import Leaves, read, read_list
from towercore._kernels.arrays.results import allocate
from towercore._kernels.collectives.all_reduce import exchange, weight_of_rank
from towercore._kernels.ops.copy import check_outputs, put_leaf, transfer
from towercore._kernels.ops.reduce import Reduction, compare_meanings, round_into
from towercore._kernels.ops.reduce_plan import OPS, ReducePlan, reduce_plan
from towercore._kernels.runtime.threads import Placement
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.ranks._agreement import digest_of_meanings, reconcile
from towercore.distribute.ranks._encoding import Encoded, encoded, paths_of
from towercore.errors import InvalidArgumentError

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
    """One reduction for a `RankGroup`, whose towers here have been read into `local`.

    The ranks compare digests, and only if those differ do they exchange the layouts themselves.
    """

    def __init__(
        self, group: Any, call: str, op: str, local: Reduction, outputs: list[Leaves] | None
    ) -> None:
        self._group, self._transport, self._call = group, group.transport, call
        self._op, self._local, self._outputs = op, local, outputs

    def run(self, placements: Sequence[Placement | None]) -> list[Any]:
        """A new tree for each of `placements`, unless there are outputs."""
        transport, call, op, local = self._transport, self._call, self._op, self._local
        with transport.preparing(call):
            meanings, plan, weights = local.meanings(self._outputs), local.plan, local.weights
            # The unit of a product depends on all ranks' factors.
            is_whole = op != "prod" or not meanings
            units = compare_meanings(op, meanings if is_whole else {})
            is_settled = self._check_outputs(plan) and not self._hides_gaps()
            is_settled &= is_whole and local.given is None
            structure = plan.common.structure
            keys = 0 if structure.is_literal else digest_of(repr(paths_of(structure)))
            digest = (plan.common.digest + digest_of_meanings(meanings) + keys) % (1 << 63)
        amount = weight_of_rank(self._group, local)
        is_settled &= transport.agree(call, digest if is_settled else _UNSETTLED, amount)
        amounts = transport.amounts
        if not is_settled and (encoding := encoded(transport, call, op, local)) is not None:
            return self._run_encoded(encoding, placements)
        divisor, takes_part = sum(amounts), amount != 0
        if not all(map(_adds_exactly, amounts)):
            weights, divisor, takes_part = self._weigh()

        zeros: dict[int, float] = {}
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
        with transport.preparing(call):
            local.check_weights(plan)
            units = units if is_settled else compare_meanings(op, meanings)
            stage, is_rounded = self._fill(plan, weights, zeros)
        sparse, result = self._reduce_sparse(plan)
        with transport.preparing(call):
            for out in self._outputs or ():
                out.check_fit(result, "out{at}")
            targets = self._outputs or [allocate(result, placement) for placement in placements]
        total = self._exchange(stage, takes_part, divisor if op == "mean" else 0)

        if is_rounded:
            round_into(targets, total)
        for target, placement in zip(targets, placements, strict=True):
            if not is_rounded:
                transfer(stage.layout, target, total)
            for index, value in sparse.items():
                put_leaf(target, index, value, placement)
        return [] if self._outputs else [each.result(units) for each in targets]

    def _run_encoded(self, encoding: Encoded, placements: Sequence[Placement | None]) -> list[Any]:
        """Start again, with trees that all ranks can match."""
        with self._transport.preparing(self._call):
            local = self._group.reduction(self._op, self._local.weights, True)
            local.read_inputs(encoding.trees)
            outs = self._outputs and [encoding.encode(out.tree) for out in self._outputs]
            outputs = outs and local.read_outs(outs)
        again = RankReduction(self._group, self._call, self._op, local, outputs)
        return list(map(encoding.decode, again.run(placements)))

    def _exchange(self, stage: Leaves, takes_part: bool, divisor: float) -> Leaves:
        """The total of all ranks' stages. A packer may keep its buckets, so they stay unchanged."""
        group, call, packer = self._group, self._call, self._group.packer
        source = total = stage
        with group.preparing(call):
            if packer is not None:
                packed, info = packer.pack([list(stage.values)])
                source = read_list(list(packed[0]), "the packer's bucket{at}")
                plan = reduce_plan(
                    OPS.index(self._op), [source.layout], None, _bucket_name, InvalidArgumentError
                )
                source.check_fit(plan.result, "the packer's bucket{at}")
                total = allocate(plan.result)
            digest = source.layout.digest
        if not exchange(group, call, self._local, digest, takes_part, divisor, total, source):
            raise ValuesMismatch("the ranks' packers made different buckets")
        if packer is not None:
            with group.preparing(call):
                values = list(packer.unpack([list(total.values)], info)[0])
                label = "the packer's result{at}"
                total = read(stage.layout.structure.rebuild(values), label)
                total.check_fit(stage.layout, label)
            self._transport.agree(call)
        return total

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

    def _weigh(self) -> tuple[Any, float, bool]:
        """This rank's weights, the divisor, and whether this rank counts, as one process has it."""
        weights, divisor = self._local.weights, 0.0
        by_rank = self._transport.gather(self._call, weights)
        for weight in (weight for own in by_rank for weight in own):
            divisor += weight  # `sum` would compensate for rounding, and the kernel does not
        exponent = math.frexp(divisor)[1] - 1
        if self._op == "mean" and abs(exponent) > _MAX_EXPONENT:
            weights = [math.ldexp(weight, -exponent) for weight in by_rank[self._transport.rank]]
            divisor = math.ldexp(divisor, -exponent)
        return weights, divisor, any(by_rank[self._transport.rank])

    def _fill(self, plan: ReducePlan, weights: Any, zeros: dict[int, float]) -> tuple[Leaves, bool]:
        """This rank's part of the dense leaves, and whether their total will have to be rounded.

        `zeros` has what to send for each leaf to which it adds nothing.
        """
        local = self._local
        left_out = dict.fromkeys([*plan.sparse, *zeros])
        if left_out or weights is not local.weights:
            trees = [
                plan.common.structure.rebuild([left_out.get(*item) for item in enumerate(x.values)])
                for x in local.inputs
            ]
            local = self._group.reduction(self._op, weights, True)
            local.read_inputs(trees)
        # A rank's lone tree is sent as it is, unless it has to be weighted or widened.
        is_alone = max(self._group.counts) == 1
        is_staged = weights is not None or not is_alone or plan.result is not plan.common
        sent = _replaced(plan.first_stage if is_staged else plan.common, dict.fromkeys(plan.sparse))
        stage = allocate(sent)
        if is_staged:
            local.write([stage])
        else:
            transfer(local.plan.common, stage, local.inputs[0])
        for index, zero in zeros.items():
            if stage.values[index] is not None:
                is_complex = stage.values[index].dtype.kind == "c"
                stage.values[index][...] = np.array(complex(zero, zero) if is_complex else zero)
        return stage, is_staged and plan.first_stage is not plan.result

    def _reduce_sparse(self, plan: ReducePlan) -> tuple[dict[int, Any], Layout]:
        """Every rank gets all towers' rows, and reduces them as one process would.

        Also returns the result's layout, in which a leaf is dense if any tower's is.
        """
        if not plan.sparse:
            return {}, plan.result
        local, structure = self._local, plan.common.structure
        columns = [leaves.arrays() for leaves in local.inputs]
        own = [{index: column[index] for index in plan.sparse} for column in columns]
        by_rank = self._transport.gather(self._call, (own, local.weights))
        trees = [
            structure.rebuild(list(map(leaves.get, range(structure.num_leaves))))
            for towers, _ in by_rank
            for leaves in towers
        ]
        weights = local.weights and [weight for _, each in by_rank for weight in each]
        noun = self._group.noun
        whole = Reduction(self._op, weights, len(trees), noun=noun, mismatch=ValuesMismatch)
        totals = structure.flatten(whole.run(trees, [None])[0], "the total")
        forms = whole.plan.result.forms()
        result = _replaced(plan.result, {index: forms[index] for index in plan.sparse})
        return {index: totals[index] for index in plan.sparse}, result


def _bucket_name(number: int, index: int) -> str:
    return f"the packer's bucket at [{index}]"
