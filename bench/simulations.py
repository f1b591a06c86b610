"""Contests for whole programs: a sparse solver, migrating particles and shallow water.

Each is the arithmetic of its example, around either towercore's exchange or what a user of mpi4py
would write. A program's `step` is timed, and its `state` is compared after a few.
"""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import towercore as tc
from bench.contest import Contest, Contestant
from bench.hosts import job_on
from bench.ranks import COUNT, RANKS
from examples.grids import conjugate_gradients, particles, shallow_water

CHECKED_STEPS = 5
PLATE_SIDE, NUM_PARTICLES, POND_SIDE = 326, 200_000, 512  # The plate has 100,000 unknowns.
RESTART_STEPS = 200  # well before the solver converges, and its numbers stop being ordinary


class Program(NamedTuple):
    step: Callable[[], object]
    state: Callable[[], np.ndarray]  # one tower's rows of it


def share(count: int, index: int, size: int) -> slice:
    return slice(count * index // size, count * (index + 1) // size)


class Solver:
    """One tower's conjugate gradients, but for how it fills ghosts and adds over towers."""

    def __init__(self, index: int, size: int) -> None:
        matrix = conjugate_gradients.plate(PLATE_SIDE)[1]
        self.starts = np.array([share(matrix.shape[0], i, size).start for i in range(size + 1)])
        own = slice(*self.starts[index : index + 2])
        self.rows, self.wanted = conjugate_gradients.with_ghosts(matrix[own], own.start)
        self.direction, self.num_steps = np.zeros(self.rows.shape[1]), 0
        self.own = self.direction[: self.rows.shape[0]]

    def step(self, fill: Callable[[np.ndarray], object], total: Callable[[Any], Any]) -> None:
        if self.num_steps % RESTART_STEPS == 0:
            self.x, self.residual = np.zeros_like(self.own), np.ones_like(self.own)
            self.own[:], self.error = 1, float(self.starts[-1])
        self.num_steps += 1
        fill(self.direction)
        image = self.rows @ self.direction
        length = self.error / total(self.own @ image)
        self.x += length * self.own
        self.residual -= length * image
        before, self.error = self.error, total(self.residual @ self.residual)
        self.own *= self.error / before
        self.own += self.residual


def our_solver(ctx: tc.InTowerContext) -> Program:
    solver = Solver(ctx.tower_id, ctx.num_towers)
    ghosts = ctx.plan_ghosts(solver.direction, solver.wanted)
    return Program(functools.partial(solver.step, ghosts.fill, ctx.all_reduce), lambda: solver.x)


def their_solver(comm: Any) -> Program:
    """With persistent requests to the neighbours alone, which receive straight into the ghosts."""
    from mpi4py import MPI

    solver, number = Solver(comm.rank, comm.size), np.zeros(1)
    cuts = np.searchsorted(solver.wanted, solver.starts[1:-1])
    asked = comm.alltoall(np.split(solver.wanted, cuts))
    sends = {r: (x - solver.starts[comm.rank], np.zeros(len(x))) for r, x in enumerate(asked)}
    sends = {rank: each for rank, each in sends.items() if len(each[0])}
    ghosts = np.split(solver.direction[len(solver.own) :], cuts)
    requests = [comm.Recv_init(each, rank) for rank, each in enumerate(ghosts) if len(each)]
    requests += [comm.Send_init(buffer, rank) for rank, (_, buffer) in sends.items()]

    weakref.finalize(solver, lambda: [request.Free() for request in requests])

    def fill(direction: np.ndarray) -> None:
        for rows, buffer in sends.values():
            direction.take(rows, out=buffer, mode="clip")
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)

    def total(own: float) -> float:
        number[0] = own
        comm.Allreduce(MPI.IN_PLACE, number)
        return number[0]

    return Program(functools.partial(solver.step, fill, total), lambda: solver.x)


def drifting(index: int, size: int, migrate: Callable[[Any, np.ndarray], Any]) -> Program:
    everyone = particles.scattered(NUM_PARTICLES)
    is_own = particles.strips_of(everyone["place"], size) == index
    own = {name: values[is_own] for name, values in everyone.items()}

    def step() -> None:
        particles.drift(own["place"])
        own.update(migrate(own, particles.strips_of(own["place"], size)))

    return Program(step, lambda: np.column_stack([*own.values()])[np.argsort(own["id"])])


def our_particles(ctx: tc.InTowerContext) -> Program:
    return drifting(ctx.tower_id, ctx.num_towers, ctx.route)


def their_particles(sends_all: bool, comm: Any) -> Program:
    """Either all particles are sorted and sent, or only those that leave."""

    def migrate(own: particles.Particles, to: np.ndarray) -> particles.Particles:
        staying = None if sends_all else np.flatnonzero(to == comm.rank)
        leaving = None if sends_all else np.flatnonzero(to != comm.rank)
        keys = (to if sends_all else to[leaving]).astype(np.int16)  # which NumPy sorts by radix
        order = np.argsort(keys, kind="stable")
        sent, received = np.bincount(keys, minlength=comm.size), np.empty(comm.size, int)
        comm.Alltoall(sent, received)
        kept, moved = 0 if sends_all else len(staying), {}
        for name, values in own.items():
            new = moved[name] = np.empty((kept + received.sum(), *values.shape[1:]), values.dtype)
            if not sends_all:
                values.take(staying, 0, new[:kept], "clip")
            rows, width = values.take(order if sends_all else leaving[order], 0), new[:1].size
            comm.Alltoallv([rows, sent * width], [new[kept:], received * width])
        return moved

    return drifting(comm.rank, comm.size, migrate)


def strips_of_pond(index: int, size: int) -> np.ndarray:
    """The three fields, each with a halo all round."""
    own = share(POND_SIDE, index, size)
    fields = np.zeros((3, own.stop - own.start + 2, POND_SIDE + 2))
    fields[0, 1:-1, 1:-1] = shallow_water.splashes(POND_SIDE)[own]
    return fields


def waves(fields: np.ndarray, fill: Callable[[], object]) -> Program:
    return Program(lambda: (fill(), shallow_water.advance(*fields)), lambda: fields[0, 1:-1, 1:-1])


def our_waves(ctx: tc.InTowerContext) -> Program:
    fields, grid = strips_of_pond(ctx.tower_id, ctx.num_towers), (ctx.num_towers, 1)
    halos = ctx.plan_halos(tree := tuple(fields), 1, (0, 1), num_splits=grid, boundary="wrap")
    return waves(fields, functools.partial(halos.fill, tree))


def their_waves(is_packed: bool, comm: Any) -> Program:
    """With two `Sendrecv`s for each field, or for a copy of all three fields' rows."""
    fields = strips_of_pond(comm.rank, comm.size)
    before, after = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size

    def fill() -> None:
        for own, to, halo, source in (1, before, -1, after), (-2, after, 0, before):
            if is_packed:
                comm.Sendrecv_replace(rows := fields[:, own].copy(), to, 0, source)
                fields[:, halo] = rows
            for field in () if is_packed else fields:
                comm.Sendrecv(field[own], to, 0, field[halo], source)
        fields[:, :, 0], fields[:, :, -1] = fields[:, :, -2], fields[:, :, 1]

    return waves(fields, fill)


def seconds_of(program: Program, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        program.step()
    return time.perf_counter() - start


def checked_state(program: Program) -> np.ndarray:
    seconds_of(program, CHECKED_STEPS)
    return program.state()


def on_towers(make: Callable[[Any], Program], strategy: tc.DistributionStrategy) -> Contestant:
    def new() -> Program:
        return make(tc.current_tower_context())

    def timed(program: list[Program], steps: int) -> float:
        tc.current_tower_context().barrier()
        return seconds_of(program[0], steps)

    programs = strategy.for_each_tower(lambda: [new()])
    return Contestant(
        "towercore",
        result=lambda: strategy.gather(strategy.for_each_tower(lambda: checked_state(new())), 0),
        clock=lambda steps: max(strategy.for_each_tower(timed, programs, steps).values),
    )


def on_strategy(make: Callable[[Any], Program], comm: Any) -> Contestant:
    return on_towers(make, tc.mpi.MPIStrategy(comm, devices=1))


def on_mpi4py(make: Callable[[Any], Program], comm: Any) -> Contestant:
    def clock(steps: int) -> float:
        comm.Barrier()
        return seconds_of(program, steps)

    program = make(comm)
    return Contestant(
        "", result=lambda: np.concatenate(comm.allgather(checked_state(make(comm)))), clock=clock
    )


PROGRAMS = {
    "conjugate gradients": (our_solver, {"mpi4py, persistent requests": their_solver}),
    "particles": (
        our_particles,
        {
            "mpi4py Alltoallv, of all": functools.partial(their_particles, True),
            "mpi4py Alltoallv, of those that leave": functools.partial(their_particles, False),
        },
    ),
    "shallow water": (
        our_waves,
        {
            "mpi4py Sendrecv": functools.partial(their_waves, False),
            "mpi4py Sendrecv, packed": functools.partial(their_waves, True),
        },
    ),
}


def contest(name: str, where: str) -> Contest:
    """`where` is "threads", "ranks" or "hosts". The peers always run on ranks."""
    ours, theirs = PROGRAMS[name]
    ranks, strategy = job_on(8) if where == "hosts" else RANKS, tc.MirroredStrategy(COUNT)
    return Contest(
        on_towers(ours, strategy)
        if where == "threads"
        else ranks.contestant("towercore", on_strategy, ours),
        [ranks.contestant(label, on_mpi4py, make) for label, make in theirs.items()],
        tolerance=1e-12,
        close=lambda: (strategy.close(), ranks.forget()),
    )
