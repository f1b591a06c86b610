"""All-reduces flat buffers: each rank adds up one slice of every chunk, and sends that to all."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays.memory import address_of
from towercore._kernels.ops.copy import copy_past_cache
from towercore._kernels.ops.reduce import combine
from towercore.distribute.ranks._transport import Transport

CHUNK_BYTES = 1 << 22  # what arrives is added, and the sum is sent on, while both are in L3
MIN_SLICE_BYTES = 1 << 16  # with many ranks the chunk grows, so that messages stay efficient
WHOLE_BYTES = 1 << 16  # if all ranks' buffers are this small together, each adds all of them
PAIR_WHOLE_BYTES = 1 << 19  # two ranks send as much either way, and this saves them a wait

_ROUND_MESSAGES = 128  # about the most that one rank sends before it waits
_STAGED_BYTES = 1 << 14  # MPI copies a smaller message into a buffer of its own
_PAGE_BYTES = 4096
_BYTE = np.dtype(np.uint8)
_TO_ADD, _ADDED = range(2)  # message tags

Pair = tuple[NDArray[Any], NDArray[Any]]
"""A C-contiguous source, and a target of its size and dtype, which may be the same array."""


def _rounds(pairs: list[Pair], num_ranks: int) -> Iterator[list[Pair]]:
    """Flat chunks, of which small ones travel together."""
    chunks: list[Pair] = []
    room = chunk_bytes = max(CHUNK_BYTES, MIN_SLICE_BYTES * num_ranks)
    for source, target in pairs:
        read, written = source.ravel(), target.ravel()
        step = max(1, chunk_bytes // source.itemsize)
        for at in range(0, read.size, step):
            chunk = read[at : at + step]
            if chunks and (chunk.nbytes > room or len(chunks) * num_ranks >= _ROUND_MESSAGES):
                yield chunks
                chunks, room = [], chunk_bytes
            chunks.append((chunk, written[at : at + step]))
            room -= chunk.nbytes
    if chunks:
        yield chunks


class _Scratch:
    """Hands out pieces of the transport's scratch memory, for one round."""

    def __init__(self, transport: Transport) -> None:
        self._transport, self._used = transport, 0

    def beside(self, like: NDArray[Any], distance: int) -> NDArray[Any]:
        """As many bytes as `like`, which start about `distance` further into their page."""
        scratch, nbytes = self._transport.scratch, like.nbytes
        if self._used + nbytes + _PAGE_BYTES > scratch.size:  # earlier pieces keep the old one
            scratch = np.empty(2 * (self._used + nbytes + _PAGE_BYTES), _BYTE)
            self._transport.scratch = scratch
        place = address_of(like) // 16 * 16 + distance
        start = self._used + (place - address_of(scratch) - self._used) % _PAGE_BYTES
        self._used = start + nbytes
        return scratch[start : start + nbytes]


def exchange(
    transport: Transport, pairs: list[Pair], op: str, divisor: float, takes_part: list[bool]
) -> None:
    """Combine all ranks' sources into every rank's targets, in the kernel's fixed order.

    One round's sums travel together with the next round's slices, so a round costs one wait.
    """
    rank, size = transport.rank, transport.size
    send, receive = transport.send, transport.receive
    peers = [*range(rank + 1, size), *range(rank)]
    total_bytes = sum([source.nbytes for source, _ in pairs])
    whole = total_bytes <= (PAIR_WHOLE_BYTES if size == 2 else WHOLE_BYTES // size)
    requests: list[Any] = []
    for chunks in _rounds(pairs, size):
        scratch, sums = _Scratch(transport), []
        for source, target in chunks:
            sources, targets = _slices(source, size, whole), _slices(target, size, whole)
            own = sources[rank]
            partials: list[NDArray[Any] | None] = [None] * size
            for peer in peers:
                if takes_part[peer]:
                    # The sender's slice most likely has the place of `own` in its page. Within a
                    # host Linux may do the copy, which on Zen 3 is four times slower if the target
                    # is a few bytes further on.
                    arrival = partials[peer] = scratch.beside(own, _PAGE_BYTES // 2)
                    requests.append(receive(arrival, peer, _TO_ADD))
            if takes_part[rank]:
                partials[rank] = own
                if whole and own.nbytes >= _STAGED_BYTES:
                    # Lines that another core has read are slow to write again, as the sum would
                    # at once. Stores that go past the cache do not wait for them.
                    sources = [scratch.beside(own, 0)] * size
                    copy_past_cache(sources[0], own)
                for peer in peers:
                    requests.append(send(sources[peer], peer, _TO_ADD))
            sums.append((partials, targets, source.dtype))
        transport.wait(requests)

        requests = []
        for partials, targets, dtype in sums:
            combine(op, dtype, partials, divisor, targets[rank])
            for peer in () if whole else peers:
                requests.append(receive(targets[peer], peer, _ADDED))
                requests.append(send(targets[rank], peer, _ADDED))
    if requests:
        transport.wait(requests)


def _slices(chunk: NDArray[Any], count: int, whole: bool) -> list[NDArray[Any]]:
    """The bytes that each rank adds up."""
    data = chunk.view(_BYTE)
    if whole:
        return [data] * count
    share = -(-chunk.size // count) * chunk.itemsize
    return [data[at * share : (at + 1) * share] for at in range(count)]
