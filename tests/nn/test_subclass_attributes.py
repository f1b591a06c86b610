import numpy as np
import pytest
from support.cells import assert_same

from towercore import nn

LIKELY = ["rng", "mask", "weights", "table", "directions", "keras", "choose"]


@pytest.mark.parametrize("name", [prefix + name for name in LIKELY for prefix in ("", "_")])
def test_a_users_own_attributes_change_nothing(name):
    cells = [nn.LSTMCell("lstm", 3), nn.GRUCell("gru", 3)]
    rnn = nn.RNN("rnn", nn.StackedCell(None, cells))
    layers = [nn.Embedding("ids", 4, 3), rnn, nn.Linear("out", 2)]
    model, ids = nn.Sequential("model", layers), np.arange(4).reshape(2, 2)
    expected = model(ids)
    for layer in [*cells, *layers]:
        setattr(layer, name, "relu")
    for variable in model.parameters().values():
        variable.assign(variable.value)  # The layers pack their weights anew.
    assert_same(model(ids), expected)
