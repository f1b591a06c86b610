# Declares the C that the collectives call. Its headers document each name.

from libc.stdint cimport int64_t, uint32_t, uint64_t

from towercore cimport tc_array, tc_boundary, tc_dtype, tc_status, tc_task, tc_team
from towercore._kernels.library cimport tc_layout, tc_site, tc_tree_reduction


cdef extern from "drivers/link.h" nogil:
    ctypedef bint c_bool "bool"

    enum: TC_BATCH_TAG, TC_BUFFER_BYTES

    ctypedef enum tc_state:
        TC_READY, TC_FAILED, TC_EXITED

    ctypedef enum tc_box:
        TC_OUT, TC_COMMON_IN

    ctypedef struct tc_ballot:
        int state
        unsigned num_rounds
        int64_t call, digest
        double amount
        int64_t batches
        uint64_t balance

    ctypedef struct tc_messages:
        char *buffer
        size_t *counts
        size_t *offsets

    ctypedef struct tc_carrier:
        c_bool (*gather)(void *, char *, const size_t *) noexcept nogil
        c_bool (*swap)(void *, c_bool, const tc_messages *, const tc_messages *) noexcept nogil
        int (*test)(void *) noexcept nogil
        c_bool (*idle)(void *, double) noexcept nogil

    ctypedef struct tc_link:
        int rank, size, num_hosts, num_members
        int *members
        size_t note_bytes
        bint is_crowded, is_stopped
        uint64_t round, num_agreements
        double waited_seconds
        tc_ballot *ballots
        const tc_carrier *carrier
        void *owner

    size_t tc_area_bytes(size_t)
    bint tc_clear_area(char *, size_t)
    size_t tc_board_size(int, const int *)
    bint tc_populate(char *, size_t)
    bint tc_link_attach(tc_link *, const int *, char **, size_t, char *)
    void tc_link_detach(tc_link *)
    char *tc_note_of(const tc_link *, int, tc_box)
    tc_status tc_link_agree(tc_link *, const tc_ballot *)
    void tc_link_post(tc_link *, const tc_ballot *)
    int tc_link_poll(tc_link *)
    bint tc_has_posted(const tc_link *, int)
    bint tc_calls_agree(const tc_link *)

cdef extern from "drivers/routes.h" nogil:
    ctypedef struct tc_route:
        const tc_layout *layout
        const tc_site *target
        const tc_site *source
        int peer
        tc_route *next

    tc_status tc_run_routes(const tc_team *, tc_link *, tc_ballot, bint to_all, tc_route *, size_t)

cdef extern from "drivers/tower_calls.h" nogil:
    ctypedef struct tc_roster:
        int size, first, count, max_count
        const int *ranks
        tc_link *link

    ctypedef enum tc_call_kind:
        TC_NO_CALL, TC_BARRIER, TC_ALL_REDUCE, TC_SHIFT, TC_EXCHANGE_HALO

    ctypedef struct tc_verdict:
        tc_status status
        uint64_t digest, balance

    ctypedef struct tc_call:
        tc_call_kind kind
        int option
        bint wrap
        tc_dtype dtype
        const tc_array *input
        const tc_array *output
        tc_verdict verdict

    tc_call *tc_new_calls(int count, size_t extra_bytes)
    int tc_sender_to(int position, int64_t offset, bint wrap, int size)
    int64_t tc_name_of(const tc_call *)
    tc_status tc_perform_calls(const tc_team *, const tc_roster *, const tc_call *)

cdef extern from "drivers/pipes.h" nogil:
    ctypedef struct tc_ring:
        pass

    ctypedef struct tc_bell:
        pass

    ctypedef struct tc_pipe:
        tc_ring *out
        int tower
        uint32_t num_received

    ctypedef struct tc_station:
        tc_bell *bell
        tc_pipe **pipes

    ctypedef struct tc_partner:
        int tower
        size_t num_sent, num_received, sent_bytes, received_bytes

    ctypedef struct tc_boxes:
        tc_pipe *pipe
        char *outbox
        char *inbox
        size_t out_bytes, in_bytes, sent, received
        uint32_t number

    ctypedef struct tc_swap:
        tc_swap *next
        int count
        tc_boxes *boxes

    ctypedef struct tc_port:
        tc_station *station
        int tower
        uint32_t run
        bint may_spin
        const int *has_failed
        tc_swap *swaps
        bint is_pending
        uint64_t awaited
        int odd_tower
        double waited_seconds
        int (*carry)(void *) noexcept nogil
        c_bool (*pass_turn)(void *) noexcept nogil
        void *owner

    void tc_clear_ring(tc_ring *)
    void tc_clear_bells(tc_bell *, int)
    bint tc_connect(tc_station *, int num_towers, int tower, tc_ring *, tc_ring *, tc_bell *)
    void tc_close_station(tc_station *, int num_towers)
    uint32_t tc_num_begun(const tc_port *, int tower)
    tc_status tc_settle(tc_port *)
    tc_swap *tc_swap_for(const tc_port *, uint64_t plan)
    void tc_leave_spare(tc_port *)
    void tc_close_port(tc_port *)

cdef extern from "drivers/plans.h" nogil:
    const tc_status TC_UNCONNECTED

    ctypedef struct tc_plan:
        int num_partners
        tc_partner *partners
        uint64_t key
        void (*pack)(const tc_plan *, const tc_array *, char **) noexcept nogil
        void (*unpack)(const tc_plan *, const tc_array *, char **) noexcept nogil

    tc_status tc_prepare_fill(tc_port *, const tc_plan *)
    tc_status tc_agree_on_plans(const tc_roster *, tc_ballot, const tc_call *)
    tc_status tc_begin_fill(tc_port *, const tc_plan *, const tc_array *, uint64_t digest)
    tc_status tc_end_fill(tc_port *, const tc_plan *, const tc_array *)
    void tc_drop_fill(tc_port *, const tc_plan *)

cdef extern from "drivers/halos.h" nogil:
    ctypedef struct tc_halo_axis:
        int axis, num_splits
        ptrdiff_t width
        tc_boundary boundaries[2]
        const void *values[2]

    ctypedef struct tc_halo_plan:
        tc_plan base

    tc_verdict tc_plan_halos(tc_halo_plan *, int position, int size, const int *towers,
                             size_t num_leaves, const tc_array *, int num_axes,
                             const tc_halo_axis *)
    void tc_close_halo_plan(tc_halo_plan *)

cdef extern from "drivers/ghosts.h" nogil:
    ctypedef struct tc_ghost_plan:
        tc_plan base

    tc_ghost_plan tc_plan_ghosts(int num_partners, tc_partner *, size_t num_leaves,
                                 const ptrdiff_t *sent, const ptrdiff_t *received,
                                 const ptrdiff_t *dtypes)

cdef extern from "drivers/rows.h" nogil:
    ctypedef struct tc_row_read:
        const tc_layout *layout
        size_t leaf
        tc_site site
        const ptrdiff_t *rows
        size_t count
        char *flat

    size_t tc_row_bytes(const tc_array *)
    void tc_read_all_rows(const tc_team *, const tc_row_read *, size_t count)
    size_t tc_sort_rows(const int64_t *keys, size_t count, size_t num_keys, ptrdiff_t *rows,
                        ptrdiff_t *starts, ptrdiff_t *cursors)

cdef extern from "drivers/all_reduce.h" nogil:
    ctypedef struct tc_subtotal:
        const tc_layout *layout
        const ptrdiff_t *dtypes
        const tc_site *sites

    bint tc_sends_sums(const tc_roster *, bint has_weights)
    double tc_sum_of_amounts(const tc_link *)
    tc_status tc_reduce_towers(const tc_team *, tc_link *, tc_ballot, tc_tree_reduction,
                               const tc_site **, const tc_subtotal *)

cdef extern from "drivers/arrays.h" nogil:
    tc_status tc_count(const tc_array *, size_t *)
    void tc_fill_strides(ptrdiff_t *, const ptrdiff_t *, int, const ptrdiff_t *, ptrdiff_t)

cdef extern from "drivers/team.h" nogil:
    void tc_limit_threads(int limit)
    int tc_thread_limit()

cdef extern from "system/meeting.h" nogil:
    ctypedef struct tc_meeting:
        pass

    tc_meeting *tc_meeting_new(int size, double spin_seconds)
    void tc_meeting_free(tc_meeting *meeting)
    bint tc_meeting_arrive(tc_meeting *meeting, int member, unsigned *round)
    bint tc_meeting_wait(tc_meeting *meeting, int member, unsigned round)
    void tc_meeting_release(tc_meeting *meeting)
    void tc_meeting_abort(tc_meeting *meeting)
    bint tc_meeting_is_aborted(tc_meeting *meeting)
    bint tc_meeting_begin_work(tc_meeting *meeting)
    void tc_meeting_end_work(tc_meeting *meeting)
    void tc_meeting_outwait_work(tc_meeting *meeting)
    void tc_meeting_run(void *meeting, tc_task task, void *job, int num_shares) noexcept

cdef extern from "system/event.h" nogil:
    double tc_now()
    bint tc_join_queue(double spin_seconds)
    void tc_join_queue_in_loop(double spin_seconds)
    void tc_note_gil_taken()
    void tc_leave_queue()
