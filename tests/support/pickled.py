"""Writes one of each picklable kind of object, and a checkpoint, with the results they should give.

    PYTHONPATH=tests python -m support.pickled PICKLE CHECKPOINT

Run it with a release and the `peers` extra installed, and keep the files unchanged from then on.
"""

import collections
import pickle
import sys
from pathlib import Path

import numpy as np
from support.own_classes import Average, Position, Scale

import towercore as tc
from towercore import nn

TOKENS = np.arange(12).reshape(4, 3) % 5
X = np.sin(np.arange(36.0)).reshape(4, 3, 3)
TREE = {"b": [np.arange(6.0).reshape(2, 3), np.arange(3)], "a": (np.float32(2),)}


def model():
    lstm = nn.LSTMCell("lstm", 4, peepholes=True, projection=3, cell_clip=2, recurrent_bias=True)
    cells = [
        nn.DeviceWrapper("pinned", lstm, "/cpu:0"),
        nn.ResidualWrapper("residual", nn.BasicRNNCell("tanh", 3)),
        nn.DropoutWrapper("dropout", nn.BasicRNNCell("relu", 5, activation="relu"), input_rate=0.5),
    ]
    grus = nn.GRUCell("after", 2), nn.GRUCell("before", 3, reset_after=False)
    layers = [
        nn.Embedding("embedding", 5, 3, float),
        nn.RNN("rnn", nn.StackedCell("stack", cells), reverse=True),
        nn.BidirectionalRNN("both", *grus),
        nn.Linear("linear", 2),
    ]
    return nn.Sequential("model", layers).build(TOKENS)


def train(optimizer):
    """One step without dropout. Returns the output before it."""
    (output, _), pullback = optimizer.model.vjp(TOKENS, nn.Mode.EVALUATION)
    optimizer.apply(pullback(output - 1)[1])
    return output


def optimizer_case(optimizer):
    train(optimizer)
    return pickle.dumps(optimizer), [train(optimizer) for _ in range(3)]


def cases():
    """Each pickle is kept apart, as bytes, beside plain data."""
    buffers, info = tc.pack(TREE)
    packer = tc.AggregateSmallTensorsPacker(max_bytes=64, max_groups=3)
    packed, packer_info = packer.pack([[X[0], X, X[1]]])
    heads = (nn.Linear("a", 2) >> (nn.Linear("b", 1) + nn.Linear("c", 2).map(np.tanh))).build(X)
    variable = tc.Variable(np.arange(3.0), name="v", trainable=False)
    variable.assign(variable.value + 1)
    devices = [tc.list_devices()[0], tc.simulated_devices(2)[1], tc.Device("own", cpus=[0])]
    with tc.MirroredStrategy(2, packer=packer, seed=7, timeout=30) as strategy:
        return {
            "pack": (pickle.dumps(info), buffers),
            "packer": (pickle.dumps((packer, packer_info)), packed),
            "slices": pickle.dumps(tc.IndexedSlices([2, 0, 2], np.ones((3, 2)), (4, 2))),
            "sgd": optimizer_case(nn.SGD(model(), 0.25, momentum=0.5)),
            "adam": optimizer_case(nn.Adam(model(), 0.05, clip_norm=0.1)),
            "unbuilt": pickle.dumps(nn.RNN("rnn", nn.LSTMCell("lstm", 2), batch_first=True)),
            "heads": (pickle.dumps(heads), heads(X)),
            "variable": pickle.dumps(variable),
            "devices": pickle.dumps(devices),
            "strategy": pickle.dumps(strategy),
            "shards": pickle.dumps(strategy.distribute(np.arange(5), axis=0)),
        }


def errors():
    kinds = [getattr(tc, name) for name in tc.__all__ if name.endswith("Error")]
    with tc.MirroredStrategy(2) as strategy:
        try:
            strategy.reduce(tc.PerDevice([np.ones(1), np.ones(2)]))
        except tc.TowerMismatchError as error:
            return [*(kind("message") for kind in kinds), error]


def layers():
    """Each has been called, so that it holds whatever it keeps from call to call."""
    keras_weights = [np.cos(np.arange(n * 6.0, dtype=np.float32)).reshape(n, 6) for n in (3, 2, 2)]
    relu = nn.LSTMCell("lstm", 2, activation="relu")
    assert relu.activation == "relu"  # which a release may cache
    made = {
        "activations": nn.Sequential(
            "model",
            [
                nn.Linear("front", 3, activation="sigmoid"),
                nn.RNN("first", relu),
                nn.RNN("second", nn.GRUCell("gru", 2, activation="relu"), batch_first=True),
            ],
        ),
        "own": nn.Sequential("model", [Scale("scale"), nn.RNN("rnn", Average("average"))]),
        "keras": nn.from_keras(
            "GRU",
            keras_weights,
            go_backwards=True,
            return_sequences=True,
            kernel_regularizer="l2",
            dtype="float64",
        ),
    }
    made["int8"] = nn.quantize(made["activations"].build(X))
    return {name: (layer(X).output, pickle.dumps(layer)) for name, layer in made.items()}


def stream_case(model, x):
    stream = nn.Stream(model.build(x), slots=x.shape[1])
    stream.step(x[0])
    return pickle.dumps(stream), [stream.step(frame) for frame in x[1:]]


def streams():
    def built_in():
        return nn.Sequential("model", [nn.RNN("rnn", nn.LSTMCell("lstm", 2)), nn.Linear("out", 2)])

    single = X.astype(np.float32)
    return {
        "built in": stream_case(built_in(), X),
        "int8": stream_case(nn.quantize(built_in().build(single)), single),
        "own": stream_case(nn.RNN("rnn", Average("average")), X),
    }


def draw_and_count(seen):
    context = tc.current_tower_context()
    seen.assign_add(context.tower_id + 1)
    return context, context.rng.random()


def of_a_run():
    """What a program holds after its towers have run. The towers are simulated."""
    seen = tc.TowerLocalVariable(10)
    with tc.MirroredStrategy(tc.simulated_devices(2), seed=5) as strategy, tc.trace() as trace:
        strategy.step = 3
        contexts, _ = strategy.for_each_tower(draw_and_count, seen).unzip()
        optimizer = nn.Adam(model(), 0.05, 0.5, weight_decay=0.25, skip_nonfinite=True)
        assert optimizer.weight_decay == 0.25  # which a release may cache
        train(optimizer)
        strategy.for_each_tower(lambda: tc.current_tower_context().rng.random())
        held = {
            "strategy": strategy,
            "optimizer": optimizer,
            "seen": seen,
            "contexts": [
                contexts.values[1],
                tc.current_context(),
                tc.DistributionContext(strategy),
            ],
            "mirrored": strategy.broadcast({"w": np.arange(2)}),
            "sharded": strategy.shard(X[0], axis=1, halo=1, boundary="wrap"),
            "trace": trace,
        }
        data = pickle.dumps(held)
        draws = strategy.for_each_tower(lambda: tc.current_tower_context().rng.random()).values
        return data, draws, [train(optimizer) for _ in range(3)]


def of_a_rank():
    seen = tc.TowerLocalVariable(0)
    with tc.mpi.MPIStrategy(devices=1, seed=9) as strategy:
        strategy.step = 2
        shards = strategy.distribute({"x": np.arange(5)}, axis=0)
        strategy.for_each_tower(lambda shard: seen.assign_add(len(shard["x"])), shards)
        held = {"strategy": strategy, "shards": shards, "sharded": strategy.shard(np.arange(5))}
        return {name: pickle.dumps(value) for name, value in {**held, "seen": seen}.items()}


def torch_modules():
    import torch

    torch.manual_seed(0)
    modules = [kind(3, 2).double() for kind in (tc.torch.RNN, tc.torch.GRU, tc.torch.LSTM)]
    modules.append(tc.torch.convert(torch.nn.GRU(3, 2, 2, bidirectional=True).double()))
    outputs = [module(torch.from_numpy(X))[0].detach().numpy() for module in modules]
    return pickle.dumps(modules), outputs


def further_cases():
    """Those that release 0.1.0 did not store."""
    values = {
        "spec": tc.DeviceSpec.parse("/job:w/task:3/device:CPU:1"),
        "op": tc.OpSpecification("a/kernel", "Variable", "/device:SIM:1"),
        "scope": tc.device("/sim:1"),
        "parts": tc.PartitionedOutput.create(np.arange(4), 2),
        "default strategy": tc.DistributionStrategy(seed=4),
        "enums": [*nn.Mode, *nn.Reuse],
        "tuples": nn.RNNTuple(X[0], nn.LSTMState(X[1], X[2])),
        "record": tc.pack(Position(X[0], X[1]))[1],
    }
    return {
        "values": pickle.dumps(values),
        "errors": pickle.dumps(errors()),
        "layers": layers(),
        "streams": streams(),
        "run": of_a_run(),
        "ranks": tc.mpi.launch(of_a_rank, ranks=2),
        "torch": torch_modules(),
    }


def checkpoint_extra():
    return {
        "position": Position(np.arange(3), 1.5),
        "state": nn.RNNTuple(X[0], nn.LSTMState(X[1], X[2])),
        "rows": tc.IndexedSlices([2, 0], np.ones((2, 1)), (3, 1)),
        "ordered": collections.OrderedDict({("a", 1): np.float32(2), 0.5: b"\x00", None: 1j}),
        "times": np.array(["2024-03-01"], ">M8[s]"),
    }


def checkpoint_optimizer():
    return nn.Adam(model(), 0.05, 0.5, clip_norm=0.1, weight_decay=0.25)


def save_checkpoint(path):
    """With the outputs and the draws that should come next."""
    with tc.MirroredStrategy(tc.simulated_devices(2), seed=5) as strategy:
        optimizer = checkpoint_optimizer()
        train(optimizer)
        strategy.for_each_tower(lambda: tc.current_tower_context().rng.random())
        twin, later = pickle.loads(pickle.dumps((optimizer, strategy)))
        with later:
            draws = later.for_each_tower(lambda: tc.current_tower_context().rng.random()).values
            outputs = [train(twin) for _ in range(3)]
        extra = {"own": checkpoint_extra(), "draws": draws, "outputs": outputs}
        extra["grid"] = strategy.shard(X[0], halo=1)
        tc.checkpoint.save(path, optimizer.model, optimizer, extra)


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps({**cases(), **further_cases()}))
    save_checkpoint(sys.argv[2])
