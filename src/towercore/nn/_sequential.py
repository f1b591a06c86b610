"""`Sequential`, which chains layers and carries the state of the RNNs among them."""

from collections.abc import Callable, Iterable
from typing import Any

from towercore import _migration
from towercore.nn._foreign_states import state_advice
from towercore.nn._gradients import add_gradients
from towercore.nn._keywords import SHARED
from towercore.nn._layer import Layer, Mode, Pullback, as_layers
from towercore.nn._passing import inputs_for, pull
from towercore.nn._tuples import RNNTuple
from towercore.nn.program._forms import TupleForm
from towercore.nn.program._stream_builder import StreamBuilder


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
        self.layers = as_layers(self, layers)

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
                    d_output, more = pull(layer, layer_pullback, d_output)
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
        x, keywords = inputs_for(self, self.layers, x, options)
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
