"""Runs every check on the ranks of one job. The first that fails ends the job."""

import sys

import mpi4py

mpi4py.rc.thread_level = "funneled"  # all that towercore needs

import function_checks  # noqa: E402
import strategy_checks  # noqa: E402
from job import CHECKS, RANK, SIZE  # noqa: E402
from support import strategy_suite  # noqa: E402

import towercore as tc  # noqa: E402


def run_suite(skip=None, **options):
    with tc.mpi.MPIStrategy(**options) as strategy:
        for check in strategy_suite.CHECKS:
            if check is not skip:
                check(strategy)


if "functions" in sys.argv:
    for check in CHECKS[function_checks.__name__]:
        check()
if "strategy" in sys.argv:
    for check in CHECKS[strategy_checks.__name__]:
        check()
    run_suite(devices=1)
    run_suite(devices=2, packer=tc.AggregateSmallTensorsPacker(64, 2))
    if SIZE == 3:  # 1, 2 and 3 towers add in another order than 6 in one process
        run_suite(
            strategy_suite.all_reduce_has_the_bits_of_reduce, devices=RANK + 1, sequential=True
        )
print(f"rank {RANK} passed", flush=True)
