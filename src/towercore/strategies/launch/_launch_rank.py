"""The program that mpiexec runs for `launch`, as each rank.

It is run by its path, and imports towercore only once it has the caller's `sys.path`.
"""

import faulthandler
import io
import json
import os
import pickle
import signal
import sys
import time
import traceback
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

# A failed rank waits for the supervisor to end the job, since mpiexec would leave MPI's files in
# /dev/shm behind.
_LINGER_SECONDS = 5


def _publish(path: Path, write: Callable[[Any], object]) -> None:
    """Make a file that the caller sees whole or not at all."""
    draft = path.with_name(f"{os.getpid()}.draft")
    with open(draft, "wb") as file:
        write(file)
    draft.rename(path)


def _report_ending(child: int, path: Path) -> NoReturn:
    """In the parent of a rank's process: wait for it, and write down its exit status.

    Launchers do not say reliably which rank died first, or how.
    """
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _publish(path, lambda file: file.write(b"%d" % status))
    if status or not path.with_suffix(".result").exists():
        time.sleep(_LINGER_SECONDS)
    os._exit(status != 0)


def _redirect(folder: Path) -> None:
    """Print straight to the caller, since mpiexec drops what it holds when the job is ended."""
    for number, path in enumerate([Path(os.devnull), folder / "stdout", folder / "stderr"]):
        descriptor = os.open(path, os.O_WRONLY if number else os.O_RDONLY)
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in [(1, "stdout"), (2, "stderr")]:
        # One write for each line keeps the ranks' lines apart.
        stream = os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False)
        vars(sys).update({name: stream, f"__{name}__": stream})
    faulthandler.enable()


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()


def _add_to_main(classes: Iterable[type]) -> None:
    """Put the classes of the caller's script in ``__main__``, so that ranks can unpickle them."""
    for cls in classes:
        if cls.__module__ == "__main__" and cls.__qualname__ == cls.__name__:
            setattr(sys.modules["__main__"], cls.__name__, cls)


def _run(folder: Path, rank: int, count: int) -> None:
    """Make the call, and write down its result or its exception."""
    from towercore.distribute.mpi._library import library
    from towercore.errors import InvalidArgumentError, TowercoreError
    from towercore.protocol.failures import Failure
    from towercore.protocol.notes import summary_of
    from towercore.strategies.launch._launch_pickles import read_call, write_result
    from towercore.strategies.launch._launch_supervisor import segments_of

    classes: dict[int, type] = {}
    sys.modules["__main__"] = types.ModuleType("__main__")  # It stands for the caller's script.
    try:
        world = library().COMM_WORLD
        segments = "\n".join(segments_of(os.getpid())).encode()
        _publish(folder / f"{rank}.segments", lambda file: file.write(segments))
        if (world.Get_rank(), world.Get_size()) != (rank, count):
            raise TowercoreError(
                f"mpiexec does not match mpi4py's {library().get_vendor()[0]}: {count} ranks were "
                f"started, but one sees a world of size {world.Get_size()}; set TOWERCORE_MPIEXEC "
                "to the mpiexec of that library"
            )
        fn, args, classes = read_call(folder / "call")
        _add_to_main(classes.values())
        result = fn(*args)
        _flush()
        try:
            _publish(folder / f"{rank}.result", lambda file: write_result(result, file, classes))
        except Exception as error:
            message = f"the result of rank {rank} cannot be sent back: {summary_of(error)}"
            raise InvalidArgumentError(message) from None
    except BaseException as error:
        pickled = io.BytesIO()
        try:
            write_result(error, pickled, classes)
        except Exception:
            pickled = io.BytesIO()
        trace = "".join(traceback.format_exception(error)).rstrip()
        failure = Failure(pickled.getvalue(), summary_of(error), trace)
        notes = getattr(error, "__notes__", ())
        is_echo = any(str(note).startswith("Raised on rank ") for note in notes)
        _flush()
        path = folder / f"{rank}.{'echo' if is_echo else 'failure'}"
        _publish(path, lambda file: pickle.dump(failure, file))
        while True:  # An exit would give the other ranks errors of their own, and hide this one.
            signal.pause()


def _main(folder: Path) -> None:
    settings = json.loads((folder / "settings").read_text())
    names = settings["rank_variables"]
    rank = next((int(os.environ[name]) for name in names if name in os.environ), 0)
    if child := os.fork():
        _report_ending(child, folder / f"{rank}.status")
    _redirect(folder)
    os.chdir(settings["cwd"])
    sys.path[:], sys.argv[:] = settings["path"], settings["argv"]
    _run(folder, rank, settings["ranks"])


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
