"""Microbenchmarks beside NumPy: ``pytest bench``. Each checks its result before it is timed."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import towercore as tc
from bench import grids, meetings, plans, published, serving, simulations, torch_modules, workloads
from bench import trees as tree_contests
from bench.contest import compare

libraries = pytest.mark.parametrize("library", ["towercore", "numpy"])
trees = pytest.mark.parametrize("workload", workloads.SHAPES)


def assert_same(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert np.array_equal(a, b)


def test_resnet50_has_its_published_size():
    shapes = workloads.resnet50_shapes()
    assert (len(shapes), sum(map(math.prod, shapes))) == (161, 25_557_032)


@libraries
@trees
def test_pack(benchmark, workload, library):
    values = workloads.arrays(workloads.SHAPES[workload])
    expected = np.concatenate(values, axis=None)
    out = [np.zeros_like(expected)]
    run = {
        "towercore": lambda: tc.pack(values, out=out),
        "numpy": lambda: np.concatenate([value.ravel() for value in values], out=out[0]),
    }[library]
    run()
    assert_same(out, [expected])
    benchmark.group = f"pack {workload}"
    benchmark(run)


@pytest.mark.parametrize("library", ["towercore", "torch"])
def test_pack_tensors(benchmark: Callable, library: str) -> None:
    contest = tree_contests.pack_tensors(workloads.SHAPES["Tiny"])
    compare(contest)
    benchmark.group = "pack Tiny, as tensors"
    benchmark((contest.ours if library == "towercore" else contest.peers[0]).run)


@pytest.mark.parametrize("copy", [True, False])
def test_distribute(benchmark: Callable, copy: bool) -> None:
    batch = {"x": workloads.array((256, 1024)), "names": list(map(str, range(256)))}
    with tc.MirroredStrategy(2) as strategy:
        assert_same(
            [strategy.gather(strategy.distribute(batch, 0, copy=copy), 0)["x"]], [batch["x"]]
        )
        benchmark.group = "distribute a batch of 1 MiB"
        benchmark(strategy.distribute, batch, 0, copy=copy)


@libraries
@trees
def test_unpack(benchmark, workload, library):
    values = workloads.arrays(workloads.SHAPES[workload])
    buffers, info = tc.pack(values)
    out = [np.zeros_like(value) for value in values]
    spans = list(itertools.pairwise([0, *itertools.accumulate(x.size for x in values)]))

    def numpy_loop():
        for target, (start, stop) in zip(out, spans, strict=True):
            target[...] = buffers[0][start:stop].reshape(target.shape)

    run = {"towercore": lambda: tc.unpack(buffers, info, out=out), "numpy": numpy_loop}[library]
    run()
    assert_same(out, values)
    benchmark.group = f"unpack {workload}"
    benchmark(run)


@libraries
@pytest.mark.parametrize(
    ("shape", "splits"),
    [((64, 64), 4), ((4096, 4096), 4), ((4194304, 4), 4), ((64, 224, 224, 3), 3)],
    ids=str,
)
def test_partition(benchmark, shape, splits, library):
    x = workloads.array(shape)
    out = [np.zeros_like(part) for part in np.split(x, splits, -1)]

    def numpy_loop():
        for target, part in zip(out, np.split(x, splits, -1), strict=True):
            target[...] = part

    run = {"towercore": lambda: tc.partition(x, splits, -1, out=out), "numpy": numpy_loop}[library]
    run()
    assert_same(out, np.split(x, splits, -1))
    benchmark.group = f"partition {shape}"
    benchmark(run)


@libraries
@trees
def test_all_reduce(benchmark, workload, library):
    pair = [workloads.arrays(workloads.SHAPES[workload], seed=seed) for seed in range(2)]
    expected = [a + b for a, b in zip(*pair, strict=True)]

    def numpy_loop():
        for a, b in zip(*pair, strict=True):
            a += b
            b[...] = a

    run = {"towercore": lambda: tc.all_reduce(pair, out=pair), "numpy": numpy_loop}[library]
    run()
    assert_same(pair[0] + pair[1], expected * 2)
    benchmark.group = f"all-reduce {workload}"
    with np.errstate(over="ignore"):  # Each call doubles the values.
        benchmark(run)


@libraries
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
def test_transposing_pack(benchmark, dtype: str, library: str) -> None:
    x = workloads.array((2000, 3000), dtype, "transposed")
    out = np.zeros(x.shape, dtype)
    flat = [out.reshape(-1)]
    run = {"towercore": lambda: tc.pack([x], out=flat), "numpy": lambda: np.copyto(out, x)}[library]
    run()
    assert_same([out], [x])
    benchmark.group = f"pack transposed {dtype}"
    benchmark(run)


@pytest.mark.parametrize("name", meetings.OURS)
@pytest.mark.parametrize("nbytes", [8, 4 << 10, 16 << 20], ids=["8 B", "4 KiB", "16 MiB"])
def test_collective(benchmark: Callable, name: str, nbytes: int) -> None:
    a, b = (meetings.arrays(name, nbytes, tower)[0] for tower in range(2))
    half = a.size // 2
    at_first_tower = {
        "all_to_all": np.concatenate([a[:half], b[:half]]),
        "shift": b,
        "scan": a,
        "all_gather": np.concatenate([a, b]),
        "reduce_scatter": (a + b)[:half],
        "broadcast": a,
        "all_gather_object": [a, b],
    }.get(name, a + b)
    with tc.MirroredStrategy(2) as strategy:
        towers = meetings.on_towers(name, nbytes, strategy)
        assert_same([towers.result()], [at_first_tower])
        benchmark.group = f"10 collectives of {nbytes:,} bytes, on 2 towers"
        benchmark(towers.clock, 10)


@pytest.mark.parametrize(
    "name",
    ["shard", "reshard", "gather", "store", "with_values", "map_overlap", "map_overlap in place"],
)
def test_sharded_array(benchmark: Callable, name: str) -> None:
    x = workloads.array((1024, 1024))
    y = x.copy()
    with tc.MirroredStrategy(2) as strategy:
        u = strategy.shard(x, halo=1)
        run = {
            "shard": lambda: strategy.shard(x, halo=1),
            "reshard": lambda: u.reshard(1),
            "gather": u.gather,
            "store": lambda: u.store(y) or y,
            "with_values": lambda: u.with_values(u),
            "map_overlap": lambda: strategy.map_overlap(np.copy, x, 1),
            "map_overlap in place": lambda: strategy.map_overlap(np.copy, y, 1, out=y),
        }[name]
        result = run()
        assert_same([result if isinstance(result, np.ndarray) else result.gather()], [x])
        benchmark.group = "a grid of 4 MiB, on 2 towers"
        benchmark(run)


@pytest.mark.parametrize("call", ["route", "plan_ghosts", "fill", "add_back"])
def test_rows(benchmark: Callable, call: str) -> None:
    with tc.MirroredStrategy(2) as strategy:
        contestant = simulations.on_towers(partial(plans.with_rows, call, 10_000, 1), strategy)
        benchmark.group = "100 calls with 10,000 rows, on 2 towers"
        benchmark(contestant.clock, 100)


@pytest.mark.parametrize("way", ["exchange_halo", "fill", "numba"])
def test_halos(benchmark: Callable, way: str) -> None:
    contest = grids.stencil_on_threads(256, way)
    compare(contest)
    benchmark.group = "100 steps of a 256x256 stencil, on 2 towers"
    benchmark(contest.ours.clock, 100)
    contest.close()


@pytest.mark.parametrize("library", ["towercore", "torch"])
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("steps", [1, 50])
def test_torch_module(benchmark: Callable, steps: int, kind: str, library: str) -> None:
    contest = torch_modules.module(kind, True, (steps, 8, 64, 128))
    compare(contest)
    benchmark.group = f"{kind} module, forward and backward, T={steps} B=8 H=128"
    benchmark((contest.ours if library == "towercore" else contest.peers[0]).run)


@pytest.mark.filterwarnings("ignore:`torch.jit.script_method`")  # PyTorch's compiler calls it.
@pytest.mark.parametrize("model", [torch_modules.small_grus, torch_modules.compiled_gru])
def test_torch_model(benchmark: Callable, model: Callable) -> None:
    contest = model()
    compare(contest)
    benchmark.group = "whole converted models"
    with contest.ours.ready():
        benchmark(contest.ours.run)


def test_all_reduce_gradients(benchmark: Callable) -> None:
    contest = torch_modules.cnn_on_towers(2)
    compare(contest)
    benchmark.group = "a step of a small CNN, on 2 towers"
    benchmark(contest.ours.run)
    contest.close()


@pytest.mark.parametrize("library", ["towercore", "ONNX Runtime"])
@pytest.mark.parametrize("slots", [1, 64])
def test_stream_step(benchmark: Callable, slots: int, library: str) -> None:
    contest = serving.lstm_step(slots, 128)
    compare(contest)
    benchmark.group = f"a step of an LSTM of 128, slots={slots}"
    contestant = contest.ours if library == "towercore" else contest.peers[0]
    with contestant.ready():
        benchmark(contestant.run)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_int8(benchmark: Callable, kind: str) -> None:
    contest = serving.int8(kind, (50, 8, 128, 128))
    compare(contest)
    benchmark.group = "int8 forward, T=50 B=8 H=128"
    benchmark(contest.ours.run)


@pytest.mark.parametrize("dtype", ["float16", "int16"])
@pytest.mark.parametrize("slots", [1, 64])
def test_narrow_stream_step(benchmark: Callable, slots: int, dtype: str) -> None:
    contest = serving.lstm_step(slots, 128, dtype)
    compare(contest)
    benchmark.group = f"a step of an LSTM of 128, slots={slots}"
    with contest.ours.ready():
        benchmark(contest.ours.run)


@pytest.mark.parametrize("work", ["run", "reset", "own layer"])
def test_stream_calls(benchmark: Callable, work: str) -> None:
    contest = {
        "run": lambda: serving.block(64, 40),
        "reset": lambda: serving.reset_one(4096, 128),
        "own layer": lambda: serving.with_own_layer(128),
    }[work]()
    compare(contest)
    benchmark.group = "other calls of a stream"
    benchmark(contest.ours.run)


@pytest.mark.parametrize("name", published.available())
@pytest.mark.parametrize("callers", [1, 64])
def test_onnx_step(benchmark: Callable, name: str, callers: int) -> None:
    contest = published.step(name, callers)
    compare(contest)
    benchmark.group = f"a step of an ONNX file, callers={callers}"
    with contest.ours.ready():
        benchmark(contest.ours.run)


@pytest.mark.parametrize("name", published.available())
@pytest.mark.parametrize("work", ["load_onnx", "save", "load"])
def test_model_files(benchmark: Callable, name: str, work: str, tmp_path: Path) -> None:
    model, path = published.MODELS[name], tmp_path / "model.stream"
    contents = published.contents_of(model)
    (stream := tc.nn.Stream(published.loaded(contents, model))).save(path)
    benchmark.group = f"files of models: {work}"
    calls = {
        "load_onnx": lambda: published.loaded(contents, model),
        "save": lambda: stream.save(path),
        "load": lambda: tc.nn.Stream.load(path),
    }
    benchmark(calls[work])
    x = workloads.array((1, *model.frame))
    assert np.array_equal(tc.nn.Stream.load(path).step(x), stream.step(x))


def test_mean_squared_error(benchmark: Callable) -> None:
    prediction = workloads.array((100, 32, 256))
    loss = benchmark(tc.nn.mean_squared_error, prediction, np.zeros_like(prediction))[0]
    assert loss == pytest.approx(np.square(prediction, dtype=float).mean(), 1e-4)


@pytest.mark.parametrize("count", [2, 16])
def test_empty_call_of_towers(benchmark: Callable, count: int) -> None:
    with tc.MirroredStrategy(count) as strategy:
        assert benchmark(strategy.for_each_tower, int).values == (0,) * count
