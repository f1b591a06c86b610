"""Seeded Hypothesis, and fixtures that take tiny inputs down the paths of large ones."""

import contextlib
import os

import pytest
from hypothesis import HealthCheck, settings

from towercore._kernels import runtime

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@contextlib.contextmanager
def _team_of(count):
    binding = runtime.Placement((), -1, False, count).bind()
    try:
        yield
    finally:
        binding.restore()


@pytest.fixture
def small_thresholds():
    """Any work is enough for a thread, and any copy for streaming stores."""
    before = runtime.thresholds()
    runtime.set_thresholds(1, 1, 0)
    yield
    runtime.set_thresholds(**before)


@pytest.fixture(params=runtime.available_isas())
def isa(request):
    """Each instruction set that this CPU has."""
    before = runtime.active_isa()
    runtime.select_isa(request.param)
    yield request.param
    runtime.select_isa(before)


@pytest.fixture
def team_of():
    """A context manager under which this thread's kernels use that many threads."""
    return _team_of


@pytest.fixture(params=[1, 3], ids=lambda count: f"{count}threads")
def num_threads(request):
    """One thread with the usual thresholds, and then a team that shares out even tiny work."""
    if request.param > 1:
        request.getfixturevalue("small_thresholds")
    with _team_of(request.param):
        yield request.param


@pytest.fixture
def every_path(isa, num_threads):
    """Each instruction set, both serial and threaded."""
