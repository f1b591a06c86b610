"""SGD and Adam."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _checks, _migration
from towercore._kernels import program as kernels
from towercore._kernels.arrays import IndexedSlices, as_array, empty, working_dtype
from towercore._quoting import quoted
from towercore.distribute._context import current_context
from towercore.distribute._random import Progress
from towercore.distribute._updates import Assignment, Update, apply_update
from towercore.distribute._variable import Variable
from towercore.errors import ContextError, InvalidArgumentError, NonFiniteError
from towercore.nn._layer import Layer
from towercore.nn._moments import Moments, ParameterState, end_to_end, zeros_like
from towercore.nn._parameters import Parameter
from towercore.nn._quantizable import refuse_quantized
from towercore.strategies import current_strategy

ASSIGNABLE = ("learning_rate", "clip_norm", "weight_decay", "skip_nonfinite")
States = dict[np.dtype[Any], Moments]

# The dtype that a parameter is updated in, by the name of its own. Other dtypes are not trained.
_UPDATED_IN: dict[str, np.dtype[Any]] = {
    **dict.fromkeys(("float16", "bfloat16", "float32"), np.dtype(np.float32)),
    "float64": np.dtype(np.float64),
}


def _dense(gradient: Any, variable: Variable, label: str) -> NDArray[Any]:
    if isinstance(gradient, IndexedSlices):
        if gradient.dense_shape != variable.shape:
            raise InvalidArgumentError(
                f"{label}: expected shape {variable.shape}, got {gradient.dense_shape}"
            )
        gradient = gradient.to_dense()
    array = as_array(gradient, label)
    if array.shape != variable.shape:
        raise InvalidArgumentError(f"{label}: expected shape {variable.shape}, got {array.shape}")
    if array.dtype.kind not in "fiu" and working_dtype(array.dtype).kind != "f":
        raise InvalidArgumentError(f"{label}: expected real numbers, got dtype {array.dtype}")
    return array


def _refusal_of(gradients: dict[str, NDArray[Any]]) -> NonFiniteError:
    path = next((path for path, each in gradients.items() if not np.isfinite(each).all()), None)
    cause = "the gradient's norm" if path is None else f"the gradient of {quoted(path)}"
    return NonFiniteError(
        f"{cause} is not finite, so nothing was changed; mask or drop the samples that cause it, "
        "or give the optimizer skip_nonfinite=True to skip such steps"
    )


class Optimizer:
    """What `SGD` and `Adam` share. One optimizer serves all towers.

    `distribute/_updates.py` reduces the gradients and calls `_step`. It then makes all of the
    step's assignments at once, so that an update is whole or absent.
    """

    _moment_names: tuple[str, ...] = ()
    _fixed_options: tuple[str, ...] = ()

    def __init__(
        self,
        model: Layer,
        learning_rate: float,
        clip_norm: float | None,
        weight_decay: float,
        skip_nonfinite: bool,
    ) -> None:
        if not isinstance(model, Layer):
            raise InvalidArgumentError(f"model must be a Layer, got {type(model).__name__}")
        refuse_quantized(model, "train")
        self.model = model
        self.learning_rate = learning_rate
        self.clip_norm = clip_norm
        self.weight_decay = weight_decay
        self.skip_nonfinite = skip_nonfinite
        self._states: States = {}
        self._version = 0  # rises with every update and load
        # The progress of the strategy whose step and random streams go with these moments.
        self._progress: Progress | None = (
            None if current_context() is None else current_strategy()._progress
        )
        self._resumes_from: tuple[int, int] | None = None  # a load's step and seed, until an update

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.optimizer)

    @property
    def learning_rate(self) -> float:
        """The step size. Assign it between steps for a schedule."""
        return self._learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self._learning_rate = _checks.rate(value, "learning_rate")

    @property
    def clip_norm(self) -> float | None:
        """The L2 norm to which a greater gradient is scaled down, or None. It may be assigned."""
        return self._clip_norm

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._clip_norm = None if value is None else _checks.rate(value, "clip_norm", positive=True)

    @property
    def weight_decay(self) -> float:
        """The rate of decay, which is not part of the gradient's norm. It may be assigned."""
        return self._weight_decay

    @weight_decay.setter
    def weight_decay(self, value: float) -> None:
        self._weight_decay = _checks.rate(value, "weight_decay")

    @property
    def skip_nonfinite(self) -> bool:
        """Whether a step that is not finite is skipped, and does not raise. It may be assigned."""
        return self._skip_nonfinite

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        self._skip_nonfinite = _checks.flag(value, "skip_nonfinite")

    def apply(
        self, grads: Mapping[str, Any], *, weight: float | None = None, reduced: bool = False
    ) -> float:
        """Take the mean of `grads` over towers, clip it, update the model once and advance `step`.

        In a tower this is a collective: every tower must call it. Each regularizer's gradient is
        added once, before clipping. An error or a Ctrl-C leaves either the whole update or none of
        it.

        float16 and bfloat16 parameters have float32 moments, and are rounded after each update.
        Each updated parameter gets a new array of its own. So a ``variable.value`` that you keep
        does not change, and holds no other parameter's memory.

        Parameters
        ----------
        grads : mapping of path to array, IndexedSlices or None
            A gradient that is missing or None on some towers counts as zeros there. A parameter
            with no gradient on any tower, and no regularizer, keeps its value and its moments. One
            that is not trainable keeps its value in any case. An `IndexedSlices` acts as its dense
            form, so momentum also moves the rows that it lacks.
        weight : float, optional
            This tower's weight in the mean, such as its number of examples. It is needed if the
            towers' shards differ in length, and 1 gives the plain mean.
        reduced : bool
            Whether `grads` is the mean already, and so the same on every tower.

        Returns
        -------
        float
            The gradient's L2 norm, with the regularizers' part and before clipping. With
            `skip_nonfinite`, a norm that is not finite means that nothing was changed, not even the
            strategy's `step`.

        Raises
        ------
        NonFiniteError
            If that norm is NaN or infinite, without `skip_nonfinite`. Nothing is changed.
        ContextError
            If a checkpoint was loaded into the optimizer outside the current strategy's scope, and
            the strategy has another step or seed.
        """
        if not isinstance(grads, Mapping):
            raise InvalidArgumentError(
                f"grads must map paths to arrays, got {type(grads).__name__}; "
                "a pullback returns (d_input, grads)"
            )
        strategy, loaded = current_strategy(), self._resumes_from
        is_elsewhere = self._progress and self._progress.identity != strategy._progress.identity
        if loaded and is_elsewhere and loaded != (strategy.step, strategy.seed):
            raise ContextError(
                f"the optimizer was loaded from step {loaded[0]} with seed {loaded[1]}, outside "
                f"the scope of this strategy, which is at step {strategy.step} with seed "
                f"{strategy.seed}; load it inside `with strategy.scope():`"
            )
        reduced = _checks.flag(reduced, "reduced")
        return apply_update(self, strategy._progress, dict(grads), weight, reduced)

    def _rule(self, updates: int, gradient_scale: float) -> kernels.Rule:
        """The coefficients of a parameter's update number `updates`, counted from 1."""
        raise NotImplementedError

    def _parameters(self) -> dict[str, Parameter]:
        return self.model._index()[0]

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, f"_{name}") for name in ASSIGNABLE + self._fixed_options}

    def _moments_by_path(self) -> dict[str, Any]:
        return self._by_path(self._states)

    def _step(self, grads: Mapping[str, Any], parameters: dict[str, Parameter]) -> Update:
        """Compute an update, and change nothing yet."""
        dense = self._gradients(grads, parameters)
        states = self._laid_out(parameters)
        gradients = {
            dtype: end_to_end(
                [dense[p] if p in dense else zeros_like(v, dtype) for p, v in s.variables.items()],
                dtype,
            )
            for dtype, s in states.items()
        }
        norm = math.sqrt(sum(map(kernels.sum_squares, gradients.values())))
        if not math.isfinite(norm):
            if not self._skip_nonfinite:
                raise _refusal_of(dense)
            return Update(norm, [], (), False)
        # As in torch.nn.utils.clip_grad_norm_.
        scale = 1.0 if self._clip_norm is None else min(self._clip_norm / (norm + 1e-6), 1.0)
        assignments: list[Assignment] = []
        new_states = {
            dtype: self._advance(state, gradients[dtype], scale, dense, assignments)
            for dtype, state in states.items()
        }
        is_regularized = any(each.regularizer is not None for each in parameters.values())
        assignments += self._assignments(new_states, None)
        return Update(norm, assignments, gradients.values(), is_regularized)

    def _assignments(
        self, states: States, resumes_from: tuple[int, int] | None
    ) -> list[Assignment]:
        return [
            (self, "_states", states),
            (self, "_version", self._version + 1),
            (self, "_resumes_from", resumes_from),
        ]

    def _gradients(
        self, grads: Mapping[str, Any], parameters: dict[str, Parameter]
    ) -> dict[str, NDArray[Any]]:
        """The dense gradient, with its regularizer's, of each parameter that is to be updated."""
        for path in grads:
            if path not in parameters:
                known = (
                    f"such as {quoted(next(iter(parameters)))}" if parameters else "and it has none"
                )
                raise InvalidArgumentError(
                    f"grads: expected paths of the model's parameters, {known}, got {quoted(path)}"
                )
        dense: dict[str, Any] = {}
        for path, parameter in parameters.items():
            variable, gradient = parameter.variable, grads.get(path)
            if not variable.trainable or (gradient is None and parameter.regularizer is None):
                continue
            if _updated_in(variable) is None:
                raise InvalidArgumentError(
                    f"{path}: a {variable.dtype} parameter cannot be trained"
                )
            if gradient is not None:
                gradient = _dense(gradient, variable, f"grads[{path!r}]")
            if parameter.regularizer is not None:
                penalty = _dense(parameter.penalty()[1], variable, f"{path}: the regularizer")
                gradient = penalty if gradient is None else np.asarray(gradient + penalty)
            dense[path] = gradient
        return dense

    def _advance(
        self,
        state: Moments,
        gradient: NDArray[Any],
        scale: float,
        present: Mapping[str, Any],
        assignments: list[Assignment],
    ) -> Moments:
        """The new moments of one dtype's parameters. Their new values go into `assignments`."""
        # Each parameter's update number, or 0 if it sits this step out.
        numbers = [
            done + 1 if path in present else 0
            for path, done in zip(state.variables, state.updates, strict=True)
        ]
        rules = {number: self._rule(number, scale) for number in set(numbers) if number}
        variables = state.variables.values()
        old = [variable._state.array for variable in variables]
        moments = [empty(gradient.shape, gradient.dtype) for _ in state.moments]
        new = kernels.update(gradient, state.moments, moments, old, list(map(rules.get, numbers)))
        assignments += [
            variable._assignment(value.astype(variable.dtype, copy=False))
            for variable, value in zip(variables, new, strict=True)
            if value is not None
        ]
        return state._replace(updates=list(map(max, numbers, state.updates)), moments=moments)

    def _laid_out(self, parameters: dict[str, Parameter]) -> States:
        """The state, laid out anew if the model's parameters have changed."""
        groups = _groups(parameters)
        states = self._states
        if [list(g.items()) for g in groups.values()] == [
            list(state.variables.items()) for state in states.values()
        ]:
            return states
        return self._packed(groups, self._by_path(states))

    def _packed(
        self, groups: dict[np.dtype[Any], dict[str, Variable]], known: Mapping[str, ParameterState]
    ) -> States:
        count = len(self._moment_names)
        return {dtype: Moments.of(group, dtype, known, count) for dtype, group in groups.items()}

    def _by_path(self, states: States) -> dict[str, ParameterState]:
        """The state of each of the model's parameters that has been updated."""
        by_variable = {
            id(state.variables[path]): own
            for state in states.values()
            for path, own in state.by_path().items()
            if own.updates
        }
        variables = self.model.parameters(trainable=True)
        return {path: by_variable[id(v)] for path, v in variables.items() if id(v) in by_variable}

    def _restore(
        self, known: Mapping[str, ParameterState], options: Mapping[str, Any], step: int, seed: int
    ) -> list[Assignment]:
        """Assignments that restore saved moments and options. Older files lack some options."""
        for name in self._fixed_options:
            if options.get(name, getattr(self, f"_{name}")) != getattr(self, f"_{name}"):
                raise InvalidArgumentError(
                    f"saved with {name}={quoted(options[name])}, but this "
                    f"{type(self).__name__} has "
                    f"{name}={getattr(self, f'_{name}')}; make it with the saved value, or use "
                    "load_weights to start the optimizer afresh"
                )
        # A blank optimizer runs the setters' checks, so that this one is not changed yet.
        checked = object.__new__(Optimizer)
        for name in options.keys() & ASSIGNABLE:
            setattr(checked, name, options[name])
        states = self._packed(_groups(self._parameters()), known)
        assignments: list[Assignment] = [(self, *item) for item in vars(checked).items()]
        assignments.append((self, "_progress", current_strategy()._progress))
        return assignments + self._assignments(states, (step, seed))


def _updated_in(variable: Variable) -> np.dtype[Any] | None:
    return _UPDATED_IN.get(variable.dtype.type.__name__)


def _groups(parameters: dict[str, Parameter]) -> dict[np.dtype[Any], dict[str, Variable]]:
    """The trainable variables by path, for each dtype in which some are updated."""
    groups: dict[np.dtype[Any], dict[str, Variable]] = {}
    # Sorted, so that the norm's bits do not depend on the order in which parameters were made.
    for path in sorted(parameters):
        variable = parameters[path].variable
        if variable.trainable and (dtype := _updated_in(variable)) is not None:
            groups.setdefault(dtype, {})[path] = variable
    return groups


class SGD(Optimizer):
    """Gradient descent: ``v = momentum * v + g`` and ``w -= learning_rate * v``, as in PyTorch.

    Parameters
    ----------
    model : Layer
        It need not be built yet.
    learning_rate, momentum : float
    clip_norm : float, optional
        A gradient whose L2 norm, over all parameters, is greater is scaled down to this.
    weight_decay : float
        After clipping, ``g += weight_decay * w`` for each parameter that has a gradient.
    skip_nonfinite : bool
        Whether a step whose gradient is not finite is skipped, and does not raise.

    Examples
    --------
    >>> model = tc.nn.Linear("fit", 1, use_bias=False)
    >>> _, pullback = model.vjp(np.array([[3.0, 4.0]]))
    >>> with tc.MirroredStrategy(1):
    ...     tc.nn.SGD(model, learning_rate=0.1).apply(pullback(np.ones((1, 1)))[1])
    5.0
    """

    _fixed_options = ("momentum",)

    def __init__(
        self,
        model: Layer,
        learning_rate: float = 1e-3,
        momentum: float = 0.0,
        *,
        clip_norm: float | None = None,
        weight_decay: float = 0.0,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(model, learning_rate, clip_norm, weight_decay, skip_nonfinite)
        self._momentum = _checks.rate(momentum, "momentum")
        self._moment_names = ("velocity",) if self._momentum else ()

    @property
    def momentum(self) -> float:
        """The decay of the velocity. It is read-only."""
        return self._momentum

    def _rule(self, updates: int, gradient_scale: float) -> kernels.Rule:
        return kernels.Rule(
            gradient_scale=gradient_scale,
            rate=self._learning_rate,
            decay=self._weight_decay,
            beta1=self._momentum,
        )


class Adam(Optimizer):
    """Adam with bias correction, by the formulas of ``torch.optim.Adam``.

    Parameters
    ----------
    model : Layer
        It need not be built yet.
    learning_rate, beta1, beta2, epsilon : float
    clip_norm : float, optional
        A gradient whose L2 norm, over all parameters, is greater is scaled down to this.
    weight_decay : float
        As in ``torch.optim.AdamW``, a parameter that has a gradient is first multiplied by
        ``1 - learning_rate * weight_decay``.
    skip_nonfinite : bool
        Whether a step whose gradient is not finite is skipped, and does not raise.

    Examples
    --------
    >>> model = tc.nn.Linear("fit", 1).build(np.ones((1, 2)))
    >>> with tc.MirroredStrategy(1):
    ...     norm = tc.nn.Adam(model, learning_rate=0.1).apply({"fit/bias": np.array([7.0])})
    >>> model.parameters()["fit/bias"].value.round(6)
    array([-0.1])
    """

    _moment_names = ("first_moment", "second_moment")
    _fixed_options = ("beta1", "beta2", "epsilon")

    def __init__(
        self,
        model: Layer,
        learning_rate: float = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        clip_norm: float | None = None,
        weight_decay: float = 0.0,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(model, learning_rate, clip_norm, weight_decay, skip_nonfinite)
        self._beta1 = _checks.rate(beta1, "beta1", below=1)
        self._beta2 = _checks.rate(beta2, "beta2", below=1)
        self._epsilon = _checks.rate(epsilon, "epsilon")

    @property
    def beta1(self) -> float:
        """The decay of the first moment. It is read-only."""
        return self._beta1

    @property
    def beta2(self) -> float:
        """The decay of the second moment. It is read-only."""
        return self._beta2

    @property
    def epsilon(self) -> float:
        """What is added to the root of the second moment. It is read-only."""
        return self._epsilon

    def _rule(self, updates: int, gradient_scale: float) -> kernels.Rule:
        return kernels.Rule(
            gradient_scale=gradient_scale,
            rate=self._learning_rate / (1 - self._beta1**updates),
            decay=self._learning_rate * self._weight_decay,
            beta1=self._beta1,
            beta2=self._beta2,
            epsilon=self._epsilon,
            second_scale=1 / math.sqrt(1 - self._beta2**updates),
        )
