"""The model in a saved stream, whose operations the C library has read."""

import json
import math
import os
import stat
from functools import partial
from typing import Any, Self

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import flatten, map_leaves
from towercore._kernels.runtime import current_node
from towercore.errors import InvalidArgumentError
from towercore.nn._dense import checked_ids
from towercore.nn._fields import Fields
from towercore.nn._layer import Layer
from towercore.nn._tuples import LSTMState
from towercore.nn.program._forms import Form, Leaf, Tree, TupleForm
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._stream_builder import StreamBuilder

_FLOATS: dict[int, np.dtype[Any]] = {4: np.dtype(np.float32), 8: np.dtype(np.float64)}
_MOST_AXES = 32
_MOST_LEVELS = 64  # of containers inside each other


def described(tree: Any) -> Any:
    """A tree of values or of a state's leaves, as the description in a file holds it."""
    if isinstance(tree, dict):
        return ["dict", {name: described(part) for name, part in tree.items()}]
    if isinstance(tree, list | tuple):
        return [type(tree).__name__, [described(part) for part in tree]]
    if tree is None:
        return None
    if getattr(tree, "fields", None):
        return ["fields", dict(tree.fields)]
    kind = "narrowed" if getattr(tree, "narrows", False) else "array"
    return [kind, tree.shape, tree.dtype.itemsize]


def _shape(sizes: Any) -> tuple[int, ...]:
    if len(sizes) > _MOST_AXES or not all(type(size) is int and size > 0 for size in sizes):
        raise ValueError
    return tuple(sizes)


def _tree_of_values(node: Any, levels: int = _MOST_LEVELS) -> Any:
    kind, parts, *rest = node
    if not levels:
        raise ValueError
    if kind == "array":
        return Value(_shape(parts), _FLOATS[rest[0]])
    if kind == "fields":
        return Value(Fields.of({name: _shape(shape) for name, shape in parts.items()}), _FLOATS[4])
    if kind == "dict":
        return {name: _tree_of_values(part, levels - 1) for name, part in parts.items()}
    if kind == "list":
        return [_tree_of_values(part, levels - 1) for part in parts]
    raise ValueError


def _leaf(node: Any, name: str) -> Leaf:
    kind, shape, itemsize = node
    leaf = Leaf("Stream", name, _shape(shape), _FLOATS[itemsize])
    leaf.narrows = {"array": False, "narrowed": True}[kind]
    return leaf


def _form(node: Any, levels: int = _MOST_LEVELS) -> Form:
    kind, parts, *_ = node
    if not levels:
        raise ValueError
    if kind == "dict":
        return Tree("Stream", {name: _leaf(part, name) for name, part in parts.items()})
    if kind == "LSTMState":
        pair: list[Form] = [_leaf(part, name) for name, part in zip("hc", parts, strict=True)]
        return TupleForm("Stream", "an LSTMState(h, c)", pair, LSTMState)
    if kind == "tuple":
        forms = [_form(part, levels - 1) for part in parts]
        return TupleForm("Stream", f"a tuple of {len(forms)} states", forms)
    return _leaf(node, "h")


class SavedModel(Layer):
    """A layer that runs only in a stream, made from the `contents` of a saved stream's file."""

    batch_first = False

    def __init__(self, contents: bytes) -> None:
        super().__init__(None)
        self.contents = contents
        saved = self._saved()
        # The C reader ignores the description, so it is checked against the program here.
        try:
            source, outputs, form = self._trees()
            values: list[Any] = [source, *flatten(outputs)[0]]
            leaves = [] if form is None else flatten(form.outline)[0]
            found = [(math.prod(each.shape), each.dtype.itemsize) for each in values + leaves]
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            found = None
        # An operation's state has the type of its target.
        itemsizes = [
            itemsize
            for (*_, count), (_, itemsize) in zip(saved.operations, saved.values[1:], strict=True)
            for _ in range(count)
        ]
        expected = [saved.values[i] for i in (0, *saved.outputs)]
        expected += [(n // size, size) for n, size in zip(saved.leaf_bytes, itemsizes, strict=True)]
        if found != expected or len(leaves) != len(itemsizes):
            raise InvalidArgumentError("it is damaged: its description does not fit its program")
        self._recurrent = form is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedModel, (self.contents,)

    @classmethod
    def read(cls, path: str) -> Self:
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size > kernels.MAX_FILE_BYTES:
                raise InvalidArgumentError("it is no regular file of at most 2 GiB")
            with open(path, "rb") as file:
                return cls(file.read())
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"Stream.load: cannot use {path}: {error}") from None

    def _saved(self) -> kernels.Saved:
        saved: kernels.Saved | None = kernels.cached(self, current_node())
        if saved is None:
            stamp, saved = kernels.Stamp(self), kernels.Saved(self.contents)
            kernels.remember(self, current_node(), stamp, saved)
        return saved

    def _trees(self) -> tuple[Value, Any, Form | None]:
        """New values for the input and the outputs, and a new form of the state."""
        description = json.loads(self._saved().description)
        source, outputs, state = (description[key] for key in ("input", "outputs", "state"))
        return (
            _tree_of_values(source),
            _tree_of_values(outputs),
            None if state is None else _form(state),
        )

    def _starting_state(self, rows: int) -> Any:
        form = self._trees()[2]
        return form and map_leaves(lambda v: np.zeros((rows, *v.shape), v.dtype), form.outline)

    def _num_ids(self) -> int:
        return self._saved().num_ids

    def _label(self) -> str:
        return "Stream"

    def _append_operations(self, builder: StreamBuilder, x: Value) -> Any:
        saved, (source, outputs, form) = self._saved(), self._trees()
        if saved.num_ids:
            builder.ids_of(x, partial(checked_ids, self), saved.num_ids)
        found, expected = (dict(each.fields or ()) or each.shape for each in (x, source))
        if found != expected or not (saved.num_ids or x.dtype == source.dtype):
            dtype = "integers" if saved.num_ids else source.dtype
            raise InvalidArgumentError(
                f"Stream: expected x whose rows are {expected} of {dtype}, got {found} of {x.dtype}"
            )
        values = [x, *[Value((size,), _FLOATS[itemsize]) for size, itemsize in saved.values[1:]]]
        for position, value in zip(saved.outputs, flatten(outputs)[0], strict=True):
            values[position] = value
        if form is not None:
            builder.forms.append(form)
            builder.leaves += flatten(form.outline)[0]
        first = 0
        for index, (kind, one, other, count) in enumerate(saved.operations):
            detail = saved.detail(index)
            packing = kernels.Packing({}, lambda _, detail=detail: detail, lambda _: b"")  # type: ignore[misc]
            inputs, leaves = (values[one], values[other]), slice(first, first := first + count)
            builder.operations.append(
                Operation(
                    kind, inputs, (values[index + 1],), packing, builder.labels, leaves=leaves
                )
            )
        return outputs
