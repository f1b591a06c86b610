from pathlib import Path

import pytest
from support.ranks import launch


@pytest.mark.parametrize(
    ("num_ranks", "program"),
    [
        (2, "batch_checks.py"),
        pytest.param(3, "batch_checks.py", marks=pytest.mark.slow),
        pytest.param(2, "label_checks.py", marks=pytest.mark.peer),
    ],
)
def test_every_check_passes_on_every_rank(num_ranks, program):
    status, output = launch(num_ranks, str(Path(__file__).with_name(program)))
    assert status == 0, output
    assert all(f"rank {rank} passed" in output for rank in range(num_ranks)), output
