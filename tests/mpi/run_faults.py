"""Raises an exception on rank 1 at one line after another, of an update, a save, a load, or
some collectives, in their caller or in a tower.

Afterwards both ranks go on to the same weights, or else rank 1 has stopped for good, which in a
real job ends the others. Each attempt has a communicator of its own, so this job can go on.
"""

import builtins
import os
import random
import sys

import numpy as np
from job import RANK, WORLD
from support.faults import Fault, count_points, exchanges, in_last_tower

import towercore as tc
from towercore.distribute.mpi import _window
from towercore.distribute.mpi._channel import Channel

KIND, ACTION = getattr(builtins, sys.argv[1]), sys.argv[2]
FIRST, END = map(int, sys.argv[3:])  # of the shuffled points
GOAL = 3
PATH = "step1.safetensors"


class Training:
    def __init__(self):
        self.comm = WORLD.Dup()
        devices = 2 if ACTION in ("caller", "tower") and not RANK else 1
        self.strategy = tc.mpi.MPIStrategy(self.comm, devices=devices)
        with self.strategy.scope():
            self.model = tc.nn.Linear("fit", 1).build(np.ones((1, 1)))
        self.optimizer = tc.nn.SGD(self.model, 1.0)
        self.update_in_peace()

    def update(self):
        self.strategy.for_each_tower(self.optimizer.apply, {"fit/bias": -np.ones(1)})

    def update_in_peace(self):
        """Rank 1 must not stop while rank 0 is still finishing this."""
        self.update()
        WORLD.Barrier()

    def save(self):
        with self.strategy.scope():
            tc.checkpoint.save(PATH, self.model, self.optimizer)

    def act(self, run):
        """Calls `run` with the action. A load goes back from step 2 to step 1."""
        if ACTION == "update":
            return run(self.update)
        if ACTION == "caller":
            return run(lambda: self.strategy.for_each_tower(exchanges))
        if ACTION == "tower":
            return in_last_tower(self.strategy, run, exchanges)
        self.update_in_peace()
        function = tc.checkpoint.load if ACTION == "load" else tc.checkpoint.save
        with self.strategy.scope():
            error = run(lambda: function(PATH, self.model, self.optimizer))
        if ACTION == "load":
            self.load_again_if_refused()
        return error

    def load_again_if_refused(self):
        """A load that failed on one rank has left it at another step, and then towers refuse."""
        steps = WORLD.allgather(self.strategy.step)
        try:
            self.strategy.for_each_tower(int)
        except tc.TowerMismatchError:
            assert steps == [1, 2]
            with self.strategy.scope():
                tc.checkpoint.load(PATH, self.model, self.optimizer)
        else:
            assert steps == [1, 1], steps

    def state(self):
        return self.strategy.step, float(self.model.parameters()["fit/bias"].value[0])

    def go_on(self):
        """Whether it reached the goal. A rank stops waiting once the other has given up."""
        for _ in range(2 * GOAL):
            if self.strategy.step < GOAL and not self.strategy._channel.link.broken:
                try:
                    self.update()
                except (KIND, tc.TowercoreError):
                    continue
        return self.strategy.step == GOAL


def watch_for_the_end():
    """Stands in for the abort of the job: rank 0's wait fails when rank 1 says that it stopped."""
    serve = Channel.serve

    def unless_ended(channel):
        if channel.link.timeout is None and WORLD.Iprobe(1 - RANK, tag=1):
            channel.link.stop("the job has ended")
            raise tc.TowerTimeoutError("the job has ended")
        return serve(channel)

    Channel.serve = unless_ended


def attempt(point):
    training, fault = Training(), Fault(KIND, point if RANK else 0)
    if RANK or ACTION != "update":
        error = training.act(fault.run)
        assert error is None or isinstance(error, KIND | tc.TowercoreError), (fault.place, error)
    has_reached = training.go_on()
    if RANK and not has_reached:
        assert training.strategy._channel.link.broken, fault.place
        WORLD.send(None, 0, tag=1)
    states, reached, places = zip(
        *WORLD.allgather((training.state(), has_reached, fault.place)), strict=True
    )
    if not RANK and not reached[1]:
        WORLD.recv(source=1, tag=1)
    assert all(step == bias for step, bias in states), (places, states)
    assert reached[0] == reached[1], (places, states)
    assert not has_reached or states[0] == states[1], (places, states)
    training.strategy.close()
    if has_reached and not any(WORLD.allgather(training.strategy._channel.link.broken)):
        training.comm.Free()
    return has_reached


_window.MAX_WINDOWS = 10_000  # since a communicator that has stopped keeps its own
watch_for_the_end()
Training().save()
points = range(1, WORLD.bcast(Training().act(count_points), root=1) + 1)
chosen = random.Random(0).sample(points, len(points))[FIRST:END]
went_on = sum(map(attempt, chosen))
WORLD.Barrier()
print(f"rank {RANK} passed {len(chosen)} points, and went on after {went_on}", flush=True)
WORLD.Barrier()
os._exit(0)  # Leaving in the usual way would abort the job, for the communicators that stopped.
