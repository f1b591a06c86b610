"""A resumed run equals one that never stopped, or is refused."""

import collections
import contextvars
import enum
import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import towercore as tc
from towercore import nn

GRADS = {"fit/kernel": np.ones((3, 1))}
Split = enum.StrEnum("Split", ["train", "test"])
Cell = collections.namedtuple("Cell", "row column")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def make(kind=nn.Adam, **options):
    return kind(nn.Linear("fit", 1).build(np.ones((1, 3))), **options)


def save(path, optimizer):
    tc.checkpoint.save(path, optimizer.model, optimizer)


def load(path, optimizer):
    tc.checkpoint.load(path, optimizer.model, optimizer)
    return optimizer


def outside(function, *args):
    return contextvars.Context().run(function, *args)


def test_options_that_can_be_assigned_come_back(path):
    options = {"learning_rate": 0.1, "clip_norm": 0.5, "weight_decay": 0.25, "skip_nonfinite": True}
    first = make(**options)
    first.apply(GRADS)
    save(path, first)
    second = load(path, make())
    assert {name: getattr(second, name) for name in options} == options
    for optimizer in (first, second):
        optimizer.apply(GRADS)
    np.testing.assert_equal(
        *(each.model.parameters()["fit/kernel"].value for each in (first, second))
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [(nn.SGD, "momentum"), (nn.Adam, "beta1"), (nn.Adam, "beta2"), (nn.Adam, "epsilon")],
)
def test_a_read_only_option_that_differs_is_refused(path, kind, name):
    save(path, make(kind, learning_rate=0.1, **{name: 0.5}))
    other = make(kind, **{name: 0.25})
    with pytest.raises(tc.InvalidArgumentError, match=f"saved with {name}=0.5, but .* {name}=0.25"):
        load(path, other)
    assert other.learning_rate == 1e-3


@pytest.mark.parametrize("way", ["closed", "collected", "pickled", "another scope"])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_save_anywhere_stores_the_step_and_seed_of_the_optimizers_strategy(path, way, steps):
    with tc.MirroredStrategy(2, seed=7) as strategy:
        optimizer = make()
        for _ in range(steps):
            strategy.for_each_tower(optimizer.apply, GRADS)
    if way == "collected":
        del strategy
        gc.collect()
    optimizer = pickle.loads(pickle.dumps(optimizer)) if way == "pickled" else optimizer
    if way == "another scope" and steps:
        with tc.MirroredStrategy(1, seed=1):
            save(path, optimizer)
    else:
        outside(save, path, optimizer)
    with tc.MirroredStrategy(1) as later:
        load(path, make())
    assert (later.step, later.seed) == (steps, 7)


def test_after_a_load_elsewhere_a_strategy_at_another_step_or_seed_is_refused(path):
    with tc.MirroredStrategy(1, seed=7):
        optimizer = make()
        optimizer.apply(GRADS)
        save(path, optimizer)
    with tc.DistributionStrategy().scope():
        load(path, optimizer)
    for seed, step in [(7, 0), (0, 1)]:
        with tc.MirroredStrategy(2, seed=seed) as strategy:
            strategy.step = step
            with pytest.raises(tc.ContextError, match=r"step 1 with seed 7.*strategy\.scope"):
                strategy.for_each_tower(optimizer.apply, GRADS)
    with tc.MirroredStrategy(2, seed=7) as strategy:
        strategy.step = 1
        strategy.for_each_tower(optimizer.apply, GRADS)
        assert strategy.step == 2


def test_each_key_of_extra_comes_back_as_itself(path):
    keys = [np.float32(0.1), 0.1, np.int8(3), np.str_("a"), np.datetime64("2024", "ns"), True, None]
    keys += [Split.train, Cell(1, np.float16(2)), ("x", b"y"), 2**70]
    with np.printoptions(legacy="1.25"):
        tc.checkpoint.save(path, None, extra={key: np.full(1, i) for i, key in enumerate(keys)})
    loaded = tc.checkpoint.load(path, None)
    assert repr(list(loaded)) == repr(keys)
    assert [value[0] for value in loaded.values()] == list(range(len(keys)))
    with pytest.raises(tc.InvalidArgumentError, match="expected keys"):
        tc.checkpoint.save(path, None, extra={type("Name", (str,), {})("a"): 1})


def test_rows_of_a_class_that_cannot_be_found_come_back_as_one_class(path):
    row = collections.namedtuple("Row", "step loss")
    tc.checkpoint.save(path, None, extra=[row(step, 0.5) for step in range(3)])
    assert len(set(map(type, tc.checkpoint.load(path, None)))) == 1


STALLED = """
import os, sys, towercore as tc
def stall(descriptor):
    print(flush=True)
    sys.stdin.readline()
os.fsync = stall
tc.checkpoint.save(sys.argv[1], None, extra="stalled")
"""


def test_a_save_removes_what_killed_saves_left_but_no_live_saves_file(path):
    def start(name):
        command = [sys.executable, "-c", STALLED, path.with_name(name)]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        process.stdout.readline()
        return process

    others = {".notes.0123456789ab.tmp"}
    for name in [*others, f".{path.name}.0123456789ab.tmp"]:
        path.with_name(name).touch()
    with start(path.name) as live, start("step100.safetensors") as killed:
        killed.kill()
        killed.wait()
        tc.checkpoint.save(path, None, extra=1)
        (left,) = set(os.listdir(path.parent)) - others - {path.name}
        assert left.startswith(f".{path.name}.towercore-")
        live.communicate(b"\n\n", 60)
    assert tc.checkpoint.load(path, None) == "stalled"
    assert set(os.listdir(path.parent)) == {path.name, *others}


def test_a_model_that_was_saved_alone_after_the_scope_does_not_reset_the_step(path):
    optimizer, other = make(), make().model
    with tc.MirroredStrategy(2, seed=5) as strategy:
        strategy.for_each_tower(optimizer.apply, GRADS)
    tc.checkpoint.save(path, optimizer.model, optimizer)
    tc.current_strategy().step = 0
    tc.checkpoint.save(alone := path.with_name("alone.safetensors"), other)
    with tc.MirroredStrategy(2) as strategy:
        tc.checkpoint.load(path, optimizer.model, optimizer)
        tc.checkpoint.load(alone, other)
        assert (strategy.step, strategy.seed) == (1, 5)
