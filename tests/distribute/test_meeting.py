import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = HERE.parents[1] / "src" / "towercore" / "_kernels"


@pytest.mark.slow
def test_the_barrier_is_clean_under_thread_sanitizer(tmp_path):
    program = tmp_path / "stress"
    sources = [HERE / "meeting_stress.c", KERNELS / "system/meeting.c", KERNELS / "system/event.c"]
    flags = ["-O1", "-g", "-fsanitize=thread", "-pthread", "-Wall", "-Wextra", "-Werror"]
    includes = [f"-I{KERNELS}", f"-I{KERNELS.parent / 'include'}"]
    subprocess.run(
        ["cc", *flags, *includes, *sources, "-lm", "-o", program], check=True, timeout=100
    )
    # Older sanitizer runtimes cannot start under the wide address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "-R", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (result.returncode, result.stderr) == (0, "")
