"""The builder of a stream's program, which has whole layers in it as well as cells."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import as_array, flatten, map_leaves
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields, joined
from towercore.nn._frames import current_frame
from towercore.nn._inputs import FLOAT32, Array
from towercore.nn._layer import Layer, Mode
from towercore.nn._parameters import is_serving
from towercore.nn.program._builder import Builder, is_built_in, is_replaced
from towercore.nn.program._forms import Started, Tree, Unreached
from towercore.nn.program._operations import Course, Operation, Value

# The methods that a call of a layer passes through, outermost first.
CALL_METHODS = ("__call__", "forward", "forward_without_context")


class Result:
    """What a call of Python returns, which need be no array unless a built-in layer reads it."""

    def __init__(self, position: int) -> None:
        self.position = position  # of that call among the operations


class _Carrying:
    """Passes a user's recurrent layer its state, which is the slice `leaves` of a run's state."""

    def __init__(self, tree: Tree, leaves: slice) -> None:
        self._tree, self._leaves = tree, leaves

    def call(self, function: Callable[[Any, Any], Any], x: Any, state: list[Any]) -> Any:
        output, after = function(x, self._tree.structure.rebuild(state[self._leaves]))
        return output, after

    def keep(self, after: Any, state: list[Any], batch: int) -> None:
        state[self._leaves] = self._tree.leaves(after, Course(1, batch, FLOAT32))


class StreamBuilder(Builder):
    """Builds a stream's program for the input `x`, which starts with time and batch if `axes` is 2,
    and with the batch alone if it is 1.

    The form of what a user's layer returns is known only once it has run. `results` has the results
    so far, by the position of their calls. The program stops short at the first call that has none,
    and `is_unfinished` is then set.

    Between layers, `x` is a `Value`, a `Result`, or a list of those.
    """

    def __init__(
        self,
        model: Layer,
        x: Array,
        axes: int,
        fields: Fields | None,
        batch_first: bool,
        results: Any,
    ) -> None:
        super().__init__(model, Mode.INFERENCE, fields or x.shape[axes:], x.dtype)
        self._x, self._axes, self._batch_first, self._results = x, axes, batch_first, results
        self._outer = (len(x) if axes == 2 else 1, x.shape[axes - 1])[:: -1 if batch_first else 1]
        self.num_ids, self.is_unfinished = 0, False

    def forget_examples(self) -> None:
        del self._x, self._results

    def add(self, layer: Layer, x: Any) -> Any:
        """Append a layer's own operations, or else one that calls it."""
        if self.is_unfinished:
            self.forms += [Unreached()] * layer._recurrent
            return x
        with self.inside(layer, scope := layer._scope()), scope:
            self.stamp.add(layer, CALL_METHODS)
            if is_built_in(layer, *CALL_METHODS, *layer._overridable):
                layer._watch_in(self.stamp)
                return layer._append_operations(self, x)  # type: ignore[attr-defined]
            return self.call_layer(layer, x)

    def call_layer(self, layer: Layer, x: Any) -> Result:
        """Call the first method that a user has replaced. Those before it only enter the scope."""
        # The combinators call a layer's `forward`, so only the model's own `__call__` counts.
        outer = CALL_METHODS[0 if layer is self.root else 1 : -1]
        function = getattr(
            layer, next((n for n in outer if is_replaced(layer, n)), CALL_METHODS[-1])
        )
        if layer._recurrent:
            return self.call_with_state(
                layer, lambda x, state: function(x, Mode.INFERENCE, initial_state=state), x
            )
        has_matrix = any(len(variable.shape) > 1 for variable in layer.parameters().values())
        if has_matrix and type(x) is Value and np.dtype(x.dtype).kind == "f":
            self.need_features(x)
        return self.call(function, (Mode.INFERENCE,), x)

    def call_with_state(self, layer: Any, function: Callable[[Any, Any], Any], x: Any) -> Result:
        tree = Tree.like(layer._label(), layer._starting_state(1), True)
        form = Started(tree, lambda batch, _: layer._starting_state(batch), None)
        part = slice(len(self.leaves), len(self.leaves) + len(tree.parts))
        self.leaves += tree.parts
        self.forms.append(form)
        self.starts_at_zero = False
        return self.call(function, (), x, _Carrying(tree, part))

    def call(
        self, function: Callable[..., Any], rest: tuple[Any, ...], x: Any, carrying: Any = None
    ) -> Result:
        """Append ``function(x, *rest)``, which runs in the frame of the present layer."""
        leaves, structure = flatten(x)
        arguments = [leaf.position if type(leaf) is Result else leaf for leaf in leaves]
        at = len(self.operations)
        frames = (current_frame, current_frame.get()), (is_serving, True)
        call = kernels.Call(
            function, rest, arguments, structure, at, self._batch_first, frames, carrying
        )
        inputs = tuple([leaf for leaf in leaves if type(leaf) is Value])
        self.append_as_placed(Operation(kernels.CALL, inputs, (), call, self.labels))
        self.is_unfinished = at not in self._results
        return Result(at)

    def shared_by(self, layers: Sequence[Layer], x: Any) -> Any:
        """`x` as the input of all these layers, which see each other's writes, as in a sequence.

        Each call of Python gets its own copy of a value, so a result must take the value's place.
        """
        earlier = (inner for layer in layers[:-1] for _, inner in layer._walk())
        may_be_written = any(is_replaced(layer, *CALL_METHODS[1:]) for layer in earlier)
        if self.is_unfinished or type(x) is Result or not may_be_written:
            return x
        return self.call(lambda tree: tree, (), x)

    def rows_of(
        self, x: Any, convert: Callable[[Any], Array], takes_dicts: bool = False
    ) -> Value | None:
        """`x` as a value, or None if what `convert` makes of it lacks the time and batch axes."""
        if type(x) is not Result:
            return x if type(x) is Value and (takes_dicts or x.fields is None) else None
        example, fields = self._results[x.position][0], None
        if takes_dicts and isinstance(example, Mapping):
            fields = joined(example, 2, label := self.labels[-1])[1]
            convert = partial(_joined_as, fields, label)
        if not self._has_rows(convert(example)):
            return None
        value: Value = self._take(x, lambda result: [convert(result)], fields is None)[0]
        value.fields = fields
        return value

    def ids_of(self, x: Any, check: Callable[[Any], Array], num_ids: int) -> Value | None:
        """As `rows_of`. `check` refuses bad ids, and for the input's the stream does so too."""
        if x is self.input:
            check(self._x)
            self.num_ids = min(self.num_ids or num_ids, num_ids)
        elif type(x) is Result and self._has_rows(check(self._results[x.position][0])):
            value: Value = self._take(x, lambda result: [check(result)], False)[0]
            return value
        return x if x is self.input and x.fields is None else None

    def need_features(self, x: Value) -> None:
        """Refuse rows that are single numbers, where the slots would be taken for features."""
        if not x.shape:
            outer = ", ".join(map(str, self._x.shape[: self._axes]))
            is_input = self._x.ndim == self._axes
            raise InvalidArgumentError(
                f"Stream: expected x of shape ({outer}, features), got {self._x.shape}"
                if is_input
                else f"{self.labels[-1]}: expected features, got an input of shape {self._outer}"
            )

    def lost_axes(self, what: str) -> InvalidArgumentError:
        return InvalidArgumentError(
            f"Stream: expected the model to keep the axes {self._outer} of time and batch, {what}"
        )

    def outputs_of(self, x: Any) -> Any:
        """The model's output as a tree of values."""
        return map_leaves(
            lambda leaf: self._output(leaf) if type(leaf) is Result else self._split(leaf), x
        )

    def _split(self, x: Value) -> Any:
        if x.fields is None:
            return x
        parts, start = {}, 0
        for name, shape in x.fields:
            stretch = np.array([[0, start, 1, size := math.prod(shape)]], np.int32)
            parts[name] = self.append(kernels.GATHER, (x,), shape, x.dtype, stretch)
            start += size
        return parts

    def _output(self, result: Result) -> Any:
        example = self._results[result.position][0]
        structure, is_one_array = flatten(example)[1], type(example) is np.ndarray

        def split(tree: Any) -> list[Any]:
            leaves = structure.flatten(tree, "", kernels.ReshapedError)
            return [x if x is None else as_array(x, "Stream: the model's output") for x in leaves]

        for array in split(example):
            if array is not None and not self._has_rows(array):
                raise self.lost_axes(f"got an output of shape {array.shape}")
        return structure.rebuild(list(self._take(result, split, is_one_array)))

    def _has_rows(self, array: Array) -> bool:
        return array.shape[:2] == self._outer and not array.dtype.hasobject

    def _take(
        self, result: Result, split: Callable[[Any], list[Any]], is_one_array: bool
    ) -> list[Any]:
        arrays = split(self._results[result.position][0])
        values = [a if a is None else Value(a.shape[2:], a.dtype.newbyteorder("=")) for a in arrays]
        take = kernels.Take(
            len(self.operations), result.position, split, values, self._batch_first, is_one_array
        )
        outputs = tuple([value for value in values if value is not None])
        self.operations.append(Operation(kernels.CALL, (), outputs, take, self.labels))
        return values


def _joined_as(fields: Fields, label: str, result: Any) -> Array:
    rows, found = joined(result, 2, label) if isinstance(result, Mapping) else (result, None)
    if found != fields:
        raise kernels.ReshapedError
    return rows
