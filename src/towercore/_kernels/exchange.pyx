# cython: infer_types=True
"""Runs towers, and moves data between them, within a process and between ranks.

Every collective takes the same four steps: each tower encodes its tree as dense leaves, the ranks
agree that their calls match, C copies or reduces the leaves, and the results are decoded.

This module is built from the files that it includes at its end. The first lines of each say which
others it uses.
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
from cpython.pycapsule cimport PyCapsule_New
from cpython.pyport cimport PY_SSIZE_T_MAX
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.math cimport NAN, floor, isnan
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t
from libc.stdlib cimport free
from libc.string cimport memcmp, memcpy

from towercore cimport (
    TC_API_VERSION, TC_BOOL, TC_CANCELLED, TC_CAPSULE_NAME, TC_CONSTANT, TC_INVALID_ARGUMENT,
    TC_MAX_DIMS, TC_MEAN, TC_NOT_IN_TOWER, TC_NO_MEMORY, TC_OK, TC_PROD, TC_SHAPE_MISMATCH,
    TC_TOWER_MISMATCH, TC_UNSUPPORTED, TC_WRAP, tc_api, tc_array, tc_boundary, tc_dtype, tc_halo,
    tc_op, tc_status, tc_stream, tc_stream_info, tc_team
)
from towercore._kernels.arrays cimport (
    DENSE, GIL_BYTES, SPARSE, Draft, Grid, Layout, Leaves, OverlapSearch, PackInformation, Plan,
    Reduction, Structure, allocate, allocate_scratch, as_array, blank, check_status,
    compare_meanings, cutting_plan, is_column, leaf_structure, list_structure, might_overlap, mix,
    native, new_draft, overlap_search, packer_plan, places_in, put_leaf, read, read_array,
    read_list, read_values, reduce_leaves, same_values, transfer, walk_tree
)
from towercore._kernels.exchange_drivers cimport (
    TC_ALL_REDUCE, TC_BARRIER, TC_BATCH_TAG, TC_BUFFER_BYTES, TC_COMMON_IN, TC_EXCHANGE_HALO,
    TC_EXITED, TC_FAILED, TC_NO_CALL, TC_OUT, TC_READY, TC_SHIFT, TC_UNCONNECTED, c_bool,
    tc_agree_on_plans, tc_area_bytes, tc_begin_fill, tc_bell, tc_board_size, tc_boxes, tc_call,
    tc_call_kind, tc_calls_agree, tc_carrier, tc_clear_area, tc_clear_bells, tc_clear_ring,
    tc_close_halo_plan, tc_close_port, tc_close_station, tc_connect, tc_count, tc_drop_fill,
    tc_end_fill, tc_fill_strides, tc_ghost_plan, tc_halo_axis, tc_halo_plan, tc_has_posted,
    tc_join_queue, tc_join_queue_in_loop, tc_leave_queue, tc_leave_spare, tc_limit_threads, tc_link,
    tc_link_agree, tc_link_attach, tc_link_detach, tc_link_poll, tc_link_post, tc_meeting,
    tc_meeting_abort, tc_meeting_arrive, tc_meeting_begin_work, tc_meeting_end_work,
    tc_meeting_free, tc_meeting_is_aborted, tc_meeting_new, tc_meeting_outwait_work,
    tc_meeting_release, tc_meeting_run, tc_meeting_wait, tc_messages, tc_name_of, tc_new_calls,
    tc_note_gil_taken, tc_note_of, tc_now, tc_num_begun, tc_partner, tc_perform_calls, tc_plan,
    tc_plan_ghosts, tc_plan_halos, tc_populate, tc_port, tc_prepare_fill, tc_read_all_rows,
    tc_ballot, tc_reduce_towers, tc_ring, tc_roster, tc_route, tc_row_bytes, tc_row_read,
    tc_run_routes, tc_sender_to, tc_sends_sums, tc_settle, tc_sort_rows, tc_subtotal, tc_station,
    tc_sum_of_amounts, tc_swap, tc_swap_for, tc_thread_limit, tc_verdict
)
from towercore._kernels.library cimport (
    tc_array_at, tc_current_team, tc_exported_team, tc_layout, tc_pack, tc_partition, tc_reduce,
    tc_same_site, tc_set_current_team, tc_site, tc_status_message, tc_tree_reduction, tc_unpack,
    tc_unpartition
)
from towercore._kernels.runtime cimport Event, Jobs

import pickle
import threading
from collections.abc import Mapping
from contextvars import ContextVar, copy_context
from functools import partial
from math import prod
from time import perf_counter

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import OPS, digest_of, empty, is_shard_leaf
from towercore._kernels.runtime import place_new_arrays, set_attributes
from towercore._quoting import quoted
from towercore.errors import (
    ContextError, InvalidArgumentError, TowerMismatchError, TowerTimeoutError
)
from towercore.protocol import (
    deadlock, failures, halo_rules, headers, objects, pickling, row_rules, stand_ins
)
from towercore.protocol.constants import constant_of
from towercore.protocol.mismatch import ValuesMismatch
from towercore.protocol.notes import add_note

cnp.import_array()

include "exchange/link.pxi"
include "exchange/parcels.pxi"
include "exchange/guard.pxi"
include "exchange/roster.pxi"
include "exchange/blocks.pxi"
include "exchange/delivery.pxi"
include "exchange/collective.pxi"
include "exchange/broadcast.pxi"
include "exchange/shift.pxi"
include "exchange/all_gather.pxi"
include "exchange/all_to_all.pxi"
include "exchange/all_reduce.pxi"
include "exchange/reduce_scatter.pxi"
include "exchange/scan.pxi"
include "exchange/route.pxi"
include "exchange/meeting.pxi"
include "exchange/run.pxi"
include "exchange/freight.pxi"
include "exchange/ports.pxi"
include "exchange/plans.pxi"
include "exchange/grid_arguments.pxi"
include "exchange/halos.pxi"
include "exchange/ghosts.pxi"
include "exchange/c_api.pxi"
include "exchange/capsule.pxi"
