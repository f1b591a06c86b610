"""Checks of replicas that hold for every strategy. As a program, it runs them on MPI ranks."""

import copy

import pytest
import torch
from torch import nn

import towercore as tc

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


class Tagger(nn.Module):
    """Its embedding has sparse gradients, and only some rows reach `rare`, and none `unused`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.rnn = nn.Embedding(20, 4, sparse=True), tc.torch.GRU(4, 6)
        self.head, self.rare, self.unused = (nn.Linear(6, 20) for _ in range(3))

    def forward(self, tokens):
        features = self.rnn(self.embedding(tokens.T))[0][-1]
        logits, is_rare = self.head(features), tokens[:, :1] == 0
        if is_rare.any():
            logits = logits + is_rare * self.rare(features)
        return nn.functional.cross_entropy(logits, tokens[:, -2])


def batch_of(step, rows):
    tokens = torch.randint(1, 20, (rows, 5), generator=torch.Generator().manual_seed(step))
    tokens[0, 0] = step % 2
    return tokens


def tagger(seed=0):
    torch.manual_seed(seed)
    return Tagger().double()


def backward(replica, shard):
    replica.zero_grad()
    loss = replica(torch.as_tensor(shard)) if len(shard) else torch.tensor(0.0)
    if len(shard):
        loss.backward()
    tc.torch.all_reduce_gradients(replica, weight=len(shard))
    return loss.item()


@check
def uneven_shards_give_the_one_process_gradient(strategy):
    model = tagger()
    replicas = tc.torch.replicate(model)
    for step, rows in enumerate([2 * strategy.num_towers + 1, 1, strategy.num_towers + 1, 1]):
        tokens = batch_of(step, rows)
        strategy.for_each_tower(backward, replicas, strategy.distribute(tokens, 0))
        model.zero_grad()
        model(tokens).backward()
        assert (model.rare.weight.grad is None, model.unused.weight.grad) == (step % 2, None)
        for replica in replicas.values:
            for got, want in zip(replica.parameters(), model.parameters(), strict=True):
                if want.grad is not None and want.grad.is_sparse:
                    torch.testing.assert_close(got.grad.coalesce(), want.grad.coalesce())
                else:
                    torch.testing.assert_close(got.grad, want.grad)


@check
def fifty_steps_follow_pytorchs_losses(strategy):
    model = tagger(getattr(strategy, "rank", 0))
    replicas, reference = tc.torch.replicate(model), tagger()
    reference.rnn.__class__ = nn.GRU

    def optimizer_of(module):
        return torch.optim.SGD(module.parameters(), 0.5)

    def step(replica, optimizer, shard):
        loss = backward(replica, shard)
        optimizer.step()
        return tc.current_tower_context().all_reduce(loss, "mean", weight=len(shard))

    optimizers, optimizer = strategy.for_each_tower(optimizer_of, replicas), optimizer_of(reference)
    for number in range(50):
        tokens = batch_of(number % 4, 7)
        got = strategy.for_each_tower(step, replicas, optimizers, strategy.distribute(tokens, 0))
        optimizer.zero_grad()
        (want := reference(tokens)).backward()
        optimizer.step()
        assert got.values[0] == pytest.approx(want.item(), rel=1e-9)
    assert want < 0.9 * tagger()(tokens)


@check
def gradients_of_any_dtype_and_kind_are_averaged_in_place(strategy):
    count = strategy.num_towers
    dtypes = [torch.bfloat16, torch.float16, torch.complex64, torch.float32, torch.bfloat16]
    model = nn.ParameterList(torch.zeros(2, 3, 2, dtype=dtype) for dtype in dtypes)
    model[0].data = model[0].data.permute(2, 1, 0)

    def tower(replica):
        own = tc.current_tower_context().tower_id
        for parameter in replica:
            parameter.grad = torch.full_like(parameter, 2 * own)
        replica[3].grad = replica[3].grad.to_sparse() if own else replica[3].grad
        replica[4].grad = replica[4].grad.to_sparse(2)
        before = replica[0].grad
        tc.torch.all_reduce_gradients(replica)
        assert replica[0].grad is before
        assert [p.grad.is_sparse for p in replica] == [False] * 4 + [True]
        assert all((p.grad.to_dense() == count - 1).all() for p in replica)

    strategy.for_each_tower(tower, tc.torch.replicate(model))


@check
def replicas_keep_ties_and_start_from_the_first_ranks_state(strategy):
    def built(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[2].weight = model[0].weight
        model(torch.randn(4, 2))
        return model

    model = built(getattr(strategy, "rank", 0))
    before, replicas = copy.deepcopy(model.state_dict()), tc.torch.replicate(model)
    for replica in replicas.values:
        assert replica[2].weight is replica[0].weight is not model[0].weight
        torch.testing.assert_close(replica.state_dict(), built(0).state_dict())
    torch.testing.assert_close(model.state_dict(), before)


@check
def replicas_agree_on_their_buffers(strategy):
    count, norm = strategy.num_towers, nn.BatchNorm1d(1, momentum=1.0)
    constant = torch.tensor([0.1, -torch.inf, torch.nan])
    norm.register_buffer("constant", constant), norm.register_buffer("seen", torch.tensor(0))
    norm.register_buffer("cache", torch.zeros(1), persistent=False)

    def tower(replica):
        own = tc.current_tower_context().tower_id
        replica(torch.full((2, 1), float(own))).sum().backward()
        replica.seen += 5 + own
        replica.cache.resize_(1 + own)
        version = replica.constant._version
        tc.torch.all_reduce_gradients(replica, weight=own + 1)
        assert replica.running_mean.item() == pytest.approx(2 * (count - 1) / 3)
        assert (replica.seen, len(replica.cache), replica.constant._version) == (
            5,
            1 + own,
            version,
        )
        replica.constant.resize_(3 + own)
        if count > 1:
            with pytest.raises(tc.TowerMismatchError, match="'constant' differs in shape"):
                tc.torch.all_reduce_gradients(replica)

    strategy.for_each_tower(tower, tc.torch.replicate(norm))


@check
def mistakes_are_named(strategy):
    model = nn.Linear(2, 2)
    with pytest.raises(tc.InvalidArgumentError, match="lazy parameters"):
        tc.torch.replicate(nn.LazyLinear(2))
    with pytest.raises(tc.InvalidArgumentError, match="got a dict"):
        tc.torch.replicate({})
    if len(strategy.devices) > 1:
        with pytest.raises(tc.InvalidArgumentError, match="the very same module"):
            strategy.for_each_tower(tc.torch.all_reduce_gradients, model)
    if strategy.num_towers > 1:
        with pytest.raises(tc.ContextError, match="inside for_each_tower"):
            tc.torch.all_reduce_gradients(model)

        def unlike():
            own = nn.Linear(2, 2 + tc.current_tower_context().tower_id)
            own(torch.ones(2)).sum().backward()
            tc.torch.all_reduce_gradients(own)

        with pytest.raises(tc.TowerMismatchError, match="bias"):
            strategy.for_each_tower(unlike)


if __name__ == "__main__":
    with tc.mpi.MPIStrategy(devices=2) as strategy:
        for each in CHECKS:
            each(strategy)
