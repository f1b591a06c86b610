"""Contests for `tc.torch`'s modules and replicas, against PyTorch's own."""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import towercore as tc
from bench.contest import Contest, Contestant, torch_peers
from bench.recurrent import TOLERANCE, normal


def runs(
    kind: str, backward: bool, sizes: tuple[int, ...], is_ragged: bool = False
) -> list[Callable]:
    """The converted module's call and the original's. A single step starts from a state."""
    steps, batch, inputs, hidden = sizes
    torch.manual_seed(0)
    original = getattr(nn, kind)(inputs, hidden)
    x, d_output = (torch.from_numpy(normal(steps, batch, n)) for n in (inputs, hidden))
    state = None
    if steps == 1:
        state = (d_output.tanh(), d_output) if kind == "LSTM" else d_output.tanh()
    if is_ragged:
        lengths = torch.linspace(steps, 1, batch).long()
        x, d_output = pack_padded_sequence(x, lengths), pack_padded_sequence(d_output, lengths).data
    data = (x.data if is_ragged else x).requires_grad_(backward)

    def run(module: nn.Module) -> object:
        output = module(x, state)[0]
        output = output.data if is_ragged else output
        if not backward:
            return output
        module.zero_grad()
        data.grad = None
        output.backward(d_output)
        return output, data.grad, [parameter.grad for parameter in module.parameters()]

    return [
        partial(run, module) for module in (tc.torch.convert(copy.deepcopy(original)), original)
    ]


def module(kind: str, backward: bool, sizes: tuple[int, ...], is_ragged: bool = False) -> Contest:
    ours, theirs = runs(kind, backward, sizes, is_ragged)
    scope = torch.enable_grad if backward else torch.inference_mode
    return Contest(
        Contestant("towercore", ours, scope=scope),
        torch_peers("PyTorch", theirs, scope=scope),
        tolerance=TOLERANCE,
    )


def training_step(model: nn.Module, loss: Callable) -> Callable:
    """The rate is 0, so that every call does the same work and gives the same gradients."""
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step(*batch: torch.Tensor, before_update: Callable = lambda: None) -> list[torch.Tensor]:
        optimizer.zero_grad()
        loss(model, *batch).backward()
        before_update()
        optimizer.step()
        return [parameter.grad for parameter in model.parameters()]

    return step


def language_model() -> Contest:
    """PyTorch's own threads are at work just before and after the converted module's."""
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(100, 128), nn.LSTM(128, 256, 2), nn.Linear(256, 100)])
    tokens = torch.randint(100, (65, 32))

    def loss(layers: nn.ModuleList) -> torch.Tensor:
        logits = layers[2](layers[1](layers[0](tokens[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten())

    ours = training_step(tc.torch.convert(copy.deepcopy(model)), loss)
    return Contest(
        Contestant("towercore", ours),
        torch_peers("PyTorch", training_step(model, loss)),
        tolerance=TOLERANCE,
    )


class Enhancer(nn.Module):
    """Small GRUs along frequency and along time, in groups, as a speech enhancer has them."""

    def __init__(self, blocks: int = 2, groups: int = 2, width: int = 16) -> None:
        super().__init__()
        own = width // groups

        def grouped(**options: bool) -> nn.ModuleList:
            units = own // (1 + options.get("bidirectional", False))
            return nn.ModuleList(nn.GRU(own, units, **options) for _ in range(groups))

        self.paths = nn.ModuleList(
            grouped(bidirectional=is_across) for _ in range(blocks) for is_across in (True, False)
        )
        self.mixers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in self.paths
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for grus, mixer in zip(self.paths, self.mixers, strict=True):
            x = x.transpose(0, 1)
            parts = zip(grus, x.chunk(len(grus), -1), strict=True)
            x = x + mixer(torch.cat([gru(part)[0] for gru, part in parts], -1))
        return x


def small_grus() -> Contest:
    """Ten seconds of sound, as 625 frames of 33 bands."""
    torch.manual_seed(0)
    model, x = Enhancer().eval(), torch.from_numpy(normal(625, 33, 16))
    ours = partial(tc.torch.convert(copy.deepcopy(model)), x)
    return Contest(
        Contestant("towercore", ours, scope=torch.inference_mode),
        torch_peers("PyTorch", partial(model, x), scope=torch.inference_mode),
        tolerance=TOLERANCE,
    )


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front, self.rnn, self.head = nn.Linear(64, 64), nn.GRU(64, 128), nn.Linear(128, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.rnn(self.front(x).relu())[0]).square().mean()


def compiled_gru() -> Contest:
    """The peer is the same converted model without the compiler."""
    torch.manual_seed(0)
    model, x = tc.torch.convert(Tagger()), torch.from_numpy(normal(100, 16, 64))
    compiled, eager = (
        partial(training_step(each, nn.Module.__call__), x)
        for each in (torch.compile(copy.deepcopy(model)), model)
    )
    return Contest(
        Contestant("towercore", compiled), [Contestant("itself, eager", eager)], tolerance=TOLERANCE
    )


def cnn_on_towers(count: int) -> Contest:
    """Two convolutions with pooling and two dense layers, on 64 images of 28x28."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))
    images, labels = torch.randn(64, 1, 28, 28), torch.randint(10, (64,))

    def loss(own: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(own(x), y)

    def tower(replica: nn.Module, step: Callable, shard: tuple) -> list[torch.Tensor]:
        average = partial(tc.torch.all_reduce_gradients, replica, weight=len(shard[1]))
        return step(*map(torch.from_numpy, shard), before_update=average)

    strategy = tc.MirroredStrategy(count)
    with strategy.scope():
        replicas = tc.torch.replicate(model)
    steps = strategy.for_each_tower(training_step, replicas, loss)

    def ours() -> list[torch.Tensor]:
        shards = strategy.distribute((images, labels), axis=0, copy=False)
        return strategy.for_each_tower(tower, replicas, steps, shards).values[0]

    return Contest(
        Contestant("towercore", ours, scope=strategy.scope),
        torch_peers("PyTorch", partial(training_step(model, loss), images, labels)),
        tolerance=1e-3,
        close=strategy.close,
    )
