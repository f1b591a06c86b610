"""The parts that a program is made of: values, operations, dropout and a call's sizes."""

import math
from typing import Any, NamedTuple

import numpy as np

from towercore.devices._device import Device
from towercore.nn._fields import Fields
from towercore.nn._inputs import Array, Shape

Gradients = dict[str, Any]

# Makes a named tuple without calling its constructor, whose Python frame would slow a single step.
new_tuple = tuple.__new__


class Value:
    """What passes between operations: an array of `shape` for each step and each row.

    A `dtype` of None is that of the call's input. With `Fields` for a shape, a row is flat.
    """

    __slots__ = ("dtype", "fields", "shape", "size")

    def __init__(self, shape: Shape | Fields, dtype: np.dtype[Any] | None) -> None:
        self.fields = shape if isinstance(shape, Fields) else None
        self.shape: Shape = (shape.size,) if isinstance(shape, Fields) else shape
        self.dtype, self.size = dtype, math.prod(self.shape)


class Operation(NamedTuple):
    """One entry of a program. drivers/operations.h lists the kinds.

    After its input, a cell reads a mask of dropout, or None, for each leaf of its state.
    """

    kind: int
    inputs: tuple[Any, ...] = ()
    outputs: tuple[Value, ...] = ()
    detail: Any = None  # the `Packing` of its weights, a gather's stretches, or what calls Python
    labels: tuple[str, ...] = ()  # of the layers that it is inside, for a trace
    is_placed: bool = False  # If not, it runs wherever the operation before it does.
    device: Device | None = None
    path: str = ""  # starts the paths of its gradients
    leaves: slice = slice(0, 0)  # its part of the leaves of the state
    origin: int = 0  # going backward, the position of the forward operation


class Dropout(NamedTuple):
    """The masks that one wrapper draws in each call, with their rates, in the order of drawing."""

    label: str
    draws: list[tuple[Value, float]]
    state_rate: float


class Course(NamedTuple):
    """What all operations of one call share. Masks are (steps, batch), in the order of running."""

    steps: int
    batch: int
    dtype: np.dtype[Any]
    keep: bool = False  # whether a backward pass may follow
    active: Array | None = None
    resets: Array | None = None
    fields: Fields | None = None  # of the input, if that was a dict
