import platform
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
KERNELS = HERE.parents[2] / "src" / "towercore" / "_kernels"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def assert_clean(folder, *arguments):
    program = folder / "stress"
    flags = ["-O1", "-g", "-fsanitize=thread", "-pthread", "-Wall", "-Werror", "-D_GNU_SOURCE"]
    includes = [f"-I{KERNELS}", f"-I{KERNELS.parent / 'include'}"]
    command = ["cc", *flags, *includes, *arguments, "-lm", "-o", program]
    subprocess.run(command, check=True, timeout=200)
    # Older sanitizer runtimes cannot start under the wide address randomisation of newer kernels.
    command = ["setarch", platform.machine(), "-R", program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, check=False)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_barrier_is_clean_under_thread_sanitizer(tmp_path):
    sources = KERNELS / "system/meeting.c", KERNELS / "system/event.c"
    assert_clean(tmp_path, HERE / "meeting_stress.c", *sources)


def test_pipes_are_clean_under_thread_sanitizer(tmp_path):
    sources = KERNELS / "drivers/pipes.c", KERNELS / "system/event.c"
    assert_clean(tmp_path, HERE / "pipe_stress.c", *sources)


def test_shared_memory_is_clean_under_thread_sanitizer(tmp_path):
    options = ['-DTC_ISA_HEADER="isa/portable.h"', '-DTC_DOT_HEADER="dot/portable.h"']
    options.append("-O0")  # which compiles the loops quickly
    options.append("-DWEIGHT_BITS=8")  # and the build compiles the same file again for 16
    wide = tmp_path / "int16.c"
    wide.write_text('#undef WEIGHT_BITS\n#define WEIGHT_BITS 16\n#include "simd/integers.c"\n')
    assert_clean(tmp_path, HERE / "link_stress.c", *options, wide, *KERNELS.glob("*/*.c"))
