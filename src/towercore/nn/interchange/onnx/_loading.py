"""Decides what each of a file's inputs and outputs is, and makes the cell."""

import math
import os
import re
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays import as_array
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields
from towercore.nn._inputs import FLOAT32, Shape, as_shape
from towercore.nn.cells import RNNCell
from towercore.nn.cells._graph import GraphCell
from towercore.nn.interchange.onnx._arena import AddressRange, Arena, Tensor, spread
from towercore.nn.interchange.onnx._evaluation import Evaluation, Problem, Unknown, problems_in
from towercore.nn.interchange.onnx._limits import UnsupportedError, checked_size
from towercore.nn.interchange.onnx._linking import Linker
from towercore.nn.interchange.onnx._reading import dtype_of, read_model

_OPSETS = range(11, 24)
_MOST_LISTED = 100
# What exporters and authors add to a state's name, to tell its input from its output.
_AFFIXES = {"", "in", "input", "out", "output", "new", "next", "prev", "initial", "final", "n"}
_OTHER_TYPE = "its type is not supported: it is no tensor of floats, integers or bools"


def load_onnx(
    path: str | os.PathLike[str],
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
) -> RNNCell:
    """A cell, for inference, that computes one step of a streaming ONNX model for many callers.

    The file describes one caller. In the cell, each input, output and state has an axis of rows in
    place of a leading 1, or else in front. Several inputs or outputs are a dict by name, and the
    state always is. Shapes are fixed, all arrays are float32, and the state starts as zeros. The
    cell is named after the file, and works in `RNN`, `Stream`, the wrappers and `quantize`. Loading
    needs the ``onnx`` extra.

    Parameters
    ----------
    path : str or path
        A file of opset 11 to 23. Weights that lie beside it must be in its folder, once links are
        resolved.
    shapes : dict, optional
        One caller's whole shape for each input that has an open dimension. Only an input's first
        dimension, and those of a state, default to 1.
    constants : dict, optional
        The values of inputs that never change, such as a sample rate. Every input of integers or
        bools that an output depends on needs one. An input with an initializer defaults to that,
        unless `state` names it.
    state : dict, optional
        For each input that is a state, the output that has its next value. By default the first
        float input and the first output are data, and the rest pair in order. If their names pair
        in another way, the file is refused. With ``{}``, all are data. If every output is a state,
        the first is also the cell's output.

    Raises
    ------
    InvalidArgumentError
        Listing all that is not supported or is ambiguous, each with any argument that settles it.
        A node that no output needs is ignored.

    Notes
    -----
    These operators may act on data, which is anything that depends on an input or a state:

    - LSTM, GRU and RNN, with constant weights and the attributes that `from_onnx` takes. Any
      ``sequence_lens`` must be the whole length.
    - Conv and ConvTranspose with constant weights, and MatMul and Gemm with one constant factor.
    - AveragePool, BatchNormalization, LayerNormalization, MaxPool, ReduceMax, ReduceMean, ReduceSum
      and Softmax.
    - Abs, Add, Clip, Div, Elu, Erf, Exp, Gelu, Greater, LeakyRelu, Less, Log, Max, Min, Mul, Neg,
      Pow, PRelu, Reciprocal, Relu, Sigmoid, Sqrt, Sub, Sum, Tanh and Where.
    - Those that only move or name values, whose indices, shapes and conditions must be constant:
      Cast, CastLike, Concat, ConcatFromSequence, DepthToSpace, Dropout, Expand, Flatten, Gather,
      GatherElements, GatherND, Identity, If, Pad, Reshape, ScatterElements, ScatterND, SequenceAt,
      SequenceConstruct, Shape, Size, Slice, SpaceToDepth, Split, SplitToSequence, Squeeze, Tile,
      Transpose, Trilu and Unsqueeze.

    These act only on constants, such as shapes and weights: And, Ceil, Constant, ConstantOfShape,
    Cos, CumSum, Equal, Floor, GreaterOrEqual, LessOrEqual, Mod, Not, Or, Range, ReduceL2,
    ReduceMin, ReduceProd, Round, Sign, Sin and Xor.

    Each of ONNX's own float32 node tests of these operators passes, or is refused for one of these
    reasons:

    - data that is not float32, other than the bools of a comparison inside the graph;
    - an empty input or output;
    - training mode, in Dropout or BatchNormalization;
    - a scatter with a reduction;
    - MaxPool's indices;
    - windows on which runtimes disagree, such as one that holds only padding, or ``auto_pad`` with
      ``ceil_mode``, with a pool's dilations or with strides that skip items;
    - an attribute from after opset 23.

    A file may have 1 GiB, 20,000 nodes, branches and functions 16 deep, and 20,000 matrices and
    parts of sequences. A tensor may have 16 axes and 2^24 items, and all weights and tensors
    together 2^26. One caller's step may hold 2^24 items at once, and take about 2^33 multiply-adds.
    A recurrent node's batch, times 32 more than its units, may be 2^22. On data, numbers below
    1.2e-38 count as zero.

    Examples
    --------
    >>> shapes, constants = {"input": (1, 576)}, {"sr": 16000}
    >>> vad = tc.nn.load_onnx("silero.onnx", shapes=shapes, constants=constants)  # doctest: +SKIP
    >>> tc.nn.Stream(vad, slots=500).step(np.zeros((500, 576), np.float32)).shape  # doctest: +SKIP
    (500, 1)
    """
    name = _checks.file_name(path, "load_onnx: path")
    for label, given in {"shapes": shapes, "constants": constants, "state": state}.items():
        if not isinstance(given, Mapping | None):
            raise InvalidArgumentError(
                f"load_onnx: {label} must be a dict by input, got {quoted(given)}"
            )
    try:
        return _OnnxLoader(name, shapes or {}, constants or {}, state).cell()
    except InvalidArgumentError as error:
        space = "" if str(error).startswith("\n") else " "
        raise InvalidArgumentError(f"load_onnx: cannot load {name}:{space}{error}") from None


def _row(shape: Shape) -> Shape:
    return shape[1:] if shape[:1] == (1,) else shape


def _stem(name: str) -> frozenset[str]:
    """The words of a state's name, so that ``h0``, ``hn``, ``h_in`` and ``new_h`` are all alike."""
    words = re.split(r"[\W_]+", re.sub(r"^([hc])_?[0n]$", r"\1", name.lower()))
    return frozenset(words) - _AFFIXES


def _listed(problems: list[Problem]) -> str:
    places: dict[tuple[str, str], dict[str, None]] = {}
    for subject, reason, place in problems:
        places.setdefault((subject, reason), {})[place] = None
    lines = []
    for (subject, reason), (first, *others) in places.items():
        where = f" ({quoted(first)}{f' and {len(others)} more' if others else ''})" if first else ""
        lines.append(f"\n- {subject}{where}: {reason}")
    more = len(lines) - _MOST_LISTED
    return "".join(lines[:_MOST_LISTED]) + f"\n- and {more} more" * (more > 0)


class _OnnxLoader:
    """Collects all the problems of one file and its arguments, or else makes its cell."""

    def __init__(
        self, path: str, shapes: Mapping[str, Any], constants: Mapping[str, Any], state: Any
    ) -> None:
        self._path, self._shapes, self._constants = path, shapes, constants
        self._model = model = read_model(path)
        self._problems: list[Problem] = []
        stored = {tensor.name for tensor in model.graph.initializer}
        self._declared = {each.name: each.type.tensor_type for each in model.graph.input}
        stored -= set(state or ())
        free = [name for name in self._declared if name not in stored and name not in constants]
        self._free, self._outputs = free, [each.name for each in model.graph.output]
        self._floats = [name for name in free if self._dtype(name).kind == "f"]
        self._check_names("shapes", shapes, self._floats, "float input")
        self._check_names("constants", constants, list(self._declared), "input")
        self._state = self._paired(state)

    def _refuse(self, subject: str, reason: str) -> None:
        self._problems.append(Problem(subject, reason))

    def _check_names(self, argument: str, names: Any, known: list[str], what: str) -> None:
        for name in names:
            if name not in known:
                listed = ", ".join(map(quoted, known[:20]))
                self._refuse(f"{argument}=", f"there is no {what} {quoted(name)}, only {listed}")

    def _dtype(self, name: str) -> np.dtype[Any]:
        try:
            return dtype_of(self._declared[name].elem_type)
        except UnsupportedError:
            return np.dtype(object)

    def _paired(self, state: Any) -> dict[str, str]:
        if state is not None:
            self._check_names("state", state, self._floats, "float input")
            self._check_names("state", state.values(), self._outputs, "output")
            return {k: v for k, v in state.items() if k in self._floats and v in self._outputs}
        inputs, outputs = self._floats[1:], self._outputs[1:]
        if len(inputs) != len(outputs):
            self._refuse(
                "the state",
                f"the inputs {inputs} and the outputs {outputs} do not pair; give "
                "state={input: output}, or state={} if all are data",
            )
            return {}
        in_order = dict(zip(inputs, outputs, strict=True))
        namesakes = {_stem(name): name for name in outputs}
        by_name = {name: namesakes.get(_stem(name)) for name in inputs}
        if set(by_name.values()) == set(outputs) and by_name != in_order:
            self._refuse(
                "the state",
                f"its names pair as state={by_name}, and its order as state={in_order}; give the "
                "right one",
            )
        return in_order

    def _dimensions(self, name: str) -> list[Any] | None:
        """An input's declared shape, with a string for an open dimension; None if it has none."""
        if not self._declared[name].HasField("shape"):
            return None
        dims = self._declared[name].shape.dim
        return [
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?"
            for d in dims
        ]

    def _fits(self, name: str, shape: Shape) -> bool:
        dims = self._dimensions(name)
        return dims is None or (
            len(dims) == len(shape)
            and all(
                isinstance(dim, str) or dim == size for dim, size in zip(dims, shape, strict=True)
            )
        )

    def _shape(self, name: str) -> Shape | str:
        """One caller's shape of an input, or why there is none."""
        dtype, dims = self._dtype(name), self._dimensions(name)
        if dtype.kind in "biu":
            return f"it is {dtype}; give its value as constants={{{quoted(name)}: ...}}"
        if dtype != FLOAT32:
            return (
                f"it is {dtype}, and only float32 is supported"
                if dtype.kind == "f"
                else _OTHER_TYPE
            )
        if name in self._shapes:
            shape = as_shape(self._shapes[name], f"a size in shapes[{quoted(name)}]")
            if not self._fits(name, shape):
                return f"shapes= gives {shape}, and the file has {dims}"
        elif dims is None or (
            name not in self._state and any(isinstance(d, str) for d in dims[1:])
        ):
            remedy = f"give one caller's as shapes={{{quoted(name)}: (...)}}"
            return f"its shape {'' if dims is None else f'{dims} '}is open; {remedy}"
        else:
            shape = tuple(1 if isinstance(dim, str) else dim for dim in dims)
        return shape if checked_size(shape) else "it has no items"

    def _constant(self, name: str) -> Any:
        dtype, dims = self._dtype(name), self._dimensions(name)
        if dtype.kind == "O":
            return self._unknown(name, _OTHER_TYPE)
        given = as_array(self._constants[name], f"constants[{quoted(name)}]")
        if given.dtype.kind not in "biuf":
            return self._unknown(name, f"constants= gives {given.dtype}, and the file has {dtype}")
        with np.errstate(all="ignore"):
            value = given.astype(dtype)
        if value.size == 1 and dims is not None:
            value = value.reshape((1,) * len(dims))
        is_changed = np.isinf(value) != np.isinf(given) if dtype.kind == "f" else value != given
        if not self._fits(name, value.shape) or is_changed.any():
            found = f"{given.shape} of {given.dtype}"
            return self._unknown(
                name, f"constants= gives {found}, and the file has {dims} of {dtype}"
            )
        return value

    def _unknown(self, name: str, reason: str) -> Unknown:
        return Unknown((Problem(f"the input {quoted(name)}", reason),))

    def _opset(self) -> int:
        versions = [
            each.version for each in self._model.opset_import if each.domain in ("", "ai.onnx")
        ]
        opset: int = max(versions, default=0)
        if opset not in _OPSETS:
            self._refuse(
                f"opset {opset}", "only 11 to 23 are supported; onnx.version_converter changes it"
            )
        return opset

    def cell(self) -> GraphCell:
        arena = Arena(self._opset())
        scope = {name: self._constant(name) for name in self._constants if name in self._declared}
        self._problems += problems_in(list(scope.values()))
        shapes: dict[str, Shape] = {}
        for name in self._free:
            shape = self._shape(name)
            if isinstance(shape, str):
                scope[name] = self._unknown(name, shape)
                self._problems += problems_in([scope[name]] * (name in self._floats))
            else:
                shapes[name] = shape
        data, states = (
            sorted(set(shapes) - set(self._state)),
            sorted(set(shapes) & set(self._state)),
        )
        inputs = []
        # The data inputs share one block, since a row holds them end to end.
        for names in filter(None, (data, *zip(states))):
            ends = np.cumsum([math.prod(shapes[name]) for name in names])
            inputs.append(arena.new(int(ends[-1])))
            for name, own in zip(names, np.split(spread(inputs[-1]), ends[:-1]), strict=True):
                scope[name] = Tensor(own.reshape(shapes[name]))
        folder = os.path.realpath(os.path.dirname(self._path))
        evaluation = Evaluation(arena, folder, self._floats, set(self._floats) - set(self._state))
        values = evaluation.run(self._model.graph, ChainMap(scope))
        self._problems += problems_in(values)
        results = dict(zip(self._outputs, values, strict=True))
        # An output may be both data and state, as for a module that returns (h, h), or only h.
        produced = (
            sorted(Counter(self._outputs) - Counter(self._state.values())) or self._outputs[:1]
        )
        self._check_outputs(results, shapes)
        if self._problems:
            raise InvalidArgumentError(_listed(self._problems))
        groups = [produced, *[[self._state[name]] for name in states]]
        outputs = [
            arena.as_range(
                np.concatenate([arena.addresses(results[name]).ravel() for name in names])
            )
            for names in groups
        ]
        rows = {name: _row(shape) for name, shape in shapes.items()}
        return self._linked(
            arena,
            inputs,
            outputs,
            {name: rows[name] for name in data},
            {name: _row(results[name].shape) for name in produced},
            {name: rows[name] for name in states},
        )

    def _check_outputs(self, results: dict[str, Any], shapes: dict[str, Shape]) -> None:
        if not set(self._floats) - set(self._state):
            self._refuse("the data", "a cell needs a float input that is not a state")
        for name, value in results.items():
            if isinstance(value, list) or not (
                isinstance(value, Unknown) or value.dtype == FLOAT32
            ):
                kind = "a sequence" if isinstance(value, list) else value.dtype
                self._refuse(
                    f"the output {quoted(name)}", f"it is {kind}, and only float32 is supported"
                )
            elif not isinstance(value, Unknown) and not value.size:
                self._refuse(f"the output {quoted(name)}", "it has no items")
        for name, output in self._state.items():
            if (
                name in shapes
                and (found := getattr(results[output], "shape", shapes[name])) != shapes[name]
            ):
                self._refuse(
                    f"the state {quoted(name)}",
                    f"it is {shapes[name]}, and the output {quoted(output)} is {found}; give "
                    "state={input: output}, or its shape in shapes=",
                )

    def _linked(
        self,
        arena: Arena,
        inputs: list[AddressRange],
        outputs: list[AddressRange],
        *named: dict[str, Shape],
    ) -> GraphCell:
        linker = Linker(arena, inputs, outputs)
        ports = [linker.place_of(inputs[0]), linker.place_of(outputs[0]), len(inputs) - 1]
        for before, after in zip(inputs[1:], outputs[1:], strict=True):
            ports += [before.size, linker.place_of(before), linker.place_of(after)]
        data, produced = (
            Fields.of(each) if len(each) > 1 else next(iter(each.values())) for each in named[:2]
        )
        name = os.path.splitext(os.path.basename(self._path))[0] or "model"
        cell = GraphCell(name, (data, produced, Fields.of(named[2])), *linker.finish(ports))
        cell._packing().get()  # The kernels check their own limits as they read the graph.
        return cell
