"""A reset goes to the cell's own zero state, and holds however a sequence is cut into chunks."""

import itertools

import numpy as np
import pytest
from support.cells import CELLS, assert_close, random_like

from towercore import nn
from towercore._kernels.arrays import map_leaves

X = np.random.default_rng(0).standard_normal((9, 4, 4))
MASK = np.array(
    [list(map(int, row)) for row in ["110011100", "001111111", "1" * 9, "0" * 9]], bool
).T
RESETS = np.array(
    [list(map(int, row)) for row in ["001000010", "100010000", "000100100", "000010000"]], bool
).T


def warm(cell):
    class Warm(type(cell)):
        def zero_state(self, batch_size, dtype=None):
            return map_leaves(lambda leaf: leaf + 0.5, super().zero_state(batch_size, dtype))

    cell.__class__ = Warm
    return cell


MAKERS = {
    "plain": lambda kind: CELLS[kind]("cell", 4),
    "warm": lambda kind: warm(CELLS[kind]("cell", 4)),
    "warm stack": lambda kind: warm(nn.StackedCell("s", [CELLS[kind](n, 4) for n in "ab"])),
    "warm in a pipeline": lambda kind: nn.StackedCell(
        "s", [nn.DeviceWrapper(None, warm(CELLS[kind](f"c{i}", 4)), f"SIM:{i}") for i in range(2)]
    ),
}
cells = pytest.mark.parametrize(
    ("maker", "kind"), [(maker, kind) for maker in MAKERS for kind in ("lstm_full", "user")]
)


@cells
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [9, 300])
def test_joined_sequences_give_what_each_gives_alone(maker, kind, reverse, steps):
    rng = np.random.default_rng(1)
    rnn = nn.RNN("rnn", MAKERS[maker](kind), reverse=reverse)
    x, dy = rng.standard_normal((2, steps, 2, 4))
    cuts = [[0, 3, 4, steps], [0, steps - 1, steps]]
    resets = np.stack([np.isin(np.arange(steps), own) for own in cuts], axis=1)
    (y, _), pullback = rnn.vjp(x, resets=resets)
    dx, grads = pullback(dy)
    total = dict.fromkeys(grads, 0)
    for row, own in enumerate(cuts):
        for part in (np.s_[a:b, row : row + 1] for a, b in itertools.pairwise(own)):
            (alone, _), pull = rnn.vjp(x[part])
            dx_alone, more = pull(dy[part])
            assert_close((y[part], dx[part]), (alone, dx_alone))
            total = {path: total[path] + more[path] for path in total}
    assert_close(grads, total)


@cells
@pytest.mark.parametrize(
    ("reverse", "cut"), [*((False, cut) for cut in range(10)), *((True, cut) for cut in (2, 5, 7))]
)
def test_chunks_give_what_the_whole_gives(maker, kind, reverse, cut):
    rng = np.random.default_rng(2)
    rnn = nn.RNN("rnn", MAKERS[maker](kind), reverse=reverse)
    whole, pullback = rnn.vjp(X, mask=MASK, resets=RESETS)
    dy, d_final = random_like(whole, rng)
    dx, _, d_initial = pullback(dy, d_final, wrt_state=True)
    early, late = [np.s_[:cut], np.s_[cut:]][:: -1 if reverse else 1]
    first, pull_first = rnn.vjp(X[early], mask=MASK[early], resets=RESETS[early])
    last, pull_last = rnn.vjp(
        X[late], mask=MASK[late], resets=RESETS[late], initial_state=first.state
    )
    assert_close((whole.output[early], whole.output[late], whole.state), (first.output, *last))
    dx_late, _, d_carried = pull_last(dy[late], d_final, wrt_state=True)
    dx_early, _, d_first = pull_first(dy[early], d_carried, wrt_state=True)
    assert_close((dx[early], dx[late], d_initial), (dx_early, dx_late, d_first))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_reset_at_or_past_the_length_is_ignored_under_a_mask_too(reverse):
    rnn = nn.RNN("rnn", warm(nn.GRUCell("gru", 4)), reverse=reverse)
    options = {"mask": MASK, "lengths": [4] * 4, "initial_state": X[0]}
    assert_close(rnn(X, resets=np.arange(36).reshape(9, 4) >= 16, **options), rnn(X, **options))
