"""The same program on several processes or machines, under ``mpiexec``.

It needs the ``mpi`` extra and an MPI library. MPI starts with the first call, not on import.
From the first use of a name here, as in ``from towercore.mpi import MPIStrategy``, an uncaught
exception ends the whole job.
"""

import typing as _typing

from towercore.distribute.mpi import _functions, _library, _strategy

__all__ = ["MPIStrategy", "all_gather", "all_reduce", "broadcast"]

if _typing.TYPE_CHECKING:
    from towercore.distribute.mpi._functions import all_gather, all_reduce, broadcast
    from towercore.distribute.mpi._strategy import MPIStrategy
else:
    # `import towercore` imports this module, so only the use of a name tells of an MPI program.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _library.end_job_on_uncaught_exception()
        globals()[name] = getattr(_strategy if name == "MPIStrategy" else _functions, name)
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__})
