"""Converted modules under compilers, tracers and modes, with the stock module as the control."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrizations
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import towercore as tc

pytestmark = [pytest.mark.peer, pytest.mark.filterwarnings("ignore")]
X = torch.linspace(-1, 1, 30).reshape(2, 5, 3)


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.front, self.rnn = nn.Linear(3, 3), getattr(nn, kind)(3, 4, 2, batch_first=True)

    def forward(self, x):
        return self.rnn(self.front(x).relu())[0].tanh()


@pytest.fixture(params=["GRU", "LSTM"])
def twins(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    stock = Net(request.param)
    return tc.torch.convert(copy.deepcopy(stock)), stock


def trained(net, call):
    y = call(X)
    return y, torch.autograd.grad(y.sum(), list(net.parameters()))


def compiled(net):
    return trained(net, torch.compile(net, backend="aot_eager"))


def compiled_alone(net):
    return trained(net.rnn, lambda x: torch.compile(net.rnn, backend="aot_eager")(x)[0])


def compiled_with_backward(net):
    return torch.compile(trained, backend="aot_eager")(net, net)


@pytest.mark.parametrize("way", [compiled, compiled_alone, compiled_with_backward])
def test_the_compiler_leaves_it_on_the_kernels(twins, way, only_on_kernels):
    ours, stock = twins
    want = (
        trained(stock.rnn, lambda x: stock.rnn(x)[0])
        if way is compiled_alone
        else trained(stock, stock)
    )
    torch.testing.assert_close(way(ours), want)


def as_one_graph(net):
    with torch._dynamo.config.patch(allow_rnn=True):
        return torch.compile(net, backend="eager", fullgraph=True)(X)


def exported(net):
    return torch.export.export(net, (2 * X,)).module()(X)


def strictly_exported(net):
    return torch.export.export(net, (2 * X,), strict=True).module()(X)


def through_onnx(net, dynamo=False):
    import onnxruntime

    file = io.BytesIO()
    if program := torch.onnx.export(net.eval(), (2 * X,), None if dynamo else file, dynamo=dynamo):
        file.write(program.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(file.getvalue())
    return session.run(None, {session.get_inputs()[0].name: X.numpy()})


def through_onnx_by_dynamo(net):
    return through_onnx(net, True)


def symbolically_traced(net):
    return torch.fx.symbolic_trace(net)(X)


def functionalized(net):
    return torch.func.functionalize(net)(X)


def backward_of(net):
    y = net(x := X.clone().requires_grad_())
    return lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True)[0], torch.ones_like(y)


def backward_traced(net):
    backward, ones = backward_of(net)
    return make_fx(backward)(ones)(3 * ones)


def backward_with_tangent(net):
    backward, ones = backward_of(net)
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(backward(forward_ad.make_dual(ones, 3 * ones))))


def backward_of_a_batch(net):
    backward, ones = backward_of(net)
    return torch.vmap(backward)(torch.stack([ones, 2 * ones]))


def backward_of_lazy_zeros(net):
    backward, ones = backward_of(net)
    return backward(torch._efficientzerotensor(ones.shape)) + 0


def checkpointed(net, watched_pass="backward"):
    def run(name, function):
        with FlopCounterMode(display=False) if name == watched_pass else torch.enable_grad():
            return function()

    y = run("forward", lambda: checkpoint(net, X, use_reentrant=False))
    y = y + checkpoint(net, X, use_reentrant=False)
    run("backward", y.sum().backward)
    return [parameter.grad for parameter in net.parameters()]


def checkpointed_under_a_mode(net):
    return checkpointed(net, "forward")


def per_sample(net):
    call_for_per_sample_grads(net.rnn, batch_size=2)(X)[0].sum().backward()
    return net.rnn.weight_hh_l0.grad_sample


def written_in_place(net):
    with torch.no_grad():
        y = net.rnn(X)[0]
    y = y.clone() if type(net.rnn) is nn.LSTM else y  # The stock LSTM's is a view.
    y += (bias := torch.ones(4, requires_grad=True))
    return y, torch.autograd.grad(y.square().sum(), bias)


@pytest.mark.parametrize(
    "way",
    [
        *(as_one_graph, exported, strictly_exported, through_onnx, through_onnx_by_dynamo),
        *(symbolically_traced, functionalized, per_sample, written_in_place),
        *(backward_traced, backward_with_tangent, backward_of_a_batch, backward_of_lazy_zeros),
        *(checkpointed, checkpointed_under_a_mode),
    ],
)
def test_what_works_on_the_stock_module_works(twins, way):
    ours, stock = twins
    with torch.backends.mkldnn.flags(enabled=False):  # whose LSTM can do less
        torch.testing.assert_close(way(ours), way(stock))


def test_convert_names_each_recurrent_module_that_it_leaves():
    left = {
        "cell": nn.LSTMCell(2, 2),
        "normed": parametrizations.weight_norm(nn.GRU(2, 2), "weight_hh_l0"),
        "scripted": torch.jit.script(nn.LSTM(2, 2)),
        "quantized": torch.ao.nn.quantized.dynamic.GRU(2, 2),
    }
    model = nn.Sequential(nn.ModuleDict(left), nn.GRU(2, 2), tc.torch.RNN(2, 2), nn.Linear(2, 2))
    with warnings.catch_warnings(record=True, action="always") as caught:
        tc.torch.convert(model)
    assert [str(each.message).split("'")[1] for each in caught] == [f"0.{name}" for name in left]
