"""towercore inside PyTorch: recurrent modules, replicas on towers, and a distributed backend.

It needs PyTorch 2.13 or later, and is not compiled against it. ``import towercore`` alone does not
import PyTorch.

Recurrent modules
-----------------
The kernels of `LSTM`, `GRU` and `RNN` take plain float32 and float64 tensors on the CPU, also
inside a model under `torch.compile`. Everything else runs as it does in PyTorch: other tensors,
autocast, modes, transforms, tracing and export.

- They use at most `torch.get_num_threads()` threads, and at most towercore's own number.
- Sums have another order than PyTorch's, and subnormal numbers count as zero. A state of zeros is
  not multiplied, so a recurrent weight that is not finite shows only from the second step.
- The memory of outputs and gradients cannot be resized.
- `quantize_dynamic` goes by class, and passes over these modules. `torch.jit.script` puts
  PyTorch's classes back in the model that it is given, and raises for a subclass of these. Use
  both before converting.

PyTorch in towers
-----------------
Towers have their caller's `no_grad`, `inference_mode` and CPU autocast. They draw from PyTorch's
one generator, so their dropout masks differ, and repeat only with ``sequential=True``. Ranks that
set one seed draw the same masks, so add the rank to it. A tower that saves or restores the random
state, as `torch.utils.checkpoint` does, has a generator of its own until it returns. For this, a
strategy of several towers redirects the functions of `torch.random`.

The backend
-----------
Importing this module registers the backend ``"towercore"`` with `torch.distributed`. A group's
processes meet in shared memory, without MPI. All get the same bits from a reduction, ``MIN`` and
``MAX`` keep any rank's NaN, and ``AVG`` of integers rounds towards zero.

Gloo still carries `send` and `recv`, and reductions that are bitwise, or of sparse tensors or rare
dtypes. It carries every call of a group that spans hosts or containers, has over 256 ranks, or is
made with ``TOWERCORE_SHARED_MEMORY=0``. PyTorch refuses `monitored_barrier` on any backend that is
not named ``"gloo"``.

A group's memory takes 516 KiB for each rank, with pages of 4 KiB. It has no name, only its owner
can open it, and it ends with the last of its processes. It does not count against ``/dev/shm``.

With ``async_op=True`` a thread of the group runs the calls in order, and the handle has `wait`,
`is_completed` and `get_future`. `destroy_process_group` waits for such calls, but the end of the
program does not. A handle's `wait` that is cut short, by its own timeout or by Ctrl-C, leaves the
call running.

- If the ranks make different calls, their tensors do not fit each other, or the backend refuses
  one's arguments, every rank gets a `DistBackendError`, which is a `RuntimeError`, with the cause.
  Nothing is written, except earlier tensors of a coalesced gather or scatter, and the group works
  afterwards.
- If a process dies or destroys the group, a rank that waits for it gets that error within a tenth
  of a second.
- If the group's `timeout`, which `set_timeout` changes, expires during a call, or Ctrl-C comes,
  that rank raises and leaves the group for good, so the others raise too. Its tensors may be partly
  written.
"""

try:
    import torch as _torch
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "tc.torch needs PyTorch: pip install 'towercore[torch]'", name="torch"
    ) from _error

from towercore.torch._modules import GRU, LSTM, RNN, convert
from towercore.torch._replicas import all_reduce_gradients, replicate

__all__ = ["GRU", "LSTM", "RNN", "all_reduce_gradients", "convert", "replicate"]

if _torch.distributed.is_available():
    from towercore.torch import _backend

    _backend.register()
