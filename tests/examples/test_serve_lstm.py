import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import save_file
from support.state_dicts import random_state_dict, torch_formula

import towercore as tc

SCRIPT = Path(__file__).parents[2] / "examples" / "serve_lstm.py"
COMMAND = [sys.executable, str(SCRIPT)]
X = np.random.default_rng(1).standard_normal((4, 1, 5))

spec = importlib.util.spec_from_file_location("serve_lstm", SCRIPT)
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)


def serve(*arguments, text):
    return subprocess.run(
        [*COMMAND, *arguments], input=text, capture_output=True, encoding="utf-8", timeout=60
    )


@pytest.fixture
def answers(capsys):
    model = tc.nn.from_torch(random_state_dict("LSTM"), dtype=np.float32)

    def answers(text):
        example.serve(tc.nn.Stream(model), text.splitlines(keepends=True))
        return capsys.readouterr().out.splitlines()

    return answers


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


def test_int8_serves_a_spreadsheets_file(tmp_path):
    weights = random_state_dict("LSTM", 2, dtype=np.float32)
    save_file(weights, tmp_path / "model")
    rows = "".join(";".join(map(str, x)).replace(".", ",") + "\r\n" for x in X[:, 0])
    result = serve(tmp_path / "model", "--int8", text="\ufeff" + rows)
    assert result.returncode == 0, result.stderr
    error = np.loadtxt(result.stdout.splitlines()) - torch_formula("LSTM", weights, X)[:, 0]
    assert 1e-5 < abs(error).max() < 0.05


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2,3,4e-1,5",
        "1.5, -2, 3, 4e-1, 5",
        "1.5\t-2\t3\t.4\t5",
        "1.5;-2;3;0.4;5",
        "1,5; -2; 3; 0,4; 5",
        '"1.5","-2","3","0.4","5"',
        "a b c d e\n1.5 -2 3 0.4 5",
        'wind speed,"T, °C",x1,x2,10m gust\n1.5,-2,3,0.4,5',
    ],
)
def test_every_way_to_write_a_line_gets_the_same_answer(answers, text):
    (expected,) = answers("1.5 -2 3 0.4 5")
    assert answers(text) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2,3,4,5,", "line 1: field 6 is empty"),
        ("a;b;c;d;e\n\n1; ;2;3;4;5", "line 3: field 2 is empty"),
        ("1\t\t2\t3\t4\t5", "line 1: field 2 is empty"),
        ("1 2 3 4 5\n\t\t\t\t\n", "line 2: field 1 is empty"),
        ("NA,NA,NA,NA,NA", "line 1: field 1, 'NA', is not a number"),
        ("1,5 2,5 3", "line 1: field 2, '5 2', is ambiguous"),
        ("1,5\t2,5\t3", "line 1: field 2, .* is ambiguous"),
        ("1.234;2,5;3;4;5", "line 1: field 2, '2,5', is ambiguous"),
        ('"1,234",2,3,4,5', "line 1: field 1, '1,234', is ambiguous"),
        ("0,1,2,3,4", "line 1: .* ambiguous: remove the line if it numbers the columns"),
        ("1 two 3 4 5", "line 1: field 2, 'two', is not a number"),
        ("1 2 3 4 5\na b c d e", "line 2: field 1, 'a', is not a number"),
        ("nan nan nan nan nan", "line 1: field 1, 'nan', is not a finite"),
        ("1 2 3 4 1e39", "line 1: field 5, '1e39', is not a finite"),
        ("1\0 \0002\0", "line 1: .* save it as UTF-8"),
        ("1 2 3 4 5\n1 2 3", "line 2: .*5.*3"),
    ],
)
def test_a_bad_line_is_named(answers, text, message):
    with pytest.raises(SystemExit, match=message):
        answers(text)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("missing", "", "No such file"),
        ("damaged", "", "header"),
        ("bidirectional", "", "(?i)bidirectional"),
        ("bfloat16", "", r"bfloat16.*model\.float"),
        ("plain", "1 2 3 4 5\n1,,2,3,4,5\n", "line 2: field 2 is empty"),
    ],
)
def test_errors_take_one_line(tmp_path, file, text, message):
    save_file(random_state_dict("LSTM"), tmp_path / "plain")
    save_file(random_state_dict("LSTM", directions=2), tmp_path / "bidirectional")
    (tmp_path / "damaged").write_bytes(b"not a safetensors file")
    header = b'{"weight_ih_l0":{"dtype":"BF16","shape":[1],"data_offsets":[0,2]}}'
    (tmp_path / "bfloat16").write_bytes(len(header).to_bytes(8, "little") + header + bytes(2))
    result = serve(tmp_path / file, text=text)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.search(message, result.stderr.splitlines()[-1])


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
