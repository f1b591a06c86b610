"""Times training steps of this build beside another, such as a release's, in interleaved rounds.

    pip install --no-deps --target /some/folder 'git+REPOSITORY@COMMIT'
    python -m bench.builds /some/folder

A ratio is the other build's time over this one's, so above 1 this one is faster.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import towercore as tc
from towercore import nn

ROUNDS = 15
SECONDS = 0.4  # for one row in one round


def training(strategy: tc.DistributionStrategy, units: int, length: int) -> Callable[[], object]:
    """The demo's step: two LSTMs between an embedding and a Linear, with Adam, on 32 rows."""
    tokens = np.random.default_rng(0).integers(65, size=(length + 1, 32))
    cells = nn.StackedCell("stack", [nn.LSTMCell(f"lstm{i}", units) for i in range(2)])
    layers = [nn.Embedding("embedding", 65, 64), nn.RNN("rnn", cells), nn.Linear("logits", 65)]
    model = nn.Sequential("model", layers).build(tokens)
    optimizer = nn.Adam(model, 2e-3, clip_norm=1.0)

    def step(shard: Any) -> float:
        (logits, _), pullback = model.vjp(shard[:-1])
        loss, d_logits, count = nn.softmax_cross_entropy(logits, shard[1:])
        optimizer.apply(pullback(d_logits)[1], weight=count)
        return loss

    return lambda: strategy.for_each_tower(step, strategy.distribute(tokens, axis=1))


def measure(on_ranks: bool) -> None:
    """Print the median seconds of each row."""
    medians = {}
    with tc.mpi.MPIStrategy(devices=1) if on_ranks else tc.MirroredStrategy(2) as strategy:
        for units, length in [(256, 64), (128, 32), (32, 8)]:
            call, times = training(strategy, units, length), []
            # All ranks must take the same number of steps.
            for _ in range(max(8, int(SECONDS * 2e7 / (units**2 * length + 2e4)))):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            medians[f"H={units} T={length}"] = statistics.median(times)
    if getattr(strategy, "rank", 0) == 0:
        print(json.dumps(medians))


def compare(other: str) -> None:
    for place, launcher in [
        ("threads", []),
        ("ranks", [shutil.which("mpiexec") or "mpiexec", "-n", "2"]),
    ]:
        command = [*launcher, sys.executable, "-m", "bench.builds", f"--{place}"]
        rounds = [
            [
                json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": path}))
                for path in (other, "")
            ]
            for _ in range(ROUNDS)
        ]
        for row in rounds[0][0]:
            ratios = sorted(theirs[row] / ours[row] for theirs, ours in rounds)
            milliseconds = 1e3 * statistics.median(ours[row] for _, ours in rounds)
            print(
                f"2 {place}, {row}: {milliseconds:.2f} ms, {statistics.median(ratios):.3f}x "
                f"({ratios[1]:.2f} to {ratios[-2]:.2f})"
            )


if __name__ == "__main__":
    if sys.argv[1].startswith("--"):
        measure(sys.argv[1] == "--ranks")
    else:
        compare(sys.argv[1])
