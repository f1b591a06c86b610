"""PyTorch's recurrent modules on towercore's kernels."""

import copy
import inspect
import warnings
import weakref
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy, Tracer
from torch.nn.utils.rnn import PackedSequence

from towercore._kernels.program import Uncovered
from towercore.errors import InvalidArgumentError
from towercore.torch._gate import have_plain_types, is_eager, uncompiled
from towercore.torch._layer import run_layer

_Module = TypeVar("_Module", bound=nn.Module)
_Base = nn.RNNBase if TYPE_CHECKING else object
_was_eager: "weakref.WeakKeyDictionary[Any, dict[int, bool]]" = weakref.WeakKeyDictionary()
"""For each call of `torch.utils.checkpoint`, whether each module first ran in eager mode, by id."""


def _takes_kernels(module: nn.Module) -> bool:
    """Whether this call may use the kernels.

    A checkpoint's second pass must save the same tensors as its first, so it repeats that choice.
    """
    if torch.compiler.is_dynamo_compiling():
        return False
    eager = is_eager()
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    if hooks and (call := _checkpoint_of(hooks[0])) is not None:
        eager = _was_eager.setdefault(call, {}).setdefault(id(module), eager)
    return eager and not torch.is_autocast_enabled("cpu")


def _checkpoint_of(hook: Any) -> Any:
    """The object by which a checkpoint's hooks know their call, in either pass, or None."""
    if getattr(hook, "__module__", None) != "torch.utils.checkpoint":
        return None
    hook = inspect.unwrap(hook)
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents()
    return cells["frame"].cell_contents if "frame" in cells else None


def _path_as_leaf(module: nn.Module, tracer: Any) -> str:
    """The module's path if `torch.fx` should keep it whole, as it does PyTorch's, or else empty."""
    is_ours = type(module) in _ORIGINALS and isinstance(tracer, Tracer)
    return tracer.path_of_module(module) if is_ours else ""


class _OnKernels(_Base):  # type: ignore[misc,valid-type]
    """Runs the usual calls on the kernels. The base class gets the rest, and raises any errors."""

    @uncompiled
    def forward(self, input: Any, hx: Any = None) -> Any:
        """The output and the final state, as the base class gives them."""
        if type(input) is Proxy and (path := _path_as_leaf(self, input.tracer)):
            state = () if hx is None else (hx,)
            return input.tracer.create_proxy("call_module", path, (input, *state), {})
        if type(self.bidirectional) is bool and _takes_kernels(self):
            try:
                if isinstance(input, PackedSequence):
                    return self._forward_packed(input, hx)
                return self._forward_padded(input, hx)
            except Uncovered:
                pass
        return super().forward(input, hx)

    def _forward_padded(self, x: Any, hx: Any) -> Any:
        state = self._parts_of(hx)
        if x is None or not have_plain_types([x]) or (ndim := x.dim()) not in (2, 3):
            raise Uncovered
        if ndim == 2:
            if any(part.dim() != 2 for part in state):
                raise Uncovered
            y, state = self._run_layers(x.unsqueeze(1), [p.unsqueeze(1) for p in state], None)
            y, state = y.squeeze(1), [part.squeeze(1) for part in state]
        elif self.batch_first:
            y, state = self._run_layers(x.transpose(0, 1), state, None)
            y.transpose_(0, 1)  # In place, since autograd restricts writes to a view.
        else:
            y, state = self._run_layers(x, state, None)
        return y, state[0] if len(state) == 1 else tuple(state)

    def _forward_packed(self, packed: PackedSequence, hx: Any) -> Any:
        x, batch_sizes, order, inverse = packed
        state = self._parts_of(hx)
        if not have_plain_types(packed):
            raise Uncovered
        if order is not None:
            if any(part.dim() != 3 or part.size(1) != len(order) for part in state):
                raise Uncovered
            state = [part.index_select(1, order) for part in state]
        y, state = self._run_layers(x, state, batch_sizes)
        if inverse is not None:
            state = [part.index_select(1, inverse) for part in state]
        output = PackedSequence(y, batch_sizes, order, inverse)
        return output, state[0] if len(state) == 1 else tuple(state)

    def _parts_of(self, hx: Any) -> list[Tensor]:
        """The state as a list: h, and then c for an LSTM. It is empty for a state of zeros."""
        if hx is None:
            return []
        if self.mode != "LSTM":
            hx = (hx,)
        elif not isinstance(hx, (tuple, list)) or len(hx) != 2:
            raise Uncovered
        if hx[0] is None or hx[-1] is None or not have_plain_types(hx):
            raise Uncovered
        return list(hx)

    def _run_layers(
        self, x: Tensor, state: list[Tensor], batch_sizes: Tensor | None
    ) -> tuple[Tensor, list[Tensor]]:
        weights, count = self._current_weights(), self.num_layers
        options = self.hidden_size, self.proj_size, self.bias, self.bidirectional, batch_sizes
        if count == 1:
            h, c = (*state, None, None)[:2]
            y, h, c = run_layer((self.mode, self.input_size, *options), x, h, c, weights)
            return y, [h] if c is None else [h, c]
        if any(part.dim() != 3 or len(part) != count * (1 + self.bidirectional) for part in state):
            raise Uncovered
        columns, finals = [part.chunk(count) for part in state], []
        per_layer, width = len(weights) // count, self.input_size
        for layer in range(count):
            if layer and self.training and self.dropout:
                x = torch.dropout(x, self.dropout, True)
            h, c = (*(column[layer] for column in columns), None, None)[:2]
            own = weights[layer * per_layer : (layer + 1) * per_layer]
            x, h, c = run_layer((self.mode, width, *options), x, h, c, own)
            finals.append((h,) if c is None else (h, c))
            width = x.size(-1)
        return x, [torch.cat(parts) for parts in zip(*finals, strict=True)]

    def _current_weights(self) -> list[Any]:
        """The flat weights. The base class's own check for replaced ones outlasts a small step."""
        weights, parameters = self._flat_weights, self._parameters
        for name, weight in zip(self._flat_weights_names, weights, strict=False):
            if parameters.get(name) is not weight:
                self._update_flat_weights()
                break
        if not have_plain_types(self._flat_weights):
            raise Uncovered
        return self._flat_weights  # type: ignore[no-any-return]

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript gets PyTorch's own module, with the same parameters."""
        original = _ORIGINALS.get(type(self))
        if original is None:
            return self
        twin = copy.copy(self)
        twin.__class__ = original
        return twin


class LSTM(_OnKernels, nn.LSTM):
    """`torch.nn.LSTM` on towercore's kernels, with the same arguments and state dict.

    The results are the same, up to rounding. `convert` changes the modules of an existing model.
    """


class GRU(_OnKernels, nn.GRU):
    """`torch.nn.GRU` on towercore's kernels, with the same arguments and state dict.

    The results are the same, up to rounding. `convert` changes the modules of an existing model.
    """


class RNN(_OnKernels, nn.RNN):
    """`torch.nn.RNN` on towercore's kernels, with the same arguments and state dict.

    The results are the same, up to rounding. `convert` changes the modules of an existing model.
    """


_ORIGINALS: dict[type, Any] = {LSTM: nn.LSTM, GRU: nn.GRU, RNN: nn.RNN}
_NAMES = [kind.__name__ for kind in _ORIGINALS]
for _kind in _ORIGINALS:
    _kind.__module__ = "towercore.torch"  # Pickles of a model must not name a private module.


def convert(model: _Module) -> _Module:
    """Make a model's LSTM, GRU and RNN modules run on towercore's kernels, and return the model.

    Their class changes in place, so optimizers, tied weights and hooks go on working. A warning
    gives the path of each recurrent module that is left as it is: a subclass, a cell, or one that
    is parametrized, scripted or quantized.

    Examples
    --------
    >>> import torch
    >>> tc.torch.convert(torch.nn.ModuleList([torch.nn.GRU(3, 4)]))[0].__class__
    <class 'towercore.torch.GRU'>
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgumentError(f"model must be a torch.nn.Module, got a {type(model).__name__}")
    ours = {original: kind for kind, original in _ORIGINALS.items()}
    for path, module in model.named_modules():
        if type(module) in ours:
            module.__class__ = ours[type(module)]
        elif reason := _why_left(module):
            name = f"{path!r} ({module._get_name()})" if path else module._get_name()
            warnings.warn(f"convert left {name} on PyTorch's kernels: {reason}", stacklevel=2)
    return model


def _why_left(module: nn.Module) -> str | None:
    """Why `convert` leaves a module alone, or None if it is converted already or not recurrent."""
    if isinstance(module, _OnKernels):
        return None
    if isinstance(module, nn.RNNBase):
        if nn.utils.parametrize.is_parametrized(module):
            return "it has a parametrization; convert it before adding that"
        return "it is of a subclass; derive that from tc.torch.LSTM, GRU or RNN"
    if isinstance(module, nn.RNNCellBase):
        return "it is a cell; an LSTM, GRU or RNN module also runs single steps"
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if is_scripted and getattr(module, "original_name", "").removesuffix("Cell") in _NAMES:
        return "it is in TorchScript"
    is_quantized = type(module).__module__.startswith("torch.ao.")
    if is_quantized and type(module).__name__.removesuffix("Cell") in _NAMES:
        return "it is quantized"
    return None
