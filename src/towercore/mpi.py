"""The same program on several processes or machines, under ``mpiexec``.

It needs the ``mpi`` extra and an MPI library. MPI starts with the first call, not on import.
From the import of this module on, an uncaught exception ends the whole job.
"""

from towercore.distribute.mpi import _library
from towercore.distribute.mpi._functions import all_gather, all_reduce, broadcast
from towercore.distribute.mpi._launch import launch
from towercore.distribute.mpi._strategy import MPIStrategy

__all__ = ["MPIStrategy", "all_gather", "all_reduce", "broadcast", "launch"]

_library.allow_early_messages()
_library.end_job_on_uncaught_exception()
