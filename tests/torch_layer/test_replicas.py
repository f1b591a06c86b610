import numpy as np
import pytest
import torch
from support import replica_suite
from support.ranks import launch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import towercore as tc

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("check", replica_suite.CHECKS)
@pytest.mark.parametrize("count", [1, 3])
def test_on_threads(count, check):
    with tc.MirroredStrategy(count) as strategy:
        check(strategy)


def test_on_ranks(tmp_path):
    assert launch(2, "-m", "support.replica_suite", cwd=tmp_path) == (0, "")


def test_with_no_strategy_the_gradients_stay():
    (replica,) = tc.torch.replicate(torch.nn.Linear(2, 1)).values
    replica(torch.ones(2)).backward()
    tc.torch.all_reduce_gradients(replica, weight=3)
    assert replica.weight.grad.tolist() == [[1, 1]]


def means(model, gradient_of, weights=(None, None)):
    """Each of two towers' gradients, after `gradient_of(tower, parameter)` and the reduction."""

    def tower(replica):
        own = tc.current_tower_context().tower_id
        for parameter in replica.parameters():
            parameter.grad = gradient_of(own, parameter)
        tc.torch.all_reduce_gradients(replica, weight=weights[own])
        return [parameter.grad for parameter in replica.parameters()]

    with tc.MirroredStrategy(2) as strategy:
        return strategy.for_each_tower(tower, tc.torch.replicate(model)).values


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view, lambda x: x[:1].expand(3)])
def test_gradients_that_cannot_be_written_are_replaced(view):
    grad = torch.full((3,), 1 + 2j)
    for (got,) in means(nn.ParameterList([grad]), lambda own, _: view(grad * 2 * own)):
        assert torch.equal(got, view(grad))


@pytest.mark.parametrize("layout", [torch.strided, torch.sparse_coo])
def test_gradients_with_a_dtype_of_their_own(layout):
    def gradient_of(own, parameter):
        parameter.grad_dtype = torch.float32
        grad = torch.ones(2) if layout == torch.strided else torch.ones(2).to_sparse()
        return grad if own else None

    for (got,) in means(nn.ParameterList([torch.ones(2).bfloat16()]), gradient_of):
        assert (got.layout, got.dtype) == (layout, torch.float32)
        assert got.to_dense().tolist() == [0.5, 0.5]


def test_a_tower_of_weight_zero_decides_neither_presence_nor_layout():
    def gradient_of(own, parameter):
        if not own:
            return torch.full_like(parameter, torch.nan)
        return torch.ones(1, 1).to_sparse(1) if parameter.dim() == 2 else None

    for weight, bias in means(nn.Linear(1, 1), gradient_of, (0, 3)):
        assert (weight.is_sparse, weight.to_dense().item(), bias) == (True, 1, None)


def test_towers_may_share_only_frozen_parameters():
    shared = nn.Linear(1, 1)

    def tower():
        tc.torch.all_reduce_gradients(nn.Sequential(shared, nn.Linear(1, 1)))

    with tc.MirroredStrategy(2) as strategy:
        with pytest.raises(tc.InvalidArgumentError, match="very same module or parameter"):
            strategy.for_each_tower(tower)
        shared.requires_grad_(False)
        strategy.for_each_tower(tower)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
    ],
)
def test_modules_with_computed_weights_are_replicated(change):
    def gradients(module):
        return torch.autograd.grad(module(x)[0].sum(), list(module.parameters()))

    model, x = change(tc.torch.GRU(2, 3), "weight_hh_l0"), torch.randn(4, 2)
    gradients(model)
    with tc.MirroredStrategy(2) as strategy:
        found = strategy.for_each_tower(gradients, tc.torch.replicate(model)).values
    torch.testing.assert_close(found, (gradients(model),) * 2)


def test_ranks_share_buffers_that_are_views(tmp_path):
    program = """if True:
    import torch, towercore as tc
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        model, numbers = torch.nn.Linear(1, 1), torch.arange(3) + strategy.rank
        for name, view in dict(a=numbers.expand(2, 3), b=numbers[1:], c=numbers[0]).items():
            model.register_buffer(name, view)
        (replica,) = tc.torch.replicate(model).values
        assert [x.tolist() for x in replica.buffers()] == [[[0, 1, 2]] * 2, [1, 2], 0]
    """
    assert launch(2, "-c", program, cwd=tmp_path) == (0, "")


def test_sequential_towers_draw_the_same_numbers_each_time():
    def tower():
        first = torch.rand(())
        tc.current_tower_context().all_reduce(1, "sum")
        return first.item(), torch.rand(()).item()

    found = set()
    with tc.MirroredStrategy(2, sequential=True) as strategy:
        for _ in range(10):
            torch.manual_seed(0)
            found.add(strategy.for_each_tower(tower).values)
    ((first, second),) = found
    assert first != second


def test_towers_have_their_callers_modes():
    def modes():
        product = torch.ones(1, 1) @ torch.ones(1, 1)
        found = torch.is_grad_enabled(), product.is_inference(), product.dtype
        torch.set_grad_enabled(False)  # which must not outlast the call
        return found

    scopes = torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)
    with tc.MirroredStrategy(2) as strategy:
        for scope in (*scopes, torch.enable_grad):
            with torch.enable_grad(), scope():
                assert strategy.for_each_tower(modes).values == (modes(),) * 2


@pytest.mark.timeout(100)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_dropout_repeats_its_own_mask(use_reentrant):
    def noisy(x):
        tc.current_tower_context().barrier()  # so that the other tower draws in between
        return (
            nn.functional.dropout(x)
            * torch.rand(64, generator=torch.default_generator)
            * torch.randperm(64)
        )

    def tower():
        for _ in range(20):
            x = torch.ones(64, requires_grad=True)
            y = checkpoint(noisy, x, use_reentrant=use_reentrant)
            y.sum().backward()
            torch.testing.assert_close(x.grad, y)
        with torch.random.fork_rng():
            torch.manual_seed(3)
            assert torch.initial_seed() == 3
            return y, torch.rand(2)

    with tc.MirroredStrategy(2) as strategy:
        (first, seeded), (second, _) = strategy.for_each_tower(tower).values
    assert not torch.equal(first, second)
    assert torch.random.default_generator is torch.default_generator
    assert torch.equal(seeded, torch.rand(2, generator=torch.manual_seed(3)))


@pytest.mark.parametrize(
    "name", ["reduce", "unpack", "all_reduce", "all_gather", "map_overlap", "step"]
)
@pytest.mark.parametrize("kind", [torch.Tensor, type("Subclass", (torch.Tensor,), {})])
def test_a_write_to_out_is_seen_by_autograd(name, kind):
    out, ones = torch.zeros(1, 2).as_subclass(kind), np.ones((1, 2), np.float32)
    calls = {
        "reduce": lambda: tc.reduce([ones], out=out),
        "unpack": lambda: tc.unpack(*tc.pack(ones), out=out),
        "all_reduce": lambda: tc.current_tower_context().all_reduce(ones, out=out),
        "all_gather": lambda: tc.current_tower_context().all_gather(ones, 0, out=out),
    }
    model = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 2)).build(ones[None])
    stream = tc.nn.Stream(model, 1)
    for _ in range(2):  # The second call has its plan already.
        loss = (torch.ones(2, requires_grad=True) * out).sum()
        if name == "map_overlap":
            tc.current_strategy().map_overlap(np.copy, ones, 0, out=out)
        elif name == "step":
            stream.step(ones, out=out)
        else:
            tc.current_strategy().for_each_tower(calls[name])
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_tower_of_weight_zero_gets_buffers_that_it_never_sized():
    def tower(replica):
        if own := tc.current_tower_context().tower_id:
            replica(torch.tensor([[1.0], [2.0]]))
        tc.torch.all_reduce_gradients(replica, weight=own)
        return replica.max_val.tolist()

    with tc.MirroredStrategy(2) as strategy:
        replicas = tc.torch.replicate(torch.ao.quantization.PerChannelMinMaxObserver())
        assert strategy.for_each_tower(tower, replicas).values == ([1, 2], [1, 2])
