"""The link between ranks, as Python sees it. drivers/link.h explains its rounds and boxes."""

cimport cython
from cpython.buffer cimport PyBUF_READ, PyBUF_WRITE
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport uintptr_t

from towercore cimport TC_CANCELLED, TC_OK
from towercore._kernels.collectives.drivers cimport (
    TC_COMMON_IN, TC_EXITED, TC_FAILED, TC_IN, TC_OUT, TC_READY, c_bool, tc_area, tc_box,
    tc_box_of, tc_carrier, tc_clear_area, tc_link_agree, tc_link_attach, tc_link_detach,
    tc_link_post, tc_route, tc_run_routes
)
from towercore._kernels.library cimport tc_layout, tc_site

import threading
from collections import namedtuple
from time import perf_counter

from towercore._kernels.arrays.layout import digest_of
from towercore.errors import ContextError, TowercoreError


cdef extern from "drivers/team.h" nogil:
    void tc_limit_threads(int limit)
    int tc_thread_limit()

cdef extern from "drivers/link.h" nogil:
    enum: TC_BATCH_TAG
    bint tc_batches_differ(int64_t a, int64_t b)

cdef enum:
    MAX_DIGESTS = 1024

Record = namedtuple("Record", ["state", "call", "digest", "amount", "batches"])
READY, FAILED, EXITED = <int>TC_READY, <int>TC_FAILED, <int>TC_EXITED
BATCH_TAG = <int>TC_BATCH_TAG
AREA_BYTES = sizeof(tc_area)

cdef tc_record last_record = tc_record(TC_EXITED, 0, 0, 0, 0, 0)  # of a rank that is leaving
LAST_RECORD = (<const char *>&last_record)[:sizeof(tc_record)]

cdef dict digests = {}


cdef int64_t digest_of_call(str call) except? -1:
    digest = digests.get(call)
    if digest is None:
        if len(digests) >= MAX_DIGESTS:
            digests.clear()
        digest = digests[call] = digest_of(call)
    return digest


def clear_area(uintptr_t address):
    """Ready this rank's shared memory, which starts a page. False if the system cannot back it."""
    return tc_clear_area(<tc_area *>address)


cdef c_bool share_records(void *owner, const tc_record *own) noexcept with gil:
    cdef Link link = <Link>owner
    try:
        link._share_records(
            (<const char *>own)[:sizeof(tc_record)],
            PyMemoryView_FromMemory(<char *>link.c.records, link.c.size * sizeof(tc_record),
                                    PyBUF_WRITE))
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef int list_box(list messages, Link link, int peer, int whose, tc_box box, size_t nbytes,
                  int access) except -1:
    if nbytes:
        messages.append((peer, PyMemoryView_FromMemory(tc_box_of(&link.c, whose, box), nbytes,
                                                       access)))
    return 0


cdef c_bool carry(void *owner) noexcept with gil:
    cdef Link link = <Link>owner
    cdef int peer, step, rank = link.c.rank
    cdef const size_t *nbytes
    try:
        sends, receives = [], []
        for step in range(1, link.c.size):
            peer = (rank + step) % link.c.size
            nbytes = link.c.peers[peer].bytes
            if link.c.peers[peer].area == NULL:
                list_box(sends, link, peer, peer, TC_OUT, nbytes[<int>TC_OUT], PyBUF_READ)
                list_box(sends, link, peer, rank, TC_COMMON_IN,
                         link.c.peers[rank].bytes[<int>TC_OUT], PyBUF_READ)
                list_box(receives, link, peer, peer, TC_IN, nbytes[<int>TC_IN], PyBUF_WRITE)
                list_box(receives, link, peer, peer, TC_COMMON_IN, nbytes[<int>TC_COMMON_IN],
                         PyBUF_WRITE)
        if sends or receives:
            link._carry(sends, receives)
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef c_bool idle(void *owner, double waited_seconds) noexcept with gil:
    cdef Link link = <Link>owner
    try:
        link._idle(waited_seconds)
    except BaseException as error:
        link.failure = error
    return link.failure is None


cdef tc_carrier carrier = tc_carrier(share_records, carry, idle)


cdef struct Buffer:
    tc_layout layout
    tc_site site
    ptrdiff_t nbytes, one, zero


cdef class Link:
    """One rank's end. A subclass carries the messages, and words what goes wrong.

    Every exchange starts with an agreement on one small record. So whatever one rank does next,
    even failing or exiting, matches whatever the others do next, and none is left waiting.
    """

    def __init__(self, int rank, int size):
        self.c.rank, self.c.size, self.c.carrier, self.c.owner = rank, size, &carrier, <void *>self
        self.lock, self.layouts, self.last_call = threading.RLock(), {}, "the first call"
        self.acquire, self.release, self.traces = self.lock.acquire, self.lock.release, []
        self.recent_outlines = []
        self.attach([0] * size, 1)

    def __dealloc__(self):
        tc_link_detach(&self.c)

    def attach(self, list addresses not None, int max_sharing):
        """Go on through these areas. A rank whose address is 0 is reached by messages."""
        cdef tc_area **areas = <tc_area **>PyMem_Calloc(self.c.size, sizeof(void *))
        cdef Py_ssize_t rank
        try:
            for rank in range(self.c.size if areas != NULL else 0):
                areas[rank] = <tc_area *><uintptr_t>addresses[rank]
            if areas == NULL or not tc_link_attach(&self.c, areas, max_sharing):
                raise MemoryError()
        finally:
            PyMem_Free(areas)

    @property
    def rank(self):
        return self.c.rank

    @property
    def size(self):
        return self.c.size

    @property
    def box_bytes(self):
        return self.c.box_bytes

    @property
    def needs_messages(self):
        return self.c.num_sharing < self.c.size

    @property
    def waited_seconds(self):
        return self.c.waited_seconds

    @property
    def call(self):
        """The name of the last call, for a message."""
        return "a call of the C API" if self.is_from_c else self.last_call

    @property
    def records(self):
        """Every rank's, from the last agreement."""
        cdef const tc_record *r = self.c.records
        return [Record(r[i].state, r[i].call, r[i].digest, r[i].amount, r[i].batches)
                for i in range(self.c.size)]

    @property
    def amounts(self):
        return [self.c.records[rank].amount for rank in range(self.c.size)]

    @property
    def broken(self):
        """Why the ranks are out of step for good, or None."""
        return self.why_broken

    @broken.setter
    def broken(self, reason):
        self.why_broken, self.c.is_stopped = self.why_broken or reason, True

    @property
    def ending(self):
        """An exception that every further call raises, with nothing sent, or None."""
        return self.why_ended

    @ending.setter
    def ending(self, error):
        self.why_ended = error
        self.c.is_stopped = error is not None or self.why_broken is not None

    def set_crowded(self, bint is_crowded):
        self.c.is_crowded = is_crowded

    def note_batch(self, outline):
        """Have the next agreement compare a batch, unless another thread is cutting ahead."""
        if (PyThread_get_thread_ident() == self.checked_thread
                and len(self.recent_outlines) < BATCH_TAG - 1):
            self.recent_outlines.append(outline)

    def forget_thread(self):
        """Have the next turn call `_check_thread`, whichever thread takes it."""
        self.checked_thread = 0

    def check_in_step(self):
        if self.why_ended is not None:
            self.reported = id(self.why_ended)
            raise self.why_ended
        if self.why_broken is not None:
            raise ContextError(f"the ranks are out of step for good, because {self.why_broken}")

    cdef tc_record begin(self, str call, int64_t digest, double amount) except *:
        """The record for an agreement, which also compares global batches: those among the
        call's arguments, or else those that were cut since the last agreement."""
        cdef tc_record record = tc_record(TC_READY, digest_of_call(call), digest, amount, 0, 0)
        if self.c.is_stopped:
            self.check_in_step()
        self.last_call, self.is_from_c, self.reported = call, False, 0
        if self.outlines or self.recent_outlines:
            # Ranks that have cut different numbers of batches have cut some for themselves.
            tag = BATCH_TAG if self.outlines else len(self.recent_outlines)
            self.compared = self.outlines or self.recent_outlines
            self.outlines, self.recent_outlines = None, []
            total = sum([outline.digest for outline in self.compared])
            record.batches = total % (1 << 55) << 8 | tag
        return record

    cdef bint calls_agree(self) noexcept nogil:
        """Whether the records differ in nothing but their digests and balances."""
        cdef const tc_record *records = self.c.records
        cdef int64_t batches = 0
        cdef int rank
        for rank in range(self.c.size):
            batches = batches or records[rank].batches
            if (records[rank].state != TC_READY or records[rank].call != records[0].call
                    or tc_batches_differ(records[rank].batches, batches)):
                return False
        return True

    cdef void forget_layouts(self) noexcept:
        self.layouts.clear()
        self.known_bytes = 0

    cdef int conclude(self, tc_status status) except -1:
        """True if a schedule has run, and False if the digests differed. Anything else raises."""
        if status == TC_OK or status != TC_CANCELLED and self.calls_agree():
            return status == TC_OK
        self.forget_layouts()  # A rank that has failed may lack some.
        failure, self.failure = self.failure, None
        if failure is not None:
            self.broken = f"{self.call} was cut short by {type(failure).__name__}"
            try:
                raise failure
            finally:
                failure = None
        self.check_in_step()
        try:
            self._disagree()
        except BaseException as error:
            self.cut_short(error)
            raise
        raise AssertionError("the records agree")

    cpdef bint is_shared(self, error) except -1:
        """Whether all ranks raise it: it was reported, or is a refusal of what all have seen."""
        return <size_t><void *>error == self.reported or isinstance(error, TowercoreError)

    cpdef int cut_short(self, error) except -1:
        if not self.is_shared(error):
            self.broken = f"{self.call} was cut short by {type(error).__name__}"
        return 0

    cpdef bint agree(self, str call, int64_t digest=0, double amount=0) except -1:
        """Whether all ranks have this digest. Raises if one has failed, or makes another call."""
        cdef tc_record record = self.begin(call, digest, amount)
        cdef tc_status status
        with nogil:
            status = tc_link_agree(&self.c, &record)
        return self.conclude(status)

    def announce(self, int state, str call not None, double amount):
        """Bring another state than `READY` to an agreement. The caller reads the records."""
        cdef tc_record record = self.begin(call, 0, amount)
        cdef tc_status status
        record.state = state
        self.forget_layouts()
        with nogil:
            status = tc_link_agree(&self.c, &record)
        if status == TC_CANCELLED:
            self.conclude(status)

    def post_exit(self):
        """Begin a last agreement, without waiting. `_share_records` must then not wait either."""
        if self.c.num_sharing == self.c.size:
            tc_link_post(&self.c, &last_record)
        elif not share_records(<void *>self, &last_record):
            self.conclude(TC_CANCELLED)

    cpdef int move(self, str call, list sends, list receives, bint to_all) except -1:
        """Agree, and move each (peer, buffer). With `to_all`, every rank gets what is sent."""
        cdef list messages = sends + receives
        cdef Py_ssize_t i, count = len(messages)
        cdef const unsigned char[::1] source
        cdef unsigned char[::1] target
        cdef tc_record record
        cdef tc_status status
        cdef Buffer *b
        cdef tc_route *routes = <tc_route *>PyMem_Calloc(count, sizeof(tc_route) + sizeof(Buffer))
        try:
            with self.preparing(call):
                if routes == NULL:
                    raise MemoryError()
                for i in range(count):
                    routes[i].peer, buffer = messages[i]
                    b = <Buffer *>(routes + count) + i
                    if i < len(sends):
                        source = buffer
                        routes[i].source = &b.site
                    else:
                        source = target = buffer
                        routes[i].target = &b.site
                    b.nbytes, b.one = source.shape[0], 1
                    b.site.data = <char *>&source[0] if b.nbytes else NULL
                    b.layout = tc_layout(1, &b.nbytes, &b.one, &b.one, &b.zero, &b.nbytes)
                    routes[i].layout = &b.layout
            record = self.begin(call, 0, 0)
            with nogil:
                status = tc_run_routes(NULL, &self.c, record, to_all, routes, count)
        finally:
            PyMem_Free(routes)
        return self.conclude(status)

    cpdef preparing(self, str call):
        """Local work before an agreement on `call`. If it fails, so does that, on all ranks."""
        cdef OnFailure guard = OnFailure.__new__(OnFailure)
        guard.link, guard.call = self, call
        return guard

    def transfer(self):
        """Steps that other ranks count on. A rank that alone stops midway stops for good."""
        return self.preparing(None)

    def turn(self, timeout):
        """Take the link, with kernels held to `max_threads`. The rest is used only inside this."""
        cdef Turn turn = Turn.__new__(Turn)
        turn.link, turn.timeout = self, timeout
        return turn

    def bring(self, group, str call not None, work, option, tuple payload not None, timeout):
        """A collective of trees outside towers, in a turn of its own."""
        cdef Turn turn = Turn.__new__(Turn)
        turn.link, turn.timeout = self, timeout
        turn.begin()
        cdef double start = perf_counter() if self.traces else 0, before = self.c.waited_seconds
        try:
            return work(group, call, [payload], option)[0]
        finally:
            turn.end()
            if start:
                self._record(call, start, self.c.waited_seconds - before)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class OnFailure:
    cdef Link link
    cdef str call

    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        if error is None:
            return
        if self.call is None:
            self.link.cut_short(error)
            return
        with self.link.transfer():
            self.link.fail(error, self.call)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Turn:
    """The tower that leads a meeting is a delegate, and works within its caller's turn."""

    cdef Link link
    cdef object timeout, outer_timeout
    cdef unsigned long outer_owner
    cdef int outer_limit
    cdef bint is_held

    def __enter__(self):
        self.begin()

    def __exit__(self, kind, error, trace):
        self.end()

    cdef int begin(self) except -1:
        cdef Link link = self.link
        cdef unsigned long thread = PyThread_get_thread_ident()
        if thread == link.delegate:
            return 0
        if thread != link.checked_thread:
            link._check_thread()
            link.checked_thread = thread
        link.acquire()
        self.is_held, self.outer_limit = True, tc_thread_limit()
        self.outer_owner, self.outer_timeout = link.owner, link.timeout
        link.owner = thread
        if self.timeout is not None:
            link.timeout = self.timeout
        if not link.max_threads:
            try:
                link._open()
            except BaseException:
                self.end()
                raise
        tc_limit_threads(min(self.outer_limit or link.max_threads, link.max_threads))
        return 0

    cdef int end(self) except -1:
        if self.is_held:
            tc_limit_threads(self.outer_limit)
            self.link.owner, self.link.timeout = self.outer_owner, self.outer_timeout
            self.link.release()
        return 0
