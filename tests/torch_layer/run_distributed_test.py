"""Runs `distributed_test` from PyTorch's wheel on Gloo and on the backend, and compares them.

The tests are told that both are Gloo, or else they would skip much. Only those that need a backend
of that name may then differ.
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

NEED_THE_NAME = "test_monitored_barrier", "test_get_backend"


def outcomes(backend, folder):
    os.environ.update(BACKEND="gloo", WORLD_SIZE="2", TEMP_DIR=folder)
    import torch.distributed as dist
    from torch.testing._internal.distributed import distributed_test

    import towercore.torch  # noqa: F401

    start = dist.init_process_group
    dist.init_process_group = lambda *args, **named: start(*args, **{**named, "backend": backend})

    class Tests(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

    found = {}
    Tests.setUpClass()
    for name in unittest.TestLoader().getTestCaseNames(Tests):
        if all(word in name for word in sys.argv[3:]):
            Tests(name).run(result := unittest.TestResult())
            found[name] = "passed" if result.wasSuccessful() else "failed"
            found[name] = "skipped" if result.skipped else found[name]
            for _, trace in result.errors + result.failures:
                print(backend, name, trace, file=sys.stderr)
    return found


def compare(folder):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    paths = {backend: Path(folder, backend) for backend in ("gloo", "towercore")}
    jobs = [
        subprocess.Popen([sys.executable, __file__, *each], env=environment)
        for each in paths.items()
    ]
    assert [job.wait(3000) for job in jobs] == [0, 0]
    gloo, ours = (json.loads(path.read_text()) for path in paths.values())
    control = [name for name, outcome in gloo.items() if outcome == "passed"]
    others = {name: ours[name] for name in control if ours[name] != "passed"}
    print(f"passed {len(control) - len(others)} of the {len(control)} that Gloo passes; {others}")
    assert len(control) > 80
    assert all(name.startswith(NEED_THE_NAME) for name in others)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        if len(sys.argv) > 1:
            Path(sys.argv[2]).write_text(json.dumps(outcomes(sys.argv[1], scratch)))
        else:
            compare(scratch)
