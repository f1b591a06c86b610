"""Gives a tower a generator of its own, once it saves or restores PyTorch's random state.

PyTorch has one generator for the process, so a state that a tower restores would not give it the
same numbers again: other towers draw in between. `torch.utils.checkpoint` relies on just that, to
repeat dropout's masks. The tower keeps its generator until its function returns.

PyTorch has no hook for this. So the functions of `torch.random` that get and set the state are
redirected. When a tower first calls one, each random operator also gets a kernel that passes it the
tower's generator.
"""

import functools
import threading
import types
from contextvars import ContextVar
from typing import Any

from towercore import _process
from towercore.distribute._context import current_tower_context

_KEY = "BackendSelect"  # below all tracers and modes, and just above the CPU's kernels
_own: ContextVar[Any] = ContextVar("generator", default=None)
_libraries: list[Any] = []
_lock = threading.Lock()


@functools.cache
def watch() -> None:
    """Redirect `torch.random` once it is imported. A strategy of several towers calls this."""
    _process.after_import("torch", _install)


class _GeneratorSwitch:
    """Stands in for the default generator, in the functions of `torch.random`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch

    def __getattr__(self, name: str) -> Any:
        own = _generator(self._torch) if name in ("get_state", "set_state") else _own.get()
        return getattr(self._torch.default_generator if own is None else own, name)


def _install(torch: Any) -> None:
    """Replace the generator in `torch.random`'s globals. From outside, it is still the real one."""
    vars(torch.random)["default_generator"] = _GeneratorSwitch(torch)
    real = property(lambda _: torch.default_generator)
    torch.random.__class__ = type("module", (types.ModuleType,), {"default_generator": real})


def _generator(torch: Any) -> Any:
    """The running tower's generator, made on first use. A lone tower has None."""
    context = current_tower_context()
    if _own.get() is None and context is not None and len(context.strategy.devices) > 1:
        with _lock:
            if not _libraries:
                _libraries.append(_kernels(torch))
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            seed = torch.empty((), dtype=torch.int64, device="cpu").random_().item()
        _own.set(torch.Generator().manual_seed(seed))
    return _own.get()


def _kernels(torch: Any) -> Any:
    """Register a kernel for each operator that takes a generator. Dropout, say, calls one."""
    core, library = torch._C, torch.library.Library("aten", "IMPL")
    below = core._dispatch_keyset_full_after(getattr(core.DispatchKey, _KEY))

    def kernel(overload: Any, position: int, keys: Any, *args: Any, **named: Any) -> Any:
        given = args[position] if len(args) > position else named.get("generator")
        is_default = given is None or given._cdata == torch.default_generator._cdata
        if is_default and keys.has(core.DispatchKey.CPU):
            args, named["generator"] = args[:position], _own.get()
        return overload.redispatch(keys & below, *args, **named)

    for schema in core._jit_get_all_schemas():
        space, _, name = schema.name.partition("::")
        names = [argument.name for argument in schema.arguments] if space == "aten" else []
        if "generator" in names:
            overload = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
            has_kernel = functools.partial(
                core._dispatch_has_kernel_for_dispatch_key, overload.name()
            )
            if core._dispatch_has_kernel(overload.name()) and has_kernel("CPU"):
                own = functools.partial(kernel, overload, names.index("generator"))
                library.impl(overload, own, _KEY, with_keyset=True)
    return library
