import json
import subprocess
import sys

import pytest

import towercore as tc
from towercore.__main__ import main
from towercore._kernels import runtime


def test_the_text_has_what_a_bug_report_needs(capsys):
    main([])
    text = capsys.readouterr().out
    for word in ("nodes", "cores", "quota", "OpenMP", "BLAS", runtime.active_isa()):
        assert word in text
    assert all(device.name in text for device in tc.list_devices())


def test_json_from_the_command_line():
    command = [sys.executable, "-m", "towercore", "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)
    assert [(d["name"], tuple(d["cpus"]), d["node"]) for d in facts["devices"]] == [
        (d.name, d.cpus, d.node) for d in tc.list_devices()
    ]
    assert {"nodes", "cores", "quota", "isa", "openmp", "libraries"} <= facts.keys()


def test_an_unknown_option_gets_the_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--yaml"])
    assert "usage: towercore" in capsys.readouterr().err
