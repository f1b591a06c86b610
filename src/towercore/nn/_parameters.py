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
    variable: Variable
    regularizer: Regularizer | None
    collections: frozenset[str]
    # Towers make the same calls, so each of them may take part once in "creating" it.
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


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: Status | None = None  # of the last tower that took the lock


class _Creation:
    """The lock under which parameters are made, and a token that changes whenever one is."""

    def __init__(self) -> None:
        self.token = object()
        self.renew()

    def renew(self) -> None:
        self._gate, self._renewal = _Gate(), threading.RLock()

    def gate(self) -> _Gate:
        """A tower that was left behind in an initializer may keep its lock, so that is replaced."""
        with self._renewal:
            if self._gate.holder is not None and self._gate.holder.is_abandoned:
                self._gate = _Gate()
            return self._gate


creation = _Creation()
# True while a stream looks its model over, when a missing parameter is refused and not made.
is_serving = ContextVar("towercore.serving", default=False)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=creation.renew)


def glorot(shape: tuple[int, ...], dtype: np.dtype[Any], rng: "np.random.Generator") -> Any:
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


def as_shape(shape: Any, path: str) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    result = tuple(_checks.integer(size, f"{path}: a size") for size in sizes)
    if result and min(result) < 0:
        raise InvalidArgumentError(f"{path}: expected no negative size, got shape {result}")
    return result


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
