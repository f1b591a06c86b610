"""The recurrent modules against PyTorch's own."""

import copy
import io
import itertools
import os
import pickle
import random
import weakref

import pytest
import torch
from support.machines import run_python
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.checkpoint import checkpoint

import towercore as tc
from towercore._kernels import program as kernels

pytestmark = [
    pytest.mark.peer,
    pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN"),
]
KINDS = ["LSTM", "GRU", "RNN"]
kinds = pytest.mark.parametrize("kind", KINDS)


def twins(kind, *args, **options):
    torch.manual_seed(0)
    theirs = getattr(nn, kind)(*args, **options)
    return tc.torch.convert(copy.deepcopy(theirs)), theirs


def tensors_in(tree):
    if isinstance(tree, tuple | list):
        return [tensor for item in tree for tensor in tensors_in(item)]
    return [] if tree is None else [tree]


def assert_close(got, want):
    if isinstance(want, tuple | list):
        assert type(got) is type(want)
        for pair in zip(got, want, strict=True):
            assert_close(*pair)
    elif want is None or not want.is_floating_point():
        torch.testing.assert_close(got, want)
    else:
        tolerance = 1e-11 if want.dtype == torch.float64 else 1e-4
        scale = max(1.0, float(want.detach().abs().max())) if want.numel() else 1.0
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale)


def random_case(rng):
    kind, dtype = rng.choice(KINDS), rng.choice([torch.float32, torch.float64])
    inputs, hidden, layers = rng.choice([1, 5, 19]), rng.choice([2, 7, 32, 135]), rng.randint(1, 3)
    options = {name: rng.random() < 0.5 for name in ("bias", "batch_first", "bidirectional")}
    options["dropout"] = rng.choice([0, 0.4]) if layers > 1 else 0
    if kind == "LSTM":
        options["proj_size"] = rng.choice([0, 1, hidden - 1])
    if kind == "RNN":
        options["nonlinearity"] = rng.choice(["tanh", "relu"])
    modules = twins(kind, inputs, hidden, layers, dtype=dtype, **options)
    steps, batch = rng.choice([1, 2, 9]), rng.choice([1, 2, 5, 25])
    form = rng.choice(["batched", "batched", "unbatched", "packed", "sorted"])
    shape = (batch, steps) if options["batch_first"] else (steps, batch)
    x = torch.randn((steps, inputs) if form == "unbatched" else (*shape, inputs), dtype=dtype)
    if rng.random() < 0.3:
        x = x.transpose(0, -1).contiguous().transpose(0, -1)
    lengths = [rng.randint(1, steps) for _ in range(batch)]
    rows = (layers * (1 + options["bidirectional"]),) + (batch,) * (form != "unbatched")
    widths = [options.get("proj_size") or hidden] + [hidden] * (kind == "LSTM")
    state = [torch.randn(*rows, width, dtype=dtype) for width in widths] * (rng.random() < 0.6)

    def call(module):
        given = x
        if form in ("packed", "sorted"):
            own = sorted(lengths, reverse=True) if form == "sorted" else lengths
            given = pack_padded_sequence(x, own, options["batch_first"], form == "sorted")
        torch.manual_seed(1)
        return module(given, None if not state else tuple(state) if kind == "LSTM" else state[0])

    return modules, [x, *state], call


@pytest.mark.parametrize("limit", [0, 2**20], ids=["packed", "unpacked"])
def test_seeded_options(limit, every_path, only_on_kernels, monkeypatch):
    monkeypatch.setattr(kernels, "UNPACKED_ROWS", limit)
    monkeypatch.setattr(kernels, "UNPACKED_STEPS", limit)
    monkeypatch.setattr(kernels, "SEGMENT_ROWS", 20)
    monkeypatch.setattr(kernels, "RING_ROWS", 6)
    rng = random.Random(0)
    for _ in range(2 * int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40))):
        (ours, theirs), inputs, call = random_case(rng)
        with torch.no_grad():
            assert_close(call(ours), call(theirs))
        is_frozen, is_used = rng.random() < 0.2, [rng.random() < 0.7 for _ in range(3)]
        for tensor in inputs:
            tensor.requires_grad_(is_frozen or rng.random() < 0.7)
        outcomes = []
        for module in (ours, theirs):
            result = call(module.requires_grad_(not is_frozen))
            outputs = [t for t in tensors_in(result) if t.is_floating_point()]
            outputs = list(itertools.compress(outputs, is_used)) or outputs
            leaves = [t for t in (*inputs, *module.parameters()) if t.requires_grad]
            cotangents = [torch.arange(t.numel()).reshape(t.shape).sin().to(t) for t in outputs]
            grads = torch.autograd.grad(outputs, leaves, cotangents, materialize_grads=True)
            outcomes.append((result, grads))
        assert_close(*outcomes)


@kinds
@pytest.mark.parametrize("is_packed", [False, True])
def test_gradcheck(kind, is_packed, only_on_kernels):
    options = {"proj_size": 2} if kind == "LSTM" else {}
    module, _ = twins(kind, 2, 3, 2, bidirectional=True, dtype=torch.float64, **options)
    names, widths = dict(module.named_parameters()), [2, 3] if kind == "LSTM" else [3]

    def function(x, *rest):
        state, weights = rest[: len(widths)], dict(zip(names, rest[len(widths) :], strict=True))
        x = pack_padded_sequence(x, [2, 3], enforce_sorted=False) if is_packed else x
        hx = state if kind == "LSTM" else state[0]
        result = torch.func.functional_call(module, weights, (x, hx))
        return tuple(t for t in tensors_in(result) if t.is_floating_point())

    shapes = [(3, 2, 2), *((4, 2, width) for width in widths), *(p.shape for p in names.values())]
    inputs = [torch.randn(shape, dtype=torch.float64).mul(0.5).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@kinds
def test_a_penalty_on_gradients_of_a_module_that_is_applied_twice(kind):
    def penalised(module):
        x = torch.linspace(-1, 1, 24, dtype=torch.float64).reshape(3, 2, 4)
        loss = module(*module(x))[0].square().sum()
        grads = torch.autograd.grad(loss, list(module.parameters()), create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        return grads, torch.autograd.grad(penalty, list(module.parameters()))

    assert_close(*map(penalised, twins(kind, 4, 4, dtype=torch.float64)))


@kinds
def test_fifty_steps_follow_pytorchs_losses(kind, only_on_kernels):
    def losses(is_converted):
        torch.manual_seed(0)
        rnn, head = getattr(nn, kind)(6, 24, 2, dropout=0.2), nn.Linear(24, 6)
        model = nn.ModuleList([rnn, head])
        optimizer, found = torch.optim.Adam(model.parameters(), 0.01), []
        assert not is_converted or tc.torch.convert(model) is model
        for _ in range(50):
            x = torch.randn(12, 8, 6)
            loss = (head(rnn(x)[0])[1:] - x[:-1]).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return torch.tensor(found)

    ours = losses(True)
    assert_close(ours, losses(False))
    assert ours[-1] < 0.8 * ours[0]


def test_converting_keeps_parameters_ties_and_hooks(only_on_kernels):
    class Custom(nn.GRU):
        pass

    model, seen = nn.ModuleDict({"a": nn.GRU(3, 3), "b": nn.RNN(3, 9), "c": Custom(3, 3)}), []
    model.b.weight_ih_l0 = model.a.weight_hh_l0
    model.a.register_forward_hook(lambda *_: seen.append("forward"))
    model.a.weight_ih_l0.register_hook(lambda grad: seen.append("gradient"))
    before, original = list(model.parameters()), copy.deepcopy(model)
    with pytest.warns(UserWarning, match=r"left 'c' \(Custom\)"):
        tc.torch.convert(model)
    assert [type(each) for each in model.values()] == [tc.torch.GRU, tc.torch.RNN, Custom]
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))
    x = torch.randn(4, 2, 3)
    for each in (model, original):
        each.b(each.a(x)[0])[0].sum().backward()
    assert seen[:2] == ["forward", "gradient"]
    assert_close(model.a.weight_hh_l0.grad, original.a.weight_hh_l0.grad)
    with pytest.raises(tc.InvalidArgumentError, match="got a list"):
        tc.torch.convert([model])


@kinds
def test_seeds_state_dicts_pickles_and_copies(kind, only_on_kernels):
    _, theirs = twins(kind, 3, 4, 2)
    torch.manual_seed(0)
    ours, x = getattr(tc.torch, kind)(3, 4, 2), torch.randn(5, 2, 3)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert b"towercore.torch._" not in pickle.dumps(ours)
    file = io.BytesIO()
    torch.save(ours, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in (ours, loaded, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert type(twin) is type(ours)
        assert_close(twin(x), theirs(x))
    for source, target in itertools.permutations([ours, theirs]):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert_close(ours(x), theirs(x))


@kinds
@pytest.mark.parametrize("steps", [1, 40])
def test_weights_never_go_stale(kind, steps, only_on_kernels):
    x = torch.randn(steps, 1, 3)
    changes = [
        lambda m: m.weight_hh_l0.data.mul_(2),
        lambda m: m.bias_ih_l0.detach().numpy().fill(0.5),
        lambda m: setattr(m.weight_ih_l0, "data", m.weight_ih_l0.data.t().contiguous().t() * 3),
        lambda m: setattr(m, "bias_hh_l0", nn.Parameter(m.bias_hh_l0 + 1)),
        lambda m: m._parameters.update(bias_ih_l0=nn.Parameter(m.bias_ih_l0 - 1)),
        lambda m: prune.l1_unstructured(m, "bias_hh_l0", 0.5),
        lambda m: parametrizations.weight_norm(m, "weight_hh_l0"),
        lambda m: m.parametrizations.weight_hh_l0.original0.data.add_(1),
    ]
    ours, theirs = twins(kind, 3, 8)
    for change in changes:
        state = ours(x)[1]
        change(ours), change(theirs)
        assert_close(ours(x, state), theirs(x, state))


def test_gradient_modes_and_what_is_kept(only_on_kernels):
    module, x = tc.torch.LSTM(3, 4), torch.randn(5, 2, 3)
    with torch.no_grad():
        assert not module(x)[0].requires_grad
    with torch.inference_mode():
        assert module(x.clone())[0].is_inference()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = module(x)[0]
    records = weakref.ref(saved[0])
    saved.clear()
    y.add_(1).sum().backward(retain_graph=True)
    once = module.weight_hh_l0.grad.clone()
    y.sum().backward()
    assert torch.equal(module.weight_hh_l0.grad, 2 * once)
    assert records() is None
    module.weight_ih_l0.untyped_storage().resize_(1000)  # as FSDP does
    y = module(x)[0]
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@kinds
def test_a_residual_may_be_added_to_a_batch_first_input_in_place(kind, only_on_kernels):
    def gradients(module):
        x = torch.linspace(-1, 1, 40).reshape(2, 5, 4)
        x += module(x)[0]
        return torch.autograd.grad(x.square().sum(), list(module.parameters()))

    assert_close(*map(gradients, twins(kind, 4, 4, batch_first=True)))


def test_a_default_device_keeps_the_kernels(only_on_kernels):
    with torch.device("cpu"):
        assert tc.torch.GRU(3, 4)(torch.ones(5, 3))[0].shape == (5, 4)


@kinds
def test_a_flag_that_is_not_a_bool_is_refused(kind):
    modules = twins(kind, 3, 4, bidirectional=1)
    assert [outcome_of(module, torch.ones(5, 3)) for module in modules] == [TypeError] * 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_what_the_manual_says_of_tools_that_go_by_class():
    model = nn.Sequential(tc.torch.GRU(3, 4))
    assert type(torch.ao.quantization.quantize_dynamic(model)[0]) is tc.torch.GRU
    weight = model[0].weight_hh_l0
    torch.jit.script(model)
    assert type(model[0]) is nn.GRU
    assert tc.torch.convert(model)[0].weight_hh_l0 is weight


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant, only_on_kernels):
    ours, theirs = twins("GRU", 3, 4, 2, dropout=0.5)
    x = torch.randn(5, 2, 3, requires_grad=True)
    for module in (ours, theirs):
        torch.manual_seed(0)
        checkpoint(module, x, use_reentrant=use_reentrant)[0].sum().backward()
    assert_close(*([p.grad for p in module.parameters()] for module in (ours, theirs)))


def test_the_threads_are_pytorchs():
    program = """
    import torch
    module, x = tc.torch.LSTM(256, 256).requires_grad_(False), torch.ones(50, 32, 256)

    def share_of_other_threads(count):
        torch.set_num_threads(count)
        time.sleep(0.2)
        whole, own = time.process_time(), time.thread_time()
        for _ in range(5):
            module(x.requires_grad_())[0].backward(x)
            x.grad = None
        return 1 - (time.thread_time() - own) / (time.process_time() - whole)

    assert share_of_other_threads(1) < 0.02
    assert tc.get_num_threads() < 2 or share_of_other_threads(2) > 0.05
    """
    run_python(program)


def outcome_of(module, *arguments):
    try:
        torch.manual_seed(0)
        return module(*arguments)
    except Exception as error:
        return type(error)


@kinds
@pytest.mark.parametrize("layers", [1, 2])
def test_anything_else_has_pytorchs_outcome(kind, layers):
    ours, theirs = twins(kind, 3, 4, layers)
    x, h = torch.randn(5, 2, 3), torch.randn(layers, 2, 4)
    packed = pack_sequence([x[:2, 0], x[:, 1]], enforce_sorted=False)
    inputs = [
        *(x, x[:, 0], x[0, 0], x[None], x[..., :2], x[:0], x[:, :0], x[:1].expand(5, 2, 3)),
        *(x.double(), x.long(), x.bfloat16(), x.to("meta"), x.to_sparse(), x.numpy(), None, [x]),
        *(torch._neg_view(x), packed, packed.double(), packed._replace(data=packed.data[1:])),
        *(PackedSequence(x[:, 0], torch.tensor(n)) for n in ([2, 3], [2, 2], [2, 2, 1], [])),
    ]
    parts = [h, h[:, 0], h[:, :1], h[..., :3], h.double(), h.repeat(2, 1, 1), h[:, :1].expand_as(h)]
    parts += [h.numpy(), h.to("meta"), h[0, 0, 0], None]
    states = [*parts, *((part, h) for part in parts), *((h, part) for part in parts)]
    refusals = 0
    for arguments in [*((each,) for each in inputs), *itertools.product(inputs[:2], states)] + [
        (packed, state) for state in (h, (h, h), [h, h], (h,), (h, h, h), h[:, :1], h[:, 0])
    ]:
        got, want = outcome_of(ours, *arguments), outcome_of(theirs, *arguments)
        if isinstance(want, type):
            assert got is want, arguments
            refusals += 1
        else:
            assert_close(got, want)
    assert refusals > 50


@kinds
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_what_the_kernels_do_not_cover_is_pytorchs(kind):
    x, other = torch.randn(2, 5, 2, 3, dtype=torch.float64)

    def with_autocast(module):
        with torch.autocast("cpu"):
            return module.float()(x.float())

    def with_tangent(module):
        with torch.autograd.forward_ad.dual_level():
            y = module(torch.autograd.forward_ad.make_dual(x, other))[0]
            return tuple(torch.autograd.forward_ad.unpack_dual(y))

    def jacobian(module):
        return torch.autograd.functional.jacobian(lambda x: module(x)[0], x, vectorize=True)

    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("lstm", "gru", "rnn_tanh"):
                args = (2 * args[0], *args[1:])
            return function(*args, **(kwargs or {}))

    def with_function_mode(module):
        with Doubling():
            return module(x)

    ways = [
        with_function_mode,
        with_autocast,
        with_tangent,
        jacobian,
        lambda module: module.bfloat16()(x.bfloat16()),
        lambda module: torch.func.grad(lambda x: module(x)[0].sum())(x),
        lambda module: torch.jit.trace(module, x)(other),
        lambda module: torch.jit.script(module)(other),
        lambda module: torch.export.export(module, (x,)).module()(other),
        lambda module: torch.compile(module, backend="eager")(other),
    ]
    covered = 0
    for way in ways:
        got, want = (outcome_of(way, m) for m in twins(kind, 3, 4, dtype=torch.float64))
        if isinstance(want, type):
            assert got is want
        else:
            assert_close(got, want)
            covered += 1
    assert covered >= len(ways) - 2
