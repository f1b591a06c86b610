"""Each method of a process group in shared memory, as what every rank sends and receives.

A function has the method's name, and takes the segment, the method's data and its options.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from towercore import _checks
from towercore._kernels.ops.copy import copy_into
from towercore.errors import InvalidArgumentError
from towercore.reduction import reduce as reduce_trees
from towercore.torch import _exchanges
from towercore.torch._exchanges import Parcels, exchange, for_each_rank, pieces
from towercore.torch._segment import Segment

_Tensors = list[Tensor]
_SCATTERING = "reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"
REDUCTIONS = frozenset(["allreduce", "allreduce_coalesced", "reduce", *_SCATTERING])


class Reducing(NamedTuple):
    """The options of one of the `REDUCTIONS`."""

    op: Any
    label: str
    is_for_mean: bool
    root: Any


def _lone(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"expected one tensor for each process, got {len(items)}")
    return items[0]


def _check_counts(link: Segment, call: str, outputs: list[Any], inputs: list[Any]) -> None:
    """Before the first of a coalesced call's parts, so that no rank is left with one more."""
    with link.preparing(call):
        if len(outputs) != len(inputs):
            raise InvalidArgumentError(f"got {len(inputs)} inputs, but {len(outputs)} outputs")


def barrier(link: Segment, opts: Any) -> None:
    link.agree("barrier()")


def allreduce(link: Segment, tensors: _Tensors, how: Reducing) -> None:
    call = f"all_reduce({how.label})"
    if len(tensors) > 1:  # Gloo takes them as the parts of further ranks.
        with link.preparing(call):
            total = reduce_trees(tensors, how.op)
        _exchanges.all_reduce(link, call, how.op, [total], True)
        for tensor in tensors:
            copy_into(tensor, total)
    else:
        _exchanges.all_reduce(link, call, how.op, tensors, True)


def allreduce_coalesced(link: Segment, tensors: _Tensors, how: Reducing) -> None:
    _exchanges.all_reduce(link, f"all_reduce_coalesced({how.label})", how.op, tensors, True)


def reduce(link: Segment, tensors: _Tensors, how: Reducing) -> None:
    call = f"reduce({how.label}, dst={how.root})"
    with link.preparing(call):
        keeps = _checks.between(how.root, 0, link.size - 1, "dst") == link.rank
        _lone(tensors)
    _exchanges.all_reduce(link, call, how.op, tensors, keeps)


def broadcast(link: Segment, tensors: _Tensors, opts: Any) -> None:
    """Gloo takes several tensors from a rank, and fills all from the one at `rootTensor`."""
    root, position = opts.rootRank, opts.rootTensor

    def plan() -> tuple[Parcels, Parcels]:
        own = tensors[_checks.between(position, 0, len(tensors) - 1, "rootTensor")]
        if _checks.between(root, 0, link.size - 1, "src") != link.rank:
            return {}, {root: own}
        return {to: own for to in range(link.size) if to != root}, {}

    exchange(link, f"broadcast(src={root})", plan, True)
    for tensor in tensors[:position] + tensors[position + 1 :]:
        copy_into(tensor, tensors[position])


def gather(link: Segment, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    root = opts.rootRank

    def plan() -> tuple[Parcels, Parcels]:
        is_root = _checks.between(root, 0, link.size - 1, "dst") == link.rank
        receives = for_each_rank(link, _lone(outputs), "gather_list") if is_root else {}
        return {root: _lone(inputs)}, receives

    exchange(link, f"gather(dst={root})", plan)


def scatter(link: Segment, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> None:
    root = opts.rootRank

    def plan() -> tuple[Parcels, Parcels]:
        is_root = _checks.between(root, 0, link.size - 1, "src") == link.rank
        sends = for_each_rank(link, _lone(inputs), "scatter_list") if is_root else {}
        return sends, {root: _lone(outputs)}

    exchange(link, f"scatter(src={root})", plan)


def _all_gather(link: Segment, arguments: Callable[[], tuple[_Tensors, Tensor]]) -> None:
    def plan() -> tuple[Parcels, Parcels]:
        outputs, own = arguments()
        return dict.fromkeys(range(link.size), own), for_each_rank(link, outputs, "output")

    exchange(link, "all_gather()", plan, True)


def allgather(link: Segment, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    _all_gather(link, lambda: (_lone(outputs), _lone(inputs)))


def allgather_coalesced(link: Segment, lists: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    for outputs in lists:
        _check_counts(link, "all_gather()", outputs, inputs)
    for position, own in enumerate(inputs):
        allgather(link, [[outputs[position] for outputs in lists]], [own], opts)


def all_gather_single(link: Segment, output: Tensor, input: Tensor, opts: Any) -> None:
    _all_gather(link, lambda: (pieces(link, output, "output"), input))


def all_gather_single_coalesced(
    link: Segment, outputs: _Tensors, inputs: _Tensors, opts: Any
) -> None:
    _check_counts(link, "all_gather()", outputs, inputs)
    for output, input in zip(outputs, inputs, strict=True):
        all_gather_single(link, output, input, opts)


def reduce_scatter(link: Segment, outputs: _Tensors, inputs: list[_Tensors], how: Reducing) -> None:
    call = f"reduce_scatter({how.label})"
    _check_counts(link, call, outputs, inputs)
    for output, parts in zip(outputs, inputs, strict=True):
        _exchanges.reduce_scatter(link, call, how.op, output, parts.copy)


def reduce_scatter_single(link: Segment, output: Tensor, input: Tensor, how: Reducing) -> None:
    parts = functools.partial(pieces, link, input, "input")
    _exchanges.reduce_scatter(link, f"reduce_scatter({how.label})", how.op, output, parts)


def reduce_scatter_single_coalesced(
    link: Segment, outputs: _Tensors, inputs: _Tensors, how: Reducing
) -> None:
    _check_counts(link, f"reduce_scatter({how.label})", outputs, inputs)
    for output, input in zip(outputs, inputs, strict=True):
        reduce_scatter_single(link, output, input, how)


def alltoall(link: Segment, outputs: _Tensors, inputs: _Tensors, opts: Any) -> None:
    def plan() -> tuple[Parcels, Parcels]:
        return for_each_rank(link, inputs, "input"), for_each_rank(link, outputs, "output")

    exchange(link, "all_to_all()", plan)


def all_to_all_single(
    link: Segment, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any
) -> None:
    def plan() -> tuple[Parcels, Parcels]:
        sends = pieces(link, input, "input", input_sizes)
        receives = pieces(link, output, "output", output_sizes)
        return for_each_rank(link, sends, "input"), for_each_rank(link, receives, "output")

    exchange(link, "all_to_all()", plan)
