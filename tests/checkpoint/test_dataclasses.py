import dataclasses
import sys
import types

import numpy as np
import pytest

import towercore as tc

MODEL = tc.nn.Linear("fit", 1).build(np.ones((1, 1)))
CALLS = []


@dataclasses.dataclass(frozen=True, slots=True)
class Progress:
    @dataclasses.dataclass
    class Best:
        loss: float

        def __post_init__(self):
            CALLS.append("__post_init__")

    state: object
    best: Best


class Logged:
    def __get__(self, instance, owner):
        return 1

    def __set__(self, instance, value):
        CALLS.append("__set__")


@dataclasses.dataclass
class Described:
    value: int = Logged()


@pytest.fixture
def reloaded(tmp_path, monkeypatch):
    module = types.ModuleType(__name__)
    vars(module).update(Progress=Progress, Described=Described)
    monkeypatch.setitem(sys.modules, __name__, module)

    def reloaded(extra, before_load=CALLS.clear):
        tc.checkpoint.save(tmp_path / "run", MODEL, extra=extra)
        before_load()
        return tc.checkpoint.load(tmp_path / "run", MODEL)

    return reloaded


def test_a_dataclass_comes_back_without_running_its_code(reloaded):
    got, described = reloaded([Progress({"h": np.arange(2)}, Progress.Best(0.5)), Described(1)])
    assert not CALLS
    assert (type(got), got.best, got.state["h"].tolist()) == (Progress, Progress.Best(0.5), [0, 1])
    assert described.value == 1


@pytest.mark.parametrize("successor", [None, dataclasses.make_dataclass("Progress", ["other"])])
def test_a_class_that_is_gone_or_changed_has_a_stand_in(reloaded, successor):
    got = reloaded(Progress(1, 2), lambda: setattr(sys.modules[__name__], "Progress", successor))
    assert type(got) not in (Progress, successor)
    assert (type(got).__name__, dataclasses.asdict(got)) == ("Progress", {"state": 1, "best": 2})


def test_loading_imports_nothing(reloaded, tmp_path, monkeypatch):
    (tmp_path / "never_imported.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    kind = dataclasses.make_dataclass("Far", ["value"])
    kind.__module__ = "never_imported"
    assert reloaded(kind("text")).value == "text"


def test_a_refusal_names_the_field(reloaded, tmp_path):
    with pytest.raises(tc.InvalidArgumentError, match=r"extra\.best\[0\]: expected an array"):
        reloaded(Progress(1, [len]))
    assert not list(tmp_path.iterdir())
