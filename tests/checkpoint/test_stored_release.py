"""A checkpoint that a release wrote resumes as that release would have gone on."""

from pathlib import Path

import numpy as np
import pytest
from support.pickled import X, checkpoint_extra, checkpoint_optimizer, train

import towercore as tc


@pytest.fixture(params=["0.2.0", "0.3.0"])
def stored(request):
    return Path(__file__).with_name(f"{request.param}.safetensors")


def test_the_run_goes_on(stored):
    with tc.MirroredStrategy(2) as strategy:
        optimizer = checkpoint_optimizer()
        extra = tc.checkpoint.load(stored, optimizer.model, optimizer)
        assert (strategy.step, strategy.seed) == (1, 5)
        assert (optimizer.clip_norm, optimizer.weight_decay) == (0.1, 0.25)
        draws = strategy.for_each_tower(lambda: tc.current_tower_context().rng.random())
        assert draws.values == extra["draws"]
        outputs = [train(optimizer) for _ in extra["outputs"]]
    np.testing.assert_allclose(outputs, extra["outputs"], rtol=1e-9)


def test_extra_comes_back_whole(stored):
    extra = tc.checkpoint.load(stored, None)
    assert repr(extra["own"]) == repr(checkpoint_extra())
    np.testing.assert_equal(extra["grid"], X[0])
