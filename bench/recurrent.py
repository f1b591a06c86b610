"""Contests for recurrent layers, against PyTorch and ONNX Runtime, and for the pipeline."""

import numpy as np
import torch

import towercore as tc
from bench.contest import THREAD_COUNTS, Contest, Contestant, torch_peers

TOLERANCE = 1e-4
ONNX_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}  # As positions in PyTorch's order.


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weights_of(module):
    return {name: value.numpy() for name, value in module.state_dict().items()}


def twins(kind, inputs, hidden):
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(inputs, hidden)
    return module, tc.nn.from_torch(weights_of(module))


def onnx_peer(kind, module, x, threads):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def reordered(name):
        gates = np.split(weights_of(module)[f"{name}_l0"], len(ONNX_GATES[kind]))
        return np.concatenate([gates[i] for i in ONNX_GATES[kind]])[None]

    weights = {
        "W": reordered("weight_ih"),
        "R": reordered("weight_hh"),
        "B": np.hstack([reordered("bias_ih"), reordered("bias_hh")]),
    }
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    graph = helper.make_graph(
        [helper.make_node(kind, ["X", *weights], ["Y"], hidden_size=module.hidden_size, **options)],
        kind,
        [helper.make_tensor_value_info("X", TensorProto.FLOAT, x.shape)],
        [helper.make_tensor_value_info("Y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    return Contestant(f"ONNX Runtime ({threads} thr)", lambda: session.run(None, {"X": x})[0][:, 0])


def forward(kind, steps, batch, inputs, hidden, *, onnx=True):
    module, rnn = twins(kind, inputs, hidden)
    x = normal(steps, batch, inputs)
    tensor = torch.from_numpy(x)
    peers = torch_peers("PyTorch", lambda: module(tensor)[0], scope=torch.inference_mode)
    if onnx:
        peers += [onnx_peer(kind, module, x, threads) for threads in THREAD_COUNTS]
    return Contest(Contestant("towercore", lambda: rnn(x).output), peers, tolerance=TOLERANCE)


def forward_backward(kind, steps, batch, inputs, hidden):
    module, rnn = twins(kind, inputs, hidden)
    x, d_output = normal(steps, batch, inputs), normal(steps, batch, hidden)
    tensor, d_tensor = torch.from_numpy(x).requires_grad_(), torch.from_numpy(d_output)
    names = ["kernel", "recurrent_kernel", "bias", "recurrent_bias"]  # In PyTorch's order.
    paths = {path.rpartition("/")[2]: path for path in rnn.parameters()}

    def ours():
        result, pullback = rnn.vjp(x)
        dx, grads = pullback(d_output)
        return result.output, dx, [grads[paths[name]].T for name in names]

    def theirs():
        output = module(tensor)[0]
        return output, torch.autograd.grad(output, [tensor, *module.parameters()], d_tensor)

    return Contest(
        Contestant("towercore", ours), torch_peers("PyTorch", theirs), tolerance=TOLERANCE
    )


def pipeline(steps, batch, hidden, *, backward=False):
    x = normal(steps, batch, hidden)

    def on(*devices):
        # Weights come from the seed and the path, so both stacks have the same.
        cells = [
            tc.nn.DeviceWrapper(None, tc.nn.LSTMCell(f"lstm{i}", hidden), device)
            for i, device in enumerate(devices)
        ]
        rnn = tc.nn.RNN("rnn", tc.nn.StackedCell("stack", cells))
        return (lambda: rnn.vjp(x)[1](x)[0]) if backward else (lambda: rnn(x).output)

    return Contest(
        Contestant("towercore", on("/cpu:0", "/cpu:1")),
        [Contestant("both layers on one core", on("/cpu:0", "/cpu:0"))],
        tolerance=TOLERANCE,
    )
