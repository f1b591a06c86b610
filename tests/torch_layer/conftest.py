"""These tests import PyTorch as they are collected, so `make test` leaves the folder out."""

import importlib.util

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["*.py"]


@pytest.fixture
def only_on_kernels(monkeypatch):
    """The base class's `forward` then refuses towercore's modules."""
    from torch import nn

    for kind in (nn.LSTM, nn.GRU, nn.RNN):

        def forward(self, *args, own=kind.forward):
            assert not type(self).__module__.startswith("towercore")
            return own(self, *args)

        monkeypatch.setattr(kind, "forward", forward)
