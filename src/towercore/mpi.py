"""The same program on several processes or machines, under ``mpiexec``.

It needs the ``mpi`` extra and an MPI library. MPI starts with the first call, not on import.
"""

from towercore.distribute.mpi._functions import all_gather, all_reduce, broadcast
from towercore.strategies._mpi import MPIStrategy
from towercore.strategies.launch._launch import launch

__all__ = ["MPIStrategy", "all_gather", "all_reduce", "broadcast", "launch"]
