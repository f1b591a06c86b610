"""A replica trains as its original would, or is refused by its path."""

import functools
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn

import towercore as tc

pytestmark = pytest.mark.peer
X = torch.linspace(-1, 1, 18).reshape(6, 3)
LAYER, LOG = nn.Linear(3, 3), {}


class Model(nn.Module):
    """`inner` is the first layer, in whatever way a test has it reached."""

    def __init__(self, change):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 3)
        self.inner = change(self) or self.body.forward

    def forward(self, x):
        self.kept = self.inner(x)
        return self.head(self.kept)


def tie_memory(model):
    model.head.weight = nn.Parameter(model.body.weight.detach().t())


def hook_a_parameter(model):
    model.body.weight.register_hook(lambda grad: grad * model.head.weight.detach())


def hook_after_accumulation(model):
    model.body.bias.scale = 3
    model.body.bias.register_post_accumulate_grad_hook(
        lambda p: p.grad.mul_(p.scale) is None or None
    )


def hook_a_module(model):
    model.head.register_forward_hook(lambda module, args, y: y + model.body.bias)


def script_a_layer(model):
    with warnings.catch_warnings(action="ignore"):
        model.head = torch.jit.script(model.head)


def hook_a_view(model):
    (view := model.body.weight.t()).register_hook(lambda grad: 2 * grad)
    return functools.partial(torch.matmul, other=view)


def share_state_with_a_hook(model):
    model.state = state = {"calls": 0}
    model.register_forward_pre_hook(
        lambda own, _: own.state.update(calls=int(torch.is_grad_enabled()))
    )
    model.head.register_forward_hook(lambda *args: args[-1] * state["calls"])


def log_by_module(model):
    model.body.register_forward_hook(lambda module, _, y: LOG.update({module: y.detach()}))
    return model.body


CHANGES = [
    *(script_a_layer, hook_a_view, share_state_with_a_hook, log_by_module),
    lambda m: lambda x: m.body(x),
    lambda m: lambda x, layer=m.body: layer(x),
    lambda m: functools.partial(lambda layers, x: layers[0]["a"](x), [{"a": m.body}]),
    lambda m: functools.partial(lambda own, x: own().body(x), weakref.ref(m)),
    lambda m: weakref.proxy(m.body),
    lambda m: functools.partial(torch.matmul, other=m.body.weight.t()),
    lambda m: functools.partial(lambda alias, x: m.body(x) @ alias, m.head.weight.detach()[:, :]),
    *(tie_memory, hook_a_parameter, hook_after_accumulation, hook_a_module),
]


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (model(torch.as_tensor(x)) - 1).square().mean().backward()
        tc.torch.all_reduce_gradients(model, weight=len(x))
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("change", CHANGES)
def test_a_replica_trains_as_its_original(change):
    model, want = Model(change), train(Model(change), X)
    model(X)
    getattr(model, "state", {}).clear()
    with tc.MirroredStrategy(2) as strategy:
        replicas = tc.torch.replicate(model)
        got = strategy.for_each_tower(train, replicas, strategy.distribute(X, 0)).values
    torch.testing.assert_close(got, (want, want))
    torch.testing.assert_close(model.state_dict(), Model(change).state_dict())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_what_a_hook_keeps_of_its_own_is_shared():
    seen, model = [], nn.Linear(3, 3)
    model.register_forward_hook(lambda *_: seen.append(model.bias))
    (replica,) = tc.torch.replicate(model).values
    replica(X)
    assert seen[0] is replica.bias


def through_a_global(model):
    model.body = LAYER
    return lambda x: LAYER(x)


def through_a_method(model):
    class Inner(nn.Module):
        def forward(self, x):
            return self.encode(x)

        def encode(self, x):
            return model.body(x)

    return Inner()


def step_in_backward(model):
    optimizer = torch.optim.SGD([model.body.bias])
    model.body.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (through_a_global, r"module\.inner \(the global LAYER\) would still be"),
        (through_a_method, r"module\.inner\.encode \(its variable model\) would still be"),
        (lambda m: m.body.weight.matmul, r"module\.inner would still be"),
        (lambda m: [m.body.weight.detach().numpy()], r"module\.inner is a NumPy view"),
        (lambda m: {"lock": threading.Lock()}, r"module\.inner\['lock'\] cannot be copied"),
        (step_in_backward, r"module\.body\.bias \(a hook\) has an optimizer"),
    ],
)
def test_what_cannot_be_copied_is_refused_by_its_path(change, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.torch.replicate(Model(change))


@pytest.mark.filterwarnings("ignore")
def test_an_exported_module_is_replicated():
    model = torch.export.export(nn.Linear(3, 3), (X,)).module()
    torch.testing.assert_close(train(*tc.torch.replicate(model).values, X), train(model, X))
