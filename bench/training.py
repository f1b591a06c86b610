"""The contest for a whole training step of a character LSTM, against PyTorch and its DDP."""

from functools import partial

import numpy as np
import torch

import towercore as tc
from bench.contest import CORES, Contest, Contestant
from bench.ranks import COUNT, RANKS
from bench.recurrent import weights_of

VOCABULARY, WIDTH, HIDDEN, LAYERS, STEPS, BATCH = 96, 64, 256, 2, 64, 64
LEARNING_RATE = 2e-3


class TorchModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.rnn = torch.nn.LSTM(WIDTH, HIDDEN, LAYERS)
        self.linear = torch.nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens):
        return self.linear(self.rnn(self.embedding(tokens))[0])


def batch():
    text = np.random.default_rng(0).integers(VOCABULARY, size=(STEPS + 1, BATCH))
    return text[:-1], text[1:]


def three_losses(step):
    """The later losses show that the updates were the same too."""
    return np.array([step() for _ in range(3)], np.float64)


def torch_step(model, tokens, labels):
    optimizer = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    tokens, labels = torch.tensor(tokens), torch.tensor(labels).reshape(-1)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def ddp_on_rank(comm):
    model = torch.nn.parallel.DistributedDataParallel(TorchModel(), gradient_as_bucket_view=True)
    step = torch_step(model, *(np.split(x, comm.size, axis=1)[comm.rank] for x in batch()))
    return Contestant("DDP", step, lambda: comm.allreduce(three_losses(step)) / comm.size)


def towercore_step(strategy):
    source, data = TorchModel(), batch()
    embedding = tc.nn.Embedding("embedding", VOCABULARY, WIDTH)
    linear = tc.nn.Linear("linear", VOCABULARY)
    model = tc.nn.Sequential("model", [embedding, tc.nn.from_torch(weights_of(source.rnn)), linear])
    model.build(data[0][:1, :1])
    (table,) = embedding.parameters().values()
    table.assign(weights_of(source.embedding)["weight"])
    for variable in linear.parameters().values():
        variable.assign(weights_of(source.linear)["weight" if variable.shape[1:] else "bias"].T)
    optimizer = tc.nn.Adam(model, learning_rate=LEARNING_RATE)

    def tower(shard):
        tokens, labels = shard
        (logits, _), pullback = model.vjp(tokens)
        loss, d_logits, count = tc.nn.softmax_cross_entropy(logits, labels)
        optimizer.apply(pullback(d_logits)[1], weight=count)
        return loss

    return lambda: np.mean(strategy.for_each_tower(tower, strategy.distribute(data, 1)).values)


def training_step(towers):
    strategy = tc.MirroredStrategy(towers)
    ours, theirs = towercore_step(strategy), torch_step(TorchModel(), *batch())
    return Contest(
        Contestant("towercore", ours, partial(three_losses, ours), scope=strategy.scope),
        [
            RANKS.contestant(f"PyTorch DDP, {COUNT} ranks", ddp_on_rank),
            Contestant(f"PyTorch ({CORES} thr)", theirs, partial(three_losses, theirs)),
        ],
        tolerance=1e-4,
        close=lambda: (strategy.close(), RANKS.forget()),
    )
