"""What a module refers to, through its attributes, containers, hooks and closures."""

import dis
import gc
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, fx, nn

from towercore._quoting import quoted

HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}
"""A tensor's attributes that hold hooks, and the method that adds one to each."""

_SCALARS = frozenset([str, bytes, int, float, bool, complex, types.NoneType])
_ENDS = type, types.ModuleType, types.CodeType, types.FrameType, fx.Graph
_KEY = " (a key)"
_REGISTRIES = "_modules", "_parameters", "_buffers"


class References:
    """Every object that `root` leads to, by its id, nearest first.

    Without `through_keys`, one that is only a key of a dict is left out.
    """

    def __init__(self, root: object, through_keys: bool = True) -> None:
        self.objects: dict[int, Any] = {id(root): root}
        self._holders: dict[int, list[tuple[int, str]]] = {id(root): []}
        pending = [root]
        for holder in pending:
            for step, item in _steps(holder):
                if type(item) in _SCALARS or issubclass(type(item), _ENDS):
                    continue
                if step is _KEY and not through_keys:
                    continue
                if id(item) not in self.objects:
                    self.objects[id(item)], self._holders[id(item)] = item, []
                    pending.append(item)
                self._holders[id(item)].append((id(holder), step))

    def of_class(self, kind: Any) -> list[Any]:
        return [each for each in self.objects.values() if issubclass(type(each), kind)]

    def leading_to(self, targets: Iterable[object]) -> set[int]:
        """The ids of the targets, and of all objects from which one can be reached."""
        pending = [id(each) for each in targets if id(each) in self.objects]
        found = set(pending)
        while pending:
            for holder, _ in self._holders[pending.pop()]:
                if holder not in found:
                    found.add(holder)
                    pending.append(holder)
        return found

    def path(self, item: object) -> str:
        """The shortest way from the root."""
        steps, address, root = [], id(item), next(iter(self.objects))
        while address != root:
            address, step = self._holders[address][0]
            steps.append(step)
        return "module" + "".join(reversed(steps))


def referent(reference: Any) -> Any:
    """What a weak reference or a weak proxy stands for, or None."""
    if type(reference) not in weakref.ProxyTypes:
        return reference()
    try:
        return reference.__repr__.__self__
    except (AttributeError, ReferenceError):
        return None


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It is empty.
        return None


def _steps(holder: Any) -> Iterator[tuple[str, Any]]:
    """Each object that this one holds, with the words that extend a path to it."""
    kind = type(holder)
    if issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
        yield " (weakly)", referent(holder)
    elif issubclass(kind, nn.Module | Tensor):
        for name, value in vars(holder).items():
            named = value.items() if name in _REGISTRIES else [(name, value)]
            yield from ((f".{name}", item) for name, item in named)
        for name in HOOKS if issubclass(kind, Tensor) else ():
            yield from ((" (a hook)", hook) for hook in (getattr(holder, name) or {}).values())
        yield from _methods_of_forward(kind)
    elif kind is types.FunctionType:
        yield from _steps_of_function(holder)
    elif kind is dict:
        for key, value in list(holder.items()):
            if type(key) not in _SCALARS:
                yield _KEY, key
            if type(value) not in _SCALARS:
                yield f"[{quoted(key)}]", value
    elif issubclass(kind, np.ndarray):
        yield " (its memory)", holder.base
    else:
        yield from (("", item) for item in gc.get_referents(holder))


def _steps_of_function(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield f" (its variable {name})", contents(cell)
    for values in function.__defaults__, function.__kwdefaults__, function.__dict__:
        yield " (its own values)", values
    for name in _global_names(function.__code__) if _is_users(function) else ():
        value = function.__globals__.get(name)
        yield f" (the global {name})", value
        members = vars(value) if isinstance(value, type | types.ModuleType) else {}
        for inner in function.__code__.co_names:
            if issubclass(type(item := members.get(inner)), nn.Module | Tensor):
                yield f" (the global {name}.{inner})", item


def _is_users(function: types.FunctionType) -> bool:
    """Whether to follow its globals. PyTorch's caches refer to many modules, but train none."""
    return not str(function.__module__).startswith(("torch.", "towercore."))


def _methods_of_forward(kind: type) -> Iterator[tuple[str, Any]]:
    """A class's `forward`, and each of its methods that `forward` may call, however indirectly."""
    names = ["forward"]
    for name in names:
        for base in kind.__mro__:
            if type(method := vars(base).get(name)) is types.FunctionType and _is_users(method):
                yield f".{name}", method
                names += [each for each in method.__code__.co_names if each not in names]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)
