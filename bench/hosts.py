"""Contests between simulated hosts, against mpi4py. The hosts share this machine's cores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import meetings
from bench.contest import Contest, Contestant, Score
from bench.ranks import Ranks

_job: list[Ranks] = []  # which the next row uses again, if it has the same hosts


def job_on(num_hosts: int, ranks_each: int = 1, rate: str | None = None) -> Ranks:
    wanted = num_hosts * ranks_each, num_hosts, rate
    if not _job or (_job[0].count, _job[0].num_hosts, _job[0].rate) != wanted:
        while _job:
            _job.pop().close()
        _job.append(Ranks(*wanted))
    return _job[0]


def collective(name: str, nbytes: int, *hosts: Any) -> Contest:
    """Beside mpi4py's own. Sums differ in their last bits, since the order of addition does."""
    ranks = job_on(*hosts)
    ours = ranks.contestant("towercore", meetings.on_strategy, name, nbytes)
    peer = ranks.contestant("mpi4py", meetings.on_mpi4py, name, nbytes, 1)
    return Contest(ours, [peer], tolerance=1e-5, close=ranks.forget)


def against_one_number(name: str, nbytes: int, num_hosts: int) -> Contest:
    """Beside the least that lets all ranks hear from all, whose result is another."""
    contest = collective(name, nbytes, num_hosts)
    least = job_on(num_hosts).contestant("least", meetings.on_mpi4py, "all_reduce", 8, 1)
    peer = replace(least, name="mpi4py's Allreduce of 8 B", result=contest.peers[0].result)
    return replace(contest, peers=[peer])


def counting_packets(is_ours: bool, comm: Any) -> Contestant:
    if is_ours:
        timed = meetings.on_function(8, 1, comm)
    else:
        timed = meetings.on_mpi4py("all_reduce", 8, 1, comm)
    counter = Path("/sys/class/net/eth0/statistics/tx_packets")

    def count(calls: int) -> float:
        before = int(counter.read_text())
        timed.seconds(calls)
        return int(counter.read_text()) - before

    return Contestant("", clock=count)


def packets(num_hosts: int) -> Score:
    """The most that any rank sends for an all-reduce of 8 bytes."""
    ranks = job_on(num_hosts)
    ours, theirs = (ranks.contestant(str(flag), counting_packets, flag) for flag in (True, False))
    counts = np.median([[each.seconds(200) for each in (theirs, ours)] for _ in range(3)], axis=0)
    ranks.forget()
    return Score("mpi4py", *counts, unit="")
