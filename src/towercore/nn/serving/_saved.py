"""The model in a saved stream, whose operations the C library has read."""

import json
import math
import os
import stat
from typing import Any, Self

import numpy as np

from towercore._kernels.arrays.trees import flatten, map_leaves
from towercore._kernels.program import core
from towercore._kernels.runtime.threads import current_node
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields
from towercore.nn._layer import Layer
from towercore.nn._tuples import LSTMState
from towercore.nn.program._forms import Form, Group, Leaf, Tree
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._stream_builder import StreamBuilder

_FLOATS: dict[int, np.dtype[Any]] = {4: np.dtype(np.float32), 8: np.dtype(np.float64)}
_MOST_AXES = 32


def described(tree: Any) -> Any:
    """A tree of values or of a state's leaves, as JSON holds it. `_rebuilt` is the inverse."""
    if isinstance(tree, dict):
        return ["dict", {name: described(part) for name, part in tree.items()}]
    if isinstance(tree, list | tuple):
        return [type(tree).__name__, [described(part) for part in tree]]
    if tree is None:
        return None
    if getattr(tree, "fields", None):
        return ["fields", dict(tree.fields)]
    return ["array", tree.shape, tree.dtype.itemsize]


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > _MOST_AXES or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError
    return tuple(sizes)


def _rebuilt(node: Any) -> Any:
    if node is None:
        return None
    kind, parts, *rest = node
    if kind == "array":
        return Value(_shape(parts), _FLOATS[rest[0]])
    if kind == "fields":
        return Value(Fields.of({name: _shape(shape) for name, shape in parts.items()}), _FLOATS[4])
    if kind == "dict":
        return {name: _rebuilt(part) for name, part in parts.items()}
    made = [_rebuilt(part) for part in parts]
    return LSTMState(*made) if kind == "LSTMState" else {"list": list, "tuple": tuple}[kind](made)


def _form(tree: Any, name: str) -> Form:
    if isinstance(tree, Value):
        return Leaf("Stream", name, tree.shape, tree.dtype)
    if isinstance(tree, tuple):
        parts = [
            _form(part, "hc"[i] if type(tree) is LSTMState else "h") for i, part in enumerate(tree)
        ]
        return Group("Stream", f"a tuple of {len(tree)} states", parts, type(tree))
    return Tree("Stream", tree and {key: _form(part, key) for key, part in tree.items()})


class SavedModel(Layer):
    """It runs only in a stream. `contents` are the bytes of the file."""

    batch_first = False

    def __init__(self, contents: bytes) -> None:
        super().__init__(None)
        self.contents = contents
        saved = self._saved()
        try:
            source, outputs, state = self._trees()
            sizes = [(value.size, value.dtype.itemsize) for value in (source, *flatten(outputs)[0])]
            leaves = [] if state is None else flatten(_form(state, "h").outline)[0]
            is_right = sizes == [
                saved.values[i] for i in (0, *saved.outputs)
            ] and saved.leaf_bytes == [
                math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves
            ]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            is_right = False
        if not is_right:
            raise InvalidArgumentError("its description does not fit its program")
        self._recurrent = state is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedModel, (self.contents,)

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size > core.MAX_FILE_BYTES:
                raise InvalidArgumentError("it is no regular file of at most 2 GiB")
            with open(path, "rb") as file:
                return cls(file.read())
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Stream.load: cannot use {path}: {error}") from None

    def _saved(self) -> core.Saved:
        saved: core.Saved | None = core.cached(self, current_node())
        if saved is None:
            stamp, saved = core.Stamp(self), core.Saved(self.contents)
            core.remember(self, current_node(), stamp, saved)
        return saved

    def _trees(self) -> list[Any]:
        """The input, the outputs and the state, with a new `Value` for each array."""
        description = json.loads(self._saved().description)
        return [_rebuilt(description[key]) for key in ("input", "outputs", "state")]

    def _starting_state(self, rows: int) -> Any:
        return map_leaves(lambda v: np.zeros((rows, *v.shape), v.dtype), self._trees()[2])

    def _checked_ids(self, given: Any) -> Any:
        limit = self._saved().num_ids
        if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= limit):
            raise InvalidArgumentError(f"Stream: expected integer token ids in [0, {limit})")
        return given

    def _append_operations(self, builder: StreamBuilder, x: Value) -> Any:
        saved, (source, outputs, state) = self._saved(), self._trees()
        if saved.num_ids:
            builder.ids_of(x, self._checked_ids, saved.num_ids)
        found, expected = (each.fields or each.shape for each in (x, source))
        if found != expected or not (saved.num_ids or x.dtype == source.dtype):
            dtype = "integers" if saved.num_ids else source.dtype
            raise InvalidArgumentError(
                f"Stream: expected x whose rows are {expected} of {dtype}, got {found} of {x.dtype}"
            )
        values = [x, *[Value((size,), _FLOATS[itemsize]) for size, itemsize in saved.values[1:]]]
        for position, value in zip(saved.outputs, flatten(outputs)[0], strict=True):
            values[position] = value
        if state is not None:
            builder.forms.append(form := _form(state, "h"))
            builder.leaves += flatten(form.outline)[0]
        first = 0
        for index, (kind, source, other, count) in enumerate(saved.operations):
            detail = saved.detail(index)
            packing = core.Packing({}, lambda _, detail=detail: detail, lambda _: b"")  # type: ignore[misc]
            inputs, leaves = (values[source], values[other]), slice(first, first := first + count)
            builder.operations.append(
                Operation(
                    kind, inputs, (values[index + 1],), packing, builder.labels, leaves=leaves
                )
            )
        return outputs
