"""Refuses a call that would write to memory that it also uses in another way."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport INT32_MAX, uint32_t

from towercore cimport TC_MAX_DIMS, tc_array
from towercore._kernels.arrays.leaves cimport UNTOUCHED
from towercore._kernels.arrays.trees cimport mix
from towercore._kernels.library cimport (
    tc_array_at, tc_keep_overlapping, tc_layout, tc_same_site, tc_site, tc_span_of, tc_start_of
)

from bisect import bisect_right

from towercore._kernels.arrays.aliasing import Use, find_conflict
from towercore.errors import InvalidArgumentError

cdef enum:
    MAX_CLEARED = 256
    FEW_LEAVES = 16  # Comparing the ranges of so few is as quick as looking them up.


@cython.final
@cython.freelist(8)
@cython.no_gc
cdef class Operand:
    cdef Leaves leaves, twin
    cdef bint written
    cdef object label
    cdef Py_ssize_t number, first  # `first` counts the leaves of the operands before it


@cython.final
@cython.freelist(4)
@cython.no_gc
cdef class OverlapSearch:
    """The search costs more than moving small arrays does. Its answer depends only on layouts and
    sites, and a loop passes the same ones again and again, so the plan remembers those that passed.
    """

    cdef int add(self, Leaves leaves, bint written, label, Py_ssize_t number,
                 Leaves twin=None) except -1:
        """A leaf that is at its site in `twin` is left out, since some other operand covers it."""
        cdef Operand operand = Operand.__new__(Operand)
        operand.leaves, operand.twin, operand.written = leaves, twin, written
        operand.label, operand.number, operand.first = label, number, self.num_leaves
        self.operands.append(operand)
        self.num_leaves += leaves.layout.count
        self.fingerprint[0] = mix(mix(self.fingerprint[0], leaves.fingerprint[0]), written)
        self.fingerprint[1] = mix(mix(self.fingerprint[1], leaves.fingerprint[1]),
                                  leaves.layout.code)
        return 0

    cdef int run(self) except -1:
        cdef dict cleared = self.plan.cleared
        if cleared is not None and cleared.get(self.fingerprint[0]) == self.fingerprint[1]:
            return 0
        if self.num_leaves > INT32_MAX:
            raise InvalidArgumentError(f"the trees have more than {INT32_MAX} leaves together")
        cdef tc_span *spans = <tc_span *>PyMem_Malloc(
            self.num_leaves * (sizeof(tc_span) + 2 * sizeof(uint64_t)))
        if spans == NULL:
            raise MemoryError()
        cdef size_t num_met
        try:
            num_met = tc_keep_overlapping(spans, self.list_spans(spans),
                                          <uint64_t *>(spans + self.num_leaves))
            self.settle(spans, num_met)
        finally:
            PyMem_Free(spans)
        if num_met or self.num_leaves > FEW_LEAVES:
            if cleared is None or len(cleared) >= MAX_CLEARED:
                self.plan.cleared = cleared = {}
            cleared[self.fingerprint[0]] = self.fingerprint[1]
        return 0

    cdef size_t list_spans(self, tc_span *spans) except? 0:
        cdef Operand operand
        cdef ptrdiff_t strides[TC_MAX_DIMS]
        cdef const tc_layout *layout
        cdef const tc_site *sites
        cdef const tc_site *twins
        cdef tc_array view
        cdef size_t leaf, nbytes, count = 0
        for operand in self.operands:
            if operand.twin is operand.leaves:
                continue
            layout, sites = &operand.leaves.layout.tables, operand.leaves.sites
            twins = NULL if operand.twin is None else operand.twin.sites
            for leaf in range(layout.count):
                nbytes = layout.ends[leaf] - tc_start_of(layout, leaf)
                if not nbytes or (twins != NULL and twins[leaf].data == sites[leaf].data
                                  and operand.twin.layout.tables.itemsizes[leaf]
                                  == layout.itemsizes[leaf]
                                  and tc_same_site(layout, leaf, sites[leaf], twins[leaf])):
                    continue
                spans[count].low = <size_t>sites[leaf].data
                spans[count].high = spans[count].low + nbytes
                if sites[leaf].steps != NULL:
                    view = tc_array_at(layout, leaf, sites[leaf], strides)
                    tc_span_of(&view, spans + count)
                spans[count].id = <uint32_t>(operand.first + leaf)
                spans[count].written = (operand.written
                                        and not operand.leaves.doubts[leaf] & UNTOUCHED)
                count += 1
        return count

    cdef int settle(self, const tc_span *spans, size_t count) except -1:
        """Decide whether leaves whose ranges of addresses meet really share a value."""
        cdef Operand operand
        cdef size_t i
        if not count:
            return 0
        firsts = [(<Operand>each).first for each in self.operands]
        uses, places = [], []
        for i in range(count):
            operand = self.operands[bisect_right(firsts, spans[i].id) - 1]
            leaf = spans[i].id - operand.first
            uses.append(Use(operand.leaves.array(leaf), spans[i].written,
                            leaf if self.by_leaf else -1, i))
            places.append((operand, leaf))
        names = []
        for use in find_conflict(uses) or ():
            operand, leaf = places[use.position]
            names.append(operand.leaves.name(operand.label, operand.number, leaf))
        if names:
            raise InvalidArgumentError(" overlaps ".join(names))
        return 0


cdef OverlapSearch overlap_search(Plan plan, bint by_leaf=False):
    """With `by_leaf`, leaves at one position of several trees may be the very same view."""
    cdef OverlapSearch search = OverlapSearch.__new__(OverlapSearch)
    search.plan, search.operands, search.by_leaf = plan, [], by_leaf
    return search
