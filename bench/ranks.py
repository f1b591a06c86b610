"""Contestants that live in MPI ranks on this machine, driven over a private Unix socket.

Between turns the ranks block on that socket, so they take no time from other contestants.
"""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from bench.contest import Contestant, settle

COUNT = 2
PATIENCE_SECONDS = 60
HOSTS = Path(__file__).parents[1] / ".ci" / "hosts"
LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "HYDRA_IFACE", "FI_TCP_IFACE"], "lo")


class Ranks:
    """The job, started on first use and again after a failure.

    With `num_hosts`, its ranks are spread over simulated hosts, whose links may have a `rate`.
    """

    def __init__(self, count: int, num_hosts: int = 0, rate: str | None = None) -> None:
        self.count, self.num_hosts, self.rate = count, num_hosts, rate
        self.process = None
        self.connections = []
        atexit.register(self.close)

    def start(self):
        search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
        launcher = shutil.which("mpiexec", path=search)
        if launcher is None:
            raise RuntimeError("mpiexec was not found: pip install mpich")
        command = [launcher, "-n", str(self.count)]
        if self.num_hosts:
            places = ",".join([str(self.count // self.num_hosts)] * self.num_hosts)
            command = [sys.executable, HOSTS, *["--rate", self.rate] * bool(self.rate), places]
        # Under `-m mpi4py`, an exception in one rank ends the job.
        program = [sys.executable, "-m", "mpi4py", "-m", "bench.ranks"]
        self.folder = tempfile.mkdtemp()
        with socket.socket(socket.AF_UNIX) as server:
            server.bind(f"{self.folder}/control")
            server.listen()
            server.settimeout(PATIENCE_SECONDS)
            self.process = subprocess.Popen(
                [*command, *program, self.folder, *["hosts"] * bool(self.num_hosts)],
                cwd=Path(__file__).parents[1],
                env={**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "PATH": search},
                stdin=subprocess.DEVNULL,
                stdout=sys.stderr,
            )
            self.connections = [Connection(server.accept()[0].detach()) for _ in range(self.count)]

    def ask(self, *request):
        try:
            if self.process is None:
                self.start()
            for connection in self.connections:
                connection.send(request)
            if not all(connection.poll(PATIENCE_SECONDS) for connection in self.connections):
                raise TimeoutError("a rank did not answer")
            return [connection.recv() for connection in self.connections]
        except BaseException:
            self.close()
            raise

    def contestant(self, name, build, *args):
        """Have each rank call ``build(*args, comm)`` for its part of a contestant."""
        self.ask("build", name, partial(build, *args))
        return Contestant(
            name,
            result=lambda: next(filter(None, self.ask("outcome", name, None))),
            clock=lambda calls: calls * max(self.ask("seconds", name, calls)),
        )

    def forget(self):
        if self.process is not None:
            self.ask("forget", None, None)

    def close(self):
        if self.process is None:
            return
        for connection in self.connections:
            connection.close()
        try:
            self.process.wait(10)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            self.process.wait()
        shutil.rmtree(self.folder)
        self.process, self.connections = None, []


RANKS, CROWD = Ranks(COUNT), Ranks(2 * COUNT)


@contextmanager
def pinned_with_gloo(folder: str, comm: Any) -> Iterator[None]:
    import torch.distributed

    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[comm.rank % min(COUNT, len(cpus))]})
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=comm.rank, world_size=comm.size
    )
    yield
    torch.distributed.destroy_process_group()


def serve(folder: str, comm: Any) -> None:
    client = socket.socket(socket.AF_UNIX)
    client.connect(f"{folder}/control")
    connection, contestants = Connection(client.detach()), {}
    while True:
        try:
            verb, name, argument = connection.recv()
        except EOFError:
            break
        answer = None
        if verb == "build":
            contestants[name] = argument(comm)
        elif verb == "outcome":
            outcome = contestants[name].outcome()
            answer = outcome if comm.rank == 0 else None
        elif verb == "seconds":
            comm.Barrier()
            answer = contestants[name].seconds(argument)
            settle()
        else:
            contestants.clear()
        connection.send(answer)
    contestants.clear()


if __name__ == "__main__":
    from mpi4py.MPI import COMM_WORLD

    with nullcontext() if "hosts" in sys.argv else pinned_with_gloo(sys.argv[1], COMM_WORLD):
        serve(sys.argv[1], COMM_WORLD)
