"""Contests for whole ONNX files, against ONNX Runtime on the same file and one thread."""

import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import towercore as tc
from bench.contest import Contest, Contestant
from bench.recurrent import normal
from bench.serving import Caller, onnx_contestants, stepper

# The folder with the published files. Without it, only the model that is exported here is timed.
FOLDER = os.environ.get("TOWERCORE_TEST_MODELS")


class Model(NamedTuple):
    """`state_axis` is the axis of callers in the state, if the file can take several at once."""

    file: str | None
    frame: tuple[int, ...]
    state_axis: int | None = None
    options: dict[str, Any] = {}  # noqa: RUF012


MODELS = {
    "Silero VAD": Model(
        "silero_vad_16k_op15.onnx",
        (576,),
        1,
        {"shapes": {"input": (1, 576)}, "constants": {"sr": 16000}},
    ),
    "DTLN, first half": Model("dtln_1.onnx", (1, 257)),
    "DTLN, second half": Model("dtln_2.onnx", (1, 512)),
    "GTCRN": Model("gtcrn_simple.onnx", (257, 1, 2)),
    "Linear, 2 GRUs of 64 and LayerNorm": Model(None, (40,), 1),
}


class Small(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front, self.gru = torch.nn.Linear(40, 64), torch.nn.GRU(64, 64, 2)
        self.norm = torch.nn.LayerNorm(64)

    def forward(self, x: torch.Tensor, h: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        y, h = self.gru(self.front(x)[None], h)
        return self.norm(y[0]), h


def contents_of(model: Model) -> bytes:
    if model.file is not None:
        return Path(FOLDER or "", model.file).read_bytes()
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile() as file, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Small().eval(),
            (torch.zeros(1, 40), torch.zeros(2, 1, 64)),
            file.name,
            input_names=["x", "h"],
            dynamic_axes={"x": {0: "callers"}, "h": {1: "callers"}},
            opset_version=17,
            dynamo=False,
        )
        return file.read()


def with_open_batch(contents: bytes) -> bytes:
    """The file with its declared shapes erased, as a user might do by hand."""
    import onnx

    model = onnx.load_from_string(contents)
    del model.graph.value_info[:]
    for value in [*model.graph.input, *model.graph.output]:
        value.type.tensor_type.shape.dim[0].dim_param = "callers"
    return model.SerializeToString()


def caller_of(session: Any, x: np.ndarray, model: Model) -> Caller:
    """The session's first input is the data. The others are the constants and the states."""
    constants = {k: np.array(v) for k, v in model.options.get("constants", {}).items()}
    data, *states = [each for each in session.get_inputs() if each.name not in constants]

    def zeros(shape: list[Any]) -> np.ndarray:
        sizes = [len(x) if axis == model.state_axis else size for axis, size in enumerate(shape)]
        return np.zeros(sizes, np.float32)

    return Caller(session, {data.name: x, **constants}, {s.name: zeros(s.shape) for s in states})


def peers(contents: bytes, x: np.ndarray, model: Model) -> list[Contestant]:
    """Batched if the file allows, and otherwise in a loop; by plain calls and with bound arrays."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(contents, settings)
    batches = [x] if model.state_axis is not None else np.split(x, len(x))
    callers = [caller_of(session, batch, model) for batch in batches]
    return onnx_contestants(callers, lambda results: np.concatenate([r[0] for r in results]))


def loaded(contents: bytes, model: Model) -> tc.nn.RNNCell:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(contents)
        return tc.nn.load_onnx(path, **model.options)


def step(name: str, callers: int, erases_shapes: bool = False) -> Contest:
    """If it `erases_shapes`, the peer gets a file that was edited to take a batch."""
    model = MODELS[name]
    contents, x = contents_of(model), abs(normal(callers, *model.frame)) / 10
    ours = stepper(loaded(contents, model), x)
    if erases_shapes:
        contents, model = with_open_batch(contents), model._replace(state_axis=0)
    return Contest(ours, peers(contents, x, model), tolerance=1e-4)


def available() -> list[str]:
    return [name for name, model in MODELS.items() if FOLDER or model.file is None]
