from pathlib import Path

import pytest
from support.ranks import launch


@pytest.mark.parametrize("num_ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_every_check_passes_on_every_rank(num_ranks, tmp_path):
    status, output = launch(
        num_ranks, str(Path(__file__).with_name("mirror_checks.py")), cwd=tmp_path
    )
    assert status == 0, output
    assert all(f"rank {rank} passed" in output for rank in range(num_ranks)), output
