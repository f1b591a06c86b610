"""Which rows there are, and the ratio that each should reach."""

from collections.abc import Iterator
from functools import partial
from itertools import product

from bench import (
    collectives,
    grid_memory,
    grids,
    hosts,
    importing,
    kernels,
    meetings,
    memory,
    plans,
    published,
    recurrent,
    serving,
    simulations,
    threads,
    torch_backend,
    torch_modules,
    towers,
    training,
    trees,
)
from bench.contest import Row
from bench.workloads import LAYOUTS, SHAPES
from towercore._kernels.runtime import active_isa

TINY, RESNET = SHAPES["Tiny"], SHAPES["ResNet"]
MPI_HAS = ["all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast", "shift", "scan"]
OUT = {True: ", out=", False: ""}
TRANSPOSED = [
    ("uint8", (6000, 7000)),
    ("float16", (5000, 4000)),
    ("float32", (4096, 4096)),
    ("float32", (3000, 5004)),
    ("float64", (3500, 3500)),
]


def dimensions(shape):
    return "x".join(map(str, shape))


def size_label(nbytes: int) -> str:
    power = nbytes.bit_length() - 1
    return f"{nbytes >> power // 10 * 10} {['B', 'KiB', 'MiB', 'GiB'][power // 10]}"


def partition_row(shape, splits, axis, out, *scoring, **variant):
    name = f"partition {dimensions(shape)} in {splits}, axis {axis}"
    name += "".join(f", {word}" for word in variant.values()) + OUT[out]
    return Row(name, partial(kernels.partition, shape, splits, axis, out=out, **variant), *scoring)


def recurrent_row(kind, backward, sizes, target, **options):
    name = "{} forward{}, T={} B={} in={} H={}".format(kind, " and backward" * backward, *sizes)
    if backward:
        return Row(name, partial(recurrent.forward_backward, kind, *sizes), target)
    return Row(name, partial(recurrent.forward, kind, *sizes, **options), target)


def serving_rows() -> Iterator[Row]:
    for slots, dtype in product((1, 64, 512), serving.TOLERANCES):
        targets = {"float32": 2.4, "float16": 3.5} if slots == 1 else {"int16": 1.3}
        name = f"stream step, LSTM in=H=128, slots={slots}, {dtype}, one thread"
        yield Row(name, partial(serving.lstm_step, slots, 128, dtype), targets.get(dtype), p99=True)
    name = "stream step with a NumPy layer of the user's, slots=1"
    yield Row(name, partial(serving.with_own_layer, 128), 0.5, p99=True)
    name = "stream run, LSTM of 40 and a Linear, 64 samples, slots=1"
    yield Row(name, partial(serving.block, 64, 40), 2.5, p99=True)
    yield Row("stream reset, one slot of 4,096", partial(serving.reset_one, 4096, 128), 3)
    for dtype, target in {"float16": None, "int16": 1.4}.items():
        name, sizes = f"{dtype} LSTM, T=100 B=32 in=256 H=256", (100, 32, 256, 256)
        yield Row(name, partial(serving.narrow_sequence, dtype, sizes), target)
        for label, measure in serving.ERRORS.items():
            yield Row(f"{name}, {label}", partial(serving.int8_error, sizes, measure, dtype))
    name = "stream step, Linear, LSTM of 128 and two heads, slots=1"
    yield Row(name, partial(serving.model_step, 42, 128), 2, p99=True)
    targets = {(100, 32, 256, 256): 1.3, (100, 1, 64, 128): 1.3, (100, 1, 512, 512): 1}
    for sizes, target in targets.items():
        label = "T={} B={} in={} H={}".format(*sizes)
        yield Row(f"int8 LSTM, {label}", partial(serving.int8, "LSTM", sizes), target)
        for name, measure in serving.ERRORS.items():
            yield Row(f"int8 LSTM, {label}, {name}", partial(serving.int8_error, sizes, measure))
        yield Row(f"int8 GRU, {label}", partial(serving.int8, "GRU", sizes), 1.5)
    for label, steps in {"T=50": 50, "one step": None}.items():
        name = f"two layers on two devices, {label} B=1 H=128"
        yield Row(name, partial(serving.two_devices, steps, 128), 0.9)


def published_rows() -> Iterator[Row]:
    targets = [(2.5, 2.5), (2, 5), (2, 5), (6, 7), (3, 1.3)]
    for name, pair in zip(published.MODELS, targets, strict=True):
        for callers, target in zip((1, 64), pair, strict=True):
            if name in published.available():
                setup = partial(published.step, name, callers)
                yield Row(f"ONNX file, {name}, callers={callers}", setup, target, p99=True)
    if (name := "DTLN, first half") in published.available():
        setup = partial(published.step, name, 64, True)
        yield Row(f"ONNX file, {name}, callers=64, batched by hand for the peer", setup, p99=True)


def cold_and_busy() -> Iterator[Row]:
    works = {"partition": threads.partition, "reduce": threads.reduce}
    for work, setup in works.items():
        yield Row(f"cold: {work} 512 KiB", partial(setup, 512 << 10), 0.8, cold=True)
    for work, setup in works.items():
        for label, nbytes in {"512 KiB": 512 << 10, "4 MiB": 4 << 20, "32 MiB": 32 << 20}.items():
            name = f"cold and busy: {work} {label}"
            yield Row(name, partial(setup, nbytes), 0.8, cold=True, busy=True)
    loops = {
        "partition 512 KiB": partial(threads.partition, 512 << 10),
        "reduce 1 MiB": partial(threads.reduce, 1 << 20),
        "reduce 32 MiB": partial(threads.reduce, 32 << 20),
        "LSTM step, B=1 H=256": partial(threads.lstm, 1, 1, 256),
        "LSTM forward, T=100 B=1 H=128": partial(threads.lstm, 100, 1, 128),
        "LSTM forward, T=20 B=8 H=128": partial(threads.lstm, 20, 8, 128),
        "LSTM forward and backward, T=50 B=32 H=256": partial(threads.lstm, 50, 32, 256, True),
    }
    for name, setup in loops.items():
        yield Row(f"busy: {name}", partial(threads.against_one_thread, setup), 0.8, busy=True)
    setup = partial(recurrent.pipeline, 128, 8, 256)
    yield Row("busy: pipeline of 2 LSTMs, T=128 B=8 H=256", setup, 0.8, busy=True)
    yield Row("busy: 100 barriers of 2 towers", partial(threads.barriers, 100), busy=True)


def function_row(nbytes: int, target: float = 1.0) -> Row:
    name = f"tc.mpi.all_reduce {size_label(nbytes)}, 2 ranks"
    return Row(name, partial(meetings.function, nbytes), target)


def meeting_rows(name: str, nbytes: int, targets: tuple[float | None, ...]) -> Iterator[Row]:
    ways = {"threads": meetings.between_threads, "ranks": meetings.between_ranks}
    for (where, setup), target in zip(ways.items(), targets, strict=True):
        label = f"{name} {size_label(nbytes)}, towers on 2 {where}"
        yield Row(label, partial(setup, name, nbytes), target)


def small_collectives() -> Iterator[Row]:
    for power, target in {3: 1.2, 12: 1.5, 16: 2.5, 20: 2, 24: 1.8}.items():
        yield function_row(1 << power, target)
    for name, nbytes in product(MPI_HAS, (8, 4 << 10)):
        yield from meeting_rows(name, nbytes, (0.5, 0.7) if name == "broadcast" else (0.8, 1.2))
    yield from meeting_rows(meetings.FROM_C, 8, (2, 2))
    yield Row("all_reduce 8 B in a group, 2 ranks", meetings.in_group_against_context, 0.7)
    for where, on_ranks in [("threads", False), ("ranks", True)]:
        setup = partial(meetings.against_itself, meetings.with_packer, "no packer", on_ranks)
        yield Row(f"all_reduce 3.5 MB with the packer, 2 {where}", setup, 0.9)
        setup = partial(meetings.against_itself, meetings.with_list, "an array", on_ranks)
        yield Row(f"all_gather of a tree with a list, 2 {where}", setup, 0.33)
    setup = partial(meetings.against_itself, meetings.gather_by_strategy, "tc.mpi.all_gather", True)
    yield Row("strategy.gather 64 B, 2 ranks", setup, 0.6)
    for nbytes, times in [(8, 100), (1 << 20, 10)]:
        name = f"{times} of tc.mpi.all_reduce {size_label(nbytes)}"
        setup = partial(meetings.function, nbytes, times)
        yield Row(f"busy: {name}, 2 ranks", setup, busy=True)
        yield Row(f"crowded: {name}, 4 ranks on 2 cores", partial(setup, crowded=True))


def every_collective() -> Iterator[Row]:
    for power in range(3, 27):
        yield function_row(1 << power)
    for name in meetings.OURS:
        for nbytes in (16 << 20,) if name in MPI_HAS else (4 << 10, 16 << 20):
            yield from meeting_rows(name, nbytes, (None, None))


def between_hosts() -> Iterator[Row]:
    """A size is that of the largest array that a rank gives or gets."""
    for count in (2, 8, 16):
        for name, (nbytes, setup, target) in product(
            MPI_HAS, [(256, hosts.against_one_number, 0.4), (64 << 10, hosts.collective, 0.5)]
        ):
            own = nbytes // count if name == "all_gather" else nbytes
            label = f"hosts: {name} {size_label(nbytes)}, {count} hosts"
            yield Row(label, partial(setup, name, own, count), target)
    yield Row("hosts: packets of an all_reduce 8 B, 16 hosts", partial(hosts.packets, 16), 5 / 8)
    setup = partial(hosts.collective, "broadcast", 16 << 20, 8, 1, "1gbit")
    yield Row("hosts: broadcast 16 MiB, 8 hosts at 1 Gbit/s", setup, 0.9)
    for name, own in {"all_reduce": 16, "broadcast": 16, "all_gather": 2}.items():
        setup = partial(hosts.collective, name, own << 20, 2, 4)
        yield Row(f"hosts: {name} 16 MiB, 2 hosts of 4 ranks", setup, 0.9)
    for name, target in {
        "conjugate gradients": 0.8,
        "particles": 0.6,
        "shallow water": 0.9,
    }.items():
        yield Row(f"hosts: {name}, 8 hosts", partial(simulations.contest, name, "hosts"), target)
    yield Row("hosts: filling 4 MiB at 1 Gbit/s, with half as long a body", plans.overlap, 1.35)


def grid_rows() -> Iterator[Row]:
    for size, way in [(1024, "exchange_halo"), (1024, "fill"), (256, "numba")]:
        name = f"grid: stencil {size}x{size}, 2 threads, with {way}"
        yield Row(name, partial(grids.stencil_on_threads, size, way), 0.9)
    for (size, target), way in product([(1024, 1), (256, 0.8)], ["exchange_halo", "fill"]):
        name = f"grid: stencil {size}x{size}, 2 ranks, with {way}"
        yield Row(name, partial(grids.stencil_on_ranks, size, way), target)
    for name, where in product(["conjugate gradients", "particles"], ["threads", "ranks"]):
        yield Row(f"grid: {name}, 2 {where}", partial(simulations.contest, name, where))
    for where in ("threads", "ranks"):
        name = f"grid: fill of 3 fields of 64x64, 2 {where}"
        yield Row(name, partial(plans.three_fields, where == "ranks"), 1 / 1.5)
    for call in ("route", "plan_ghosts", "fill"):
        name = f"grid: {call} with 2,000,000 rows on each of 2 ranks"
        yield Row(name, partial(plans.ten_times_the_rows, call, 2_000_000))
    for where in ("threads", "ranks"):
        name = f"grid: reshard 2048x2048 complex128, 2 {where}"
        yield Row(name, partial(grids.reshard, 2048, where == "ranks"), 1.5)
    for peer, target in [("Dask", 1.1), ("the bare call", 1.7)]:
        name = f"grid: map_overlap of a Gaussian, 4096x4096, beside {peer}"
        yield Row(name, partial(grids.gaussian, 4096, peer == "Dask"), target)
    for side in (4096, 13_000):  # The second has ten times the cells.
        for work, target in {"shard": 0.9, "reshard": 0.9, "map_overlap": None}.items():
            name = f"grid: peak memory of a rank, {work} {side}x{side} float64"
            yield Row(name, partial(grid_memory.against_blocks, work, side), target)


def module_row(
    kind: str, backward: bool, sizes: tuple[int, ...], target: float, is_ragged: bool = False
) -> Row:
    work = f"{kind} forward{' and backward' * backward}{', ragged' * is_ragged}"
    name = "tc.torch.{}, T={} B={} in={} H={}".format(work, *sizes)
    return Row(name, partial(torch_modules.module, kind, backward, sizes, is_ragged), target)


def torch_rows() -> Iterator[Row]:
    large = 100, 32, 256, 256
    yield module_row("GRU", True, large, 2.5)
    yield module_row("LSTM", True, large, 1.25)
    yield module_row("LSTM", True, large, 2, is_ragged=True)
    yield Row("tc.torch: step of a converted language model", torch_modules.language_model)
    yield Row("tc.torch: a model of 8 small GRUs, forward", torch_modules.small_grus)
    yield Row(
        "tc.torch: step of a GRU model under torch.compile", torch_modules.compiled_gru, 1 / 1.15
    )
    yield Row(
        "tc.torch: step of a small CNN, 2 towers", partial(torch_modules.cnn_on_towers, 2), 1.5
    )
    for nbytes, target in [(4 << 10, 30), (32 << 20, 5)]:
        setup = partial(torch_backend.against_gloo, torch_backend.all_reduce_on, nbytes)
        yield Row(f"tc.torch: dist.all_reduce {size_label(nbytes)}, 2 processes", setup, target)
    setup = partial(torch_backend.against_gloo, torch_backend.ddp_step_on)
    yield Row("tc.torch: DDP step, 4 layers of 1024, batch 32", setup, 1.3)
    for kind in ("LSTM", "GRU"):
        for backward in (False, True):
            setup = partial(
                memory.against_torch, partial(memory.module_growth, kind, backward, large)
            )
            yield Row(f"tc.torch: peak memory, {kind} forward{' and backward' * backward}", setup)


def main():
    yield Row("pack Tiny", partial(kernels.pack, TINY, out=False), 8)
    yield Row("unpack Tiny as views", partial(kernels.unpack_views, TINY), 3)
    yield Row("unpack Tiny, out=", partial(kernels.unpack, TINY), 8)
    yield Row("pack ResNet, out=", partial(kernels.pack, RESNET, out=True), 1.4, True)
    yield Row("unpack ResNet, out=", partial(kernels.unpack, RESNET), 1.35, True)
    yield partition_row((4096, 4096), 4, 1, True, 1.25, True)
    yield partition_row((4194304, 4), 4, 1, True, 2.5, True)
    yield partition_row((64, 224, 224, 3), 3, 3, True, 2.5, True)
    yield partition_row((64, 64), 4, 1, False, 3)
    yield Row("all-reduce Tiny, in place", partial(kernels.all_reduce, TINY, out=True), 8)
    yield Row(
        "all-reduce ResNet, in place", partial(kernels.all_reduce, RESNET, out=True), 1.5, True
    )

    yield Row("pack Tiny, as tensors", partial(trees.pack_tensors, TINY), 2.5)
    yield Row("all-reduce Tiny, as tensors, in place", partial(trees.all_reduce_tensors, TINY), 2)
    for count in (12, 100):
        setup = partial(trees.all_reduce_in_turn, TINY, count)
        yield Row(f"all-reduce Tiny, in place, {count} trees in turn", setup, 8)
    yield Row("pack Tiny, first call", partial(trees.pack_first_call, TINY))
    yield Row("pack Tiny, 5 leaves transposed", partial(trees.pack_few_strided, TINY))
    for kind in (dict, list):
        yield Row(f"share a {kind.__name__} of 100,000", partial(trees.shared_container, kind))

    setup = partial(towers.empty_call, 2)
    yield Row("empty for_each_tower, 2 towers", setup, 3)
    yield Row("empty for_each_tower, 2 towers, after 2 ms idle", partial(setup, 2e-3), 1.5)
    for name, ratio in [("Tiny", 10), ("ResNet", 2.5)]:
        setup = partial(collectives.between_towers, name)
        yield Row(f"ctx.all_reduce {name}, 2 towers", setup, ratio, name == "ResNet")
    for name, ratio in [("Tiny", 8), ("ResNet", 1.8)]:
        setup = partial(collectives.between_ranks, name)
        yield Row(f"tc.mpi.all_reduce {name}, 2 ranks", setup, ratio)
    yield from small_collectives()
    yield from grid_rows()

    small, large = (100, 1, 64, 128), (100, 32, 256, 256)
    wide = active_isa() == "avx512"  # Narrower instruction sets have lower targets.
    yield recurrent_row("LSTM", False, small, 1.4 if wide else 1.25)
    yield recurrent_row("LSTM", False, large, 1.15 if wide else 1.0)
    yield recurrent_row("LSTM", True, large, 1.5 if wide else 1.25)
    yield recurrent_row("LSTM", False, (19, 97, 300, 650), 1.1 if wide else 1.0)
    yield recurrent_row("GRU", True, large, 3 if wide else 1.5)
    yield recurrent_row("GRU", True, small, 8)
    yield Row("training step, 2 towers", partial(training.training_step, 2), 1.4 if wide else 1.2)
    yield Row("training step, 1 tower on all cores", partial(training.training_step, 1))
    yield from torch_rows()
    yield from serving_rows()
    yield from published_rows()
    yield from cold_and_busy()
    for dtype, shape in TRANSPOSED:
        name = f"partition transposed {dimensions(shape)} {dtype} in 4, axis 1, out="
        yield Row(name, partial(threads.transposed_partition, shape, dtype), 0.6)

    for batch in (1, 16):
        setup = partial(recurrent.pipeline, 512, batch, 256)
        yield Row(f"pipeline of 2 LSTMs, T=512 B={batch} H=256", setup, 1.6)
        yield Row(f"pipeline with backward, T=512 B={batch} H=256", partial(setup, backward=True))
    yield Row("peak memory, training", partial(memory.against_torch, memory.training_growth))
    yield Row("peak memory, one layer's vjp", partial(memory.against_torch, memory.layer_growth))
    yield Row(
        "peak memory beyond the output, inference at T=4096",
        partial(memory.long_against_short, 4096, 512),
        0.8,  # No growth, give or take the huge pages that the output's ends lie in.
    )

    yield Row("import towercore", importing.against_numpy, 1 / 1.5)
    yield Row("enter and leave a device scope", towers.scope_cost, 1 / 3)
    yield Row("matrix-heavy function, 2 towers", partial(towers.two_against_one, 768, 4), 1.8)
    for size in (16, 32, 64, 128, 256):
        setup = partial(towers.two_against_one, size, 10)
        yield Row(f"GIL: step of 10 products of {size}x{size}, 2 towers", setup, None)
    for count in (1, 4, 16, 64):
        yield Row(f"tower cost: empty call on {count}", partial(towers.empty_call, count))
    for count in (1, 4, 16, 64):
        yield Row(f"tower cost: all_reduce on {count}", partial(towers.small_all_reduce, count))


def sizes():
    for power in (6, 10, 14, 18, 20, 22, 24, 26, 30):
        nbytes, rows = 1 << power, 1 << (power - 2) // 2
        quarters = [(nbytes // 16,)] * 4
        setups = {
            "pack": partial(kernels.pack, quarters, out=True),
            "unpack": partial(kernels.unpack, quarters),
            "partition": partial(kernels.partition, (rows, nbytes // 4 // rows), 4, 1, out=True),
            "all-reduce": partial(kernels.all_reduce, [(nbytes // 8,)], out=True),
        }
        for work, setup in setups.items():
            yield Row(f"{work} {size_label(nbytes)}, out=", setup, point=(work, nbytes))


def layouts():
    square, medium = (1024, 1024), [(256, 256)] * 16
    for dtype in ("uint8", "float16", "int64", "complex128"):
        yield partition_row((262144, 4), 4, 1, True, dtype=dtype)
        yield partition_row((64, 64, 64, 3), 3, 3, True, dtype=dtype)
        setup = partial(kernels.all_reduce, medium, out=True, dtype=dtype)
        yield Row(f"all-reduce 16 of 256x256, {dtype}, out=", setup)
    for shape, axis in [(square, 0), (square, 1), ((8192, 16, 8), 1), ((32768, 32), 1)]:
        for out in (True, False):
            yield partition_row(shape, 4, axis, out)
    for shape, out in [(square, False), ((262144, 4), True)]:
        setup = partial(kernels.unpartition, shape, 4, 1, out=out)
        yield Row(f"unpartition {dimensions(shape)} from 4, axis 1{OUT[out]}", setup)
    for layout in LAYOUTS:
        name = f"16 of 256x256, {layout}, out="
        yield Row(f"pack {name}", partial(kernels.pack, medium, out=True, layout=layout))
        if layout not in ("contiguous", "every other row"):
            yield partition_row(square, 4, 1, False, layout=layout)
        if layout in ("transposed", "every other column"):
            yield Row(f"unpack {name}", partial(kernels.unpack, medium, layout=layout))
            setup = partial(kernels.all_reduce, medium, out=True, layout=layout)
            yield Row(f"all-reduce {name}", setup)
    yield Row("pack 16 of 256x256, uint8", partial(kernels.pack, medium, out=False, dtype="uint8"))
    yield Row("pack ResNet", partial(kernels.pack, RESNET, out=False))
    yield Row("all-reduce Tiny", partial(kernels.all_reduce, TINY, out=False))
    for inputs, out in [(2, False), (3, True), (8, True)]:
        setup = partial(kernels.all_reduce, medium, out=out, inputs=inputs)
        yield Row(f"all-reduce 16 of 256x256, {inputs} inputs{OUT[out]}", setup)
    for count, as_dict in [(1000, False), (1000, True), (10_000, False), (100_000, False)]:
        name, shapes = f"{'dict' if as_dict else 'list'} of {count:,} 8x8", [(8, 8)] * count
        yield Row(f"pack {name}", partial(kernels.pack, shapes, out=False, as_dict=as_dict))
        yield Row(f"unpack {name}, out=", partial(kernels.unpack, shapes, as_dict=as_dict))
        if count <= 10_000:  # Comparing the peers' results would take longer than all the rest.
            setup = partial(kernels.all_reduce, shapes, out=True, as_dict=as_dict)
            yield Row(f"all-reduce {name}, out=", setup)


def cell_sizes() -> Iterator[tuple[int, int, int, int]]:
    grid = [(batch, hidden) for hidden in (32, 256, 1024) for batch in (1, 16, 256)]
    for batch, hidden in [*grid, (4, 128), (64, 512), (3, 33), (7, 100), (37, 250)]:
        inputs = min(hidden, 256) if hidden % 32 == 0 else hidden // 2 + 1
        # About a GFLOP forward. Under 8 rows, reading the weights takes the time.
        flops = 8 * max(batch, 8) * hidden * (inputs + hidden)
        yield min(64, max(2, 10**9 // flops)), batch, inputs, hidden


def rnn() -> Iterator[Row]:
    for sizes, kind, backward in product(cell_sizes(), ("LSTM", "GRU"), (False, True)):
        yield recurrent_row(kind, backward, sizes, 1.0, onnx=False)


def modules() -> Iterator[Row]:
    for (steps, *rest), kind in product(cell_sizes(), ("LSTM", "GRU", "RNN")):
        for length, backward in product((steps, 1), (False, True)):
            yield module_row(kind, backward, (length, *rest), 1.0)


def served() -> Iterator[Row]:
    for sizes, kind in product(cell_sizes(), ("LSTM", "GRU")):
        name = "int8 {}, T={} B={} in={} H={}".format(kind, *sizes)
        yield Row(name, partial(serving.int8, kind, sizes))
    for hidden, slots in product((24, 100, 256, 512), (1, 3, 16, 200)):
        for dtype in "float32", "float16" if slots < 16 else "int16":
            name = f"stream step, LSTM in=H={hidden}, slots={slots}, {dtype}, one thread"
            yield Row(name, partial(serving.lstm_step, slots, hidden, dtype))


SWEEPS = {
    "sizes": sizes,
    "layouts": layouts,
    "rnn": rnn,
    "modules": modules,
    "serving": served,
    "collectives": every_collective,
    "hosts": between_hosts,
}
