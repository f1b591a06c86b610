import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from support.state_dicts import random_state_dict, torch_formula

import towercore as tc

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "examples" / "serve_lstm.py")]
X = np.random.default_rng(1).standard_normal((4, 1, 5))


def serve(*arguments, text):
    return subprocess.run(
        [*COMMAND, *arguments], input=text, capture_output=True, text=True, timeout=60
    )


def test_answers_each_line_on_its_core_without_pytorch(tmp_path):
    weights = random_state_dict("LSTM", 2, dtype=np.float32)
    save_file({f"lstm.{key}": value for key, value in weights.items()}, tmp_path / "model")
    (tmp_path / "torch.py").write_text("raise ImportError('PyTorch is not installed')")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    with subprocess.Popen(
        [*COMMAND, tmp_path / "model", "--prefix", "lstm."],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "PYTHONPATH": path},
    ) as server:

        def ask(features):
            print(*features, file=server.stdin, flush=True)
            return np.array(server.stdout.readline().split(), float)

        for _ in range(2):
            answers = [ask(step) for step in X[:, 0]]
            assert_allclose(answers, torch_formula("LSTM", weights, X)[:, 0], atol=1e-5)
            assert ask([]).size == 0
        if hasattr(os, "sched_getaffinity"):
            assert os.sched_getaffinity(server.pid) == set(tc.list_devices()[0].cpus)
    assert server.returncode == 0


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("missing", "", "No such file"),
        ("damaged", "", "header"),
        ("bidirectional", "", "cannot stream"),
        ("plain", "1 2 3 4 5\n1 2 3\n", "line 2: rnn/l0: expected an input of 5 features, got 3"),
        ("plain", "one two\n", "line 1: could not convert"),
    ],
)
def test_errors_take_one_line(tmp_path, file, text, message):
    save_file(random_state_dict("LSTM"), tmp_path / "plain")
    save_file(random_state_dict("LSTM", directions=2), tmp_path / "bidirectional")
    (tmp_path / "damaged").write_bytes(b"not a safetensors file")
    result = serve(tmp_path / file, text=text)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert message in result.stderr.splitlines()[-1]


@pytest.mark.peer
def test_serves_a_file_that_pytorch_wrote(tmp_path):
    import safetensors.torch
    import torch

    torch.manual_seed(0)
    module = torch.nn.LSTM(5, 7, 2)
    safetensors.torch.save_file(module.state_dict(), tmp_path / "model")
    result = serve(tmp_path / "model", text="\n".join(",".join(map(str, x)) for x in X[:, 0]))
    expected = module(torch.from_numpy(X).float())[0][:, 0].detach()
    assert_allclose(np.loadtxt(result.stdout.splitlines()), expected, atol=1e-4)
