"""The choice of instruction set, and what must not depend on it."""

import platform
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import towercore as tc
from towercore._kernels import runtime

KERNELS = Path(__file__).parents[3] / "src" / "towercore" / "_kernels"


def test_the_widest_set_that_linux_reports_is_available():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("reads x86's flags from Linux")
    flags = set(Path("/proc/cpuinfo").read_text().split())
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= flags:
        assert runtime.available_isas() == ["avx512", "avx2", "baseline"]
    else:
        assert ("avx2" in runtime.available_isas()) == ({"avx2", "fma", "f16c"} <= flags)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "c16"])
def test_reductions_have_the_baselines_bits(isa, dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 5, 1003))
    inputs = list((real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype))

    def bits():
        results = [tc.reduce(inputs, op) for op in ("sum", "mean", "prod")]
        results += [
            tc.reduce(inputs, "mean", weights=[0.1, 3, 7, 1, 2]),
            *tc.all_reduce(inputs[:2]),
        ]
        return [result.tobytes() for result in results]

    got = bits()
    runtime.select_isa("baseline")
    assert got == bits()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["", "tc_madd_32", "tc_bypass_store", "TC_TILE_SUMS", "TC_HALF_LANES"]
)
def test_a_header_that_lacks_something_does_not_compile(tmp_path, name):
    header = (KERNELS / "simd/isa/portable.h").read_text()
    (tmp_path / "own.h").write_text(re.sub(rf"\b{name}\b", "renamed", header) if name else header)
    folders = [tmp_path, KERNELS / "simd/isa", KERNELS.parent / "include"]
    command = ["cc", "-fsyntax-only", '-DTC_ISA_HEADER="own.h"', *(f"-I{each}" for each in folders)]
    command += re.findall(r"-Werror=[\w-]+", (KERNELS / "meson.build").read_text())
    command += [KERNELS / f"simd/{source}.c" for source in ("float32", "reduce", "transpose")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert bool(result.returncode) == bool(name), result.stderr
    assert name in result.stderr
