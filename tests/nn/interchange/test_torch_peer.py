import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.state_dicts import by_cell, leaves, shaped_like

import towercore as tc

pytestmark = pytest.mark.peer

STEMS = {
    "kernel": "weight_ih",
    "recurrent_kernel": "weight_hh",
    "bias": "bias_ih",
    "recurrent_bias": "bias_hh",
    "projection": "weight_hr",
}
CELLS = [
    ("RNN", {}),
    ("RNN", {"nonlinearity": "relu"}),
    ("GRU", {}),
    ("GRU", {"bias": False, "batch_first": True}),
    ("LSTM", {}),
    ("LSTM", {"bias": False, "batch_first": True}),
    ("LSTM", {"proj_size": 6}),
]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine its team's barriers cost more than these models.
    yield torch
    torch.set_num_threads(threads)


def torch_name(path):
    _, cell, parameter = path.split("/")
    return f"{STEMS[parameter]}_{cell}"


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize(("kind", "options"), CELLS, ids=str)
@pytest.mark.parametrize(("depth", "directions"), [(1, 1), (3, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("lengths", [None, [4, 9, 1, 7]], ids=["full", "ragged"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_outputs_states_and_gradients(
    torch, kind, options, depth, directions, lengths, dtype, tolerance
):
    real, batch_first = getattr(torch, dtype), options.get("batch_first", False)
    module = getattr(torch.nn, kind)(
        5, 19, depth, bidirectional=directions == 2, dtype=real, **options
    )
    sizes = [options.get("proj_size", 19), 19] if kind == "LSTM" else [19]
    x = torch.randn((4, 9, 5) if batch_first else (9, 4, 5), dtype=real, requires_grad=True)
    first = [torch.randn(depth * directions, 4, n, dtype=real, requires_grad=True) for n in sizes]
    packing = torch.nn.utils.rnn
    given = packing.pack_padded_sequence(x, lengths, batch_first, False) if lengths else x
    output, last = module(given, tuple(first) if kind == "LSTM" else first[0])
    output = packing.pad_packed_sequence(output, batch_first)[0] if lengths else output
    last = list(last) if kind == "LSTM" else [last]
    d_output, *d_last = map(torch.randn_like, [output, *last])
    torch.autograd.backward([output, *last], [d_output, *d_last])

    rnn = tc.nn.from_torch(
        module.state_dict(), nonlinearity=options.get("nonlinearity"), batch_first=batch_first
    )
    form = rnn(x.detach()).state
    keywords = {
        "lengths": lengths,
        "initial_state": shaped_like(form, iter(by_cell(part.detach() for part in first))),
    }
    result, pullback = rnn.vjp(x.detach(), **keywords)
    dx, grads, d_first = pullback(
        d_output, d_state=shaped_like(form, iter(by_cell(d_last))), wrt_state=True
    )

    def check(ours, theirs):
        for a, b in zip(ours, theirs, strict=True):
            assert_allclose(a, np.asarray(b), rtol=tolerance, atol=tolerance, strict=True)

    for ours in (result, rnn(x.detach(), **keywords)):
        check(leaves(ours), [output.detach(), *by_cell(part.detach() for part in last)])
    check([dx, *leaves(d_first)], [x.grad, *by_cell(part.grad for part in first)])
    theirs = dict(module.named_parameters())
    assert sorted(map(torch_name, grads)) == sorted(theirs)
    check([g.T for g in grads.values()], [theirs[torch_name(path)].grad for path in grads])


def test_pytorch_loads_an_export(torch):
    def pair(depth):
        cells = [tc.nn.LSTMCell(name, 7, projection=3, forget_bias=1.0) for name in "fb"]
        return tc.nn.BidirectionalRNN(f"layer{depth}", *cells)

    model, x = tc.nn.Sequential("model", [pair(0), pair(1)]), torch.randn(6, 2, 5).double()
    output = model(x).output
    module = torch.nn.LSTM(5, 7, 2, bidirectional=True, proj_size=3).double()
    module.load_state_dict({k: torch.from_numpy(v) for k, v in tc.nn.to_torch(model).items()})
    assert_allclose(output, module(x)[0].detach(), atol=1e-10)


def test_parameters_that_need_detaching_are_told_so(torch):
    with pytest.raises(tc.InvalidArgumentError, match="detach"):
        tc.nn.from_torch(dict(torch.nn.GRU(2, 3).named_parameters()))


@pytest.mark.parametrize(("kind", "method"), [("LSTM", "Adam"), ("GRU", "Adam"), ("LSTM", "SGD")])
@pytest.mark.parametrize("towers", [1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-8)])
def test_fifty_training_steps_follow_pytorch(torch, kind, method, towers, dtype, tolerance):
    modules = [
        torch.nn.Embedding(11, 6),
        getattr(torch.nn, kind)(6, 20, 2),
        torch.nn.Linear(20, 11),
    ]
    whole = torch.nn.ModuleList(modules).to(getattr(torch, dtype))
    embedding, recurrent, linear = modules
    rng = np.random.default_rng(0)
    batches = (rng.integers(11, size=(50, 1, 7)) + np.arange(13)[:, None]) % 11
    rate = {"Adam": 0.01, "SGD": 1.0}[method]

    layers = [
        tc.nn.Embedding("embedding", 11, 6, dtype=dtype),
        tc.nn.from_torch(recurrent.state_dict()),
        tc.nn.Linear("linear", 11),
    ]
    model = tc.nn.Sequential(None, layers).build(batches[0])
    variables = model.parameters()
    variables["embedding/table"].assign(embedding.weight.detach())
    variables["linear/kernel"].assign(linear.weight.detach().T)
    variables["linear/bias"].assign(linear.bias.detach())
    optimizer = getattr(tc.nn, method)(model, learning_rate=rate)

    def step(text):
        (logits, _), pullback = model.vjp(text[:-1])
        loss, d_logits, count = tc.nn.softmax_cross_entropy(logits, text[1:])
        optimizer.apply(pullback(d_logits)[1], weight=count)
        return tc.current_tower_context().all_reduce(loss, "mean", weight=count)

    with tc.MirroredStrategy(towers) as strategy:
        ours = [strategy.for_each_tower(step, strategy.distribute(b, 1)).values[0] for b in batches]

    theirs, torch_optimizer = [], getattr(torch.optim, method)(whole.parameters(), lr=rate)
    for text in torch.from_numpy(batches):
        logits = linear(recurrent(embedding(text[:-1]))[0])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), text[1:].flatten())
        torch_optimizer.zero_grad()
        loss.backward()
        torch_optimizer.step()
        theirs.append(loss.item())
    assert theirs[-1] < 0.8 * theirs[0]
    assert_allclose(ours, theirs, rtol=tolerance)
