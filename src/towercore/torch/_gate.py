"""What shared memory and the kernels may take: plain, dense CPU tensors, in eager mode.

`_TENSOR_KEYS` and `_THREAD_KEYS` list the dispatch keys that are safe. Each of PyTorch's ways to
record or change operators adds a key to a tensor or to the thread, so even one that is not known
here sends the call to PyTorch.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from types import NoneType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _bits(names: str) -> int:
    sets = (_C.DispatchKeySet(getattr(_C.DispatchKey, name)) for name in names.split())
    return int(functools.reduce(operator.or_, sets).raw_repr())


_TYPES = frozenset([Tensor, nn.Parameter, NoneType])
_TENSOR_KEYS = _bits("CPU ADInplaceOrView AutogradCPU AutocastCPU Conjugate Negative")
_THREAD_KEYS = _bits("BackendSelect ADInplaceOrView")


def have_plain_types(tensors: Iterable[Any]) -> bool:
    """Whether each is a `Tensor`, a `Parameter` or None, and of no subclass."""
    return _TYPES.issuperset(map(type, tensors))


def is_plain(value: Any) -> bool:
    """Whether it is a dense CPU tensor that stands for nothing but its own memory."""
    return value is not None and type(value) in _TYPES and has_plain_memory(value)


def has_plain_memory(tensor: Tensor) -> bool:
    """Like `is_plain`, for a tensor that may be of a subclass."""
    return not _C._dispatch_keys(tensor).raw_repr() & ~_TENSOR_KEYS


def is_eager() -> bool:
    """Whether this thread's operators just run, with no tracer, mode or transform to see them."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or _C._dispatch_tls_local_include_set().raw_repr() & ~_THREAD_KEYS
        or forward_ad._current_level >= 0
        or (_C._is_torch_function_mode_enabled() and _has_function_mode())
    )


def _has_function_mode() -> bool:
    """A default device is such a mode too, but changes only how new tensors are made."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    return not all(isinstance(mode, DeviceContext) for mode in modes)


def uncompiled(function: _Function) -> _Function:
    """Keep `torch.compile` from compiling a function, and those it calls, when Python calls it.

    Unlike with `torch.compiler.disable`, a tracer may still follow a call into it, an eager call
    costs no more, and the compiler is not imported.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
