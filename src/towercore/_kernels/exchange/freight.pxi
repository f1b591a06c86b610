# Sends the messages of fills through MPI, between towers that share no memory.
# It uses link.

cdef enum:
    PIECE_BYTES = 256 << 10  # so that one piece is copied while the next is on its way
    FREIGHT_TAG = 1  # The letters of distribute/mpi/_post.py have 0.


# Each piece starts with this, since a pair of ranks carries the messages of many towers.
cdef struct Envelope:
    uint64_t run
    int sender, receiver


@cython.final
cdef class Freight:
    """A rank's queues of the pieces of messages that are leaving and arriving.

    A rank receives every piece whenever it waits, so a failed run leaves none unmatched. Any thread
    may ship and collect pieces. Only `serve` calls MPI, through the communicator `comm`.
    """

    cdef object comm, status, any_source, lock
    cdef Link link
    cdef list unsent, sending  # each item has the sending tower, and then a piece or its request
    cdef list arriving  # (rank, request, piece), in the order of their sending
    cdef dict arrived  # lists of pieces, by (run, sender, receiver)
    cdef readonly double last_news  # when a piece was last sent or received

    def __cinit__(self, mpi, comm, Link link not None):
        self.comm, self.link, self.lock = comm, link, threading.RLock()
        self.status, self.any_source = mpi.Status(), mpi.ANY_SOURCE
        self.unsent, self.sending, self.arriving, self.arrived = [], [], [], {}

    @property
    def is_busy(self):
        return bool(self.sending or self.arriving)

    cdef int ship(self, Envelope envelope, int rank, const char *data, size_t nbytes,
                  bint may_call) except -1:
        """Queue a copy of a message, in pieces. `may_call` says that this thread may call MPI."""
        cdef size_t at, length
        for at in range(0, nbytes, PIECE_BYTES):
            length = min(nbytes - at, <size_t>PIECE_BYTES)
            piece = PyBytes_FromStringAndSize(NULL, sizeof(Envelope) + length)
            memcpy(<char *>piece, &envelope, sizeof(Envelope))
            memcpy(<char *>piece + sizeof(Envelope), data + at, length)
            self.unsent.append((envelope.sender, piece, rank))
            if may_call and at + length < nbytes:
                self.serve()
        return 0

    cdef bint has_sent(self, sender) except -1:
        """Whether all of one tower's pieces have left.

        This needs no lock, since `send` adds a piece to `sending` before it takes it from `unsent`.
        """
        for pieces in self.unsent, self.sending:
            for each in pieces[:] if pieces else ():
                if (<tuple>each)[0] == sender:
                    return False
        return True

    cdef size_t collect(self, Envelope envelope, char *place, size_t room) except? 1:
        """Copy the next piece that has arrived, if there is one, and return its size."""
        cdef list pieces = self.arrived.get((envelope.run, envelope.sender, envelope.receiver))
        if not pieces:
            return 0
        cdef bytearray piece = pieces.pop(0)
        room = min(room, len(piece) - sizeof(Envelope))
        memcpy(place, <char *>piece + sizeof(Envelope), room)
        return room

    def forget_before(self, run):
        """Drop the pieces that earlier runs never collected."""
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
        """Receives may complete in any order, but each rank's pieces are delivered as they were
        sent."""
        cdef Envelope envelope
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
            memcpy(&envelope, <char *>piece, sizeof(Envelope))
            key = envelope.run, envelope.sender, envelope.receiver
            self.arrived.setdefault(key, []).append(piece)
            self.last_news = tc_now()
        self.arriving = late
        return 0
