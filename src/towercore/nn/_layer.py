"""The base class of all layers, and the three subclasses that its operators make."""

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore import _checks
from towercore._kernels.arrays import Search, attributes_of, map_leaves
from towercore._kernels.program import Stamp
from towercore._quoting import quoted
from towercore.devices._scope import current_device, resolve
from towercore.devices._spec import OpSpecification
from towercore.distribute._context import (
    current_tower_context,
    unless_left_behind,
)
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._frames import Scope, current_frame, join, scope_of
from towercore.nn._gradients import add_gradients, add_trees
from towercore.nn._inputs import as_shape
from towercore.nn._keywords import SHARED, keywords_of, misfit
from towercore.nn._padding import without_unused_rows
from towercore.nn._parameters import (
    Initializer,
    Parameter,
    Regularizer,
    Reuse,
    as_dtype,
    create_parameter,
    creation,
    is_serving,
)
from towercore.nn._passing import frozen_copy, inputs_for, pull
from towercore.strategies import current_strategy

if TYPE_CHECKING:
    from towercore.nn.program._stream_builder import StreamBuilder

Pullback = Callable[..., tuple[Any, ...]]


class Mode(enum.Enum):
    """What a call is for. Dropout acts only in ``TRAINING``.

    Examples
    --------
    >>> [mode.name for mode in tc.nn.Mode]
    ['TRAINING', 'EVALUATION', 'INFERENCE']
    """

    TRAINING = enum.auto()
    EVALUATION = enum.auto()
    INFERENCE = enum.auto()


def input_dtype() -> np.dtype[Any] | None:
    """The innermost dtype that was given to a layer's scope."""
    return current_frame.get()[2]


class Layer:
    """A function with named parameters.

    A parameter is created on first use, from the current strategy's seed and its path. The path
    joins the names of the enclosing layers with ``/``, as in ``model/logits/kernel``. Two
    parameters on one path are refused. A layer that is used twice has the path of its first place,
    and its gradients are summed there.

    A subclass writes `forward_without_context` and, to be trained, `vjp_without_context`. It must
    keep nothing from a call on ``self``, since all towers call one layer at the same time. Layers
    among its attributes, or in containers and dataclasses there, are its sublayers. The search for
    them is in C, so other large data, such as a vocabulary, is cheap to keep on a layer.

    If those two methods take `lengths`, `resets` or `mask`, then `Sequential`, ``>>``, ``+`` and
    `map` pass these on to them. If a layer holds an RNN and does not take them, a call with them is
    refused. The state of such an RNN is the layer's to carry.

    Parameters
    ----------
    name : str or None
        Starts the paths of its parameters. None adds nothing to them.

    Attributes
    ----------
    layer_type : str
        The class's name, unless the class sets another.

    Examples
    --------
    >>> class Shift(tc.nn.Layer):
    ...     def forward_without_context(self, input, mode):
    ...         return input + self.get_parameter("offset", input.dtype, input.shape[-1:])
    >>> list(Shift("shift").build(np.zeros((2, 3))).parameters())
    ['shift/offset']
    """

    layer_type: str = "Layer"
    # Whether it takes lengths, initial_state, resets and mask, and returns an RNNTuple.
    _recurrent: bool = False
    # The value that `creation.token` had when the paths under this layer were last found distinct.
    _checked: object = None
    # The packed weights and the programs that it keeps from call to call.
    _compiled_cache: object = None
    # For a built-in layer: the attributes that its operations depend on, and the methods, beside
    # those of its call, that a subclass may replace to change what it computes.
    _watched_attributes: tuple[str, ...] = ()
    _overridable: tuple[str, ...] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "layer_type" not in vars(cls):
            cls.layer_type = cls.__name__

    def __init__(self, name: str | None) -> None:
        _checks.text(name, f"{self.layer_type}: name", optional=True)
        self.name = name
        self._parameters: dict[str, Parameter] = {}

    def __str__(self) -> str:
        return self.layer_type

    def __repr__(self) -> str:
        return f"{self.layer_type}({self.name!r})"

    @property
    def current_step(self) -> int:
        """The current strategy's `step`."""
        return current_strategy().step

    def rng(self) -> "np.random.Generator":
        """A new generator of the kind that dropout draws from, in or out of a strategy.

        It derives from the strategy's seed and step, the tower, the layer's path, and how many the
        layer has taken in this step. So a run can be repeated, and resumed from a checkpoint.

        Examples
        --------
        >>> class Noise(tc.nn.Layer):
        ...     def forward_without_context(self, input, mode):
        ...         return input + self.rng().standard_normal(input.shape)
        >>> noise = Noise("noise")
        >>> bool((noise(np.zeros(3)) == noise(np.zeros(3))).any())
        False
        """
        return current_strategy()._generator(self._label())

    def forward_without_context(self, input: Any, mode: Mode) -> Any:
        """Override this to compute the output. `forward` runs it inside the layer's scope.

        The scope gives parameters their paths, places the call on its device, and traces it.
        """
        raise NotImplementedError(f"{self.layer_type} must define forward_without_context")

    def vjp_without_context(self, input: Any, mode: Mode) -> tuple[Any, Pullback]:
        """Override this to return the output, and a function from its gradient to the others.

        That function returns ``(d_input, grads)``. `grads` has this layer's parameters under the
        names given to `get_parameter`, and its sublayers' as their pullbacks return them. The
        function should keep its own copy of any input that it reads, since the caller may change
        that.
        """
        raise self._error(f"{self.layer_type} has no vjp_without_context, so it cannot be trained")

    def forward(self, input: Any, mode: Mode = Mode.INFERENCE, **options: Any) -> Any:
        """The layer's output. Calling the layer, or `apply`, is the same."""
        if type(mode) is not Mode:
            raise self._wrong_mode(mode)
        with scope_of(self, None):
            try:
                output = self.forward_without_context(input, mode, **options)
            except TypeError:
                self._check_keywords("forward_without_context", options)
                raise
        if self._checked is not creation.token:
            self._check_paths()
        return output

    def __call__(self, input: Any, mode: Mode = Mode.INFERENCE, **options: Any) -> Any:
        """The layer's output, as from `forward`."""
        return self.forward(input, mode, **options)

    apply = __call__

    def vjp(self, input: Any, mode: Mode = Mode.TRAINING, **options: Any) -> tuple[Any, Pullback]:
        """The output, and the pullback, which runs the backward pass.

        ``pullback(d_output)`` returns ``(d_input, grads)``, where `grads` maps the paths of
        `parameters` to arrays. It uses the parameters as they were in this call. A built-in layer's
        pullback keeps its own copy of what it needs, so it can be called again, and after the input
        or the output has been changed.
        """
        if type(mode) is not Mode:
            raise self._wrong_mode(mode)
        outermost = current_frame.get()[0] is None
        scope = scope_of(self, None)
        with scope:
            try:
                output, local_pullback = self.vjp_without_context(input, mode, **options)
            except TypeError:
                self._check_keywords("vjp_without_context", options)
                raise
        if self._checked is not creation.token:
            self._check_paths()

        def pullback(*args: Any, **keywords: Any) -> tuple[Any, ...]:
            with scope.backward():
                try:
                    d_input, grads, *rest = local_pullback(*args, **keywords)
                except TypeError:
                    if reason := misfit(local_pullback, args, keywords):
                        raise self._error(f"the pullback: {reason}") from None
                    raise
            grads = self._prefix(grads)
            return d_input, self._merge_shared(grads) if outermost else grads, *rest

        return output, pullback

    def build(self, example: Any, **options: Any) -> Self:
        """Create the parameters by running on `example`, and return the layer."""
        self.forward(example, Mode.INFERENCE, **options)
        return self

    def get_parameter(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        reuse: Reuse = Reuse.REUSE_OR_CREATE,
        collections: Iterable[str] = (),
        caching_device: Callable[[OpSpecification], Any] | None = None,
    ) -> NDArray[Any]:
        """The read-only value of one of this layer's parameters, which is created on first use.

        Parameters
        ----------
        name, dtype, shape
            Later calls with this name must give the same dtype and shape.
        initializer : callable, optional
            ``initializer(shape, dtype, rng)``; Glorot uniform by default. `rng` depends only on
            the strategy's seed and the parameter's path.
        regularizer : callable, optional
            ``regularizer(w)`` returns ``(loss, gradient)``. An optimizer adds the gradient once.
        trainable : bool
            Whether an optimizer may change it.
        reuse : Reuse
            Whether it must be new, must exist already, or may be either.
        collections : strings
            Labels by which `parameters` can select it.
        caching_device : device function, optional
            Names the device on which a copy is kept for reading.
        """
        variable = self._variable(
            name, dtype, shape, initializer, regularizer, trainable, reuse, collections
        )
        if caching_device is None:
            return variable.value
        _checks.function(caching_device, f"{self._label()}: caching_device", optional=True)
        op = OpSpecification(join(self._path(), name), "Variable", current_device())
        place = resolve(caching_device(op) or "")
        return variable.value if place is None else variable._copy_on(place)

    def parameters(
        self, collection: str | None = None, trainable: bool | None = None
    ) -> dict[str, Variable]:
        """The variables made so far by this layer and its sublayers, by path.

        A layer that is used in several places is listed under the first. `collection` and
        `trainable` select some of them.
        """
        return {
            path: found.variable
            for path, found in self._index()[0].items()
            if (collection is None or collection in found.collections)
            and (trainable is None or found.variable.trainable == trainable)
        }

    def regularization_loss(self) -> float:
        """The sum of the regularizers' losses, each parameter's counted once."""
        found = self._index()[0].values()
        return float(sum(p.penalty()[0] for p in found if p.regularizer is not None))

    def compose(self, other: "Layer") -> "Layer":
        """``self >> other``: the layer that gives this one's output to `other`."""
        return Compose(None, self, other)

    def concatenate(self, *others: "Layer") -> "Layer":
        """``self + other``: the layer that runs all on one input and lists their outputs."""
        flat: list[Layer] = []  # ``a + b + c`` gives one list, and not a pair within a pair.
        for layer in (self, *others):
            flat += layer.layers if type(layer) is Concatenate and layer.name is None else [layer]
        return Concatenate(None, flat)

    def map(
        self, fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any] | None = None
    ) -> "Layer":
        """The layer that applies `fn` to this one's output.

        A backward pass needs ``vjp(value, d_result)``, which returns the gradient with respect to
        `value`, the argument of `fn`.
        """
        return Map(self, fn, vjp)

    def __rshift__(self, other: "Layer") -> "Layer":
        """``self >> other`` is `compose`."""
        return self.compose(other)

    def __add__(self, other: "Layer | Sequence[Layer]") -> "Layer":
        """``self + other``, or ``self + [b, c]``, is `concatenate`."""
        others: Any = other if isinstance(other, list | tuple) else [other]
        return self.concatenate(*others)

    def _watch_in(self, stamp: Stamp) -> None:
        """Make the stamp fail once the layer changes. A new parameter replaces `_parameters`."""
        stamp.add(self, ("name", "_parameters", *self._watched_attributes, *self._overridable))

    def _input_row(self) -> tuple[Any, np.dtype[Any]] | None:
        """The shape and the dtype of a row of its input, if its own weights tell them."""
        return None

    def _num_ids(self) -> int:
        """How many token ids it looks up, or 0 if it takes none."""
        return 0

    def _needs(self, keyword: str) -> bool:
        """Whether it, or a layer inside it, needs this one of `lengths`, `resets` and `mask`."""
        return self._recurrent or any(
            layer._recurrent or keyword in keywords_of(type(layer).forward_without_context)
            for _, layer in self._walk()
        )

    def _check_keywords(self, method: str, options: Mapping[str, Any]) -> None:
        """After a TypeError from `method`, raise a clearer error if the keywords caused it."""
        reason = misfit(getattr(self, method), (None, None), options)
        if reason is None:
            return
        for keyword in SHARED:
            unnamed = keyword in options and keyword not in keywords_of(getattr(type(self), method))
            if unnamed and self._needs(keyword):
                reason = (
                    f"{self.layer_type}.{method} must take {keyword}=None, "
                    "and pass it to the layers inside that need it"
                )
        raise self._error(reason) from None

    def _scope(self, dtype: np.dtype[Any] | None = None) -> Scope:
        """The layer's name scope, device and trace. Entering it again only sets the dtype."""
        return scope_of(self, dtype)

    def _path(self) -> str:
        running, path, _ = current_frame.get()
        return path if running is self else join(path, self.name)

    def _label(self) -> str:
        """What messages call this layer."""
        return self._path() if self.name else join(self._path(), self.layer_type)

    def _error(self, message: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self._label()}: {message}")

    def _wrong_mode(self, mode: object) -> InvalidArgumentError:
        if self._recurrent and (isinstance(mode, tuple | list) or hasattr(mode, "shape")):
            return self._error(
                f"mode must be a tc.nn.Mode, got a {type(mode).__name__}; "
                "give a state by keyword, as initial_state="
            )
        return self._error(f"mode must be a tc.nn.Mode, got {quoted(mode)}")

    def _prefix(self, grads: Mapping[str, Any]) -> dict[str, Any]:
        if self.name is None:
            return dict(grads)
        return {f"{self.name}/{path}": gradient for path, gradient in grads.items()}

    def _variable(
        self,
        name: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        initializer: Initializer | None = None,
        regularizer: Regularizer | None = None,
        trainable: bool = True,
        reuse: Reuse = Reuse.REUSE_OR_CREATE,
        collections: Iterable[str] = (),
    ) -> Variable:
        found = self._parameters.get(name) if isinstance(name, str) else None
        if found is not None and reuse is Reuse.REUSE_OR_CREATE and type(shape) is tuple:
            variable = found.variable
            if variable.shape == shape and variable.dtype == dtype:
                return variable
        _checks.text(name, f"{self._label()}: a parameter's name")
        path = join(self._path(), name)
        dtype, shape = as_dtype(dtype, path), as_shape(shape, f"{path}: a size")
        if not isinstance(reuse, Reuse):
            raise InvalidArgumentError(f"{path}: reuse must be a tc.nn.Reuse, got {quoted(reuse)}")
        context = current_tower_context()
        held = creation.held_lock()
        with held.lock:
            held.holder = None if context is None else context._status
            found = self._parameters.get(name)
            if found is None:
                if reuse is Reuse.REUSE_ONLY:
                    raise InvalidArgumentError(f"{path} does not exist, and reuse is REUSE_ONLY")
                if is_serving.get():
                    raise InvalidArgumentError(
                        f"Stream: {path} has no value yet, and would get a random one: call "
                        "model.build(example), and then load or train the weights"
                    )
                found = create_parameter(
                    path, dtype, shape, initializer, regularizer, trainable, collections
                )
                # The dict is replaced and not changed, since other towers may be reading it.
                unless_left_behind(setattr, self, "_parameters", {**self._parameters, name: found})
                creation.token = object()
            elif reuse is Reuse.CREATE_ONLY and (
                context is None or not found.creators or context.tower_id in found.creators
            ):
                raise InvalidArgumentError(f"{path} already exists, and reuse is CREATE_ONLY")
            if reuse is Reuse.CREATE_ONLY and context is not None:
                found.creators.add(context.tower_id)
        variable = found.variable
        if variable.shape != shape or variable.dtype != dtype:
            raise InvalidArgumentError(
                f"{path} has shape {variable.shape} and dtype {variable.dtype}, "
                f"but this call needs shape {shape} and dtype {dtype}"
            )
        return variable

    def _walk(self) -> Iterator[tuple[str, "Layer"]]:
        """This layer and those under it, with their paths, once for each place they are in."""
        pending: list[tuple[str, Layer, tuple[int, ...]]] = [("", self, ())]
        while pending:
            outer, layer, ancestors = pending.pop()
            path = join(outer, layer.name)
            yield path, layer
            if (found := _sublayers.run(attributes_of(layer))) is not None:
                ancestors += (id(layer),)
                for inner in reversed(found.instances):
                    if id(inner) not in ancestors:
                        pending.append((path, inner, ancestors))

    def _index(self) -> tuple[dict[str, Parameter], dict[str, str]]:
        """The parameters by their first path, and a map from each further path to that one."""
        owners: dict[str, Parameter] = {}
        first_paths: dict[Parameter, str] = {}
        for outer, layer in self._walk():
            for name, found in layer._parameters.items():
                path = join(outer, name)
                if owners.setdefault(path, found) is not found:
                    raise InvalidArgumentError(
                        f"two parameters have the path {quoted(path)}: give their layers "
                        "different names"
                    )
                first_paths.setdefault(found, path)
        aliases = {path: first_paths[p] for path, p in owners.items() if first_paths[p] != path}
        return {path: found for found, path in first_paths.items()}, aliases

    def _check_paths(self) -> None:
        """After an outermost call that created parameters, refuse two that have one path."""
        if current_frame.get()[0] is None:
            token = creation.token
            self._index()
            self._checked = token

    def _merge_shared(self, grads: dict[str, Any]) -> dict[str, Any]:
        """Add up the gradients of a parameter that is used in several places, at its first path."""
        for alias, path in self._index()[1].items():
            if alias in grads:
                add_gradients(grads, {path: grads.pop(alias)})
        return grads


_sublayers = Search(Layer, only_lists=True)


def as_layers(owner: Layer, layers: Iterable[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable):
        raise owner._error(f"expected a list of layers, got {type(layers).__name__}")
    members = tuple(layers)
    if not members:
        raise owner._error("expected at least one layer")
    for member in members:
        if not isinstance(member, Layer):
            raise owner._error(f"expected a Layer, got {type(member).__name__}")
    return members


class Compose(Layer):
    """``first >> second``: gives the whole output of one layer to the next.

    `lengths`, `resets` and `mask` go to the RNNs among them.

    Examples
    --------
    >>> model = tc.nn.Linear("a", 4) >> tc.nn.Linear("b", 2)
    >>> model(np.ones((5, 3))).shape
    (5, 2)
    """

    _watched_attributes = ("first", "second")

    def __init__(self, name: str | None, first: Layer, second: Layer) -> None:
        super().__init__(name)
        self.first, self.second = as_layers(self, (first, second))

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        input, (first, second) = inputs_for(self, (self.first, self.second), input, options)
        return self.second.forward(self.first.forward(input, mode, **first), mode, **second)

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        input, (first, second) = inputs_for(self, (self.first, self.second), input, options)
        middle, first_pullback = self.first.vjp(input, mode, **first)
        output, second_pullback = self.second.vjp(middle, mode, **second)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            d_middle, more = pull(self.second, second_pullback, d_output)
            d_input, grads = pull(self.first, first_pullback, d_middle)
            return d_input, add_gradients(grads, more)

        return output, pullback

    def _append_operations(self, builder: "StreamBuilder", x: Any) -> Any:
        return builder.add(self.second, builder.add(self.first, x))


class Concatenate(Layer):
    """``a + b + c``: runs layers on the same input, and returns the list of their outputs.

    Its pullback takes a list of gradients, with None for an output that was not used. `lengths`,
    `resets` and `mask` go to the RNNs among the layers.

    Examples
    --------
    >>> heads = tc.nn.Linear("a", 4) + tc.nn.Linear("b", 2)
    >>> [output.shape for output in heads(np.ones((5, 3)))]
    [(5, 4), (5, 2)]
    """

    _watched_attributes = ("layers",)

    def __init__(self, name: str | None, layers: Iterable[Layer]) -> None:
        super().__init__(name)
        self.layers = as_layers(self, layers)

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        input, keywords = inputs_for(self, self.layers, input, options, len(self.layers))
        calls = zip(self.layers, keywords, strict=True)
        return [layer.forward(input, mode, **given) for layer, given in calls]

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        input, keywords = inputs_for(self, self.layers, input, options, len(self.layers))
        calls = zip(self.layers, keywords, strict=True)
        results = [layer.vjp(input, mode, **given) for layer, given in calls]
        outputs, pullbacks = zip(*results, strict=True)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            if not isinstance(d_output, list | tuple) or len(d_output) != len(pullbacks):
                raise self._error(f"expected a list of {len(pullbacks)} gradients, one per layer")
            d_input = None
            grads: dict[str, Any] = {}
            for branch in zip(self.layers, pullbacks, d_output, strict=True):
                d_branch, more = pull(*branch)
                d_input = add_trees(d_input, d_branch, f"{self._label()}: the input's gradient")
                add_gradients(grads, more)
            return d_input, grads

        return list(outputs), pullback

    def _append_operations(self, builder: "StreamBuilder", x: Any) -> Any:
        x = builder.shared_by(self.layers, x)
        return [builder.add(layer, x) for layer in self.layers]


class Map(Layer):
    """What `Layer.map` returns. Keywords go to the layer."""

    _watched_attributes = ("layer",)

    def __init__(
        self, layer: Layer, fn: Callable[[Any], Any], vjp: Callable[[Any, Any], Any] | None
    ) -> None:
        super().__init__(None)
        label = f"{layer._label()}: map takes functions"
        _checks.function(fn, f"{label}; fn")
        _checks.function(vjp, f"{label}; vjp", optional=True)
        self.layer, self._fn, self._fn_vjp = layer, fn, vjp

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        return self._fn(self.layer.forward(input, mode, **options))

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        value, layer_pullback = self.layer.vjp(input, mode, **options)
        # `fn` may write to its argument, or return it to a caller who does.
        saved = None if self._fn_vjp is None else map_leaves(frozen_copy, value)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            if self._fn_vjp is None:
                raise self.layer._error("a backward pass through map(fn) needs map(fn, vjp=...)")
            d_value = without_unused_rows(self._fn_vjp(saved, d_output), d_output)
            return pull(self.layer, layer_pullback, d_value)

        return self._fn(value), pullback

    def _append_operations(self, builder: "StreamBuilder", x: Any) -> Any:
        x, fn = builder.add(self.layer, x), self._fn
        return x if builder.is_unfinished else builder.call(fn, (), x)
