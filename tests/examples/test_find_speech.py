import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.peer

SCRIPT = Path(__file__).parents[2] / "examples" / "find_speech.py"
RATE = 16000


@pytest.fixture
def find_speech(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["find_speech.py", *map(str, arguments)])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture
def loudness(tmp_path):
    """A model with Silero's inputs and outputs, for which speech is whatever is loud."""
    import onnx.parser

    text = """
        <ir_version: 8, opset_import: ["" : 15]>
        loudness (float[B, N] input, float[2, B, 128] state, int64 sr)
            => (float[B, 1] output, float[2, B, 128] stateN) {
            magnitudes = Abs(input)
            output = ReduceMean<axes = [1]>(magnitudes)
            stateN = Identity(state)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "loudness.onnx")
    return tmp_path / "loudness.onnx"


def write(name, samples, rate=RATE, subtype=None):
    import soundfile

    soundfile.write(name, samples, rate, subtype)
    return name


def bursts(frames, *spans):
    samples = np.zeros(frames * 512 + 100)
    for start, end in spans:
        samples[start * 512 : end * 512] = 0.9
    return samples


def test_each_file_gets_its_own_times(find_speech, loudness):
    files = [
        write("pauses.wav", bursts(125, (0, 25), (27, 50), (75, 77), (100, 126))),
        write("short.wav", bursts(60, (25, 50))),
        write("quiet.wav", bursts(10)),
        write("empty.wav", np.zeros(0)),
    ]
    assert find_speech(loudness, *files) == [
        "pauses.wav: 0.00-1.60, 3.20-4.00",
        "short.wav: 0.80-1.60",
        "quiet.wav: no speech",
        "empty.wav: no speech",
    ]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "FLOAT"])
@pytest.mark.parametrize("channels", [1, 2])
def test_mono_and_stereo_of_any_depth(find_speech, loudness, subtype, channels):
    samples = np.tile(bursts(60, (25, 50))[:, None], channels)
    assert find_speech(loudness, write("a.wav", samples, subtype=subtype)) == ["a.wav: 0.80-1.60"]


@pytest.mark.parametrize(
    ("model", "audio", "message"),
    [
        ("loudness.onnx", "fast.wav", "fast.wav has a sample rate of 44100 Hz"),
        ("loudness.onnx", "nan.wav", "nan.wav has samples that are not finite"),
        ("loudness.onnx", "loudness.onnx", "loudness.onnx cannot be read as audio"),
        ("loudness.onnx", "bare.raw", "bare.raw cannot be read as audio"),
        ("loudness.onnx", "missing.wav", "No such file.*missing.wav"),
        ("missing.onnx", "good.wav", "No such file.*missing.onnx"),
        ("good.wav", "good.wav", "cannot load good.wav"),
    ],
)
def test_bad_input_is_named(find_speech, loudness, model, audio, message):
    write("good.wav", bursts(3))
    write("fast.wav", bursts(3), 44100)
    write("bare.raw", bursts(3), subtype="PCM_16")
    write("nan.wav", np.full(600, np.nan), subtype="FLOAT")
    with pytest.raises(SystemExit, match=message):
        find_speech(model, "good.wav", audio)


@pytest.mark.skipif("TOWERCORE_TEST_MODELS" not in os.environ, reason="needs the published models")
def test_silero_finds_the_speech_in_a_recording(find_speech):
    import soundfile

    folder = Path(os.environ["TOWERCORE_TEST_MODELS"])
    samples = soundfile.read(folder / "noisy_speech.wav")[0]
    files = write("talk.wav", samples), write("silence.wav", 0 * samples[:RATE])
    assert find_speech(folder / "silero_vad_16k_op15.onnx", *files) == [
        "talk.wav: 0.58-3.49, 3.81-4.35, 4.51-6.82, 7.20-9.50",
        "silence.wav: no speech",
    ]
