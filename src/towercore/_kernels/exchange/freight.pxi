# The messages of planned exchanges between towers that share no memory, which MPI carries.

cdef enum:
    PIECE_BYTES = 256 << 10  # so that one piece is copied while the next is on its way
    FREIGHT_TAG = 1  # The letters of distribute/mpi/_post.py have 0.


# With which each piece starts.
cdef struct Label:
    uint64_t run
    int sender, receiver


@cython.final
cdef class Freight:
    """A rank takes in every piece whenever it waits, and so a failed run leaves none unmatched.

    Any thread may ship and collect pieces. Only `serve` calls MPI, through the communicator `comm`.
    """

    cdef object comm, status, any_source, lock
    cdef Link link
    cdef list unsent, sending  # each item has the sending tower, and then a piece or its request
    cdef list arriving  # (rank, request, piece), in the order of their sending
    cdef dict arrived  # lists of pieces, by (run, sender, receiver)
    cdef readonly double last_news

    def __cinit__(self, mpi, comm, Link link not None):
        self.comm, self.link, self.lock = comm, link, threading.RLock()
        self.status, self.any_source = mpi.Status(), mpi.ANY_SOURCE
        self.unsent, self.sending, self.arriving, self.arrived = [], [], [], {}

    @property
    def is_busy(self):
        return bool(self.sending or self.arriving)

    cdef int ship(self, Label label, int rank, const char *data, size_t nbytes,
                  bint may_call) except -1:
        cdef size_t at, length
        for at in range(0, nbytes, PIECE_BYTES):
            length = min(nbytes - at, <size_t>PIECE_BYTES)
            piece = PyBytes_FromStringAndSize(NULL, sizeof(Label) + length)
            memcpy(<char *>piece, &label, sizeof(Label))
            memcpy(<char *>piece + sizeof(Label), data + at, length)
            self.unsent.append((label.sender, piece, rank))
            if may_call and at + length < nbytes:
                self.serve()
        return 0

    cdef bint has_sent(self, sender) except -1:
        """A piece is listed as being sent before it stops being listed as unsent."""
        for pieces in self.unsent, self.sending:
            for each in pieces[:] if pieces else ():
                if (<tuple>each)[0] == sender:
                    return False
        return True

    cdef size_t collect(self, Label label, char *place, size_t room) except? 1:
        """Copy the next piece that has arrived, if there is one, and return its size."""
        cdef list pieces = self.arrived.get((label.run, label.sender, label.receiver))
        if not pieces:
            return 0
        cdef bytearray piece = pieces.pop(0)
        room = min(room, len(piece) - sizeof(Label))
        memcpy(place, <char *>piece + sizeof(Label), room)
        return room

    def forget_before(self, run):
        with self.lock:
            self.arrived = {key: pieces for key, pieces in self.arrived.items() if key[0] >= run}

    cpdef int serve(self) except -1:
        self.lock.acquire()
        try:
            self.send()
            self.receive()
        except BaseException as error:
            self.link.stop(error)
            raise
        finally:
            self.lock.release()
        return 0

    cdef int send(self) except -1:
        while self.unsent:
            sender, piece, rank = self.unsent[0]
            self.sending.append((sender, self.comm.Isend(piece, rank, FREIGHT_TAG)))
            del self.unsent[0]
            self.last_news = tc_now()
        if self.sending:
            self.sending = [each for each in self.sending if not (<tuple>each)[1].Test()]
        return 0

    cdef probe(self):
        return self.comm.Improbe(self.any_source, FREIGHT_TAG, self.status)

    cdef int receive(self) except -1:
        """A rank's pieces may end in any order, but are delivered in that of their sending."""
        cdef Label label
        cdef list late, late_ranks
        # A probe that fails lets MPI take in messages, and only the next one finds them.
        while message := self.probe() or self.probe():
            piece = PyByteArray_FromStringAndSize(NULL, self.status.count)
            self.arriving.append((self.status.source, message.Irecv(piece), piece))
        if not self.arriving:
            return 0
        late, late_ranks = [], []
        for rank, request, piece in self.arriving:
            if rank in late_ranks or not request.Test():
                late.append((rank, request, piece))
                late_ranks += [rank] * (rank not in late_ranks)
                continue
            memcpy(&label, <char *>piece, sizeof(Label))
            self.arrived.setdefault((label.run, label.sender, label.receiver), []).append(piece)
            self.last_news = tc_now()
        self.arriving = late
        return 0
