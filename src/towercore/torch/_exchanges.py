"""The collectives of `torch.distributed`, on towercore's schedules, in a segment's turn."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.arrays.memory import empty
from towercore._kernels.collectives.all_reduce import all_reduce as reduce_over_ranks
from towercore._kernels.collectives.delivery import move_views
from towercore.distribute._mismatch import ValuesMismatch
from towercore.errors import InvalidArgumentError
from towercore.reduction import reduce as reduce_trees
from towercore.torch._segment import Segment

Parcels = dict[int, Tensor]
"""What a rank sends to each rank, itself included, or what it receives from each."""


def all_reduce(link: Segment, call: str, op: str, tensors: list[Tensor], keeps: bool) -> None:
    """Unless this rank `keeps` the result, its tensors stay as they are."""
    tree: Any = tensors[0] if len(tensors) == 1 else tensors
    reduce_over_ranks(link.group, call, [(tree, None, tree if keeps else None)], op)


def exchange(
    link: Segment, call: str, plan: Callable[[], tuple[Parcels, Parcels]], to_all: bool = False
) -> Parcels:
    """`plan` gives what is sent and what is received. With `to_all`, all ranks are sent one tensor.

    A parcel must have the dtype and the number of values that its receiver expects.
    """
    with link.preparing(call):
        sends, receives = plan()
        sends = _apart(sends, receives, link.rank)
        sent = [_label(link.rank, to, x) for to, x in sends.items()]
        expected = [_label(sender, link.rank, x) for sender, x in receives.items()]
        routes = _routes(link.rank, sends, receives, to_all)
    balance = sum(map(_digest, sent)) - sum(map(_digest, expected))
    if move_views(link.group, call, routes, to_all, balance % 2**64):
        return receives
    everyones = link.gather(call, (sent, expected), False)
    offered = {label[:2]: label for labels, _ in everyones for label in labels}
    for sender, to, size, dtype in (label for _, labels in everyones for label in labels):
        if (got := offered[sender, to][2:]) != (size, dtype):
            raise ValuesMismatch(
                f"in {call}, rank {to} expects {size} values of {dtype} from rank {sender}, "
                f"which sends {got[0]} of {got[1]}"
            )
    raise AssertionError("the parcels fit")


def reduce_scatter(
    link: Segment, call: str, op: str, output: Tensor, inputs: Callable[[], Sequence[Tensor]]
) -> None:
    own: list[Tensor] = []

    def plan() -> tuple[Parcels, Parcels]:
        sends = for_each_rank(link, inputs(), "input")
        own.append(sends.pop(link.rank))
        if (own[0].numel(), own[0].dtype) != (output.numel(), output.dtype):
            raise InvalidArgumentError(
                f"expected an output of {own[0].numel()} values of {own[0].dtype}, "
                f"got {output.numel()} of {output.dtype}"
            )
        return sends, {sender: _pooled_like(output) for sender in sends}

    parts = exchange(link, call, plan)
    parts |= _apart({link.rank: own[0].reshape(output.shape)}, {link.rank: output}, link.rank)
    reduce_trees([parts[rank] for rank in range(link.size)], op, out=output)


def for_each_rank(link: Segment, tensors: Sequence[Tensor], name: str) -> Parcels:
    if len(tensors) != link.size:
        raise InvalidArgumentError(
            f"{name}: expected a tensor for each of the {link.size} ranks, got {len(tensors)}"
        )
    return dict(enumerate(tensors))


def pieces(link: Segment, whole: Tensor, name: str, sizes: Sequence[int] = ()) -> list[Tensor]:
    """Views of these lengths along the first dimension, or else equal ones."""
    if not sizes and whole.is_contiguous():
        whole = whole.view(-1)
    length = whole.size(0) if whole.dim() else 1
    if not sizes and length % link.size:
        raise InvalidArgumentError(f"{name}: {link.size} ranks cannot share a length of {length}")
    if sizes and (sum(sizes) != length or min(sizes) < 0 or not whole.dim()):
        raise InvalidArgumentError(f"{name}: the sizes {sizes} do not make a length of {length}")
    return list(whole.split_with_sizes(list(sizes) or [length // link.size] * link.size))


def _routes(rank: int, sends: Parcels, receives: Parcels, to_all: bool) -> list[Any]:
    routes: list[Any] = [(x, None, sender) for sender, x in receives.items() if sender != rank]
    outgoing = [(None, x, to) for to, x in sends.items() if to != rank]
    routes += outgoing[:1] if to_all else outgoing
    source, target = sends.get(rank), receives.get(rank)
    if source is not None and target is not None and _label(0, 0, source) == _label(0, 0, target):
        routes.append((target, source.reshape(target.shape), rank))
    return routes


def _label(sender: int, to: int, tensor: Tensor) -> tuple[int, int, int, str]:
    return sender, to, tensor.numel(), str(tensor.dtype)


@functools.lru_cache(4096)
def _digest(label: tuple[int, int, int, str]) -> int:
    return digest_of(repr(label))


def _apart(sends: Parcels, receives: Parcels, rank: int) -> Parcels:
    """Copy each tensor that might be overwritten before it is sent, once.

    What a rank gives itself is written last, so the tensor that receives it needs no copy.
    """
    written, own = {x.untyped_storage().data_ptr() for x in receives.values()}, receives.get(rank)

    def kept(x: Tensor) -> Tensor:
        is_safe = x.untyped_storage().data_ptr() not in written
        return x if is_safe or (own is not None and own.is_set_to(x)) else x.clone()

    distinct = {id(x): x for x in sends.values()}
    safe = {key: kept(x) for key, x in distinct.items()}
    return {to: safe[id(x)] for to, x in sends.items()}


def _pooled_like(tensor: Tensor) -> Tensor:
    """PyTorch would map fresh pages for a large one."""
    nbytes = tensor.numel() * tensor.element_size()
    if not nbytes:
        return torch.empty_like(tensor)
    return (
        torch.from_numpy(empty((nbytes,), np.dtype(np.uint8))).view(tensor.dtype).view(tensor.shape)
    )
