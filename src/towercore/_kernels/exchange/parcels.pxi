# Sends Python values between ranks. A value becomes a parcel: a pickle, with its large arrays
# beside it. Those bytes take the same routes as any leaves.
# It uses link.

cdef enum:
    # A smaller array is copied into the pickle, which saves a round.
    MIN_BODY_BYTES = 16 << 10

cdef object BYTE = np.dtype(np.uint8), INT64 = np.dtype(np.int64), INTP = np.dtype(np.intp)


cdef struct Bytes:
    tc_layout layout
    tc_site site
    ptrdiff_t count, one, zero


@cython.final
@cython.no_gc
cdef class ByteRoutes:
    """Up to `room` routes of plain bytes, between this rank and others."""

    cdef tc_route *routes
    cdef Py_ssize_t count, room

    def __cinit__(self, Py_ssize_t room):
        self.routes = <tc_route *>PyMem_Calloc(room, sizeof(tc_route) + sizeof(Bytes))
        if self.routes == NULL:
            raise MemoryError()
        self.room = room

    def __dealloc__(self):
        PyMem_Free(self.routes)

    cdef void add(self, int peer, const void *data, size_t nbytes, bint is_sent) noexcept:
        cdef tc_route *route = self.routes + self.count
        cdef Bytes *b = <Bytes *>(self.routes + self.room) + self.count
        b.count, b.one, b.site.data = nbytes, 1, <char *>data
        b.layout = tc_layout(1, &b.count, &b.one, &b.one, &b.zero, &b.count)
        route.peer, route.layout = peer, &b.layout
        (&route.source if is_sent else &route.target)[0] = &b.site
        self.count += 1

    cdef bint run(self, Link link, int64_t digest, bint to_all) except -1:
        """Agree, and move them. With `to_all`, every rank gets what is sent."""
        cdef tc_ballot ballot = link.begin(digest, 0)
        cdef tc_status status
        with nogil:
            status = tc_run_routes(NULL, &link.c, ballot, to_all, self.routes, self.count)
        return link.conclude(status)


cdef int move_bytes(Link link, list sends, list receives, bint to_all) except -1:
    """Send and receive buffers. Both lists hold pairs of a rank and a buffer."""
    cdef ByteRoutes routes = ByteRoutes.__new__(ByteRoutes, len(sends) + len(receives))
    cdef const unsigned char[::1] buffer
    for peer, buffer in sends + receives:
        routes.add(peer, &buffer[0] if buffer.shape[0] else NULL, buffer.shape[0],
                   routes.count < len(sends))
    return routes.run(link, 0, to_all)


@cython.final
@cython.freelist(8)
cdef class Parcel:
    """A pickled value, whose large arrays are apart from the pickle, as its `bodies`.

    `header` holds the pickle, then the size of each body, and then the number of bodies.
    """

    cdef object header
    cdef list bodies

    def __call__(self, buffer):
        """Pickle's `buffer_callback`, which returns whether an array goes inside the pickle."""
        memory = buffer.raw()
        if len(memory) < MIN_BODY_BYTES:
            return True
        self.bodies.append(np.frombuffer(memory, BYTE))
        return False

    cdef int make_room(self) except -1:
        """Allocate the bodies that a received header announces."""
        cdef const char *data = self.header
        cdef int64_t count, size
        cdef Py_ssize_t i
        memcpy(&count, data + len(self.header) - 8, 8)
        for i in range(count):
            memcpy(&size, data + len(self.header) - 8 * (1 + count - i), 8)
            self.bodies.append(empty((size,), BYTE))
        return 0


cdef Parcel parcel_with(header):
    cdef Parcel parcel = Parcel.__new__(Parcel)
    parcel.header, parcel.bodies = header, []
    return parcel


cdef Parcel parcel_of(value, bint is_tree):
    """Pickle a value, without copying its large contiguous arrays.

    If it `is_tree`, containers that cannot be pickled are replaced with like ones.
    """
    cdef Parcel parcel = parcel_with(None)
    try:
        data = (pickling.dumps_tree if is_tree else pickle.dumps)(value, 5, buffer_callback=parcel)
    except (AttributeError, TypeError, pickle.PicklingError) as error:
        raise InvalidArgumentError(f"the value cannot be sent to other ranks: {error}") from error
    sizes = [*map(len, parcel.bodies), len(parcel.bodies)] if parcel.bodies else None
    parcel.header = data + (b"\0" * 8 if sizes is None else np.array(sizes, np.int64).tobytes())
    return parcel


cdef dict open_parcels(Link link, dict sent, dict received, bint to_all, bint last):
    """Move the bodies of parcels whose headers have arrived. Returns their values by sender."""
    cdef Parcel parcel
    for parcel in received.values():
        parcel.make_room()
    sends = [(peer, body) for peer, parcel in sent.items() for body in parcel.bodies]
    receives = [(peer, body) for peer, parcel in received.items() for body in parcel.bodies]
    if sends or receives or not to_all:
        move_bytes(link, sends, receives, to_all)
    if last:  # No agreement follows, at which a failure to unpickle could be reported.
        link.progress = DONE
    return {peer: (pickle.loads(parcel.header, buffers=parcel.bodies) if parcel.bodies else
                   pickle.loads(parcel.header))
            for peer, parcel in received.items()}


cdef list gather_values(Link link, value, bint is_tree, int64_t digest, bint last=False):
    """A list of every rank's value, or None if the ranks' digests differ.

    This rank's own value is not copied. A short header travels with the agreement, which is then
    the only round.
    """
    cdef Parcel own = parcel_of(None if link.c.size == 1 else value, is_tree)
    cdef size_t size = len(own.header)
    cdef list sends = [], receives = []
    cdef dict received = {}
    if size <= link.c.note_bytes:
        link.check_in_step()
        memcpy(tc_note_of(&link.c, link.c.rank, TC_OUT), <const char *>own.header, size)
    else:
        sends.append((link.c.rank, own.header))
    if not link.agree(digest, size):
        return None
    for rank in range(link.c.size):
        size = <size_t>link.c.ballots[rank].amount
        if rank != link.c.rank and size <= link.c.note_bytes:
            received[rank] = parcel_with(tc_note_of(&link.c, rank, TC_COMMON_IN)[:size])
        elif rank != link.c.rank:
            receives.append((rank, bytearray(size)))
            received[rank] = parcel_with(receives[len(receives) - 1][1])
    if sends or receives:
        move_bytes(link, sends, receives, True)
    received = open_parcels(link, {link.c.rank: own}, received, True, last)
    return [received.get(rank, value) for rank in range(link.c.size)]


cdef dict swap_values(Link link, dict values, int64_t digest):
    """Send a value to each of some ranks, and return those that arrive, both by rank.

    It returns None if the ranks' digests differ.
    """
    cdef Parcel parcel
    cdef dict sent = {peer: parcel_of(value, False) for peer, value in values.items()}
    sizes = gather_values(link, {peer: len(parcel.header) for peer, parcel in sent.items()}, False,
                          digest)
    if sizes is None:
        return None
    cdef dict received = {peer: parcel_with(bytearray(theirs[link.c.rank]))
                          for peer, theirs in enumerate(sizes) if link.c.rank in theirs}
    move_bytes(link, [(peer, parcel.header) for peer, parcel in sent.items()],
               [(peer, parcel.header) for peer, parcel in received.items()], False)
    return open_parcels(link, sent, received, False, False)
