"""Four published models on a recording, if TOWERCORE_TEST_MODELS names their folder."""

import os
import wave
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.onnx_graphs import assert_serves_as_onnx_runtime, session_of

FOLDER = Path(os.environ.get("TOWERCORE_TEST_MODELS", ""))
pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif(not FOLDER.name, reason="TOWERCORE_TEST_MODELS names no folder of models"),
]


def frames(size, hop):
    with wave.open(str(FOLDER / "noisy_speech.wav")) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / np.float32(32768)
    return sliding_window_view(samples, size)[::hop]


def check(name, features, **options):
    features = features.astype(np.float32)
    assert_serves_as_onnx_runtime(FOLDER / name, features, steps=300, slots=4, **options)


def test_silero():
    options = {"shapes": {"input": (1, 576)}, "constants": {"sr": 16000}}
    check("silero_vad_16k_op15.onnx", frames(576, 512), **options)


def test_the_first_stage_of_dtln():
    check("dtln_1.onnx", abs(np.fft.rfft(frames(512, 128))))


def test_the_second_stage_of_dtln():
    """Its input is the signal that the first stage has masked."""
    first, spectra = session_of(FOLDER / "dtln_1.onnx"), np.fft.rfft(frames(512, 128))
    data, carried = (each.name for each in first.get_inputs())
    state = np.zeros(first.get_inputs()[1].shape, np.float32)
    for spectrum in spectra:
        magnitudes = abs(spectrum).astype(np.float32)[None, None]
        mask, state = first.run(None, {data: magnitudes, carried: state})
        spectrum *= mask.ravel()
    check("dtln_2.onnx", np.fft.irfft(spectra))


def test_gtcrn():
    spectra = np.fft.rfft(frames(512, 256) * np.hanning(513)[:-1] ** 0.5)
    check("gtcrn_simple.onnx", np.stack([spectra.real, spectra.imag], -1))
