"""The cell that `load_onnx` returns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore.nn._fields import Fields
from towercore.nn._inputs import FLOAT32, Array, Shape
from towercore.nn._layer import Mode, input_dtype
from towercore.nn._quantizable import Quantizable
from towercore.nn.cells._cell import RNNCell
from towercore.nn.program import _file
from towercore.nn.program._builder import Builder, packing_of
from towercore.nn.program._forms import Leaf, Tree
from towercore.nn.program._operations import Value

# A graph's details in the format of saved streams, version 1. A number stands for the weights of
# the layer at that position, and None for the array of constants.
Template = tuple[bytes | int | None, ...]


def _encode(
    template: Template, encoders: list[Callable[[Any], bytes]], values: dict[Any, Array]
) -> bytes:
    """Fill in the template. The keys of `values` are a layer's position and a parameter's name."""
    by_layer: dict[int | None, dict[str, Array]] = {}
    for (position, name), value in values.items():
        by_layer.setdefault(position, {})[name] = value
    filled: dict[int | None, bytes] = {None: _file.array(by_layer[None]["constants"])}
    for position, encode in enumerate(encoders):
        filled[position] = encode(by_layer[position])
    return b"".join(part if isinstance(part, bytes) else filled[part] for part in template)


def _pack(sizes: list[int], encode: Callable[[Any], bytes], values: Any) -> kernels.SavedDetail:
    """Read a graph as a saved stream of one operation, so that the same reader checks both."""
    source, target = (_file.IN_LIST, sizes[0], 4, 0), (_file.IN_LIST, sizes[1], 4, 1)
    operation = _file.operation(kernels.GRAPH, source, source, target) + encode(values)
    return kernels.Saved(_file.whole_file((sizes[0], 4), [operation], [1], b"")).detail(0)


class GraphCell(RNNCell):
    """One step of an imported graph, for inference. Its state is a dict of arrays by name.

    `rows` has the shapes of a row of the input, the output and the state. The `layers` are never
    called: they hold the matrices, so that `quantize` and checkpoints find them.
    """

    _takes_dicts = True

    def __init__(
        self,
        name: str,
        rows: tuple[Shape | Fields, Shape | Fields, Fields],
        template: Template,
        layers: Sequence[Quantizable],
        constants: Array,
    ) -> None:
        super().__init__(name)
        # Plain containers, so that a pickle names no other private class.
        self._input, self._output = (dict(r) if isinstance(r, Fields) else r for r in rows[:2])
        self._states = dict(rows[2])
        self._template, self._layers = template, tuple(layers)
        self._variable("constants", FLOAT32, constants.shape, lambda *_: constants, None, False)

    def _input_row(self) -> tuple[Any, np.dtype[Any]]:
        return _as_row(self._input), FLOAT32

    def _state_shape(self) -> Any:
        return self._states

    def _packing(self) -> kernels.Packing:
        variables = {
            (position, name): found.variable
            for position, layer in [(None, self), *enumerate(self._layers)]
            for name, found in layer._parameters.items()
        }
        encode = partial(_encode, self._template, [layer._encoder() for layer in self._layers])
        sizes = [Value(_as_row(row), None).size for row in (self._input, self._output)]
        return packing_of(self, variables, partial(_pack, sizes, encode), encode)

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        label, output = self._label(), _as_row(self._output)
        builder.without_gradients = f"{label}: a model from load_onnx has no gradients"
        if builder.mode is Mode.TRAINING:
            raise self._error("a model from load_onnx is for inference, and cannot be trained")
        if (x.fields or x.shape) != _as_row(self._input):
            found = x.shape if x.fields is None else dict(x.fields)
            raise self._error(f"expected an input whose rows are {self._input}, got {found}")
        if input_dtype() is not None and input_dtype() != FLOAT32:
            raise self._error(f"expected an input of float32, got {input_dtype()}")
        builder.dtypes.append((FLOAT32, label))
        self._watch_in(builder.stamp)
        leaves = {name: Leaf(label, name, shape, FLOAT32) for name, shape in self._states.items()}
        form = Tree(label, leaves, self._states)
        return builder.append_cell(kernels.GRAPH, x, output, self._packing(), form, form.parts)


def _as_row(row: Any) -> Shape | Fields:
    return Fields.of(row) if isinstance(row, dict) else row
