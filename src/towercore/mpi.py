"""The same program on several processes or machines, under ``mpiexec``.

It needs the ``mpi`` extra and an MPI library, and all ranks must have one byte order. MPI starts
with the first call, not on import, and mpi4py may be imported before or after towercore.
``MPI_THREAD_FUNNELED`` is enough. Under ``MPI_THREAD_MULTIPLE``, which is mpi4py's default, towers
call MPI themselves, and so reach other hosts sooner.

Every call works on a private duplicate of its communicator, so the program's own messages are left
alone, and they still make progress while a rank waits. Labels and units are compared between ranks
as they are in one process. A named tuple or a dataclass that is defined inside a function arrives
as a class with the same name and fields. `tc.trace` shows the calls as ``mpi.all_reduce`` and so
on, with the time spent waiting for late ranks.

Failures
--------
- If one rank's arguments, other than `comm`, are refused, every rank raises that exception, with a
  note that names the rank. The others get a `TowercoreError` in its place if it does not survive
  pickling, or is no `Exception`. Later calls work.
- If the ranks differ in their calls or trees, all raise `TowerMismatchError`, which names the
  calls, or the leaf and the ranks.
- An uncaught exception ends the job, and so does `sys.exit` or `exit` with a failing status. For
  this, ``import towercore`` sets `sys.excepthook` and wraps those functions, if an MPI launcher has
  started the process. If a rank is killed, the launcher ends the job.
- If a rank ends in another way, such as by returning or by ``raise SystemExit``, the others raise
  `TowerMismatchError` when they next wait for it in a call of towercore's. A failing status ends
  the job at once if the rank has not started MPI, or runs under ``python -m mpi4py``. MPI's own
  start waits for every rank, so one that has no work must start MPI before it leaves.
- If `timeout` expires, or Ctrl-C or a `MemoryError` comes, during an exchange with other ranks,
  that rank raises it. A timeout names the ranks of its host that did not come. MPI cannot cancel a
  collective, so `out` may be partly written, further calls on that communicator are refused, and
  the job is aborted when the rank exits.

Shared memory
-------------
The ranks of a host share an MPI window, of 782 KiB for each rank and communicator, whatever the
size of the trees. If the job has several hosts, each window has a further 4 MiB. A process has at
most three windows, so 32 ranks need at most 90 MB of ``/dev/shm``, beside what MPI itself takes.
If there is room to spare, a rank also has up to 32 rings of 64 KiB for planned exchanges, which
are untouched until they are used. Each neighbour in another rank takes one, and further neighbours
get messages.

MPI makes the window's file for its owner alone and removes its name at once, so no ending leaves it
behind. (The ``mpich_shm_*`` file that a killed job leaves is MPICH's own.)

A window is freed after its communicator, once all its ranks have freed that. Messages take the
window's place for further communicators, with over 256 ranks on a host, if ``/dev/shm`` is too
full, or if ``TOWERCORE_SHARED_MEMORY=0`` is set. The results are the same.
"""

from towercore.distribute.mpi._functions import all_gather, all_reduce, broadcast
from towercore.strategies._mpi import MPIStrategy
from towercore.strategies.launch._launch import launch

__all__ = ["MPIStrategy", "all_gather", "all_reduce", "broadcast", "launch"]
