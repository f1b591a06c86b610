"""Starts jobs as users do, with torchrun and with torch.multiprocessing.spawn."""

import os
import textwrap
from pathlib import Path

import pytest
from support.torchrun import run, torchrun

pytestmark = [pytest.mark.peer, pytest.mark.timeout(300)]


@pytest.mark.parametrize(("count", "shares_memory"), [(1, "1"), (3, "1"), (2, "0")])
def test_against_gloo(count, shares_memory, tmp_path):
    program = Path(__file__).with_name("run_backend.py")
    output = torchrun(count, program, cwd=tmp_path, TOWERCORE_SHARED_MEMORY=shares_memory)
    assert output.count("passed") == count


SPAWNED = """
import os, signal, sys, time
from datetime import timedelta
import pytest, torch, torch.distributed as dist
import towercore.torch

def main(rank):
    dist.init_process_group(
        "towercore", "file://" + os.path.abspath("store"), timedelta(seconds=200), 2, rank
    )
    x = torch.ones(3)
    dist.all_reduce(x)
{}
    print("rank", rank, "ended", flush=True)

if __name__ == "__main__":
    job = torch.multiprocessing.spawn(main, nprocs=2, join=False)
    for process in job.processes:
        process.join(100)
        print("status", process.exitcode, flush=True)
        process.kill()
"""


def spawn(body, cwd):
    (cwd / "job.py").write_text(SPAWNED.format(textwrap.indent(textwrap.dedent(body), "    ")))
    return sorted(run("job.py", cwd=cwd).splitlines())


def test_a_killed_rank_is_seen_though_its_child_lives_and_leaves_no_memory(tmp_path):
    body = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    if rank == 1:
        if os.fork() == 0:
            with pytest.raises(RuntimeError, match="forked process"):
                dist.barrier()
            for _ in range(1000):
                time.sleep(0.1 * (not os.path.exists("seen")))
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        with pytest.raises(RuntimeError, match="rank 1 died or left"):
            model(x).sum().backward()
    finally:
        open("seen", "w").close()
    """
    before = set(os.listdir("/dev/shm"))
    assert spawn(body, tmp_path) == ["rank 0 ended", "status -9", "status 0"]
    assert set(os.listdir("/dev/shm")) <= before


def test_a_timeout_an_interrupt_and_an_exit_with_a_call_under_way(tmp_path):
    body = """
    slow, other = dist.new_group(timeout=timedelta(seconds=5)), dist.new_group()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timeout of 5 s expired"):
            dist.all_reduce(x, group=slow)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(x, group=other)
    dist.barrier()
    if rank == 0:
        dist.all_reduce(x, async_op=True).get_future()
    else:
        with pytest.raises(RuntimeError, match="rank 0 died or left"):
            [dist.all_reduce(x, group=other) for _ in range(2)]
    """
    assert spawn(body, tmp_path) == ["rank 0 ended", "rank 1 ended", "status 0", "status 0"]


def test_a_lightning_fit_logs_what_it_does_on_gloo(tmp_path):
    output = torchrun(2, Path(__file__).with_name("run_lightning.py"), cwd=tmp_path)
    assert output.count("passed") == 2
