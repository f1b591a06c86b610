"""The method: compare the results, then take medians of interleaved, undisturbed repeats."""

import gc
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import numpy as np

import towercore as tc

# Read before PyTorch is imported, which may share towercore's OpenMP and change its limit.
CORES = tc.get_num_threads()
THREAD_COUNTS = sorted({1, CORES})


@dataclass
class Contestant:
    """One way to do a row's work.

    ``result`` does the work and returns the arrays to compare, where ``run`` does not return
    them. ``clock(calls)`` returns seconds, for work that is timed on another thread or process.
    """

    name: str
    run: Callable | None = None
    result: Callable | None = None
    clock: Callable | None = None
    scope: Callable = nullcontext
    torch_threads: int = CORES

    @contextmanager
    def ready(self):
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(self.torch_threads)
        # Sums in place overflow after a hundred calls, which costs no time.
        with self.scope(), np.errstate(over="ignore", invalid="ignore"):
            yield

    def outcome(self):
        with self.ready():
            return list(leaves((self.result or self.run)()))

    def seconds(self, calls, warm_up=False):
        """Return the mean time of ``calls`` calls."""
        clock = self.clock or self._clock
        with self.ready():
            if warm_up:
                clock(max(1, calls // 4))
            return clock(calls) / calls

    def _clock(self, calls):
        run = self.run
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return time.perf_counter() - start


@dataclass
class Contest:
    """towercore, its peers, and bare loops that do only the unavoidable work."""

    ours: Contestant
    peers: list[Contestant]
    limits: list[Contestant] = field(default_factory=list)
    reset: Callable = lambda: None  # Restores shared inputs and wipes shared outputs.
    tolerance: float = 0.0  # As a share of the largest magnitude in each array.
    close: Callable = lambda: None


@dataclass(frozen=True)
class Method:
    """How long to spend on a row."""

    repeats: int
    sample_seconds: float
    row_seconds: float  # Slow rows get fewer repeats, but not fewer than three.


@dataclass(frozen=True)
class Score:
    peer: str
    theirs: float
    ours: float
    limit: float | None = None
    unit: str = "s"


@dataclass(frozen=True)
class Row:
    """A line of the table. Nothing is built until ``setup`` is called.

    ``setup`` returns a `Contest`, or a `Score` for what is not a time. A row that is
    ``bandwidth_bound`` need not go past 90% of the limit. ``point`` is its place in the figure.
    """

    name: str
    setup: Callable
    target: float | None = 1.0
    bandwidth_bound: bool = False
    point: tuple[str, int] | None = None


def torch_peers(name, run, **options):
    """Enter a PyTorch function once for each thread count."""
    return [Contestant(f"{name} ({n} thr)", run, torch_threads=n, **options) for n in THREAD_COUNTS]


def leaves(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for child in tree:
            yield from leaves(child)
    else:
        yield np.asarray(tree.detach() if hasattr(tree, "detach") else tree)


def settle():
    """Wait until the idle OpenMP, BLAS and ONNX Runtime pools have stopped spinning."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.005)  # Longer than the tick at which other threads' time is counted.
        if time.process_time() - before < 0.001:
            return


def agree(got, expected, tolerance):
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    if tolerance == 0:
        return bool((got == expected).all())
    return np.abs(got - expected).max() <= tolerance * np.abs(expected).max()


def compare(contest):
    contest.reset()
    expected = [array.copy() for array in contest.ours.outcome()]
    for peer in contest.peers:
        contest.reset()
        for index, (got, ours) in enumerate(zip(peer.outcome(), expected, strict=True)):
            if not agree(got, ours, contest.tolerance):
                raise AssertionError(f"result {index} of {peer.name} differs from towercore's")


def estimate(contestant):
    settle()
    once = contestant.seconds(1)
    if once > 0.02:
        return once
    calls = min(200, max(1, int(0.001 / max(once, 1e-9))))
    return max(1e-9, min(contestant.seconds(calls), contestant.seconds(calls)))


def shortlist(contestants, most):
    """Return those with a chance of being the fastest, each with its rough time."""
    timed = sorted(((each, estimate(each)) for each in contestants), key=lambda pair: pair[1])
    return [pair for pair in timed[:most] if pair[1] <= 2 * timed[0][1]]


def race(contest, method):
    peers = shortlist(contest.peers, 3)
    entries = [*shortlist([contest.ours], 1), *peers, *shortlist(contest.limits, 2)]
    round_seconds = sum(max(rough, method.sample_seconds) + 0.01 for _, rough in entries)
    repeats = min(method.repeats, max(3, int(method.row_seconds / round_seconds)))
    samples = [[] for _ in entries]
    for _ in range(repeats):
        for (contestant, rough), times in zip(entries, samples, strict=True):
            settle()
            calls = max(1, int(method.sample_seconds / rough))
            # The pause put the pools to sleep and the last contestant emptied the cache.
            times.append(contestant.seconds(calls, warm_up=rough < 0.03))
    ours, *others = map(statistics.median, samples)
    best = min(range(len(peers)), key=others.__getitem__)
    return Score(peers[best][0].name, others[best], ours, min(others[len(peers) :], default=None))


def measure(row, method):
    """Set a row up, check it and time it."""
    contest = row.setup()
    if isinstance(contest, Score):
        return contest
    gc.disable()  # As timeit does: a collection would charge one contestant for all.
    try:
        compare(contest)
        return race(contest, method)
    finally:
        gc.enable()
        contest.close()
