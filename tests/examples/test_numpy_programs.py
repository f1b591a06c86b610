import runpy
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_kmeans_finds_the_centres_on_any_number_of_towers(capsys):
    program = runpy.run_path(str(EXAMPLES / "kmeans.py"), run_name="__main__")
    assert str(program["true_centres"]) in capsys.readouterr().out.replace("-0.", " 0.")
    points = program["data"][:1000]
    one, three = (program["kmeans"](points, points[:3], towers) for towers in (1, 3))
    np.testing.assert_allclose(one, three, atol=1e-12)


def test_scipy_recovers_the_model_on_any_number_of_towers(capsys):
    program = runpy.run_path(str(EXAMPLES / "scipy_minimize.py"), run_name="__main__")
    assert capsys.readouterr().out == "weights [ 2.  -1.   0.5] bias 1.0\n"
    x, y = program["features"][:1000], program["labels"][:1000] * 1.0
    one, three = (program["fit"](x, y, towers) for towers in (1, 3))
    np.testing.assert_allclose(one["weights"], three["weights"], atol=1e-9)
