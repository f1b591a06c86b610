"""All-reduces flat buffers: each rank adds up one slice of every chunk, and sends that to all."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.reduce import finish
from towercore.distribute.mpi._channel import Channel
from towercore.distribute.mpi._library import library

CHUNK_BYTES = 1 << 22  # what arrives is added, and the sum is sent on, while both are in L3
MIN_SLICE_BYTES = 1 << 16  # with many ranks the chunk grows, so that messages stay efficient
WHOLE_BYTES = 1 << 16  # if all ranks' buffers are this small together, each adds all of them

_TO_ADD, _ADDED = range(2)  # message tags

Pair = tuple[NDArray[Any], NDArray[Any]]
"""A C-contiguous source, and a target of its size and dtype, which may be the same array."""


def _chunks(pairs: list[Pair], chunk_bytes: int) -> Iterator[tuple[Any, Any, np.dtype[Any]]]:
    for source, target in pairs:
        step = max(1, chunk_bytes // source.itemsize) * source.itemsize
        read, written = source.reshape(-1).view(np.uint8), target.reshape(-1).view(np.uint8)
        for at in range(0, read.size, step):
            yield read[at : at + step], written[at : at + step], source.dtype


def exchange(
    channel: Channel, pairs: list[Pair], op: str, divisor: float, takes_part: list[bool]
) -> None:
    """Combine all ranks' sources into every rank's targets, in the kernel's fixed order.

    One chunk's sums travel together with the next chunk's slices, so a chunk costs one wait.
    """
    rank, size, byte = channel.rank, channel.size, library().BYTE
    send, receive = channel.comm.Isend, channel.comm.Irecv
    peers = [(rank + offset) % size for offset in range(1, size)]
    requests: list[Any] = []
    for source, target, dtype in _chunks(pairs, max(CHUNK_BYTES, MIN_SLICE_BYTES * size)):
        whole = source.size * size <= WHOLE_BYTES
        share = (
            source.size if whole else -(-source.size // (size * dtype.itemsize)) * dtype.itemsize
        )
        slices = [
            slice(0, share) if whole else slice(r * share, (r + 1) * share) for r in range(size)
        ]
        own, total = source[slices[rank]], target[slices[rank]]
        stride = -(-share // 64) * 64
        if channel.scratch.size < stride * size:
            channel.scratch = np.empty(stride * size, np.uint8)

        partials: list[NDArray[Any] | None] = [None] * size
        if takes_part[rank]:
            partials[rank] = own.view(dtype)
        for peer in peers:
            if takes_part[peer]:
                arrival = channel.scratch[peer * stride : peer * stride + own.size]
                partials[peer] = arrival.view(dtype)
                requests.append(receive([arrival, byte], peer, _TO_ADD))
            if takes_part[rank]:
                requests.append(send([source[slices[peer]], byte], peer, _TO_ADD))
        channel.wait(requests)

        finish(op, partials, divisor, total.view(dtype))
        requests = []
        for peer in () if whole else peers:
            requests.append(receive([target[slices[peer]], byte], peer, _ADDED))
            requests.append(send([total, byte], peer, _ADDED))
    channel.wait(requests)
