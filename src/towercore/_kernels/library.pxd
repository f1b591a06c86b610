# Declares the C library's functions for arrays and teams, which all extension modules may call.

from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from towercore cimport tc_array, tc_op, tc_reduction, tc_status, tc_team


cdef extern from "towercore.h" nogil:
    const char *tc_status_message(tc_status status)
    tc_status tc_pack(const tc_team *, size_t, const tc_array *, const size_t *, size_t,
                      const tc_array *)
    tc_status tc_unpack(const tc_team *, size_t, const tc_array *, const size_t *, size_t,
                        const tc_array *)
    tc_status tc_partition(const tc_team *, const tc_array *, int, const int *, const size_t *,
                           const tc_array *)
    tc_status tc_unpartition(const tc_team *, const tc_array *, int, const int *, const size_t *,
                             const tc_array *)
    tc_status tc_reduce(const tc_team *, const tc_reduction *)

cdef extern from "drivers/team.h" nogil:
    int tc_team_size(const tc_team *team)
    tc_team tc_current_team()
    tc_team tc_exported_team()
    void tc_set_current_team(tc_team team)

cdef extern from "drivers/leaves.h" nogil:
    ctypedef struct tc_layout:
        size_t count
        const ptrdiff_t *ends
        const ptrdiff_t *itemsizes
        const ptrdiff_t *ndims
        const ptrdiff_t *shape_at
        const ptrdiff_t *shapes

    ctypedef struct tc_steps:
        const ptrdiff_t *strides
        ptrdiff_t step
        int swap_bytes

    ctypedef struct tc_site:
        char *data
        const tc_steps *steps

    size_t tc_start_of(const tc_layout *, size_t)
    tc_array tc_array_at(const tc_layout *, size_t, tc_site, ptrdiff_t *)

cdef extern from "drivers/transfer.h" nogil:
    void tc_transfer(const tc_team *, const tc_layout *, const tc_site *, const tc_site *)
    void tc_find_spots(const tc_layout *, const ptrdiff_t *, const ptrdiff_t *, const tc_site *,
                       tc_site *)
    bint tc_same_site(const tc_layout *, size_t, tc_site, tc_site)

cdef extern from "drivers/reduce.h" nogil:
    ctypedef struct tc_tree_reduction:
        tc_op op
        const double *weights
        double divisor
        const tc_layout *layout
        const ptrdiff_t *input_dtypes
        const ptrdiff_t *output_dtypes
        size_t num_inputs, num_outputs
        const tc_site *const *sites

    tc_status tc_reduce_trees(const tc_team *, const tc_tree_reduction *)

cdef extern from "drivers/overlap.h" nogil:
    ctypedef struct tc_span:
        uintptr_t low, high
        uint32_t id
        bint written

    size_t tc_keep_overlapping(tc_span *spans, size_t count, uint64_t *scratch)
    bint tc_span_of(const tc_array *a, tc_span *span)
    bint tc_may_overlap_itself(const tc_array *a)

cdef extern from "system/pool.h" nogil:
    ctypedef struct tc_place:
        int node
        bint strict
        int num_cpus
        const int *cpus

cdef extern from "system/allocator.h" nogil:
    tc_place *tc_current_place()
