import codecs
import collections
import importlib.util
import itertools
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

SCRIPT = Path(__file__).parents[2] / "examples" / "char_lstm.py"
SMALL = ["--units", "16", "--batch", "7"]
TEXT = "The café's quick brown fox\njumps over the lazy dog.\n" * 40
FRENCH = "À Noël, le cœur de l\u2019élève naïf est déçu : « où ça ? » Voilà, ça coûte 5 €…\n"

spec = importlib.util.spec_from_file_location("char_lstm", SCRIPT)
demo = importlib.util.module_from_spec(spec)
spec.loader.exec_module(demo)
demo.tqdm.monitor_interval = 0  # or its thread outlives these tests


def held_out_loss(output):
    (loss,) = re.findall(r"held-out loss: (\S+)", output)
    return float(loss)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        demo.main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


def test_it_names_the_instruction_set(run, text, isa):
    assert f"instruction set {isa} " in run(text, *SMALL, "--steps=0")


def test_one_two_and_three_towers_agree(run, text):
    losses = [held_out_loss(run(text, *SMALL, "--steps=20", f"--towers={n}")) for n in (1, 2, 3)]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-4)
    assert losses[0] < held_out_loss(run(text, *SMALL, "--steps=0")) - 0.2


def test_the_loss_in_int8_is_close(run, text):
    output = run(text, *SMALL, "--steps=20", "--towers=2")
    (int8_loss,) = re.findall(r"(\S+) in int8", output)
    assert 0 < abs(float(int8_loss) - held_out_loss(output)) < 0.02


def test_the_same_seed_gives_the_same_bits_resumed_or_not(run, text):
    def weights(name, steps, seed=3):
        path = text.with_name(name)
        output = run(
            text, *SMALL, "--towers=2", "--steps", steps, "--seed", seed, "--checkpoint", path
        )
        return safetensors.numpy.load_file(path), output.partition("held-out")[2]

    expected = weights("first", 6)
    np.testing.assert_equal(weights("again", 6), expected)
    weights("resumed", 2)
    np.testing.assert_equal(weights("resumed", 6, seed=0), expected)  # the file has the seed
    assert weights("other", 6, seed=4)[1] != expected[1]


def test_a_checkpoint_of_another_text_is_refused(run, text):
    arguments = text, *SMALL, "--steps=1", "--checkpoint", text.with_name("run")
    run(*arguments)
    assert "resumed at step 1" in run(*arguments)
    text.write_bytes(TEXT.replace("q", "Q").encode())
    with pytest.raises(SystemExit, match="other characters"):
        run(*arguments)


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "cp1252"),
    ],
    ids=["utf-8", "bom", "utf-16-le", "utf-16-be", "cp1252"],
)
def test_every_encoding_gives_the_same_characters(text, bom, encoding, newline):
    for expected in [
        TEXT,
        FRENCH * 200,
        (FRENCH * 200)[: demo.MIN_CHARACTERS],
        "¿Qué pasó, señor? Ação não é solução. Größe: 5 m², ±2 °C.\n" * 30,
        "Hyvää päivää, älä määrää.\n" * 100,
        "1,2,3;é\n" * 400,
        "It was 21°C, and the yard measures 40m².\n" * 50,
        "One accent, far from the start.\n" * 500 + "Voilà.\n",
    ]:
        text.write_bytes(bom + expected.replace("\n", newline).encode(encoding))
        assert demo.read_text(text, "utf-8" if bom else encoding) == expected


def test_an_accent_is_joined_to_its_letter(text):
    text.write_bytes(TEXT.replace("é", "e\u0301").encode())
    assert demo.read_text(text) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "too short"),
        (FRENCH.encode(), f"too short: {len(FRENCH)} characters"),
        (FRENCH.encode("cp1252") * 200, "not utf-8 at byte .* --encoding"),
        ((FRENCH * 200 + "é").encode()[:-1], "not utf-8 at byte .* --encoding"),
        (bytes(range(256)) * 10, "not utf-8 at byte 128"),
        (("plain " * 400).encode("utf-16-le"), "null characters.* --encoding"),
    ],
    ids=["missing", "empty", "short", "cp1252", "cut", "binary", "no-bom"],
)
def test_a_bad_file_gets_one_line(run, tmp_path, data, message):
    path = tmp_path / "bad.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(SystemExit, match=message) as caught:
        run(path)
    assert "bad.txt" in caught.value.code
    assert "\n" not in caught.value.code


def test_the_shortest_text_and_more_towers_than_rows(run, text):
    text.write_bytes(TEXT[: demo.MIN_CHARACTERS].encode())
    assert held_out_loss(run(text, "--units=4", "--batch=1", "--towers=3", "--steps=2")) < 4


def test_two_mpi_ranks_are_one_job(run, text):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    if not mpiexec.exists():
        pytest.skip("needs the mpich wheel's mpiexec")
    arguments = [text, *SMALL, "--steps=5"]
    command = [mpiexec, "-n", "2", sys.executable, SCRIPT, *arguments, "--towers=1"]
    command += ["--checkpoint", text.with_name("run")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(" 0/5 ") == 1
    assert held_out_loss(result.stdout) == held_out_loss(run(*arguments, "--towers=2"))
    assert held_out_loss(result.stdout) == held_out_loss(
        run(*arguments, *command[-2:], "--towers=2")
    )


def bigram_entropy(text):
    """Of a character given the one before, in nats."""
    pairs, firsts = collections.Counter(itertools.pairwise(text)), collections.Counter(text[:-1])
    return -sum(n * math.log(n / firsts[a]) for (a, _), n in pairs.items()) / (len(text) - 1)


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("path", [None, *filter(None, [os.environ.get("TOWERCORE_TEST_TEXT")])])
def test_held_out_loss_falls_below_the_bigram_entropy(run, path):
    output = run(*([path] if path else []), "--steps=250")
    assert held_out_loss(output) < bigram_entropy(demo.read_text(path and Path(path)))


def test_the_encoding_flag(run, text):
    text.write_bytes((FRENCH * 200).encode("cp1252"))
    with pytest.raises(SystemExit, match="--encoding: 'klingon' is not a known encoding"):
        run(text, "--encoding", "klingon")
    assert demo.read_text(text, "windows-1252") == FRENCH * 200
