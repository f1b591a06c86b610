"""The cells' equations in NumPy, a user's cell, and checks that the tests of cells share."""

import numpy as np

import towercore as tc
from towercore import nn
from towercore._kernels.arrays import flatten, map_leaves

BUILT_IN = {
    "tanh": lambda name, n: nn.BasicRNNCell(name, n),
    "relu": lambda name, n: nn.BasicRNNCell(name, n, activation="relu", recurrent_bias=True),
    "lstm": lambda name, n: nn.LSTMCell(name, n),
    "lstm_no_bias": lambda name, n: nn.LSTMCell(name, n, use_bias=False, forget_bias=1.0),
    "lstm_full": lambda name, n: nn.LSTMCell(
        name,
        n + 14,
        peepholes=True,
        projection=n,
        cell_clip=0.6,
        projection_clip=0.3,
        forget_bias=0.5,
        recurrent_bias=True,
    ),
    "lstm_relu": lambda name, n: nn.LSTMCell(name, n, activation="relu"),
    "gru_relu": lambda name, n: nn.GRUCell(name, n, activation="relu"),
    "gru_after": lambda name, n: nn.GRUCell(name, n),
    "gru_before": lambda name, n: nn.GRUCell(name, n, reset_after=False, recurrent_bias=True),
}


class Leaky(nn.RNNCell):
    """A user's cell whose state is a nested tree. `watch(phase)` is called in each step."""

    def __init__(self, name, units, watch=None):
        super().__init__(name)
        self.units, self.watch = units, watch

    def create_cell_without_context(self, mode, input_shape):
        weights = self.get_parameter("w", np.float64, (*input_shape, self.units))
        return BoundLeaky(weights, self.watch or (lambda phase: None))


class BoundLeaky(nn.BoundCell):
    def __init__(self, weights, watch):
        self.weights, self.watch = weights, watch
        self.output_shape = weights.shape[1:]
        self.state_shape = {"h": self.output_shape, "more": [(), None]}

    def step(self, x, state):
        self.watch("forward")
        h = np.tanh(x @ self.weights + 0.5 * state["h"] + state["more"][0][:, None])
        return h, {"h": h, "more": [h.mean(1), None]}, (x, h)

    def step_backward(self, saved, d_output, d_state):
        self.watch("backward")
        x, h = saved
        d = (d_output + d_state["h"] + d_state["more"][0][:, None] / h.shape[1]) * (1 - h * h)
        return d @ self.weights.T, {"h": 0.5 * d, "more": [d.sum(1), None]}, {"w": x.T @ d}


CELLS = {**BUILT_IN, "user": Leaky}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def reference_step(cell, x, state):
    """One step of a built-in cell, in float64."""
    p = {k.split("/")[-1]: v.value.astype(np.float64) for k, v in cell.parameters().items()}
    h = state.h if isinstance(cell, nn.LSTMCell) else state
    from_x = x @ p["kernel"] + p.get("bias", 0)
    from_h = h @ p["recurrent_kernel"] + p.get("recurrent_bias", 0)
    act = np.tanh if cell.activation == "tanh" else lambda values: values.clip(0)
    if isinstance(cell, nn.BasicRNNCell):
        h = act(from_x + from_h)
        return h, h
    if isinstance(cell, nn.GRUCell):
        r, z, _ = np.split(sigmoid(from_x + from_h), 3, 1)
        last = np.s_[:, 2 * cell.units :]
        if cell.reset_after:
            n = act(from_x[last] + r * from_h[last])
        else:
            n = act((from_x + (r * h) @ p["recurrent_kernel"] + p.get("recurrent_bias", 0))[last])
        h = (1 - z) * n + z * h
        return h, h
    i, f, g, o = np.split(from_x + from_h, 4, 1)
    peep_i, peep_f, peep_o = p.get("peepholes", (0, 0, 0))
    c = sigmoid(f + peep_f * state.c + cell.forget_bias) * state.c
    c = c + sigmoid(i + peep_i * state.c) * act(g)
    if cell.cell_clip:
        c = c.clip(-cell.cell_clip, cell.cell_clip)
    h = sigmoid(o + peep_o * c) * act(c)
    if cell.projection:
        h = h @ p["projection"]
    if cell.projection_clip:
        h = h.clip(-cell.projection_clip, cell.projection_clip)
    return h, nn.LSTMState(h, c)


def random_like(tree, rng):
    return map_leaves(lambda leaf: rng.uniform(-1, 1, leaf.shape).astype(leaf.dtype), tree)


def randomize(rnn, x, rng):
    """Build a driver with random parameters, biases included, and return a random state."""
    state = rnn(x).state
    for variable in rnn.parameters().values():
        variable.assign(random_like(variable.value, rng) / max(variable.shape[0], 4) ** 0.5)
    return random_like(state, rng)


def leaves(tree):
    return [leaf for leaf in flatten(tree)[0] if leaf is not None]


def assert_close(actual, expected, tolerance=1e-11):
    assert flatten(actual)[1].outline() == flatten(expected)[1].outline()
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_same(actual, expected):
    assert_close(actual, expected, 0)


def both_ways(rnn, x, **options):
    """Everything that a forward and a backward pass give, for seeded gradients of the results."""
    result, pullback = rnn.vjp(x, **options)
    d_output, d_state = random_like(result, np.random.default_rng(7))
    return result, *pullback(d_output, d_state, wrt_state=True)


def check_gradients(rnn, x, state, rng, **options):
    """Compare each gradient with a central difference along a random direction."""

    def run(x, state):
        with tc.MirroredStrategy(1, seed=3):  # the same dropout masks every time
            return rnn.vjp(x, initial_state=state, **options)

    result, pullback = run(x, state)
    cotangent = random_like(result, rng)
    dx, grads, d_state = pullback(*cotangent, wrt_state=True)

    def loss():
        pairs = zip(leaves(run(x, state)[0]), leaves(cotangent), strict=True)
        return sum((a * b).sum() for a, b in pairs)

    def check(name, value, write, gradient):
        start, direction, losses = value.copy(), rng.standard_normal(value.shape), []
        for step in (1e-6, -1e-6):
            write(start + step * direction)
            losses.append(loss())
        write(start)
        slope = (losses[0] - losses[1]) / 2e-6
        np.testing.assert_allclose((gradient * direction).sum(), slope, 1e-5, 1e-7, err_msg=name)

    for array, gradient in zip(leaves((x, state)), leaves((dx, d_state)), strict=True):
        check("an input", array, lambda new, array=array: np.copyto(array, new), gradient)
    assert grads.keys() == rnn.parameters().keys()
    for path, variable in rnn.parameters().items():
        check(path, variable.value, variable.assign, grads[path])
