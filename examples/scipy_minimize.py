"""Logistic regression with SciPy's optimizer, whose objective and gradient run on towers.

SciPy wants one flat vector, and the model wants named arrays: tc.pack and tc.unpack translate.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import expit

import towercore as tc

Array = NDArray[np.float64]


def summed_loss(params: dict[str, Array], shard: tuple[Array, Array]) -> tuple[float, Any]:
    x, y = shard
    logits = x @ params["weights"] + params["bias"]
    errors = expit(logits) - y
    loss = (np.logaddexp(0, logits) - y * logits).sum()
    return loss, {"weights": x.T @ errors, "bias": errors.sum()}


def fit(x: Array, y: Array, towers: int | None = None) -> Any:
    (start,), info = tc.pack({"weights": np.zeros(x.shape[1]), "bias": 0.0})
    with tc.MirroredStrategy(towers) as strategy:
        shards = strategy.distribute((x, y), axis=0)

        def objective(flat: Array) -> tuple[float, Array]:
            params = tc.unpack([flat], info)
            loss, grads = strategy.reduce(strategy.for_each_tower(summed_loss, params, shards))
            (gradient,), _ = tc.pack(grads)
            return loss / len(y), gradient / len(y)

        return tc.unpack([minimize(objective, start, jac=True, method="L-BFGS-B").x], info)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    features = rng.standard_normal((100_000, 3))
    labels = rng.random(100_000) < expit(features @ [2.0, -1.0, 0.5] + 1.0)
    fitted = fit(features, labels.astype(float))
    print("weights", fitted["weights"].round(1), "bias", fitted["bias"].round(1))
