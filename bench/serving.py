"""Contests for streams and quantized models, against ONNX Runtime."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

import towercore as tc
from bench import recurrent
from bench.contest import THREAD_COUNTS, Contest, Contestant, Score
from bench.onnx_models import Graph
from bench.recurrent import TOLERANCE, normal, onnx_peer, twins

TOLERANCES = {"float32": TOLERANCE, "float16": 0.002, "int16": 0.002, "int8": 0.1}
ERRORS = {
    "root mean square error": lambda errors: np.sqrt(np.square(errors).mean()),
    "largest error": lambda errors: abs(errors).max(),
}
HEADS = {"speech": 1, "gains": 22}  # as in a model that detects a voice and damps the noise


def one_thread() -> AbstractContextManager[object]:
    return threadpool_limits(1)


def third_step(reset: Callable[[], object], step: Callable[[], Any]) -> Callable[[], Any]:
    def result() -> Any:
        reset()
        return [step() for _ in range(3)][-1]

    return result


class Caller:
    """One series of calls of a session, whose last outputs are fed back as the states."""

    def __init__(
        self, session: Any, inputs: dict[str, np.ndarray], zeros: dict[str, np.ndarray]
    ) -> None:
        from onnxruntime import OrtValue

        self.session, self.zeros, self.feeds = session, zeros, inputs | zeros
        self.names, self.states = [each.name for each in session.get_outputs()], -len(zeros)
        self.buffers = [[np.zeros_like(each) for each in self.plain()] for _ in range(2)]
        bindings = [session.io_binding(), session.io_binding()]
        for binding, before, after in zip(bindings, self.buffers, self.buffers[::-1], strict=True):
            states = dict(zip(zeros, before[self.states :], strict=True))
            for name, array in (inputs | states).items():
                binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array))
            for name, array in zip(self.names, after, strict=True):
                binding.bind_ortvalue_output(name, OrtValue.ortvalue_from_numpy(array))
        self.turns = cycle(zip(bindings, self.buffers[::-1], strict=True))

    def plain(self) -> list[np.ndarray]:
        results = self.session.run(self.names, self.feeds)
        self.feeds.update(zip(self.zeros, results[self.states :], strict=True))
        return results

    def bound(self) -> list[np.ndarray]:
        binding, results = next(self.turns)
        self.session.run_with_iobinding(binding)
        return results

    def reset(self) -> None:
        self.feeds.update(self.zeros)
        for array in self.buffers[0] + self.buffers[1]:
            array.fill(0)


def onnx_contestants(
    callers: list[Caller], compared: Callable[[list[list[np.ndarray]]], Any]
) -> list[Contestant]:
    """A step of each caller, by plain calls and through bound buffers.

    `compared` picks from all callers' results what is checked against towercore's.
    """

    def contestant(name: str, steps: list[Callable[[], list[np.ndarray]]]) -> Contestant:
        def all_steps() -> list[list[np.ndarray]]:
            return [step() for step in steps]

        result = third_step(
            lambda: [caller.reset() for caller in callers], lambda: compared(all_steps())
        )
        if len(steps) == 1:
            return Contestant(name, steps[0], result)
        return Contestant(f"{name}, in a loop", all_steps, result)

    return [
        contestant("ONNX Runtime", [caller.plain for caller in callers]),
        contestant("ONNX Runtime, bound", [caller.bound for caller in callers]),
    ]


def onnx_steppers(graph: Graph, x: np.ndarray, outputs: list[str]) -> list[Contestant]:
    """Steps on one thread of a graph that takes x, h and c, and gives the outputs and the state."""
    names = [*(name for name in outputs if name != "new_h"), "new_h", "new_c"]
    zeros = dict.fromkeys("hc", np.zeros(graph.inputs["h"], np.float32))
    caller = Caller(graph.session(names, 1), {"x": x.reshape(graph.inputs["x"])}, zeros)
    return onnx_contestants(
        [caller], lambda results: [results[0][names.index(n)].reshape(len(x), -1) for n in outputs]
    )


def stepper(model: tc.nn.Layer, x: np.ndarray) -> Contestant:
    stream = tc.nn.Stream(model, len(x))
    out = stream.step(x)

    def step() -> Any:
        return stream.step(x, out=out)

    result = third_step(stream.reset, step)
    return Contestant("towercore", step, result, scope=one_thread)


def narrowed(model: tc.nn.Layer, dtype: str) -> tc.nn.Layer:
    return model if dtype == "float32" else tc.nn.quantize(model, dtype)


def lstm_step(slots: int, hidden: int, dtype: str = "float32") -> Contest:
    """The peer is float32, whatever `dtype` is."""
    module, rnn = twins("LSTM", hidden, hidden)
    x, shape = normal(slots, hidden), (1, slots, hidden)
    graph = Graph(x=shape, h=shape, c=shape)
    graph.recur(module, "x", ["h", "c"], ["", "new_h", "new_c"])
    peers = onnx_steppers(graph, x, ["new_h"])
    return Contest(stepper(narrowed(rnn, dtype), x), peers, tolerance=TOLERANCES[dtype])


class Gain(tc.nn.Layer):
    def forward_without_context(self, input: np.ndarray, mode: tc.nn.Mode) -> np.ndarray:
        return input * np.float32(1)


def with_own_layer(hidden: int) -> Contest:
    """A user's layer between an LSTM and a Linear, against the same model without it."""
    x, rnn, head = normal(1, hidden), twins("LSTM", hidden, hidden)[1], tc.nn.Linear("head", 22)
    own, plain = (
        stepper(tc.nn.Sequential("model", layers).build(x[None]), x)
        for layers in ([rnn, Gain("gain"), head], [rnn, head])
    )
    return Contest(own, [replace(plain, name="the same step without it")])


def block(samples: int, hidden: int) -> Contest:
    """An amplifier's model: an LSTM on single samples and a Linear, for a block of one slot."""
    module, rnn = twins("LSTM", 1, hidden)
    x, head, shape = normal(samples, 1, 1), tc.nn.Linear("head", 1), (1, 1, hidden)
    stream = tc.nn.Stream(tc.nn.Sequential("model", [rnn, head]).build(x))
    graph = Graph(x=x.shape, h=shape, c=shape)
    graph.recur(module, "x", ["h", "c"], ["states", "new_h", "new_c"])
    kernel, bias = (variable.value for variable in head.parameters().values())
    graph.add("MatMul", ["states", kernel], ["product"])
    graph.add("Add", ["product", bias], ["y"])
    out = stream.run(x)
    result = third_step(stream.reset, lambda: stream.run(x)[:, 0])
    ours = Contestant("towercore", lambda: stream.run(x, out=out), result, scope=one_thread)
    return Contest(ours, onnx_steppers(graph, x, ["y"]), tolerance=TOLERANCE)


def reset_one(slots: int, hidden: int) -> Contest:
    """The reset of one slot among many, against a step of that slot."""
    x, stream = normal(1, hidden), tc.nn.Stream(twins("LSTM", hidden, hidden)[1], slots)
    out, chosen = stream.step(x, [7]), [7]
    step = Contestant("a step of that slot", lambda: stream.step(x, chosen, out), list)
    return Contest(Contestant("towercore", lambda: stream.reset(chosen), list), [step])


def narrow_sequence(dtype: str, sizes: tuple[int, int, int, int]) -> Contest:
    """An LSTM with narrow weights, against ONNX Runtime in float32."""
    module, rnn = twins("LSTM", *sizes[2:])
    x, small = normal(*sizes[:3]), tc.nn.quantize(rnn, dtype)
    peers = [onnx_peer(module, x, threads) for threads in THREAD_COUNTS]
    ours = Contestant("towercore", lambda: small(x).output)
    return Contest(ours, peers, tolerance=TOLERANCES[dtype])


def model_step(features: int, hidden: int) -> Contest:
    """A Linear, an LSTM and two heads, for one slot."""
    module, rnn = twins("LSTM", hidden, hidden)
    front = tc.nn.Linear("front", hidden, activation="relu")
    heads = [tc.nn.Linear(name, units, activation="sigmoid") for name, units in HEADS.items()]
    x, shape = normal(1, features), (1, 1, hidden)
    model = tc.nn.Sequential("model", [front, rnn, heads[0] + heads[1]]).build(x[None])
    graph = Graph(x=(1, 1, features), h=shape, c=shape)

    def add(layer: tc.nn.Linear, source: str, activation: str) -> None:
        kernel, bias = layer.parameters().values()
        bias.assign(normal(*bias.shape))
        graph.add("MatMul", [source, kernel.value], [f"{layer.name}_product"])
        graph.add("Add", [f"{layer.name}_product", bias.value], [f"{layer.name}_sum"])
        graph.add(activation, [f"{layer.name}_sum"], [layer.name])

    add(front, "x", "Relu")
    graph.recur(module, "front", ["h", "c"], ["", "new_h", "new_c"])
    for head in heads:
        add(head, "new_h", "Sigmoid")
    return Contest(stepper(model, x), onnx_steppers(graph, x, list(HEADS)), tolerance=TOLERANCE)


def int8(kind: str, sizes: tuple[int, int, int, int]) -> Contest:
    """An LSTM meets ONNX Runtime's int8. That has no GRU, so a GRU meets all that are float32."""
    module, rnn = twins(kind, *sizes[2:])
    x, small = normal(*sizes[:3]), tc.nn.quantize(rnn, "int8")
    if kind == "LSTM":
        peers = [onnx_peer(module, x, threads, int8=True) for threads in THREAD_COUNTS]
    else:
        floats = recurrent.forward(kind, *sizes)
        peers = [*floats.peers, Contestant("towercore in float32", floats.ours.run)]
    ours = Contestant("towercore", lambda: small(x).output)
    return Contest(ours, peers, tolerance=TOLERANCES["int8"])


def int8_error(
    sizes: tuple[int, int, int, int], measure: Callable[[np.ndarray], float], dtype: str = "int8"
) -> Score:
    """The differences of a narrow LSTM's outputs from PyTorch's float32, and the peer's in int8."""
    contest = int8("LSTM", sizes)
    with torch.inference_mode():
        exact = twins("LSTM", *sizes[2:])[0](torch.from_numpy(normal(*sizes[:3])))[0].numpy()
    theirs, ours = (
        measure(each.run() - exact)
        for each in (contest.peers[0], narrow_sequence(dtype, sizes).ours)
    )
    return Score("ONNX Runtime int8", theirs, ours, unit="")


def two_devices(steps: int | None, hidden: int) -> Contest:
    """Two LSTMs on a core each, against the same with no wrappers. None is a call of the cell."""
    x = normal(steps or 1, 1, hidden)

    def call(cells: list[tc.nn.RNNCell]) -> Callable[[], np.ndarray]:
        stack = tc.nn.StackedCell("stack", cells)
        rnn, pair = tc.nn.RNN(None, stack), tc.nn.RNNTuple(x[0], stack((x[0], None)).state)
        return (lambda: rnn(x).output) if steps else (lambda: stack(pair).output)

    def cells() -> list[tc.nn.RNNCell]:
        return [tc.nn.LSTMCell(f"lstm{i}", hidden) for i in range(2)]

    pinned = [tc.nn.DeviceWrapper(None, cell, f"/cpu:{i}") for i, cell in enumerate(cells())]
    bare = Contestant(
        "the bare cells on one core", call(cells()), scope=lambda: tc.device("/cpu:0")
    )
    return Contest(Contestant("towercore", call(pinned)), [bare])
