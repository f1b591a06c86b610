"""How a layer's parameters are made and described."""

import enum
import math
import os
import threading
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import as_array
from towercore._kernels.exchange import Status
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.strategies import current_strategy

Initializer = Callable[[tuple[int, ...], np.dtype[Any], "np.random.Generator"], Any]
Regularizer = Callable[[NDArray[Any]], tuple[Any, Any]]


class Reuse(enum.Enum):
    """Whether `Layer.get_parameter` may create a parameter, return one that exists, or both.

    Examples
    --------
    >>> [reuse.name for reuse in tc.nn.Reuse]
    ['REUSE_OR_CREATE', 'CREATE_ONLY', 'REUSE_ONLY']
    """

    REUSE_OR_CREATE = enum.auto()
    CREATE_ONLY = enum.auto()
    REUSE_ONLY = enum.auto()


@dataclass(eq=False)
class Parameter:
    """A layer's variable, with what `get_parameter` was told about it."""

    variable: Variable
    regularizer: Regularizer | None
    collections: frozenset[str]
    # The towers that have asked for it with CREATE_ONLY. All make the same calls, so each may once.
    creators: set[int] = field(default_factory=set)

    def penalty(self) -> tuple[Any, Any]:
        """The regularizer's loss and gradient."""
        assert self.regularizer is not None
        result = self.regularizer(self.variable.value)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InvalidArgumentError(
                f"{self.variable.name}: expected (loss, gradient) from the regularizer, "
                f"got {type(result).__name__}"
            )
        return result[0], result[1]


class _HeldLock:
    """A lock, and the status of the call of the last tower that took it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: Status | None = None


class _Creation:
    """The lock under which parameters are made, and a token that changes whenever one is."""

    def __init__(self) -> None:
        self.token = object()
        self.renew()

    def renew(self) -> None:
        self._held, self._renewal = _HeldLock(), threading.RLock()

    def held_lock(self) -> _HeldLock:
        """The lock. It is replaced if an abandoned tower, stuck in an initializer, may hold it."""
        with self._renewal:
            if self._held.holder is not None and self._held.holder.is_abandoned:
                self._held = _HeldLock()
            return self._held


creation = _Creation()
# True while a stream builds its program. A missing parameter is then refused, and not created.
is_serving = ContextVar("towercore.serving", default=False)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=creation.renew)


def glorot(shape: tuple[int, ...], dtype: np.dtype[Any], rng: "np.random.Generator") -> Any:
    """Glorot's uniform initializer. Integers and bools start as zeros."""
    if dtype.kind in "biu":
        return np.zeros(shape, dtype)
    fan_in, fan_out = (shape * 2)[-2:] if shape else (1, 1)
    limit = math.sqrt(6 / max(1, (fan_in + fan_out) * math.prod(shape[:-2])))
    return rng.uniform(-limit, limit, shape)


def zeros(shape: tuple[int, ...], dtype: np.dtype[Any], rng: "np.random.Generator") -> Any:
    return np.zeros(shape, dtype)


def as_dtype(dtype: Any, path: str) -> np.dtype[Any]:
    if dtype is None:  # which NumPy would take for float64
        raise InvalidArgumentError(f"{path}: dtype must be a dtype, got None")
    result = _checks.dtype(dtype, f"{path}: dtype")
    return result if result.isnative else result.newbyteorder("=")


def create_parameter(
    path: str,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    initializer: Initializer | None,
    regularizer: Regularizer | None,
    trainable: bool,
    collections: Iterable[str],
) -> Parameter:
    _checks.function(initializer, f"{path}: initializer", optional=True)
    _checks.function(regularizer, f"{path}: regularizer", optional=True)
    names = frozenset([collections] if isinstance(collections, str) else collections)
    seed = np.random.SeedSequence(current_strategy().seed, spawn_key=tuple(path.encode()))
    made = (initializer or glorot)(shape, dtype, np.random.default_rng(seed))
    value = as_array(made, f"{path}: the initializer's result")
    if value.shape != shape:
        raise InvalidArgumentError(
            f"{path}: expected shape {shape} from the initializer, got {value.shape}"
        )
    variable = Variable(value.astype(dtype, copy=False), name=path, trainable=trainable)
    return Parameter(variable, regularizer, names)
