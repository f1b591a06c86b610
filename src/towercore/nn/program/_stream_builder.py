"""The builder of a stream's program, which has whole layers in it as well as cells."""

from collections.abc import Callable
from typing import Any

import numpy as np

from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.trees import flatten, map_leaves
from towercore._kernels.program import core
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import Array
from towercore.nn._layer import Layer, Mode
from towercore.nn.program._builder import Builder, is_built_in
from towercore.nn.program._calls import Call, Carrying, ReshapedError, Result, Take
from towercore.nn.program._forms import Started, Tree, Unreached
from towercore.nn.program._operations import Operation, Value

_METHODS = ("__call__", "forward", "forward_without_context")


class StreamBuilder(Builder):
    """What a user's layer returns is known only once it has run. `results` has those that have, for
    the input `x`, whose first `axes` axes are time and batch or only the batch. At the next such
    layer the program stops short, and `is_unfinished`.

    Between layers, `x` is a `Value`, a `Result`, or a list of those.
    """

    def __init__(
        self, model: Layer, x: Array, axes: int, batch_first: bool, results: list[Any]
    ) -> None:
        super().__init__(model, Mode.INFERENCE, x.shape[axes:], x.dtype)
        self._x, self._axes, self._batch_first, self._results = x, axes, batch_first, results
        self._outer = (len(x) if axes == 2 else 1, x.shape[axes - 1])[:: -1 if batch_first else 1]
        self.num_calls, self.num_ids, self.is_unfinished = 0, 0, False

    def forget_examples(self) -> None:
        del self._x, self._results

    def add(self, layer: Layer, x: Any) -> Any:
        """Append a layer's own operations, or else one that calls it."""
        if self.is_unfinished:
            self.forms += [Unreached()] * layer._recurrent
            return x
        with self.inside(layer):
            self.stamp.add(layer, _METHODS)
            if is_built_in(layer, *_METHODS, *layer._overridable):
                layer._watch_in(self.stamp)
                return layer._append_operations(self, x)  # type: ignore[attr-defined]
            return self.call_layer(layer, x)

    def call_layer(self, layer: Layer, x: Any) -> Result:
        """Its scope is entered already, so it is spared the methods that would enter it."""
        method = next(
            (name for name in _METHODS[layer is not self.root : 2] if _is_replaced(layer, name)),
            _METHODS[2],
        )
        function = getattr(layer, method)
        if layer._recurrent:
            return self.call_with_state(
                layer, lambda x, state: function(x, Mode.INFERENCE, initial_state=state), x
            )
        has_matrix = any(len(variable.shape) > 1 for variable in layer.parameters().values())
        if has_matrix and type(x) is Value and np.dtype(x.dtype).kind == "f":
            self.need_features(x)
        return self.call(lambda x, _: (function(x, Mode.INFERENCE), None), x)

    def call_with_state(self, layer: Any, function: Callable[[Any, Any], Any], x: Any) -> Result:
        tree = Tree.like(layer._label(), layer._starting_state(1), True)
        form = Started(tree, lambda batch, _: layer._starting_state(batch), None)
        part = slice(len(self.leaves), len(self.leaves) + len(tree.parts))
        self.leaves += tree.parts
        self.forms.append(form)
        self.starts_at_zero = False
        return self.call(function, x, Carrying(form, part))

    def call(
        self, function: Callable[[Any, Any], Any], x: Any, carrying: Carrying | None = None
    ) -> Result:
        call = Call(function, x, self.num_calls, self._batch_first, carrying)
        inputs = tuple([each for each in call.arguments if type(each) is Value])
        self.append_as_placed(Operation(core.CALL, inputs, (), call, self.labels))
        self.num_calls += 1
        self.is_unfinished = self.num_calls > len(self._results)
        return Result(self.num_calls - 1)

    def rows_of(self, x: Any, convert: Callable[[Any], Array]) -> Value | None:
        """`x` as a value, or None if what `convert` makes of it lacks the time and batch axes."""
        if type(x) is not Result:
            return x if type(x) is Value else None
        if not self._has_rows(convert(self._results[x.number][0])):
            return None
        value: Value = self._take(x, lambda result: [convert(result)])[0]
        return value

    def ids_of(self, x: Any, check: Callable[[Any], Array], num_ids: int) -> Value | None:
        """As `rows_of`. `check` refuses bad ids, and for the input's the stream does so too."""
        if x is self.input:
            check(self._x)
            self.num_ids = min(self.num_ids or num_ids, num_ids)
        elif type(x) is Value:
            return None
        return self.rows_of(x, check)

    def need_features(self, x: Value) -> None:
        """Otherwise the slots would be taken for the features."""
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
        return map_leaves(lambda leaf: self._output(leaf) if type(leaf) is Result else leaf, x)

    def _output(self, result: Result) -> Any:
        structure = flatten(self._results[result.number][0])[1]

        def split(tree: Any) -> list[Any]:
            leaves = structure.flatten(tree, "", ReshapedError)
            return [x if x is None else as_array(x, "Stream: the model's output") for x in leaves]

        for array in split(self._results[result.number][0]):
            if array is not None and not self._has_rows(array):
                raise self.lost_axes(f"got an output of shape {array.shape}")
        return structure.rebuild(list(self._take(result, split)))

    def _has_rows(self, array: Array) -> bool:
        return array.shape[:2] == self._outer and not array.dtype.hasobject

    def _take(self, result: Result, split: Callable[[Any], list[Any]]) -> list[Any]:
        arrays = split(self._results[result.number][0])
        values = [a if a is None else Value(a.shape[2:], a.dtype.newbyteorder("=")) for a in arrays]
        take = Take(result, split, values, self._batch_first)
        outputs = tuple([value for value in values if value is not None])
        self.operations.append(Operation(core.CALL, (), outputs, take, self.labels))
        return values


def _is_replaced(layer: Layer, name: str) -> bool:
    return getattr(getattr(layer, name), "__func__", None) is not getattr(Layer, name)
