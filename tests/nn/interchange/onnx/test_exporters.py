"""Files as PyTorch's two exporters write them, and in the style of tf2onnx."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.onnx_graphs import Graph, assert_serves_as_onnx_runtime, floats

import towercore as tc

pytestmark = pytest.mark.peer


def streaming_model(kind):
    """A module that takes a frame and its states, and examples of those."""
    import torch
    from torch import nn

    class Denoiser(nn.Module):
        shapes = (1, 1, 21), (1, 1, 16), (1, 1, 16)

        def __init__(self):
            super().__init__()
            self.first, self.last, self.norm = (
                nn.Linear(21, 16),
                nn.Linear(16, 21),
                nn.LayerNorm(16),
            )
            self.lower, self.upper = (nn.GRU(16, 16, batch_first=True) for _ in range(2))

        def forward(self, x, lower, upper):
            y, lower = self.lower(self.first((x * x + 1e-3).log10()).relu(), lower)
            z, upper = self.upper(y, upper)
            return x * self.last(self.norm(y + z)).sigmoid(), lower, upper

    class Causal(nn.Module):
        shapes = (1, 6, 4), (1, 6, 4), (1, 8, 2)

        def __init__(self):
            super().__init__()
            self.wide = nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 16, 3, dilation=2))
            self.rest = nn.Sequential(
                *(nn.Conv1d(8, 8, 3, groups=8), nn.BatchNorm1d(8), nn.PReLU(8), nn.Dropout()),
                *(nn.ConvTranspose1d(8, 4, 4, 2, 1, groups=2), nn.GELU(), nn.AvgPool1d(2)),
            )

        def forward(self, x, first, second):
            first = torch.cat([first, x], -1)
            value, gate = self.wide(first).chunk(2, 1)
            second = torch.cat([second, value * gate.sigmoid()], -1)
            y = nn.functional.pad(self.rest(second), (1, 0)).view(x.shape[0], 2, -1).softmax(-1)
            cache = torch.zeros_like(first[..., :4])
            cache[:, :, :] = first[..., x.shape[-1] :]
            return y, cache, second[..., -2:]

    class Detector(nn.Module):
        shapes = (1, 9), (2, 1, 12), (2, 1, 12)

        def __init__(self):
            super().__init__()
            self.lstm, self.last = nn.LSTM(9, 12, 2), nn.Linear(12, 3)

        def forward(self, x, h, c):
            y, (h, c) = self.lstm(x.unsqueeze(0), (h, c))
            return self.last(y.squeeze(0)).clamp(-0.2, 0.2), h, c

    torch.manual_seed(0)
    module = {"denoiser": Denoiser, "causal": Causal, "detector": Detector}[kind]().eval()
    return module, tuple(torch.randn(shape) for shape in module.shapes)


EXPORTS = {
    "dynamo": {"dynamo": True, "external_data": True},
    "script": {"opset_version": 17},
    "script at opset 11": {"opset_version": 11, "do_constant_folding": False},
    "script with weights as inputs": {"keep_initializers_as_inputs": True},
    "script with open dimensions": {"dynamic_axes": {"x": [0], "a": [1], "b": [1]}},
}


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("kind", ["denoiser", "causal", "detector"])
def test_pytorch(kind, export, tmp_path):
    import torch

    (module, example), path = streaming_model(kind), tmp_path / "exported.onnx"
    options = {"dynamo": False, "input_names": list("xab"), "verbose": False} | EXPORTS[export]
    if kind == "causal" and "dynamic_axes" in options:
        options["dynamic_axes"] = {name: [0] for name in "xab"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, example, path, **options)
    assert (tmp_path / "exported.onnx.data").exists() == (export == "dynamo")
    cell = assert_serves_as_onnx_runtime(path, steps=12)
    with torch.no_grad():
        expected = module(*example)[0]
    x, *states = (each.numpy() for each in example)
    state = {k: v if len(v) == 1 else v[None] for k, v in zip("ab", states, strict=True)}
    assert_allclose(cell(tc.nn.RNNTuple(x, state)).output, expected, atol=1e-5)


def test_a_keras_model_in_the_style_of_tf2onnx(tmp_path):
    """Channels are last, the batch is open, shapes pass through int32 and floats, and one state
    has both h and c."""
    rng, g = np.random.default_rng(0), Graph(13)
    x, state = g.input("input_1:0", ["unk__1", 5, 4]), g.input("input_2:0", ["unk__2", 6, 2])
    shape = g("Cast", g("Shape", x), to=6)
    batch = g("Cast", g("Cast", g("Slice", shape, [0], [1], [0]), to=1), to=6)
    width = g("ReduceProd", g("Gather", shape, np.int32([1, 2])), keepdims=1)
    image = g("Transpose", g("Unsqueeze", x, [-3]), perm=[0, 3, 1, 2])
    image = g("Conv", image, floats(rng, 4, 4, 1, 3, scale=0.3), auto_pad="SAME_UPPER")
    flat = g("Cast", g("Concat", np.int32([1]), batch, width, axis=0), to=7)
    y = g("Reshape", g("Transpose", image, perm=[0, 2, 3, 1]), flat)
    mean = g("ReduceMean", y, axes=[-1])
    variance = g("ReduceMean", g("Mul", *[g("Sub", y, mean)] * 2), axes=[-1])
    y = g("Mul", g("Sum", y, g("Neg", mean)), g("Reciprocal", g("Sqrt", g("Add", variance, 1e-3))))
    h, c = (g("Unsqueeze", g("Gather", state, np.int32(i), axis=2), [0]) for i in range(2))
    lengths = g("Expand", np.int32(1), g("Cast", batch, to=7))
    weights = floats(rng, 1, 24, 20, scale=0.3), floats(rng, 1, 24, 6), floats(rng, 1, 48)
    activations = ["Sigmoid", "Tanh", "Tanh"]
    y, h, c = g(
        "LSTM", y, *weights, lengths, h, c, outputs=3, hidden_size=6, activations=activations
    )
    after = g("Transpose", g("Concat", h, c, axis=0), perm=[1, 2, 0])
    g.nodes.reverse()
    path = g.save(tmp_path, **{"Identity:0": g("Squeeze", y, [0, 1]), "Identity_1:0": after})
    assert_serves_as_onnx_runtime(path, steps=12)
