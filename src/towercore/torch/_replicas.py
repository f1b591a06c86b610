"""Copies of a module on towers, and the mean of their gradients."""

import math
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from towercore import _checks
from towercore._kernels.arrays import IndexedSlices, copy_into
from towercore.distribute._context import current_tower_context, refuse_in_tower
from towercore.distribute._group import Group, check_lone_weight
from towercore.distribute._values import PerDevice
from towercore.errors import ContextError, InvalidArgumentError
from towercore.strategies import current_strategy
from towercore.torch import _buffers
from towercore.torch._copies import copy_of

_Module = TypeVar("_Module", bound=nn.Module)

# The kinds of a gradient. The mean is of the highest kind that any tower has.
_ABSENT, _SPARSE, _DENSE = range(3)


def replicate(module: _Module) -> PerDevice[_Module]:
    """A deep copy of a module for each tower of the current strategy, in that tower's memory.

    Hooks, closures and tied tensors are copied too, so that a replica trains as the module would.
    What a closure keeps apart from the module, such as a log, is shared. The original is left as it
    is. Under MPI, all ranks call this, and all copies get rank 0's dense parameters and buffers.

    Raises
    ------
    InvalidArgumentError
        If the module has lazy parameters; or, with the path to it, if something cannot be copied,
        or a copy would still reach the original, as through a global variable.

    Examples
    --------
    >>> import torch
    >>> with tc.MirroredStrategy(2):
    ...     first, second = tc.torch.replicate(torch.nn.Linear(3, 1)).values
    >>> first.weight is second.weight, torch.equal(first.weight, second.weight)
    (False, True)
    """
    refuse_in_tower("replicate")
    strategy = current_strategy()

    def replicate() -> _Module:
        _check_module(module)
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            raise InvalidArgumentError(
                "the module has lazy parameters, which each tower would initialise differently; "
                "call it on an example first"
            )
        replica, context = copy_of(module), current_tower_context()
        if context is not None and strategy._group.spans_processes:
            tensors = _buffers.dense([*replica.named_parameters(), *replica.named_buffers()])
            for name, tensor in tensors.items():  # one by one, since they may overlap
                context.broadcast({name: tensor}, out={name: tensor})
        return replica

    return strategy.for_each_tower(replicate)


def all_reduce_gradients(module: nn.Module, *, weight: Any = None) -> None:
    """Replace each `.grad` of a tower's replica with the mean over all towers, in place.

    Call it in every tower, between ``backward()`` and the optimizer's step. A gradient that is None
    counts as zeros, and stays None only if it is on all towers. The mean is sparse if no tower's
    gradient is dense. Towers may share only parameters that need no gradient.

    Dense buffers that differ between the towers become equal too: floats take the weighted mean,
    and others the first tower's values. As under DDP, batch norm and hooks see only their own
    shard.

    Parameters
    ----------
    module : torch.nn.Module
        This tower's copy, from `replicate`.
    weight : number, optional
        This tower's weight. If its loss is a mean over its rows, then with the number of those the
        result is the gradient of the whole batch. A tower of weight 0 is left out, so an empty
        shard may leave any gradients, even NaN.
    """
    _check_module(module)
    context = current_tower_context()
    if context is None:
        if current_strategy().num_towers > 1:
            raise ContextError("all_reduce_gradients must be called inside for_each_tower")
        return check_lone_weight(weight)
    parameters = dict(module.named_parameters())
    own = np.array([_kind_of(name, p.grad) for name, p in parameters.items()], np.int8)
    if is_left_out := weight is not None and _checks.number(weight, "weight") == 0:
        own[:] = _ABSENT
    trained = {id(p) for p in parameters.values() if p.requires_grad}
    seat, call = context._seat_for("all_reduce_gradients"), "all_reduce_gradients(...)"
    buffers = _buffers.Buffers(module)
    kinds, have_same_buffers = seat.meet(call, _common_kinds, None, (trained, own, buffers.digest))
    if not have_same_buffers:
        buffers.agree(context, weight, not is_left_out)
    dense, sparse, unused = {}, {}, []
    for (name, parameter), kind in zip(parameters.items(), kinds.tolist(), strict=True):
        grad = parameter.grad
        if kind == _DENSE:
            dense[name] = _made_dense(parameter, grad)
        elif kind == _SPARSE:
            sparse[name] = None if grad is None or is_left_out else _as_slices(grad)
        elif is_left_out:
            unused.append(parameter)
    means = context.all_reduce(sparse, "mean", weight=weight) if sparse else {}
    context.all_reduce(dense, "mean", weight=weight, out=dense)
    for name, grad in dense.items():
        if grad is not parameters[name].grad:
            parameters[name].grad = grad
    for name, mean in means.items():
        parameters[name].grad = _as_sparse(mean, parameters[name])
    for parameter in unused:
        parameter.grad = None
    return None


def _check_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, got a {type(module).__name__}")


def _kind_of(name: str, grad: Tensor | None) -> int:
    if grad is None:
        return _ABSENT
    if grad.layout not in (torch.strided, torch.sparse_coo):
        raise InvalidArgumentError(f"{name}: expected a dense or COO gradient, got {grad.layout}")
    return _SPARSE if grad.is_sparse else _DENSE


def _common_kinds(group: Group, payloads: list[Any], option: None) -> list[Any]:
    """At the meeting: the kind of each mean gradient, and whether all towers' buffers are equal."""
    identities, kinds, digests = zip(*payloads, strict=True)
    if len(set().union(*identities)) < sum(map(len, identities)):
        raise InvalidArgumentError(
            "several towers have the very same module or parameter, and so have added to the "
            "same gradients; give each its own with tc.torch.replicate"
        )
    # The maxima of the digests and of their negatives cancel only if all digests are equal.
    trees = [
        {"parameters": own, "buffers": np.array([digest, -digest])}
        for own, digest in zip(kinds, digests, strict=True)
    ]
    most = group.reduce(trees, "max", last=True)
    return [(most["parameters"], most["buffers"].sum() == 0)] * len(kinds)


def _made_dense(parameter: Tensor, grad: Tensor | None) -> Tensor:
    """The gradient itself if the mean can be written to it, or else a new tensor."""
    if grad is None:
        return torch.zeros_like(parameter, dtype=_grad_dtype(parameter))
    grad = grad.detach() if grad.requires_grad else grad
    if grad.is_sparse:
        return grad.to_dense()
    return grad.clone() if grad.is_conj() or grad.is_neg() or 0 in grad.stride() else grad


def _grad_dtype(parameter: Tensor) -> torch.dtype:
    return parameter.grad_dtype or parameter.dtype


def _as_slices(grad: Tensor) -> IndexedSlices:
    """A COO gradient as `IndexedSlices`, with all its sparse dimensions flattened into one."""
    grad = grad.detach().coalesce()
    shape, count = tuple(grad.shape), grad.sparse_dim()
    rows = np.ravel_multi_index(tuple(grad.indices().numpy()), shape[:count])
    return IndexedSlices(rows, grad.values(), (math.prod(shape[:count]), *shape[count:]))


def _as_sparse(mean: IndexedSlices, parameter: Tensor) -> Tensor:
    shape = tuple(parameter.shape)
    indices = np.unravel_index(mean.indices, shape[: len(shape) + 1 - len(mean.dense_shape)])
    values = torch.empty(mean.values.shape, dtype=_grad_dtype(parameter))
    copy_into(values, mean.values)  # PyTorch cannot read NumPy's bfloat16.
    return torch.sparse_coo_tensor(
        torch.from_numpy(np.stack(indices)), values, shape, check_invariants=False
    )
