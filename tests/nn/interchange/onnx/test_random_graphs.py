"""Seeded random graphs beside ONNX Runtime. TOWERCORE_TEST_EXAMPLES sets how many."""

import math
import os
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.onnx_graphs import (
    Graph,
    assert_serves_as_onnx_runtime,
    floats,
    row_of,
    session_of,
)

import towercore as tc

pytestmark = pytest.mark.peer
EXAMPLES = int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40))


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]


class RandomGraph(Graph):
    """Each family is a method that takes a value, adds a few nodes, and returns the last's name."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        super().__init__(self.pick(11, 12, 13, 15, 17, 18, 19, 20, 21, 22, 23))
        shape = [self.pick(1, 2, 3, 4, 5, 7, 16, 35) for _ in range(self.pick(1, 2, 3, 4))]
        while math.prod(shape) > 600:
            shape.remove(max(shape))
        self.values, self.states = [Value(self.input("x", shape), tuple(shape))], {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high, count=None):
        return self.rng.integers(low, np.add(high, 1), count).tolist()

    def weights(self, *shape, inputs=1):
        return floats(self.rng, *shape, scale=inputs**-0.5)

    def measured(self, name):
        """ONNX Runtime gives the shape."""
        feeds = {
            each.name: np.ones([d.dim_value for d in each.type.tensor_type.shape.dim], np.float32)
            for each in self.inputs
        }
        (y,) = session_of(self.model(y=name).SerializeToString()).run(None, feeds)
        return Value(name, y.shape)

    def fitted(self, x, *shape):
        """The items of `x`, cut or repeated to this shape."""
        size, flat = math.prod(x.shape), self("Reshape", x.name, [-1])
        if size != math.prod(shape):
            flat = self("Gather", flat, np.arange(math.prod(shape)) % size)
        return self("Reshape", flat, np.array(shape, np.int64))

    def partner(self, x):
        """A constant, or an earlier value, that broadcasts to `x`."""
        shape = [self.pick(1, size, size) for size in x.shape[self.between(0, len(x.shape)) :]]
        return self.pick(self.weights(*shape), self.fitted(self.pick(*self.values), *shape))

    def with_axes(self, kind, since, x, axes, **attributes):
        if self.opset < since:
            return self(kind, x, axes=axes, **attributes)
        return self(kind, x, axes, **attributes)

    def axis(self, x):
        return self.between(-len(x.shape), len(x.shape) - 1)

    def positive(self, name):
        return self("Add", self("Abs", name), 0.5)

    def unary(self, x):
        plain = "Abs", "Neg", "Erf", "Relu", "Sigmoid", "Tanh", "Elu", "LeakyRelu", "Gelu", "Exp"
        kind = self.pick(*plain, "Log", "Sqrt", "Reciprocal", "Pow", "Clip")
        if kind in ("Log", "Sqrt", "Reciprocal"):
            return self(kind, self.positive(x.name))
        if kind == "Pow":
            return self(kind, self.positive(self("Tanh", x.name)), self.pick(2.0, 0.5, 3.0, -1.5))
        if kind == "Clip":
            return self(kind, x.name, self.pick(None, -0.3), self.pick(None, 0.6))
        if kind == "Gelu" and self.opset >= 20:
            return self(kind, x.name, approximate=self.pick("none", "tanh"))
        if kind in ("Elu", "LeakyRelu"):
            return self(kind, x.name, alpha=self.pick(None, 0.3, 1.7))
        return self("Exp", self("Tanh", x.name)) if kind in ("Exp", "Gelu") else self(kind, x.name)

    def binary(self, x):
        kind = self.pick("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum", "PRelu", "Where")
        a, b = (x.name, self.partner(x))[:: 1 if kind == "PRelu" else self.pick(1, -1)]
        if kind == "Where":
            condition = self(self.pick("Greater", "Less"), x.name, self.weights(*x.shape[-1:]))
            chosen = self(kind, self.pick(condition, self.rng.random(x.shape) < 0.5), a, b)
            return self("Add", chosen, self("Cast", condition, to=1))
        more = [self.partner(x)] * self.pick(0, 1) if kind in ("Min", "Max", "Sum") else []
        return self(kind, a, self.positive(b) if kind == "Div" else b, *more)

    def reduction(self, x):
        kind, rank = self.pick("ReduceSum", "ReduceMean", "ReduceMax"), len(x.shape)
        axes = self.rng.permutation(rank)[: self.between(1, rank)] - self.pick(0, rank)
        keeps = int(len(axes) == rank or self.pick(0, 1))
        since = 13 if kind == "ReduceSum" else 18
        reduced = self.with_axes(kind, since, x.name, axes.tolist(), keepdims=keeps)
        return self("Sub", x.name, reduced) if keeps else reduced

    def normalization(self, x):
        kind, axis = self.pick("Softmax", "Batch", "Layer"), self.axis(x)
        if kind == "Layer" and self.opset >= 17:
            scale, bias = self.weights(2, *x.shape[axis:])
            inputs = x.name, scale, self.pick(None, bias)
            return self("LayerNormalization", *inputs, axis=axis, epsilon=0.05)
        if kind == "Batch" and len(x.shape) > 1:
            *others, variance = self.weights(4, x.shape[1])
            return self("BatchNormalization", x.name, *others, abs(variance), epsilon=0.2)
        return self("Softmax", x.name, axis=axis if len(x.shape) == 1 else self.pick(axis, None))

    def product(self, x):
        size, kind = self.pick(1, 3, 16, 21), self.pick("right", "left", "vector", "Gemm")
        outer = self.pick([], [self.pick(1, n) for n in x.shape[:-2]])
        depth = x.shape[-2:][0] if kind == "left" else x.shape[-1]
        if kind == "left":
            return self("MatMul", self.weights(*outer, size, depth, inputs=depth), x.name)
        if kind != "Gemm":
            shape = [depth] if kind == "vector" and x.shape[1:] else [*outer, depth, size]
            return self("MatMul", x.name, self.weights(*shape, inputs=depth))
        rows, (flip_a, flip_b) = math.prod(x.shape[:-1]), self.between(0, 1, 2)
        a = self.fitted(x, *(rows, depth)[:: 1 - 2 * flip_a])
        b = self.weights(*(depth, size)[:: 1 - 2 * flip_b], inputs=depth)
        c = self.pick(None, self.partner(Value("", (rows, size))))
        factors = {"alpha": self.pick(None, 0.5), "beta": self.pick(None, -2.0)}
        return self("Gemm", a, b, c, transA=flip_a, transB=flip_b, **factors)

    def windowed(self, x, channels, may_dilate=True):
        """An image of `x`, and the attributes of a window that fits it."""
        count, auto_pad = (
            self.pick(1, 2),
            self.pick(*[None] * 5, "VALID", "SAME_UPPER", "SAME_LOWER"),
        )
        kernel, strides = self.between(1, 4, count), self.between(1, 3, count)
        if auto_pad not in (None, "VALID"):  # Runtimes disagree on the rest.
            may_dilate, strides = False, np.minimum(strides, kernel).tolist()
        dilations = self.between(1, 3 if may_dilate else 1, count)
        sizes = [(k - 1) * d + self.between(1, 9) for k, d in zip(kernel, dilations, strict=True)]
        attributes = {"kernel_shape": kernel, "strides": strides, "auto_pad": auto_pad}
        attributes["pads"] = None if auto_pad else [self.between(0, k - 1) for k in kernel * 2]
        attributes["dilations"] = dilations if may_dilate else None
        batch = self.pick(1, 1, 2)
        if self.pick(0, 1):
            return self.fitted(x, batch, channels, *sizes), attributes
        image = self.fitted(x, batch, *sizes, channels)
        return self("Transpose", image, perm=[0, count + 1, *range(1, count + 1)]), attributes

    def convolution(self, x, kind="Conv"):
        group, inputs, outputs = self.pick(1, 1, 2, 3, 6), self.pick(1, 2, 5), self.pick(1, 3, 17)
        image, attributes = self.windowed(x, group * inputs)
        kernel = attributes["kernel_shape"]
        shape = (group * outputs, inputs) if kind == "Conv" else (group * inputs, outputs)
        if kind != "Conv" and not attributes["auto_pad"]:
            extra = [self.between(0, stride - 1) for stride in attributes["strides"]]
            attributes["output_padding"] = self.pick(None, extra)
        weights = self.weights(*shape, *kernel, inputs=inputs * math.prod(kernel))
        bias = self.pick(None, self.weights(group * outputs))
        return self(kind, image, weights, bias, group=group, **attributes)

    def transposed_convolution(self, x):
        return self.convolution(x, "ConvTranspose")

    def pool(self, x):
        kind = self.pick("MaxPool", "AveragePool")
        may_dilate = kind == "MaxPool" or self.opset >= 19
        image, attributes = self.windowed(x, self.pick(1, 3, 4, 18), may_dilate)
        # Before opset 22, ONNX infers shapes for ceil_mode that its runtime does not make.
        attributes["ceil_mode"] = self.pick(0, int(self.opset >= 22 and not attributes["auto_pad"]))
        if kind == "AveragePool":
            is_disputed = attributes["ceil_mode"] and may_dilate
            attributes["count_include_pad"] = self.pick(0, int(not is_disputed))
        return self(kind, image, **attributes)

    def state(self, *shape):
        return self.input(f"state{len(self.inputs)}", shape)

    def recurrence(self, x):
        kind, gates = self.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
        direction = self.pick("forward", "reverse", "bidirectional")
        count, units = 1 + (direction == "bidirectional"), self.pick(1, 5, 16, 19)
        steps, batch, inputs = self.pick(1, 1, 4), self.pick(1, 3), self.pick(1, 6, 17)
        w = self.weights(count, gates * units, inputs, inputs=inputs)
        r = self.weights(count, gates * units, units, inputs=2 * units)
        b = self.pick(None, self.weights(count, 2 * gates * units))
        states = [
            self.state(count, batch, units) if self.pick(0, 1, 1) else None
            for _ in range(1 + (kind == "LSTM"))
        ]
        peepholes = [self.pick(None, self.weights(count, 3 * units))] * (kind == "LSTM")
        y, *finals = self(
            kind,
            *(self.fitted(x, steps, batch, inputs), w, r, b, None, *states, *peepholes),
            outputs=1 + len(states),
            direction=direction,
            hidden_size=units,
            linear_before_reset=self.pick(0, 1) if kind == "GRU" else None,
        )
        self.states |= {name: final for name, final in zip(states, finals, strict=True) if name}
        return self.pick(y, y, *finals)

    def cache(self, x):
        """The last few items along an axis are kept for the next step."""
        axis, shape = self.axis(x), list(x.shape)
        shape[axis] = self.between(1, 3)
        joined = self("Concat", state := self.state(*shape), x.name, axis=axis)
        self.states[state] = self("Slice", joined, [-shape[axis]], [2**62], [axis])
        return joined

    def rearrangement(self, x):
        axis, rank = self.axis(x), len(x.shape)
        size, kind = x.shape[axis], self.between(0, 7)
        if kind == 0:
            return self("Transpose", x.name, perm=self.rng.permutation(rank).tolist())
        if kind == 1:
            step, ends = self.pick(1, 2, -1, -3), [self.between(-size - 2, 0) or 0, size + 2]
            ends = [min(ends[0], -1), ends[1]] if step > 0 else [self.between(0, size), -size - 2]
            return self("Slice", x.name, ends[:1], ends[1:], [axis], [step])
        if kind == 2:
            mode = self.pick("constant", "edge", "reflect", "wrap" if self.opset >= 19 else "edge")
            pads = [self.between(0, min(2, n - 1)) for n in x.shape * 2]
            if mode in ("constant", "edge") and size > 1:
                pads[axis] = self.pick(-1, pads[axis])
            return self("Pad", x.name, pads, self.pick(None, 0.7), mode=mode)
        if kind == 3:
            return self("Gather", x.name, self.between(-size, size - 1, self.pick(1, 5)), axis=axis)
        if kind == 4:
            parts = [x.name, self.weights(*x.shape), self.fitted(self.pick(*self.values), *x.shape)]
            parts = [parts[i] for i in self.rng.permutation(3)]
            joined = self("Concat", *parts, axis=axis)
            count = 3 if self.opset >= 18 else None
            first, *_, last = self("Split", joined, outputs=3, axis=axis, num_outputs=count)
            return self("Add", self("Mul", first, last), x.name) if self.pick(0, 1) else joined
        if kind == 5:
            rows = self.rng.permutation(x.shape[0])[:2, None]
            shape = len(rows), *x.shape[1:]
            updates = self.pick(self.weights(*shape), self.fitted(self.pick(*self.values), *shape))
            return self("ScatterND", x.name, rows, updates)
        if kind == 6:
            return self("Tile", x.name, self.between(1, 2, rank))
        wider = self("Expand", self.with_axes("Unsqueeze", 13, x.name, [-1]), [2])
        return self("Flatten", wider, axis=axis)

    def grow(self, family):
        x = self.pick(*self.values[-2:])
        y = self.measured(getattr(self, family)(x))
        if math.prod(y.shape) > 3000:
            y = Value(self.fitted(y, 9, 41), (9, 41))
        self.values.append(y)

    def finish(self, folder):
        """The output has all values that are made, so that none is left out as unused."""
        flat = [self("Reshape", x.name, [-1]) for x in self.values[1:]]
        y = self.pick(self("Concat", *flat, axis=0), self.values[-1].name)
        return self.save(folder, y=y, **{f"next_{k}": v for k, v in self.states.items()})


FAMILIES = [
    "unary",
    "binary",
    "reduction",
    "normalization",
    "product",
    "convolution",
    "transposed_convolution",
    "pool",
    "recurrence",
    "cache",
    "rearrangement",
]


def check(graph, folder):
    """Also, a row has the same bits alone as among others, even if those are not finite."""
    cell = assert_serves_as_onnx_runtime(graph.finish(folder))
    x = floats(graph.rng, 2, graph.pick(2, 7, 53), *row_of(graph.values[0].shape))
    x[:, 0], rnn = np.nan, tc.nn.RNN(None, cell)
    assert_array_equal(rnn(x).output[:, -1:], rnn(x[:, -1:]).output)


@pytest.mark.parametrize("family", FAMILIES)
def test_one_operator(family, tmp_path):
    for seed in range(EXAMPLES // 2):
        print("seed", seed)
        graph = RandomGraph([seed, FAMILIES.index(family)])
        graph.grow(family)
        check(graph, tmp_path)


@pytest.mark.parametrize("seed", range(EXAMPLES))
def test_operators_together(seed, tmp_path):
    graph = RandomGraph(seed)
    for _ in range(graph.between(3, 9)):
        graph.grow(graph.pick(*FAMILIES, "binary", "rearrangement"))
    check(graph, tmp_path)
