import collections
import errno
import json
import os
import signal
import stat
import subprocess
import sys
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.layers import values

import towercore as tc
from towercore import nn

TOKENS = np.random.default_rng(0).integers(5, size=(4, 7))
Cursor = collections.namedtuple("Cursor", "epoch row")


@pytest.fixture(autouse=True)
def strategy():
    with tc.MirroredStrategy(1) as own:
        yield own


def train(towers, seed, steps, load=None, save=None, dropout=0.3):
    with tc.MirroredStrategy(towers, seed=seed) as strategy:
        cell = nn.DropoutWrapper(None, nn.LSTMCell("lstm", 4), output_rate=dropout)
        layers = [nn.Embedding("e", 5, 3, float), nn.RNN("r", cell), nn.Linear("out", 5)]
        model = nn.Sequential("m", layers).build(TOKENS)
        optimizer = nn.Adam(model, 0.1)

        def step(shard):
            (logits, _), pullback = model.vjp(shard[:-1])
            _, d_logits, count = nn.softmax_cross_entropy(logits, shard[1:])
            optimizer.apply(pullback(d_logits)[1], weight=count)

        if load:
            tc.checkpoint.load(load, model, optimizer)
        while strategy.step < steps:
            strategy.for_each_tower(step, strategy.distribute(TOKENS, axis=1))
            optimizer.learning_rate *= 0.9
        if save:
            tc.checkpoint.save(save, model, optimizer)
        return np.concatenate(list(values(model).values()), axis=None)


def test_a_resumed_run_has_the_same_bits(path):
    train(2, seed=1, steps=2, save=path)
    np.testing.assert_equal(train(2, seed=9, steps=5, load=path), train(2, seed=1, steps=5))


@pytest.mark.parametrize("towers", [1, 3])
def test_saved_on_four_towers_and_loaded_on_others(path, towers):
    train(4, 1, 2, save=path, dropout=0)
    resumed = train(towers, 9, 4, load=path, dropout=0)
    np.testing.assert_allclose(resumed, train(4, 1, 4, dropout=0), atol=1e-9)


def linear(units=2, name="fit", dtype=float, **options):
    return nn.Linear(name, units, **options).build(np.ones(3, dtype))


def test_version_1_still_loads(strategy):
    model = linear()
    optimizer = nn.Adam(model)
    extra = tc.checkpoint.load(Path(__file__).with_name("version1.safetensors"), model, optimizer)
    assert (strategy.step, strategy.seed, optimizer.learning_rate) == (1, 7, 0.5)
    assert isinstance(extra["state"], nn.LSTMState)
    np.testing.assert_equal(extra, {"epoch": 3, "state": (np.arange(2.0), np.array([1j]))})
    np.testing.assert_allclose(values(model)["fit/kernel"], np.arange(6).reshape(3, 2))
    # The file is one step on from zero, on a gradient of 1. This step needs its moments and count.
    optimizer.apply({"fit/bias": -np.ones(2)})
    np.testing.assert_allclose(values(model)["fit/bias"], -0.5 + 0.5 * 0.01 / 0.19)


@pytest.mark.parametrize(
    "dtype",
    [
        *["?", "i1", "u8", "f2", ">f4", "g", "c8", "c16", "M8[s]", "m8[ms]", "U3", "S2"],
        "i2,>f8",
        ml_dtypes.bfloat16,
    ],
    ids=str,
)
def test_any_dtype_and_layout(path, dtype):
    array = np.arange(12).astype(dtype).reshape(3, 4)
    extra = [array.T, array[::-1, ::2], array[:0], array[1, 1, ...]]

    def holding(value):
        model = nn.Layer("m")
        model.get_parameter("w", dtype, (4, 3), lambda *_: value)
        return model

    tc.checkpoint.save(path, holding(array.T), extra=extra)
    model = holding(np.zeros((4, 3), dtype))
    loaded = tc.checkpoint.load(path, model)
    for got, expected in zip([values(model)["m/w"], *loaded], [array.T, *extra], strict=True):
        assert np.can_cast(got.dtype, expected.dtype, "equiv")
        assert got.shape == expected.shape
        assert (got == expected).all()
    assert loaded[0].flags.writeable


def test_extra_keeps_its_types(path):
    extra = {
        "plain": [None, True, 2**80, -0.1, float("inf"), "é", (), {}],
        (1, "k"): collections.OrderedDict(b=np.float32(2), a=np.array(3)),
        7: (Cursor(1, 2), nn.LSTMState(np.ones(2), None)),
        "rows": tc.IndexedSlices([1], [2.0], (3,)),
    }
    tc.checkpoint.save(path, linear(), None, extra)
    loaded = tc.checkpoint.load(path, linear(), None)
    assert repr(loaded) == repr(extra)
    assert type(loaded[7][1]) is nn.LSTMState


def test_a_named_tuple_imports_nothing(path):
    foreign = collections.namedtuple("Foreign", "x", module="this")
    tc.checkpoint.save(path, linear(), extra=foreign(1))
    assert tc.checkpoint.load(path, linear()).x == 1
    assert "this" not in sys.modules


@pytest.fixture
def saved(path):
    with tc.MirroredStrategy(1, seed=5):
        optimizer = nn.Adam(linear(), 0.5)
        optimizer.apply({"fit/bias": np.ones(2)})
        tc.checkpoint.save(path, optimizer.model, optimizer, extra=np.ones(2))
    return path


def assert_refused(path, message, model=None, kind=nn.Adam):
    model = model or linear()
    before, optimizer = values(model), kind(model, 0.125)
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.checkpoint.load(path, model, optimizer)
    np.testing.assert_equal(values(model), before)
    assert (model.current_step, optimizer.learning_rate) == (0, 0.125)


def test_a_model_or_optimizer_that_does_not_fit(saved):
    assert_refused(saved, "unbuilt model", nn.Linear("fit", 2))
    assert_refused(saved, "'model/other/kernel' is missing", linear(name="other"))
    assert_refused(saved, r"'model/fit/kernel': expected shape \(3, 4\)", linear(4))
    assert_refused(saved, "'model/fit/kernel': .*float32, got", linear(dtype="f4"))
    assert_refused(saved, "no parameter for the tensor 'model/fit/bias'", linear(use_bias=False))
    assert_refused(saved, "another kind of optimizer", kind=nn.SGD)
    tc.checkpoint.load(saved, linear())
    assert tc.current_strategy().step == 1


def test_a_file_without_an_optimizer(path):
    tc.checkpoint.save(path, linear())
    assert_refused(path, "optimizer=None")


def rewrite(path, change):
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = {name: array.copy() for name, array in safetensors.numpy.load_file(path).items()}
    change(tensors, metadata)
    path.write_bytes(safetensors.numpy.save(tensors, metadata))


def with_manifest(**items):
    def change(_, metadata):
        manifest = json.dumps({**json.loads(metadata["manifest"]), **items})
        metadata.update(manifest=manifest, crc32=f"{zlib.crc32(manifest.encode()):08x}")

    return change


MOMENT = "optimizer/second_moment/fit/bias"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, m: t[MOMENT].fill(9), f"'{MOMENT}' is damaged"),
        (lambda t, m: t.update(extra=t["extra"][None]), "'extra' is damaged"),
        (lambda t, m: t.pop(MOMENT), f"'{MOMENT}' is missing"),
        (lambda t, m: t.update(more=np.ones(1)), "'more' is not in the manifest"),
        (lambda t, m: m.update(version="2"), "expected format version 1, got 2"),
        (lambda t, m: m.pop("format"), "not a towercore checkpoint"),
        (
            lambda t, m: m.update(manifest=m["manifest"].replace("0.5", "0.6")),
            "manifest is damaged",
        ),
        (with_manifest(step=-1), "step"),
        (with_manifest(random=None), "run.safetensors"),
        (with_manifest(extra={"kind": "pickle", "items": []}), "damaged"),
    ],
)
def test_damage_is_named_and_changes_nothing(saved, change, message):
    rewrite(saved, change)
    assert_refused(saved, message)


def test_truncated_files_and_flipped_bits(saved):
    data = saved.read_bytes()
    for i in range(0, len(data), 23):
        for damaged in data[:i], data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :]:
            saved.write_bytes(damaged)
            assert_refused(saved, "run.safetensors")


def test_bad_calls_write_nothing(path, strategy):
    cycle = []
    cycle.append(cycle)
    for arguments, message in [
        ((nn.Linear("fit", 2),), "unbuilt"),
        (({},), "model must be a Layer"),
        ((linear(), {}), "optimizer must be"),
        ((linear(), None, {"x": object()}), r"extra\['x'\]"),
        ((linear(), None, {len: 1}), "expected keys"),
        ((linear(), None, cycle), "contains itself"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            tc.checkpoint.save(path, *arguments)
    for function in tc.checkpoint.save, tc.checkpoint.load:
        with pytest.raises(tc.ContextError, match="outside for_each_tower"):
            strategy.for_each_tower(function, path, linear())
        with pytest.raises(FileNotFoundError, match=r"run\.safetensors/inner'"):
            function(path / "inner", linear())
    assert not list(path.parent.iterdir())


def test_data_is_synced_before_the_rename_and_the_folder_after(saved, monkeypatch):
    old, events, fsync = saved.read_bytes(), [], os.fsync

    def spy(descriptor):
        events.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), saved.read_bytes() == old))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    tc.checkpoint.save(saved, linear())
    assert events == [(False, True), (True, False)]


def test_links_and_permissions_are_kept(saved):
    saved.chmod(0o640)
    link = saved.with_name("latest")
    link.symlink_to(saved)
    tc.checkpoint.save(link, linear(), extra=1)
    assert tc.checkpoint.load(saved, linear()) == 1
    assert stat.S_IMODE(saved.stat().st_mode) == 0o640


CUT_SHORT = """
import resource, signal, sys
import towercore as tc
model = tc.nn.Linear("fit", 10_000).build([1.0])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
tc.checkpoint.save(sys.argv[1], model)
"""


@pytest.mark.parametrize("handler", ["SIG_IGN", "SIG_DFL"], ids=["write fails", "killed"])
def test_a_save_cut_short_leaves_the_previous_file(saved, handler):
    old = saved.read_bytes()
    command = [sys.executable, "-B", "-c", CUT_SHORT, saved, handler]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert saved.read_bytes() == old
    if handler == "SIG_DFL":
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in result.stderr
        assert list(saved.parent.iterdir()) == [saved]


def test_a_pipe_is_not_replaced_by_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    model = tc.nn.Linear("fit", 2).build(np.ones((1, 3)))
    with pytest.raises(tc.InvalidArgumentError, match="expected a regular file"):
        tc.checkpoint.save(tmp_path / "pipe", model)
    assert [entry.is_fifo() for entry in tmp_path.iterdir()] == [True]


def test_the_manifest_is_standard_json_and_names_no_private_module(path):
    extra = {"best": -np.inf, np.inf: np.nan, b"id": [b"\0\xff", 1 - 2j], "s": nn.LSTMState(1, 2)}
    tc.checkpoint.save(path, linear(), extra=extra)
    assert repr(tc.checkpoint.load(path, linear())) == repr(extra)
    with safetensors.safe_open(path, "numpy") as file:
        manifest = file.metadata()["manifest"]
    json.loads(manifest, parse_constant=pytest.fail)
    assert '["towercore.nn", "LSTMState"' in manifest


def test_what_could_not_be_loaded_is_not_saved(path, monkeypatch):
    monkeypatch.setattr("towercore.checkpoint._file._MAX_HEADER_BYTES", 5000)
    for name, extra in [(path, np.zeros(2, "V0")), (path, [0.5] * 1000), (f"{path}/", None)]:
        with pytest.raises(tc.InvalidArgumentError):
            tc.checkpoint.save(name, linear(), extra=extra)
    assert not path.exists()


def test_a_file_system_that_cannot_sync_a_folder(path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", fsync)
    tc.checkpoint.save(path, linear(), extra=1)
    assert tc.checkpoint.load(path, linear()) == 1
