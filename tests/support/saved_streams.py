"""The stored files of saved streams, their inputs, and a reader of their format for tests.

    PYTHONPATH=tests python -m support.saved_streams FOLDER

writes the files, with the `peers` extra installed. Keep them unchanged from then on, and give a
later version of the format files of its own.
"""

import json
import math
import pickle
import struct
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from support.cells import BUILT_IN, leaves, random_like

from towercore import nn
from towercore._kernels.arrays import map_leaves

STORED = Path(__file__).parents[1] / "nn/serving/stored/version_1"
# The dtype and the shape of a row of each file's input.
ROWS = {
    "cells": (np.int64, ()),
    "quantized": (np.float64, (3,)),
    "graph": (np.float32, {"frame": (2, 6), "gain": (3,)}),
}
NUM_IDS = 5


def frames(name, steps, rows):
    """Inputs for a stored file, by time. They depend on no generator of random numbers."""
    dtype, shapes = ROWS[name]

    def wave(shape):
        values = np.sin(np.arange(steps * rows * math.prod(shape)) ** 1.5)
        values = (values + 1) * 0.49 * NUM_IDS if dtype is np.int64 else values
        return values.astype(dtype).reshape(steps, rows, *shape)

    return {key: wave(s) for key, s in shapes.items()} if isinstance(shapes, dict) else wave(shapes)


def at(tree, index):
    return map_leaves(lambda leaf: leaf[index], tree)


def end_to_end(tree, axes=1):
    """The arrays of a tree in one row, as the C API has them."""
    flat = [a.reshape(*a.shape[:axes], math.prod(a.shape[axes:])) for a in leaves(tree)]
    return np.concatenate(flat, -1)


def stored_cell():
    """The cell from `load_onnx` that graph.stream was saved from. It needs no `onnx`."""
    return pickle.loads((STORED / "graph_cell.pickle").read_bytes())


def built(model, x, seed=1):
    """`model`, with random weights and biases for rows like those of `x`."""
    rng = np.random.default_rng(seed)
    model.build((x, None) if isinstance(model, nn.RNNCell) else x[None])
    for variable in model.parameters().values():
        variable.assign(random_like(variable.value, rng) * 0.8)
    return model


def repaired(contents):
    """The bytes, with the length and the checksum that they should have."""
    body = bytes(contents[24:])
    return bytes(contents[:12]) + struct.pack("<IQ", zlib.crc32(body), 24 + len(body)) + body


class Parsed:
    """A file, read by the description in nn/program/_file.py alone.

    `numbers` has the offset and the name of each number, and `arrays` the offset, the length and
    the name of each array that is present. `seen` has the choices that the file makes.
    """

    def __init__(self, contents):
        self.contents, self.numbers, self.arrays, self.seen = contents, [], [], set()
        self._next = 24
        self._read("input_size input_itemsize")
        self._list("list")
        self._read("output " * self._read("num_outputs")[0])
        self._description_at = self._next
        self.description = json.loads(self._array("description"))
        assert self._next == len(contents)

    def with_number(self, name, value, which=0):
        """The file, repaired, with another value for one of the numbers that have this name."""
        offset = [offset for offset, found in self.numbers if found == name][which]
        return self.with_bytes(offset, struct.pack("<Q", value))

    def with_bytes(self, offset, data):
        return repaired(self.contents[:offset] + data + self.contents[offset + len(data) :])

    def with_description(self, text):
        array = struct.pack("<Q", len(text)) + text + bytes(-len(text) % 8)
        return repaired(self.contents[: self._description_at] + array)

    def _read(self, names):
        values = struct.unpack_from(f"<{len(names.split())}Q", self.contents, self._next)
        for name in names.split():
            self.numbers.append((self._next, name))
            self._next += 8
        return values

    def _array(self, name):
        (length,), start = self._read("bytes"), self._next
        self._next += length + -length % 8
        if length:
            self.arrays.append((start, length, name))
            self.seen.add(name)
        return self.contents[start : start + length]

    def _arrays(self, names):
        for name in names.split():
            self._array(name)

    def _cell(self):
        kind, _, format, *_ = self._read("cell relu format inputs outputs units real real real")
        self.seen |= {("cell", kind), ("cell format", format)}
        self._arrays("kernel scales recurrent_kernel scales projection scales")
        self._arrays("bias recurrent_bias peepholes")

    def _list(self, where):
        for _ in range(self._read("num_operations")[0]):
            kind, *_ = self._read("kind" + " place size itemsize position" * 3)
            self.seen.add((where, kind))
            if kind == 6:
                self._read("num_ids")
                self._array("table")
            elif kind == 7:
                _, _, activation, format, *_ = self._read(
                    "vectors stride activation format depth cols"
                )
                self.seen |= {("activation", activation), ("product format", format)}
                self._arrays("kernel scales bias")
            elif kind == 8:
                self._cell()
            elif kind == 11:
                self._read("state before after " * self._read("arena from to num_states")[3])
                self._read("num_constants")
                self._array("constants")
                self._list("graph")
            elif kind == 12:
                self._read("num_stretches")
                self._array("stretches")
            elif kind == 13:
                self.seen.add(("function", *self._read("function")))
            elif kind == 14:
                self.seen.add(("fold", *self._read("maximum weighted rows taps width")[:2]))
                self._array("taps")
            elif kind == 15:
                _, batch, is_reversed = self._read("steps batch reversed")
                self.seen |= {("batched", batch > 1), ("reversed", is_reversed)}
                self._cell()


def _cells():
    stack = [
        nn.LSTMCell(
            "a",
            3,
            peepholes=True,
            projection=2,
            cell_clip=0.6,
            projection_clip=0.3,
            forget_bias=0.5,
        ),
        nn.ResidualWrapper(None, BUILT_IN["gru_after"]("b", 2)),
        nn.ResidualWrapper(None, BUILT_IN["gru_before"]("c", 2)),
        nn.ResidualWrapper(None, BUILT_IN["relu"]("d", 2)),
    ]
    heads = [nn.Linear(name, 2, activation=name) for name in ("relu", "tanh", "sigmoid")]
    layers = [
        nn.Embedding("embedding", NUM_IDS, 2, np.float64),
        nn.RNN("rnn", nn.StackedCell("stack", stack)),
        nn.Concatenate("heads", [*heads, nn.Linear("plain", 1, use_bias=False)]),
    ]
    return built(nn.Sequential("model", layers), np.zeros(1, int))


def _quantized():
    parts = []
    for seed, dtype in enumerate(["float16", "int16", "int8"]):
        cell = nn.LSTMCell("lstm", 4, projection=3)
        part = nn.Sequential(dtype, [nn.RNN("rnn", cell), nn.Linear("out", 3)])
        parts.append(nn.quantize(built(part, np.zeros((1, 3)), seed), dtype))
    return nn.Sequential("model", parts)


_GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
step (float[1,2,6] frame, float[1,3] gain, float[1,2,2] past, float[1,1,2] h)
    => (float[1,2,2] bands, float[1,14] levels, float[1,2,2] new_past, float[1,1,2] new_h)
    <int64[1] two = {2}, int64[1] six = {6}, int64[1] eight = {8}, int64[2] flat = {1, -1},
     int64[3] by_time = {3, 1, 4}, int64[3] by_band = {2, 3, 2},
     int64[6] pads = {0, 0, 1, 0, 0, 0}, float half = {0.5}, float power = {1.3}>
{
    joined = Concat<axis = 2>(past, frame)
    new_past = Slice(joined, six, eight, two)
    mixed = Conv(joined, dense, dense_bias)
    filtered = Conv<group = 2>(mixed, depthwise)
    padded = Pad(filtered, pads, half)
    pooled = MaxPool<kernel_shape = [3], strides = [2]>(padded)
    sequence = Reshape(mixed, by_time)
    unused, new_h = GRU<hidden_size = 2, linear_before_reset = 1>(sequence, gru_w, gru_r, "", "", h)
    batched = Reshape(mixed, by_band)
    all, last = LSTM<hidden_size = 1, direction = "reverse">(batched, lstm_w, lstm_r)
    bands = Mul(pooled, new_h)
    ends = Reshape(last, flat)
    a = Sub(gain, ends)
    b = Abs(a)
    c = Add(b, half)
    d = Pow(c, power)
    e = Log(d)
    f = Sqrt(c)
    g = Div(e, f)
    i = Elu(g)
    j = LeakyRelu(a)
    more = Greater(i, j)
    k = Erf(i)
    l = Exp(j)
    m = Where(more, k, l)
    n = Min(m, gain)
    o = Max(m, gain)
    p = Sigmoid(n)
    q = Tanh(o)
    total = ReduceSum(filtered, two)
    totals = Reshape(total, flat)
    levels = Concat<axis = 1>(p, q, m, g, totals)
}
"""


def _graph():
    """The cell, once it is seen to agree with ONNX Runtime."""
    import onnx
    import onnxruntime

    model, rng = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    shapes = {"dense": (2, 2, 3), "dense_bias": (2,), "depthwise": (2, 1, 3)}
    shapes |= {"gru_w": (1, 6, 4), "gru_r": (1, 6, 2), "lstm_w": (1, 4, 2), "lstm_r": (1, 4, 1)}
    for name, shape in shapes.items():
        weights = rng.uniform(-1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := f"{folder}/graph.onnx")
        cell = nn.load_onnx(path, state={"past": "new_past", "h": "new_h"})
        peer = onnxruntime.InferenceSession(path)
    stream, past, h = nn.Stream(cell), np.zeros((1, 2, 2), "f"), np.zeros((1, 1, 2), "f")
    for step in range(6):
        x = at(frames("graph", 6, 1), step)
        *expected, past, h = peer.run(None, {**x, "past": past, "h": h})
        np.testing.assert_allclose(end_to_end(stream.step(x)), end_to_end(expected), atol=1e-5)
    return cell


def _write(folder):
    models, outputs = {"cells": _cells(), "quantized": _quantized(), "graph": _graph()}, {}
    for name, model in models.items():
        stream = nn.Stream(model, 2)
        stream.save(folder / f"{name}.stream")
        outputs[name] = end_to_end(stream.run(frames(name, 4, 2)), 2)
    np.savez(folder / "outputs.npz", **outputs)
    (folder / "graph_cell.pickle").write_bytes(pickle.dumps(models["graph"], 5))
    loaded = nn.Stream.load(folder / "cells.stream", 2)
    loaded.step(frames("cells", 4, 2)[0])
    (folder / "loaded_stream.pickle").write_bytes(pickle.dumps(loaded, 5))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
