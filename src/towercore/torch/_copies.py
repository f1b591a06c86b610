"""Copies a module, so that the copy trains as the original would and refers to nothing of it.

`copy.deepcopy` alone shares functions and weak references, drops a parameter's hooks, separates
tensors that share memory, and refuses those that were computed. So its memo is first given a copy
of each of those, which this file calls its twin.
"""

import collections
import copy
import functools
import types
import weakref
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from towercore._quoting import shortened
from towercore.errors import InvalidArgumentError
from towercore.torch._gate import has_plain_memory
from towercore.torch._references import HOOKS, References, contents, referent

_Module = TypeVar("_Module", bound=nn.Module)
_Memo = dict[Any, Any]


def copy_of(module: _Module) -> _Module:
    found = References(module)
    tensors = found.of_class(Tensor)
    own = [*module.modules(), *module.parameters(), *module.buffers()]
    memories = {_memory_of(each) for each in module.parameters()} - {None}
    aliases = [each for each in tensors if _memory_of(each) in memories]
    _refuse_what_cannot_follow(found, found.leading_to([*own, *aliases]))
    # A closure that shares an attribute's value with the module shares its copy with the replica.
    values = (value for each in module.modules() for value in vars(each).values())
    state = [value for value in values if isinstance(value, Tensor | dict | list | set)]
    leading = found.leading_to([*own, *aliases, *state])

    memo: _Memo = {}
    counts = collections.Counter(map(_memory_of, tensors))
    with torch.inference_mode(False), torch.enable_grad():
        for tensor in sorted(tensors, key=lambda each: not each.is_leaf):
            is_tied = _memory_of(tensor) is not None and counts[_memory_of(tensor)] > 1
            if not tensor.is_leaf or (is_tied and isinstance(tensor, nn.Parameter)):
                memo[id(tensor)] = _twin_of_tensor(tensor, memo)
        functions = [f for f in found.of_class(types.FunctionType) if id(f) in leading]
        cells = _add_twins_of_functions(functions, leading, memo)
        deep = functools.partial(_deep_copy, found, memo)
        for blank in _add_twins_of_references(found, leading, memo):
            is_parametrized = nn.utils.parametrize.is_parametrized(blank)  # and so has no state
            memo[id(blank)].__setstate__(
                deep(vars(blank) if is_parametrized else blank.__getstate__())
            )
        replica: _Module = deep(module)
        for cell, twin in cells:
            twin.cell_contents = deep(cell.cell_contents)
        for function in functions:
            for name in "__defaults__", "__kwdefaults__", "__dict__":
                values = getattr(function, name)
                setattr(memo[id(function)], name, deep(values) if id(values) in leading else values)
        twins = dict(replica.named_parameters())
        for name, tensor in module.named_parameters():
            if name in twins and not twins[name].is_leaf:  # TorchScript copies by `clone`.
                memo[id(tensor)] = twins[name].detach_().requires_grad_()
        for tensor in tensors:
            if id(tensor) in memo and (tensor.is_leaf or memo[id(tensor)].requires_grad):
                _complete(memo[id(tensor)], tensor, deep)

    reached, originals = References(replica, through_keys=False), set(map(id, [*own, *aliases]))
    for address, item in reached.objects.items():
        if address in originals:
            _refuse(reached.path(item), "would still be the original's, and never train")
    return replica


def _refuse(path: str, problem: str, remedy: str = "") -> NoReturn:
    remedy = remedy or "reach it through self in a method, or keep it as a submodule"
    raise InvalidArgumentError(f"cannot replicate: {shortened(path)} {problem}; {remedy}")


def _refuse_what_cannot_follow(found: References, leading: set[int]) -> None:
    for array in found.of_class(np.ndarray):
        if id(array) in leading:
            _refuse(found.path(array), "is a NumPy view of a tensor", "keep the tensor instead")
    for tensor in found.of_class(Tensor):
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            inner = References(hook)
            if inner.of_class(torch.optim.Optimizer):
                problem = (
                    "has an optimizer, which would step before the towers' gradients are averaged"
                )
                _refuse(found.path(hook), problem, "step after all_reduce_gradients")


def _memory_of(tensor: Tensor) -> int | None:
    return tensor.untyped_storage()._cdata if has_plain_memory(tensor) else None


def _twin_of_tensor(tensor: Tensor, memo: _Memo) -> Tensor:
    """A view of a parameter becomes a view of its twin. Other computed tensors lose their graph."""
    base = tensor._base
    if not tensor.is_leaf and base is not None and base.is_leaf and base.requires_grad:
        twin = copy.deepcopy(base, memo)
        offset = twin.storage_offset() + int(tensor.storage_offset()) - base.storage_offset()
        return twin.as_strided(tensor.shape, tensor.stride(), offset)
    if not tensor.is_leaf:
        return tensor.detach().clone()
    # Unlike a parameter's copy, a plain tensor's keeps its place in the copy of its memory.
    data = copy.deepcopy(tensor.detach().as_subclass(Tensor), memo)
    return Tensor._make_subclass(type(tensor), data, tensor.requires_grad)


def _add_twins_of_functions(
    functions: list[types.FunctionType], leading: set[int], memo: _Memo
) -> list[tuple[types.CellType, types.CellType]]:
    """Returns each cell that leads to the module, with its empty twin. Other cells are shared."""
    cells: dict[int, tuple[types.CellType, types.CellType]] = {}
    for function in functions:
        closure = [
            cells.setdefault(id(cell), (cell, types.CellType()))[1]
            if id(contents(cell)) in leading
            else cell
            for cell in function.__closure__ or ()
        ]
        twin = types.FunctionType(function.__code__, function.__globals__, closure=tuple(closure))
        memo[id(function)] = functools.update_wrapper(twin, function, updated=())
    return list(cells.values())


def _add_twins_of_references(found: References, leading: set[int], memo: _Memo) -> list[Any]:
    """Copy the weak references that lead to the module.

    A module usually holds weak references to itself, so its twin must exist before its state is
    copied. Returns the modules whose twins have been left blank for that reason.
    """
    blank = []
    for reference in found.of_class((weakref.ref, *weakref.ProxyTypes)):
        target, is_proxy = referent(reference), type(reference) in weakref.ProxyTypes
        if id(target) not in leading or not (is_proxy or type(reference) is weakref.ref):
            continue
        if isinstance(target, nn.Module) and id(target) not in memo:
            memo[id(target)] = object.__new__(type(target))
            blank.append(target)
        twin = copy.deepcopy(target, memo)
        memo[id(reference)] = weakref.proxy(twin) if is_proxy else weakref.ref(twin)
    return blank


def _complete(twin: Tensor, tensor: Tensor, deep: Any) -> None:
    """Give a tensor's copy the hooks, the attributes and the gradient."""
    vars(twin).update({name: deep(v) for name, v in vars(tensor).items() if name not in vars(twin)})
    if tensor.requires_grad and tensor.is_leaf:
        twin.grad_dtype = tensor.grad_dtype
        twin.grad = None if tensor.grad is None else tensor.grad.detach().clone()
    for name, method in HOOKS.items():
        for hook in (getattr(tensor, name) or {}).values():
            # A frozen tensor keeps its hooks, but takes no new one.
            getattr(twin.requires_grad_(), method)(deep(hook))
            twin.requires_grad_(tensor.requires_grad)


def _deep_copy(found: References, memo: _Memo, value: Any) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception as error:
        # The farthest object that fails by itself is the cause.
        for item in reversed(found.objects.values()):
            try:
                copy.deepcopy(item, memo)
            except Exception:
                value = item
                break
        path = found.path(value) if id(value) in found.objects else "module"
        raise InvalidArgumentError(
            f"cannot replicate: {shortened(path)} cannot be copied: {error}"
        ) from error
