"""Find the speech in audio files with Silero's voice detector, and print its times in seconds.

The model is silero_vad.onnx, or silero_vad_16k_op15.onnx, from https://github.com/snakers4/silero-vad.
Each file has a slot of one stream, as each live caller would. It needs `onnx` and `soundfile`.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
import soundfile
from numpy.typing import NDArray

import towercore as tc

RATE = 16000
FRAME, CONTEXT = 512, 64  # Each step takes a frame of new samples, after some of the last frame's.
# Speech starts when its probability passes the first of these, and ends below the second.
STARTS_AT, ENDS_AT = 0.5, 0.35
LEAST_PAUSE_SECONDS, LEAST_SPEECH_SECONDS = 0.1, 0.25


def read_audio(path: str) -> NDArray[np.float32]:
    """The samples of a file, with its channels mixed to one."""
    with open(path, "rb") as file:
        try:  # Given a descriptor, soundfile tells the format by the contents, and not by the name.
            channels, rate = soundfile.read(
                file.fileno(), closefd=False, dtype="float32", always_2d=True
            )
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path} cannot be read as audio: {error.error_string}") from None
    if rate != RATE:
        raise ValueError(f"{path} has a sample rate of {rate} Hz: resample it to {RATE} Hz")
    if not np.isfinite(channels).all():
        raise ValueError(f"{path} has samples that are not finite")
    samples: NDArray[np.float32] = channels.mean(axis=1)
    return samples


def probabilities(model: tc.nn.Layer, recordings: list[NDArray[np.float32]]) -> list[list[float]]:
    """For each recording, how likely each of its frames is to be speech."""
    stream = tc.nn.Stream(model, slots=len(recordings))
    padded = [np.pad(samples, (CONTEXT, -len(samples) % FRAME)) for samples in recordings]
    results: list[list[float]] = [[] for _ in recordings]
    for start in range(0, max(map(len, recordings)), FRAME):
        ready = [slot for slot, samples in enumerate(recordings) if start < len(samples)]
        frames = np.stack([padded[slot][start : start + CONTEXT + FRAME] for slot in ready])
        for slot, (probability,) in zip(ready, stream.step(frames, slots=ready), strict=True):
            results[slot].append(probability)
    return results


def spans(frames: list[float], duration: float) -> Iterator[tuple[float, float]]:
    """The start and the end of each stretch of speech."""
    found: list[tuple[float, float]] = []
    is_speech = False
    for index, probability in enumerate(frames):
        if is_speech := probability >= (ENDS_AT if is_speech else STARTS_AT):
            start, end = index * FRAME / RATE, min(duration, (index + 1) * FRAME / RATE)
            if found and start - found[-1][1] < LEAST_PAUSE_SECONDS:
                start = found.pop()[0]
            found.append((start, end))
    return (span for span in found if span[1] - span[0] >= LEAST_SPEECH_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="Silero's ONNX file")
    parser.add_argument("audio", nargs="+", help="WAV files of 16 kHz, mono or stereo")
    options = parser.parse_args()
    try:
        recordings = [read_audio(path) for path in options.audio]
        shapes = {"input": (1, CONTEXT + FRAME)}
        model = tc.nn.load_onnx(options.model, shapes=shapes, constants={"sr": RATE})
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    results = probabilities(model, recordings)
    for path, samples, frames in zip(options.audio, recordings, results, strict=True):
        times = [f"{start:.2f}-{end:.2f}" for start, end in spans(frames, len(samples) / RATE)]
        print(f"{path}:", ", ".join(times) or "no speech")


if __name__ == "__main__":
    main()
