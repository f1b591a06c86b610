"""Every tower gets the reduction of all trees.

Each rank reduces its own towers, and the ranks then run the schedule in drivers/all_reduce.c. Its
first round also compares their layouts, so a small tree costs one wait.
"""

from libc.math cimport NAN, floor, isnan

from towercore cimport tc_status, tc_team
from towercore._kernels.arrays.layout cimport Plan
from towercore._kernels.arrays.overlap cimport OverlapSearch, overlap_search
from towercore._kernels.arrays.results cimport allocate, allocate_scratch
from towercore._kernels.collectives.delivery cimport tree_of
from towercore._kernels.collectives.drivers cimport tc_all_reduce_ranks, tc_rank_reduction
from towercore._kernels.collectives.roster cimport column, given
from towercore._kernels.library cimport tc_current_team
from towercore._kernels.ops.copy cimport transfer
from towercore._kernels.ops.reduce cimport round_into

from towercore._kernels.ops.copy import check_outputs
from towercore.errors import InvalidArgumentError


cdef double amount_of(Roster group, Reduction local) noexcept:
    """This rank's weight, or NaN if the ranks' sum of those might round unlike one process's."""
    cdef double weight, total = 0
    cdef Py_ssize_t i
    if local.weights is None:
        return local.num_inputs
    for i in range(local.num_inputs):
        weight = local.factors[i]
        if group.c.max_count > 1 and not (0 <= weight <= 2.0 ** 24 and weight == floor(weight)):
            return NAN
        total += weight
    return total


def weight_of_rank(Roster group not None, Reduction local not None):
    return amount_of(group, local)


cdef bint is_regular(Roster group, Reduction local, list outputs) except -1:
    """Whether a rank can take part without seeing any more of the others than their digests."""
    cdef Leaves leaves
    if group.packer is not None or local.plan.sparse or isnan(amount_of(group, local)):
        return False
    if local.given is not None or not local.plan.common.structure.is_literal:
        return False
    if local.has_converted(outputs) and local.meanings(outputs):
        return False
    if local.counted is not None:  # A tower of weight 0 might be the only one that has some leaf.
        for leaves in local.inputs:
            if leaves.layout is not (<Leaves>local.inputs[0]).layout:
                return False
    try:
        for leaves in outputs or ():
            leaves.check_fit(local.plan.result, "out{at}")
    except InvalidArgumentError:  # Another rank may have a leaf that this one lacks.
        return False
    return True


cdef Leaves first_stage(Roster group, Reduction local, bint must_copy=False):
    """What this rank sends. A lone tree goes as it is, unless it has to be weighted or widened."""
    cdef Leaves stage
    if local.weights is not None or group.c.max_count > 1 or (
            local.plan.result is not local.plan.common):
        stage = allocate_scratch(local.plan.first_stage)
        local.write([stage])
    elif must_copy:
        stage = allocate_scratch(local.plan.common)
        transfer(stage.layout, stage, local.inputs[0])
    else:
        stage = local.inputs[0]
    return stage


cpdef bint exchange(Roster group, str call, Reduction local, int64_t digest, double amount,
                    double divisor, Leaves target, Leaves source) except -1:
    """Reduce all ranks' sources. False, with nothing written, if their digests differ or if their
    amounts do not make the divisor that a mean lacks."""
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    cdef tc_rank_reduction r
    r.op, r.divisor, r.source, r.target = local.op, divisor, source.sites, target.sites
    r.layout, r.dtypes = &source.layout.tables, source.layout.codes
    r.record = group.link.begin(call, digest, amount)
    with nogil:
        status = tc_all_reduce_ranks(&team, group.c.link, &r)
    return group.link.conclude(status)


cdef bint might_overlap(Reduction local, list outputs) except -1:
    """Check the outputs. Unlike in one process, they may overlap an input."""
    cdef Plan plan = local.plan
    cdef OverlapSearch search = overlap_search(plan, len(outputs) + 1, True)
    cdef Leaves leaves
    for leaves in outputs:
        leaves.check_writable("out{at}")
        search.add(leaves, True, "out{at}", 0)
    search.add(local.inputs[0], False, "tree{at}", 0, outputs[0])
    if not search.run(False):
        return False
    check_outputs(outputs, "out{at}")
    return True


cdef list reduce_across(Roster group, str call, list trees, op, weights, list placements,
                        list outs):
    cdef Reduction local
    cdef Leaves source = None, total = None, leaves
    cdef list outputs = None, targets = None
    cdef int64_t digest = 0
    cdef bint must_copy = False, is_rounded = False, is_done = False
    try:
        local = group.reduction(op, weights, True)
        local.read_inputs(trees)
        if outs is not None:
            outputs = local.read_outs(outs)
        if is_regular(group, local, outputs):
            must_copy = outputs is not None and might_overlap(local, outputs)
            source = first_stage(group, local, must_copy)
            targets = outputs or [allocate(local.plan.result, each) for each in placements]
            digest = <int64_t>local.plan.common.digest | 1
    except BaseException:
        with group.preparing(call):  # which costs nothing until here
            raise
    if source is None:
        group.link.agree(call)
    else:
        is_rounded = (source.layout is local.plan.first_stage
                      and local.plan.first_stage is not local.plan.result)
        total = source if is_rounded else targets[0]
        is_done = exchange(group, call, local, digest, amount_of(group, local), 0, total, source)
    if not is_done:
        with group.transfer():
            results = group.reduce_irregular(call, op, local, outputs, placements)
        return results if outs is None else outs
    if is_rounded:
        round_into(targets, total)
    else:
        for leaves in targets[1:]:
            transfer(total.layout, leaves, total)
    if outs is not None:
        return outs
    return [local.plan.result.structure.rebuild(leaves.values) for leaves in targets]


cdef list reduce_for(Roster group, str call, list trees, op, weights, list placements, list outs):
    """The reduction over all towers, for each of `placements`: in `outs`, or else a new tree."""
    if group.link is not None:
        return reduce_across(group, call, trees, op, weights, placements, outs)
    if group.packer is not None:
        return group.reduce_packed(trees, op, weights, placements, outs)
    return group.reduction(op, weights).run(trees, placements, outs)


def reduce_trees(Roster group not None, str call not None, list trees not None, op, weights,
                 list placements not None, list outs=None):
    return reduce_for(group, call, trees, op, weights, placements, outs)


def all_reduce(Roster group not None, str call not None, list payloads not None, op):
    cdef list outs = given(column(payloads, 2))
    results = reduce_for(group, call, column(payloads, 0), op, given(column(payloads, 1)),
                         group.placements, outs)
    return results if outs is None else [tree_of(out) for out in outs]
