"""The steps of the collectives in `_calls.py`, on towercore's routes and its reduction.

Each of `all_reduce`, `exchange` and `reduce_scatter` must be the last step of a guarded call.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from towercore._kernels.arrays import digest_of, empty, might_overlap
from towercore._kernels.exchange import AllReduce, collective_of
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.protocol.mismatch import ValuesMismatch
from towercore.reduction import reduce as reduce_trees

ByRank = dict[int, Tensor]
"""The tensor that a rank sends to each rank, itself included, or that it receives from each."""


def all_reduce(ranks: Group, op: str, tensors: list[Tensor], keeps: bool) -> None:
    """Reduce the tensors in place. They are written only if this rank `keeps` the result."""
    tree: Any = tensors[0] if len(tensors) == 1 else tensors
    reduction = collective_of(AllReduce, "", (op, False, False))
    ranks.run(reduction, [tree], None, [tree if keeps else None], None, True)


def exchange(ranks: Group, sends: ByRank, receives: ByRank, to_all: bool = False) -> None:
    """Send and receive one tensor for each rank listed. With `to_all`, all are sent the same one.

    Each must have the dtype and the number of values that its receiver expects.
    """
    sent = [_message(ranks.first, to, x) for to, x in sends.items()]
    expected = [_message(sender, ranks.first, x) for sender, x in receives.items()]
    routes = _routes(ranks.first, sends, receives, to_all)
    # Over all ranks this sums to 0, if each tensor that is sent is also expected.
    balance = sum(map(_digest, sent)) - sum(map(_digest, expected))
    if ranks.move(routes, to_all, balance % 2**64, may_overlap=True, last=True):
        return
    everyones = ranks.all_values([(sent, expected)])
    offered = {message[:2]: message for messages, _ in everyones for message in messages}
    for sender, to, size, dtype in (message for _, messages in everyones for message in messages):
        if (got := offered[sender, to][2:]) != (size, dtype):
            raise ValuesMismatch(
                f"in {ranks.link and ranks.link.call}, rank {to} expects {size} values of "
                f"{dtype} from rank {sender}, "
                f"which sends {got[0]} of {got[1]}"
            )
    raise AssertionError("the tensors fit")


def reduce_scatter(ranks: Group, op: str, output: Tensor, inputs: Sequence[Tensor]) -> None:
    sends = for_each_rank(ranks, inputs, "input")
    own = sends.pop(ranks.first)
    if (own.numel(), own.dtype) != (output.numel(), output.dtype):
        raise InvalidArgumentError(
            f"expected an output of {own.numel()} values of {own.dtype}, "
            f"got {output.numel()} of {output.dtype}"
        )
    own = own.reshape(output.shape)
    own = own.clone() if might_overlap([output], [own]) and not own.is_set_to(output) else own
    parts = {sender: _pooled_like(output) for sender in sends}
    exchange(ranks, sends, parts)
    reduce_trees([parts.get(rank, own) for rank in range(ranks.size)], op, out=output)


def for_each_rank(ranks: Group, tensors: Sequence[Tensor], name: str) -> ByRank:
    if len(tensors) != ranks.size:
        raise InvalidArgumentError(
            f"{name}: expected a tensor for each of the {ranks.size} ranks, got {len(tensors)}"
        )
    return dict(enumerate(tensors))


def pieces(ranks: Group, whole: Tensor, name: str, sizes: Sequence[int] = ()) -> list[Tensor]:
    """Cut a tensor into views of these lengths along its first dimension, or else equal ones."""
    if not sizes and whole.is_contiguous():
        whole = whole.view(-1)
    length = whole.size(0) if whole.dim() else 1
    if not sizes and length % ranks.size:
        raise InvalidArgumentError(f"{name}: {ranks.size} ranks cannot share a length of {length}")
    if sizes and (sum(sizes) != length or min(sizes) < 0 or not whole.dim()):
        raise InvalidArgumentError(f"{name}: the sizes {sizes} do not make a length of {length}")
    return list(whole.split_with_sizes(list(sizes) or [length // ranks.size] * ranks.size))


def _routes(rank: int, sends: ByRank, receives: ByRank, to_all: bool) -> list[Any]:
    routes: list[Any] = [(x, None, sender) for sender, x in receives.items() if sender != rank]
    outgoing = [(None, x, to) for to, x in sends.items() if to != rank]
    routes += outgoing[:1] if to_all else outgoing
    own, target = sends.get(rank), receives.get(rank)
    if own is not None and target is not None and _message(0, 0, own) == _message(0, 0, target):
        routes.append((target, own.reshape(target.shape), rank))
    return routes


def _message(sender: int, to: int, tensor: Tensor) -> tuple[int, int, int, str]:
    """What the sender and the receiver of a tensor must agree on."""
    return sender, to, tensor.numel(), str(tensor.dtype)


@functools.lru_cache(4096)
def _digest(message: tuple[int, int, int, str]) -> int:
    return digest_of(repr(message))


def _pooled_like(tensor: Tensor) -> Tensor:
    """An empty tensor from towercore's pool, since PyTorch maps fresh pages for a large one."""
    nbytes = tensor.numel() * tensor.element_size()
    if not nbytes:
        return torch.empty_like(tensor)
    return (
        torch.from_numpy(empty((nbytes,), np.dtype(np.uint8))).view(tensor.dtype).view(tensor.shape)
    )
