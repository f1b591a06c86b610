"""Builds ONNX files, and compares a loaded one with ONNX Runtime. Both are imported on use."""

import itertools

import numpy as np
from numpy.testing import assert_allclose

import towercore as tc


def floats(rng, *shape, scale=1.0):
    return np.asarray(scale * rng.standard_normal(shape), np.float32)


class Graph:
    """Calling it adds a node, and returns the name of the result, or a list for `outputs`.

    A node's input is a name, None, or a value that becomes an initializer.
    """

    _numbers = itertools.count()  # Names differ between a graph and its branches.

    def __init__(self, opset=18):
        self.opset, self.nodes, self.inputs, self.initializers = opset, [], [], []

    def input(self, name, shape, dtype=np.float32):
        from onnx import helper

        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value, name=None):
        """Python's floats become float32."""
        from onnx import numpy_helper

        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind == "f":
            array = array.astype(np.float32)
        self.initializers.append(numpy_helper.from_array(array, name or f"c{next(self._numbers)}"))
        return self.initializers[-1].name

    def __call__(self, kind, *inputs, outputs=None, **attributes):
        from onnx import helper

        names = [x or "" if isinstance(x, str | None) else self.constant(x) for x in inputs]
        made = [f"v{next(self._numbers)}" for _ in range(outputs or 1)]
        self.nodes.append(helper.make_node(kind, names, made, **attributes))
        return made if outputs else made[0]

    def branch(self, *outputs):
        from onnx import helper

        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", self.inputs, declared, self.initializers)

    def model(self, **outputs):
        """Each keyword names an output."""
        from onnx import helper

        graph = self.branch(*outputs)
        graph.node.extend(helper.make_node("Identity", [v], [k]) for k, v in outputs.items())
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def save(self, folder, **outputs):
        return saved(self.model(**outputs), folder)


def saved(model, folder):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def session_of(source):
    """ONNX Runtime on one thread, with each node run as it is written."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def row_of(shape):
    """The shape of a cell's row, for one caller's shape in a file."""
    return tuple(shape[1:] if shape[:1] in ([1], (1,)) else shape)


def assert_serves_as_onnx_runtime(
    path, frames=None, *, steps=4, slots=3, tolerance=1e-4, **options
):
    """Serve slots that start, pause and reset at random, each beside a state of ONNX Runtime's.

    The file has one input and one output of data, and then its states in order. `frames` are the
    inputs of one long sequence, which each slot joins somewhere. The tolerance is a fraction of the
    range of the output, or of a state. Returns the cell.
    """
    rng, session = np.random.default_rng(0), session_of(path)
    cell, constants = tc.nn.load_onnx(path, **options), options.get("constants", {})
    zeros = {
        each.name: np.zeros(
            options.get("shapes", {}).get(each.name)
            or [size if isinstance(size, int) else 1 for size in each.shape],
            np.float32,
        )
        for each in session.get_inputs()
        if each.name not in constants
    }
    data, *states = zeros
    shape = zeros[data].shape
    frames = floats(rng, 64, *shape) if frames is None else frames.reshape(-1, *shape)
    start = zeros | {name: np.asarray(value) for name, value in constants.items()}
    feeds, positions = [dict(start) for _ in range(slots)], rng.integers(len(frames), size=slots)
    stream, ours, theirs = tc.nn.Stream(cell, slots), [], []
    for step in range(steps):
        # The first slot takes every step, and is never reset.
        for slot in np.flatnonzero(rng.random(slots - 1) < 0.5 / steps**0.5) + 1:
            stream.reset([slot])
            feeds[slot] = dict(start)
        is_ready = (rng.random(slots) < 0.8) & (np.arange(slots) <= 2 * slots * step / steps)
        ready = rng.permutation(np.union1d(np.flatnonzero(is_ready), [0]))
        positions[ready] += 1
        x = frames[positions[ready] % len(frames)]
        ours.extend(stream.step(x.reshape(-1, *row_of(shape)), ready))
        for slot, frame in zip(ready, x, strict=True):
            y, *after = session.run(None, feeds[slot] | {data: frame[...].reshape(shape)})
            feeds[slot].update(zip(states, after, strict=True))
            theirs.append(y.reshape(row_of(y.shape)))
    pairs = [(np.array(ours), np.array(theirs))]
    for name in states:
        expected = np.array([each[name].reshape(row_of(each[name].shape)) for each in feeds])
        pairs.append((stream.state[name], expected))
    for found, expected in pairs:
        assert np.isfinite(expected).all()
        bound = tolerance * (np.ptp(expected) or 1)
        assert_allclose(found, expected, rtol=1e-6, atol=bound, strict=True)
    return cell
