# cython: infer_types=True
"""The one exchange. Every collective encodes its trees, agrees, runs in C, and decodes.

This module is built from the files that it includes at its end. Each uses only those before it,
unless its first lines say otherwise.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBUF_WRITE
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.contextvars cimport PyContextVar_Set
from cpython.exc cimport PyErr_CheckSignals
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Malloc, PyMem_Realloc
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.object cimport PyObject, PyTypeObject
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport NAN, floor, isnan
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy

from towercore cimport (
    TC_BOOL, TC_CANCELLED, TC_CONSTANT, TC_INVALID_ARGUMENT, TC_MAX_DIMS, TC_MEAN, TC_NOT_IN_TOWER,
    TC_NO_MEMORY, TC_OK, TC_PROD, TC_SHAPE_MISMATCH, TC_TOWER_MISMATCH, TC_UNSUPPORTED, TC_WRAP,
    tc_api, tc_array, tc_boundary, tc_dtype, tc_halo, tc_op, tc_status, tc_team
)
from towercore._kernels.arrays.columns cimport is_column
from towercore._kernels.arrays.convert cimport GIL_BYTES, as_array, check_status
from towercore._kernels.arrays.dtypes cimport native, same_values
from towercore._kernels.arrays.layout cimport DENSE, SPARSE, Draft, Layout, Plan, new_draft
from towercore._kernels.arrays.leaves cimport (
    Leaves, places_in, read, read_array, read_list, read_values
)
from towercore._kernels.arrays.overlap cimport OverlapSearch, might_overlap, overlap_search
from towercore._kernels.arrays.results cimport allocate, allocate_scratch, blank
from towercore._kernels.arrays.trees cimport (
    Structure, list_structure, mix, walk_tree
)
from towercore._kernels.exchange.drivers cimport (
    TC_ALL_REDUCE, TC_BARRIER, TC_BATCH_TAG, TC_BUFFER_BYTES, TC_COMMON_IN, TC_EXCHANGE_HALO,
    TC_EXITED, TC_FAILED, TC_NO_CALL, TC_OUT, TC_READY, TC_SHIFT, TC_UNCONNECTED, c_bool,
    tc_agree_on_plans, tc_area_bytes, tc_begin_fill, tc_bell, tc_board_size, tc_boxes, tc_call,
    tc_calls_agree, tc_carrier, tc_clear_area, tc_clear_bells, tc_clear_ring, tc_close_halo_plan,
    tc_call_kind, tc_close_port, tc_close_station, tc_connect, tc_count, tc_drop_fill, tc_end_fill,
    tc_fill_strides, tc_ghost_plan, tc_halo_axis, tc_halo_plan, tc_has_posted, tc_join_queue,
    tc_join_queue_in_loop, tc_leave_queue, tc_leave_spare, tc_limit_threads, tc_link, tc_link_agree,
    tc_link_attach, tc_link_detach, tc_link_poll, tc_link_post, tc_meeting, tc_meeting_abort,
    tc_meeting_arrive, tc_meeting_begin_work, tc_meeting_end_work, tc_meeting_free,
    tc_meeting_is_aborted, tc_meeting_new, tc_meeting_outwait_work, tc_meeting_release,
    tc_meeting_run, tc_meeting_wait, tc_messages, tc_name_of, tc_new_calls, tc_note_gil_taken,
    tc_note_of, tc_now, tc_num_begun, tc_partner, tc_perform_calls, tc_plan, tc_plan_ghosts,
    tc_plan_halos, tc_populate, tc_port, tc_prepare_fill, tc_read_all_rows, tc_record,
    tc_reduce_towers, tc_ring, tc_roster, tc_route, tc_row_bytes, tc_row_read, tc_run_routes,
    tc_sender_to, tc_sends_sums, tc_settle, tc_sort_rows, tc_stage, tc_station, tc_sum_of_amounts,
    tc_swap, tc_swap_for, tc_thread_limit, tc_verdict
)
from towercore._kernels.library cimport (
    tc_array_at, tc_current_team, tc_layout, tc_same_site, tc_set_current_team, tc_site,
    tc_tree_reduction
)
from towercore._kernels.ops.copy cimport put_leaf, transfer
from towercore._kernels.ops.grids cimport parse_axes, parse_boundaries, parse_splits, parse_widths
from towercore._kernels.ops.pack_plan cimport PackInformation, packer_plan
from towercore._kernels.ops.reduce cimport Reduction, compare_meanings, reduce_leaves
from towercore._kernels.runtime.sync cimport Event, Jobs

import pickle
import threading
from contextvars import ContextVar, copy_context
from functools import partial
from time import perf_counter

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.columns import is_shard_leaf
from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.arrays.memory import empty
from towercore._kernels.exchange import (
    deadlock, failures, halo_rules, headers, objects, pickling, row_rules, stand_ins
)
from towercore._kernels.exchange.mismatch import ValuesMismatch
from towercore._kernels.exchange.notes import add_note
from towercore._kernels.ops.grids import WORDS, sides_text
from towercore._kernels.ops.reduce_plan import OPS
from towercore._kernels.runtime.sync import set_attributes
from towercore._kernels.runtime.threads import place_new_arrays
from towercore.errors import (
    ContextError, InvalidArgumentError, TowerMismatchError, TowerTimeoutError
)

cnp.import_array()

include "link.pxi"
include "parcels.pxi"
include "guard.pxi"
include "roster.pxi"
include "blocks.pxi"
include "delivery.pxi"
include "collective.pxi"
include "broadcast.pxi"
include "shift.pxi"
include "all_gather.pxi"
include "all_to_all.pxi"
include "all_reduce.pxi"
include "reduce_scatter.pxi"
include "scan.pxi"
include "route.pxi"
include "meeting.pxi"
include "run.pxi"
include "freight.pxi"
include "ports.pxi"
include "plans.pxi"
include "halos.pxi"
include "ghosts.pxi"
include "c_api.pxi"
