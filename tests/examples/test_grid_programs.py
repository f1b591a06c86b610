"""Each program runs unchanged on threads and under mpiexec, and must give the serial answer."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse.linalg import spsolve
from support.ranks import launch

import towercore as tc

GRIDS = Path(__file__).parents[2] / "examples/grids"

pytestmark = pytest.mark.timeout(300)
everywhere = pytest.mark.parametrize("num_ranks", [0, 3], ids=["threads", "ranks"])


def run(num_ranks, program, *arguments, cwd):
    if num_ranks:
        return launch(num_ranks, GRIDS / program, *arguments, cwd=cwd)
    command = [sys.executable, GRIDS / program, *arguments]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)
    return result.returncode, result.stdout + result.stderr


@everywhere
def test_the_fft(num_ranks, tmp_path):
    result = run(num_ranks, "fft3d.py", "--size", "20", "--save", "out.npy", cwd=tmp_path)
    assert result == (0, "the strongest wave has the frequencies (3, 5, 7)\n")
    wave = runpy.run_path(str(GRIDS / "fft3d.py"))["noisy_wave"](20)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), np.fft.fftn(wave), atol=1e-9)


@everywhere
def test_the_blur(num_ranks, tmp_path):
    image = np.random.default_rng(0).integers(256, size=(301, 200, 3), dtype=np.uint8)
    np.save(tmp_path / "in.npy", np.asfortranarray(image) if num_ranks else image)
    assert run(num_ranks, "blur.py", "in.npy", "out.npy", cwd=tmp_path) == (0, "")
    assert np.array_equal(np.load(tmp_path / "out.npy"), ndimage.gaussian_filter(image, (2, 2, 0)))


@pytest.mark.slow
def test_the_blur_overwrites_no_file(tmp_path):
    np.save(tmp_path / "in.npy", np.ones((3, 3)))
    status, output = run(0, "blur.py", "in.npy", "./in.npy", cwd=tmp_path)
    assert (status, "exists already" in output) == (2, True)
    assert np.load(tmp_path / "in.npy").all()


@pytest.mark.peer
def test_the_heat_equation_restarts_on_other_towers(tmp_path):
    from matplotlib.image import imread

    def heat(num_ranks, steps, *arguments):
        status, output = run(num_ranks, "heat.py", "--steps", str(steps), *arguments, cwd=tmp_path)
        assert status == 0, output
        plate, done = tc.checkpoint.load(tmp_path / "heat.safetensors", None)
        assert done == steps
        return plate, output

    plate, _ = heat(0, 1, "--size", "41", "--towers", "1")
    assert np.ptp(plate) > 50
    for num_ranks, before, steps, grid in [(0, 1, 1102, (2, 2)), (2, 1102, 1201, (4, 2))]:
        for _ in range(before, steps):
            old = np.pad(plate, 1, "edge")
            around = old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:]
            plate = 0.2 * (plate + around)
        got, output = heat(num_ranks, steps, "--towers", "4")
        assert np.array_equal(got, plate)
        assert output.count(f"step {steps} on a grid of {grid}") == 1
        assert f"{steps}/{steps}" in output  # the progress bar
    brightness = imread(tmp_path / "heat.png")[..., :3].sum(-1)
    assert np.corrcoef(brightness.ravel(), plate.ravel())[0, 1] > 0.9


def example(name):
    return runpy.run_path(str(GRIDS / name))


def in_towers(count, function, *args):
    with tc.MirroredStrategy(count) as strategy:
        shards = strategy.distribute(args[0], 0)
        return strategy.gather(strategy.for_each_tower(function, shards, *args[1:]), 0)


@pytest.mark.parametrize("count", [1, 3, 7])
def test_the_solver_agrees_with_scipys(count):
    program = example("conjugate_gradients.py")
    matrix, rng = program["plate"](20)[1], np.random.default_rng(0)
    order, b = rng.permutation(matrix.shape[0]), rng.random(matrix.shape[0])
    for each in matrix, matrix[order][:, order]:
        x = in_towers(count, lambda own: program["solve"](*own), (each, b))
        np.testing.assert_allclose(x, spsolve(each, b), rtol=1e-8)


def test_particles_move_as_on_one_tower_and_end_in_their_strips():
    program = example("particles.py")
    alone, together = (
        in_towers(n, program["simulate"], program["scattered"](999), 30) for n in (1, 5)
    )
    assert (np.diff(program["strips_of"](together["place"], 5)) >= 0).all()
    np.testing.assert_equal({k: x[np.argsort(together["id"])] for k, x in together.items()}, alone)


def test_the_waves_are_those_of_the_whole_pond():
    program = example("shallow_water.py")
    height = program["splashes"](30)
    with tc.MirroredStrategy(6) as strategy:
        pond = strategy.shard(height, (0, 1), halo=1, boundary="wrap")
        strategy.for_each_tower(program["simulate"], pond, pond.num_splits, 50)
    u, v = np.zeros((2, 30, 30))
    for _ in range(50):
        u -= 0.5 * (np.roll(height, -1, 1) - height)
        v -= 0.5 * (np.roll(height, -1, 0) - height)
        height -= 0.5 * (u - np.roll(u, 1, 1) + v - np.roll(v, 1, 0))
    assert np.array_equal(pond.gather(), height)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("program", "option", "value"),
    [
        ("conjugate_gradients.py", "--size", "30"),
        ("particles.py", "--count", "5000"),
        ("shallow_water.py", "--size", "40"),
    ],
)
def test_threads_and_ranks_draw_one_picture(program, option, value, tmp_path):
    from matplotlib.image import imread

    for num_ranks in 0, 3:
        arguments = option, value, "--picture", f"{num_ranks}.png"
        status, output = run(num_ranks, program, *arguments, cwd=tmp_path)
        assert (status, output.count("\n")) == (0, 1), output
    pictures = imread(tmp_path / "0.png"), imread(tmp_path / "3.png")
    assert np.ptp(pictures[0][..., 0]) > 0.5
    assert np.mean(abs(pictures[0] - pictures[1]) > 0.02) < 0.01
