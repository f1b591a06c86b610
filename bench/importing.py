"""The contest for importing towercore, NumPy included, against importing NumPy alone."""

import os
import subprocess
import sys
from tempfile import TemporaryDirectory

from bench.contest import Contest, Contestant

SCRIPT = "from time import perf_counter as now; start = now(); import {}; print(now() - start)"


def against_numpy():
    # Bytecode is cached for both, as after an install, whatever this environment says.
    cache = TemporaryDirectory()
    environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache.name, "PYTHONDONTWRITEBYTECODE": ""}

    def contestant(module):
        def seconds():
            command = [sys.executable, "-c", SCRIPT.format(module)]
            return float(subprocess.check_output(command, env=environment))

        seconds()  # Fills the cache.
        return Contestant(
            f"import {module}",
            result=list,
            clock=lambda calls: sum(seconds() for _ in range(calls)),
        )

    return Contest(contestant("towercore"), [contestant("numpy")], close=cache.cleanup)
