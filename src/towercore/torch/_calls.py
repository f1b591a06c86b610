"""Each method of a process group in shared memory, as what every rank sends and receives.

A function has the method's name, and takes the ranks, the method's data and its options.
"""

from typing import Any, NamedTuple

from torch import Tensor

from towercore import _checks
from towercore._kernels.arrays import copy_into
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.reduction import reduce as reduce_trees
from towercore.torch import _exchanges
from towercore.torch._exchanges import exchange, for_each_rank, pieces

_Tensors = list[Tensor]
_SCATTERING = "reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"
REDUCTIONS = frozenset(["allreduce", "allreduce_coalesced", "reduce", *_SCATTERING])


class ReductionOptions(NamedTuple):
    """How to run one of the `REDUCTIONS`."""

    op: Any  # towercore's name for it, or None if Gloo is to run it
    label: str  # for error messages
    is_for_mean: bool  # whether it is a sum that is divided afterwards
    root: Any


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"expected one tensor for each process, got {len(items)}")
    return items[0]


def _check_counts(ranks: Group, call: str, outputs: list[Any], inputs: list[Any]) -> None:
    """Refuse a coalesced call before its first part, so that all ranks stay in step."""
    if len(outputs) != len(inputs):
        with ranks.guard(call):
            raise InvalidArgumentError(f"got {len(inputs)} inputs, but {len(outputs)} outputs")


def barrier(ranks: Group, opts: Any) -> None:
    with ranks.guard("barrier()"):
        ranks.agree(last=True)


def allreduce(ranks: Group, tensors: _Tensors, how: ReductionOptions) -> None:
    """As in Gloo, each of a rank's several tensors counts as that of a further rank."""
    with ranks.guard(f"all_reduce({how.label})"):
        totals = tensors if len(tensors) < 2 else [reduce_trees(tensors, how.op)]
        _exchanges.all_reduce(ranks, how.op, totals, True)
    for tensor in () if totals is tensors else tensors:
        copy_into(tensor, totals[0])


def allreduce_coalesced(ranks: Group, tensors: _Tensors, how: ReductionOptions) -> None:
    with ranks.guard(f"all_reduce_coalesced({how.label})"):
        _exchanges.all_reduce(ranks, how.op, tensors, True)


def reduce(ranks: Group, tensors: _Tensors, how: ReductionOptions) -> None:
    with ranks.guard(f"reduce({how.label}, dst={how.root})"):
        keeps = _checks.between(how.root, 0, ranks.size - 1, "dst") == ranks.first
        _exchanges.all_reduce(ranks, how.op, [_only(tensors)], keeps)


def broadcast(ranks: Group, tensors: _Tensors, opts: Any) -> None:
    """As in Gloo, all of a rank's several tensors are filled from the one at `rootTensor`."""
    root, position = opts.rootRank, opts.rootTensor
    with ranks.guard(f"broadcast(src={root})"):
        own = tensors[_checks.between(position, 0, len(tensors) - 1, "rootTensor")]
        if _checks.between(root, 0, ranks.size - 1, "src") != ranks.first:
            exchange(ranks, {}, {root: own}, True)
        else:
            exchange(ranks, {to: own for to in range(ranks.size) if to != root}, {}, True)
    for tensor in tensors[:position] + tensors[position + 1 :]:
        copy_into(tensor, own)


def gather(ranks: Group, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    with ranks.guard(f"gather(dst={opts.rootRank})"):
        is_root = _checks.between(opts.rootRank, 0, ranks.size - 1, "dst") == ranks.first
        receives = for_each_rank(ranks, _only(outputs), "gather_list") if is_root else {}
        exchange(ranks, {opts.rootRank: _only(inputs)}, receives)


def scatter(ranks: Group, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> None:
    with ranks.guard(f"scatter(src={opts.rootRank})"):
        is_root = _checks.between(opts.rootRank, 0, ranks.size - 1, "src") == ranks.first
        sends = for_each_rank(ranks, _only(inputs), "scatter_list") if is_root else {}
        exchange(ranks, sends, {opts.rootRank: _only(outputs)})


def _all_gather(ranks: Group, outputs: _Tensors, own: Tensor) -> None:
    receives = for_each_rank(ranks, outputs, "output")
    exchange(ranks, dict.fromkeys(range(ranks.size), own), receives, True)


def allgather(ranks: Group, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    with ranks.guard("all_gather()"):
        _all_gather(ranks, _only(outputs), _only(inputs))


def allgather_coalesced(ranks: Group, lists: list[_Tensors], inputs: _Tensors, opts: Any) -> None:
    for outputs in lists:
        _check_counts(ranks, "all_gather()", outputs, inputs)
    for position, own in enumerate(inputs):
        allgather(ranks, [[outputs[position] for outputs in lists]], [own], opts)


def all_gather_single(ranks: Group, output: Tensor, input: Tensor, opts: Any) -> None:
    with ranks.guard("all_gather()"):
        _all_gather(ranks, pieces(ranks, output, "output"), input)


def all_gather_single_coalesced(
    ranks: Group, outputs: _Tensors, inputs: _Tensors, opts: Any
) -> None:
    _check_counts(ranks, "all_gather()", outputs, inputs)
    for output, input in zip(outputs, inputs, strict=True):
        all_gather_single(ranks, output, input, opts)


def reduce_scatter(
    ranks: Group, outputs: _Tensors, inputs: list[_Tensors], how: ReductionOptions
) -> None:
    call = f"reduce_scatter({how.label})"
    _check_counts(ranks, call, outputs, inputs)
    for output, parts in zip(outputs, inputs, strict=True):
        with ranks.guard(call):
            _exchanges.reduce_scatter(ranks, how.op, output, parts)


def reduce_scatter_single(
    ranks: Group, output: Tensor, input: Tensor, how: ReductionOptions
) -> None:
    with ranks.guard(f"reduce_scatter({how.label})"):
        _exchanges.reduce_scatter(ranks, how.op, output, pieces(ranks, input, "input"))


def reduce_scatter_single_coalesced(
    ranks: Group, outputs: _Tensors, inputs: _Tensors, how: ReductionOptions
) -> None:
    _check_counts(ranks, f"reduce_scatter({how.label})", outputs, inputs)
    for output, input in zip(outputs, inputs, strict=True):
        reduce_scatter_single(ranks, output, input, how)


def _all_to_all(ranks: Group, outputs: _Tensors, inputs: _Tensors) -> None:
    exchange(ranks, for_each_rank(ranks, inputs, "input"), for_each_rank(ranks, outputs, "output"))


def alltoall(ranks: Group, outputs: _Tensors, inputs: _Tensors, opts: Any) -> None:
    with ranks.guard("all_to_all()"):
        _all_to_all(ranks, outputs, inputs)


def all_to_all_single(
    ranks: Group, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any
) -> None:
    with ranks.guard("all_to_all()"):
        sends = pieces(ranks, input, "input", input_sizes)
        _all_to_all(ranks, pieces(ranks, output, "output", output_sizes), sends)
