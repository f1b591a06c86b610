"""Random weights laid out as PyTorch's recurrent modules have them, and their equations."""

import numpy as np
from scipy.special import expit


def random_state_dict(kind, depth=1, directions=1, bias=True, projection=0, dtype=np.float64):
    """For 5 inputs and 7 hidden units."""
    rng = np.random.default_rng(0)
    width, outputs = 7 * {"RNN": 1, "GRU": 3, "LSTM": 4}[kind], projection or 7
    result = {}
    for layer in range(depth):
        shapes = {"weight_ih": (width, directions * outputs if layer else 5)}
        shapes["weight_hh"] = (width, outputs)
        if bias:
            shapes |= {"bias_ih": (width,), "bias_hh": (width,)}
        if projection:
            shapes["weight_hr"] = (projection, 7)
        for suffix in ["", "_reverse"][:directions]:
            for stem, shape in shapes.items():
                result[f"{stem}_l{layer}{suffix}"] = rng.uniform(-0.6, 0.6, shape).astype(dtype)
    return result


def _one_direction(kind, w, x):
    h, c, outputs = np.zeros((x.shape[1], w["weight_hh"].shape[1])), 0, []
    for step in x:
        a = step @ w["weight_ih"].T + w.get("bias_ih", 0)
        b = h @ w["weight_hh"].T + w.get("bias_hh", 0)
        if kind == "RNN":
            h = np.tanh(a + b)
        elif kind == "GRU":
            r, z, _ = np.split(expit(a + b), 3, -1)
            h = (1 - z) * np.tanh(np.split(a, 3, -1)[2] + r * np.split(b, 3, -1)[2]) + z * h
        else:
            i, f, g, o = np.split(a + b, 4, -1)
            c = expit(f) * c + expit(i) * np.tanh(g)
            h = expit(o) * np.tanh(c)
            h = h @ w["weight_hr"].T if "weight_hr" in w else h
        outputs.append(h)
    return np.stack(outputs)


def torch_formula(kind, state_dict, x):
    """The module's output from a zero state."""

    def named(suffix):
        return {k.removesuffix(suffix): v for k, v in state_dict.items() if k.endswith(suffix)}

    layer = 0
    while forward := named(f"_l{layer}"):
        outputs = [_one_direction(kind, forward, x)]
        if backward := named(f"_l{layer}_reverse"):
            outputs.append(_one_direction(kind, backward, x[::-1])[::-1])
        x, layer = np.concatenate(outputs, -1), layer + 1
    return x


def leaves(state):
    """A driver's state as a flat list: by depth, then direction, then h and c."""
    if isinstance(state, tuple | list):
        return [leaf for part in state for leaf in leaves(part)]
    return [state]


def shaped_like(state, flat):
    """The inverse of `leaves`, from an iterator."""
    if not isinstance(state, tuple):
        return next(flat)
    parts = [shaped_like(part, flat) for part in state]
    return type(state)(*parts) if hasattr(state, "_fields") else tuple(parts)


def by_cell(stacked):
    """``[h]`` or ``[h, c]``, each of shape (cells, batch, size), in the order of `leaves`."""
    return [np.asarray(part) for parts in zip(*stacked, strict=True) for part in parts]
