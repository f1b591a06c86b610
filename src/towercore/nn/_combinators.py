"""Layers made of other layers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from towercore import _checks, _migration
from towercore._kernels.arrays import copy, map_leaves
from towercore.nn._foreign_states import state_advice
from towercore.nn._gradients import add_gradients, add_trees
from towercore.nn._keywords import SHARED
from towercore.nn._layer import Layer, Mode, Pullback, combinators
from towercore.nn._padding import with_usable_padding, without_unused_rows
from towercore.nn._tuples import RNNTuple
from towercore.nn.program._forms import TupleForm
from towercore.nn.program._stream_builder import StreamBuilder


def _members(owner: Layer, layers: Iterable[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable):
        raise owner._error(f"expected a list of layers, got {type(layers).__name__}")
    members = tuple(layers)
    if not members:
        raise owner._error("expected at least one layer")
    for member in members:
        if not isinstance(member, Layer):
            raise owner._error(f"expected a Layer, got {type(member).__name__}")
    return members


def _pull(layer: Layer, pullback: Pullback, d_output: Any) -> tuple[Any, ...]:
    """Run a pullback on a gradient that is shaped like the layer's whole output, or None."""
    if d_output is None:
        return None, {}
    if layer._recurrent and isinstance(d_output, RNNTuple):
        return pullback(d_output.output, d_state=d_output.state)
    return pullback(d_output)


def _for_each(
    owner: Layer, layers: Sequence[Layer], input: Any, options: dict[str, Any]
) -> tuple[Any, list[Any]]:
    """The input, and for each layer those of `lengths`, `resets` and `mask` that it needs.

    Padding in the input is replaced if it would spoil a layer that is no RNN.
    """
    # A Keras tensor carries its own mask, which the first layer's output would lose.
    if (
        (mask := getattr(input, "_keras_mask", None)) is not None
        and options.get("mask") is None
        and any(getattr(layer, "_keras_conventions", None) for _, layer in owner._walk())
    ):
        options = {**options, "mask": mask}
    given: list[dict[str, Any]] = [{} for _ in layers]
    for keyword, value in options.items():
        if keyword not in SHARED:
            raise owner._error(
                f"expected lengths or resets or mask, got {keyword}=; a Sequential carries states"
            )
        if value is None:
            continue
        for layer, keywords in zip(layers, given, strict=True):
            if layer._needs(keyword):
                keywords[keyword] = value
        if not any(keyword in keywords for keywords in given):
            raise owner._error(f"{keyword} needs an RNN among the layers")
    # Only layers that get the input itself read its padding, and an RNN skips that anyway.
    readers = layers if isinstance(owner, Concatenate) else layers[:1]
    if options and not all(layer._recurrent for layer in readers):
        input = with_usable_padding(owner, input, options.get("lengths"), options.get("mask"))
    return input, given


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
        self.first, self.second = _members(self, (first, second))

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        input, (first, second) = _for_each(self, (self.first, self.second), input, options)
        return self.second.forward(self.first.forward(input, mode, **first), mode, **second)

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        input, (first, second) = _for_each(self, (self.first, self.second), input, options)
        middle, first_pullback = self.first.vjp(input, mode, **first)
        output, second_pullback = self.second.vjp(middle, mode, **second)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            d_middle, more = _pull(self.second, second_pullback, d_output)
            d_input, grads = _pull(self.first, first_pullback, d_middle)
            return d_input, add_gradients(grads, more)

        return output, pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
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
        self.layers = _members(self, layers)

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        input, keywords = _for_each(self, self.layers, input, options)
        calls = zip(self.layers, keywords, strict=True)
        return [layer.forward(input, mode, **given) for layer, given in calls]

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        input, keywords = _for_each(self, self.layers, input, options)
        calls = zip(self.layers, keywords, strict=True)
        results = [layer.vjp(input, mode, **given) for layer, given in calls]
        outputs, pullbacks = zip(*results, strict=True)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            if not isinstance(d_output, list | tuple) or len(d_output) != len(pullbacks):
                raise self._error(f"expected a list of {len(pullbacks)} gradients, one per layer")
            d_input = None
            grads: dict[str, Any] = {}
            for branch in zip(self.layers, pullbacks, d_output, strict=True):
                d_branch, more = _pull(*branch)
                d_input = add_trees(d_input, d_branch, f"{self._label()}: the input's gradient")
                add_gradients(grads, more)
            return d_input, grads

        return list(outputs), pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        return [builder.add(layer, x) for layer in self.layers]


def _concatenate(*layers: Layer) -> Layer:
    """``a + b + c`` gives one flat list of outputs, and not a pair within a pair."""
    flat: list[Layer] = []
    for layer in layers:
        flat += layer.layers if type(layer) is Concatenate and layer.name is None else [layer]
    return Concatenate(None, flat)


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
        saved = None if self._fn_vjp is None else map_leaves(_frozen_copy, value)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            if self._fn_vjp is None:
                raise self.layer._error("a backward pass through map(fn) needs map(fn, vjp=...)")
            d_value = without_unused_rows(self._fn_vjp(saved, d_output), d_output)
            return _pull(self.layer, layer_pullback, d_value)

        return self._fn(value), pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        x, fn = builder.add(self.layer, x), self._fn
        return x if builder.is_unfinished else builder.call(fn, (), x)


def _frozen_copy(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf = copy(leaf) if type(leaf) is np.ndarray and not leaf.dtype.hasobject else leaf.copy()
        leaf.flags.writeable = False
    return leaf


class Sequential(Layer):
    """Runs layers one after another, and carries the state of the RNNs among them.

    With no RNN it returns the last layer's output. Otherwise it acts as an `RNN`: it takes
    `lengths`, `initial_state`, `resets` and `mask`, returns ``RNNTuple(output, state)``, and its
    pullback takes `d_state` and `wrt_state`. Each RNN passes on its output without its state. The
    state of several RNNs is a tuple with an item for each.

    Steps that `lengths` or `mask` skip may hold anything, even NaN or invalid ids, and reach no
    gradient. An RNN inside `map`, ``>>``, ``+`` or a layer of your own gets `lengths`, `resets` and
    `mask`, but its state is not carried. Such a layer must take those keywords and pass them on.

    Examples
    --------
    >>> rnn = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", 8))
    >>> model = tc.nn.Sequential("model", [rnn, tc.nn.Linear("out", 2)])
    >>> output, state = model(np.ones((5, 4, 3), np.float32))
    >>> output.shape, state.h.shape
    ((5, 4, 2), (4, 8))
    """

    _watched_attributes = ("layers",)

    def __init__(self, name: str | None, layers: Iterable[Layer]) -> None:
        super().__init__(name)
        self.layers = _members(self, layers)

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.sequential)

    @property
    def _recurrent(self) -> bool:  # type: ignore[override]
        return any(layer._recurrent for layer in self.layers)

    def forward_without_context(self, input: Any, mode: Mode, **options: Any) -> Any:
        return self._run(input, options, lambda layer, x, given: layer.forward(x, mode, **given))

    def vjp_without_context(self, input: Any, mode: Mode, **options: Any) -> tuple[Any, Pullback]:
        steps: list[tuple[Layer, Pullback]] = []

        def call(layer: Layer, x: Any, given: dict[str, Any]) -> Any:
            output, layer_pullback = layer.vjp(x, mode, **given)
            steps.append((layer, layer_pullback))
            return output

        def pullback(
            d_output: Any, d_state: Any = None, wrt_state: bool = False
        ) -> tuple[Any, ...]:
            if not self._recurrent and (d_state is not None or wrt_state):
                raise self._error("d_state and wrt_state need an RNN among the layers")
            if self._recurrent and isinstance(d_output, RNNTuple) and d_state is None:
                d_output, d_state = d_output
            d_states = self._split(d_state, "d_state")
            d_initial: list[Any] = []
            grads: dict[str, Any] = {}
            for layer, layer_pullback in reversed(steps):
                if layer._recurrent:
                    d_output, more, *rest = layer_pullback(
                        d_output, d_state=d_states.pop(), wrt_state=wrt_state
                    )
                    d_initial[:0] = rest
                else:
                    d_output, more = _pull(layer, layer_pullback, d_output)
                grads = add_gradients(more, grads)
            return (d_output, grads, _join(d_initial)) if wrt_state else (d_output, grads)

        return self._run(input, options, call), pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        first = len(builder.forms)
        for layer in self.layers:
            x = builder.add(layer, x)
        if len(parts := builder.forms[first:]) > 1:
            expected = f"a tuple of {len(parts)} states, one per RNN"
            builder.forms[first:] = [TupleForm(self._label(), expected, parts)]
        return x

    def _starting_state(self, rows: int) -> Any:
        with self._scope():
            carriers: list[Any] = [layer for layer in self.layers if layer._recurrent]
            return _join([each._starting_state(rows) for each in carriers])

    def _run(
        self, x: Any, options: dict[str, Any], call: Callable[[Layer, Any, dict[str, Any]], Any]
    ) -> Any:
        for keyword in options:
            if keyword not in SHARED and keyword != "initial_state":
                raise self._error(
                    f"expected lengths, initial_state, resets or mask, got {keyword}="
                )
        state = options.pop("initial_state", None)
        if state is not None and not self._recurrent:
            raise self._error("initial_state needs an RNN among the layers")
        initial = self._split(state, "initial_state")
        states: list[Any] = []
        x, keywords = _for_each(self, self.layers, x, options)
        for layer, given in zip(self.layers, keywords, strict=True):
            if layer._recurrent:
                x, state = call(layer, x, {**given, "initial_state": initial[len(states)]})
                states.append(state)
            else:
                x = call(layer, x, given)
        return RNNTuple(x, _join(states)) if states else x

    def _split(self, state: Any, label: str) -> list[Any]:
        """The state of each RNN among the layers. `_join` is the inverse."""
        count = sum([layer._recurrent for layer in self.layers])
        if state is None or count == 1:
            return [state] * count
        if type(state) not in (list, tuple) or len(state) != count:
            expected = f"a tuple of {count} states, one per RNN"
            raise self._error(f"{label}: expected {expected}{state_advice(state)}")
        return list(state)


def _join(states: list[Any]) -> Any:
    return states[0] if len(states) == 1 else tuple(states)


combinators.update(
    compose=lambda first, second: Compose(None, first, second), concatenate=_concatenate, map=Map
)
