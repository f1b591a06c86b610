from collections.abc import Callable, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import Structure

ACTIVATIONS: tuple[str | None, ...]
KINDS: tuple[str, ...]
MAX_INTEGER_DEPTH: int
CHUNK_ROWS: int
CHUNK_PRODUCTS: int
RING_ROWS: int
SEGMENT_ROWS: int
TILE_ROWS: int
UNPACKED_STEPS: int
UNPACKED_ROWS: int
LOAD_STATE: int
STORE_STATE: int
COPY: int
CONVERT: int
ADD: int
MULTIPLY: int
LOOK_UP: int
PRODUCT: int
CELL: int
CELL_BACKWARD: int
CALL: int
GRAPH: int
GATHER: int
MAP: int
FOLD: int
INNER_SEQUENCE: int
FILE_VERSION: int
MAX_FILE_BYTES: int
MAX_OPERATIONS: int
MAX_ITEMS: int

@final
class Stamp:
    is_void: bool
    def __init__(self, owner: object) -> None: ...
    def add(self, target: object, names: tuple[str, ...]) -> None: ...
    def holds(self, owner: object) -> bool: ...

@final
class Cache: ...

def cached(layer: object, key: object) -> Any: ...
def remember(layer: object, key: object, stamp: Stamp, value: object) -> None: ...

@final
class Packing:
    def __init__(
        self,
        variables: dict[Any, Any],
        pack: Callable[[dict[Any, Any]], object],
        encode: Callable[[dict[Any, Any]], bytes],
    ) -> None: ...
    @property
    def variables(self) -> dict[Any, Any]: ...
    def get(self) -> Any: ...
    def encode(self) -> bytes: ...

@final
class Saved:
    def __init__(self, contents: bytes) -> None: ...
    @property
    def values(self) -> list[tuple[int, int]]: ...
    @property
    def operations(self) -> list[tuple[int, int, int, int]]: ...
    @property
    def outputs(self) -> list[int]: ...
    @property
    def leaf_bytes(self) -> list[int]: ...
    @property
    def description(self) -> bytes: ...
    @property
    def num_ids(self) -> int: ...
    def detail(self, index: int) -> SavedDetail: ...

@final
class SavedDetail: ...

@final
class Panels:
    def __init__(
        self,
        matrix: NDArray[Any],
        bias: NDArray[Any] | None = None,
        activation: str | None = None,
        scales: NDArray[Any] | None = None,
    ) -> None: ...
    @property
    def depth(self) -> int: ...
    @property
    def cols(self) -> int: ...
    @property
    def activation(self) -> str | None: ...
    @property
    def has_bias(self) -> bool: ...
    @property
    def transposed(self) -> Panels: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...

def matmul(
    a: NDArray[Any],
    b: Panels,
    out: NDArray[Any],
    active: NDArray[Any] | None = None,
) -> None: ...
def outer_sums(
    a: NDArray[Any],
    b: NDArray[Any],
    out: NDArray[Any],
    b_sums: NDArray[Any] | None = None,
    active: NDArray[Any] | None = None,
) -> None: ...

@final
class Packed: ...

@final
class Weights:
    def __init__(
        self,
        values: dict[str, NDArray[Any]],
        kind: str,
        units: int,
        uses_relu: bool,
        forget_bias: float = 0,
        cell_clip: float | None = None,
        projection_clip: float | None = None,
    ) -> None: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...

@final
class Listing:
    def __init__(
        self,
        operations: list[Any],
        outputs: list[Any],
        program: object,
        schedule: object,
        is_backward: bool,
    ) -> None: ...
    @property
    def operations(self) -> list[Any]: ...
    @property
    def schedule(self) -> Any: ...
    @property
    def last_layer_call(self) -> int: ...
    def present_weights(self) -> list[Any]: ...

class ProgramRun:
    results: dict[int, Any]
    calls: dict[int, Any]
    @property
    def listing(self) -> Listing: ...
    @property
    def program(self) -> Any: ...
    @property
    def course(self) -> Any: ...
    @property
    def cost(self) -> int: ...
    @property
    def state(self) -> list[Any]: ...
    @property
    def first_state(self) -> list[Any]: ...
    def begin(
        self,
        program: Any,
        course: tuple[Any, ...],
        source: NDArray[Any],
        targets: list[NDArray[Any]],
        axes: int,
        state: Any,
        weights: list[Any] | None = None,
        forward: ProgramRun | None = None,
        gives_state: bool = True,
    ) -> None: ...
    def drive(self) -> None: ...
    def give(self, value: object, array: NDArray[Any]) -> None: ...
    def restart_from(self, starts: list[Any]) -> None: ...
    def view(self, value: object, start: int) -> NDArray[Any]: ...
    def lay_out(self, stages: list[Any], chunk_steps: int, depth: int) -> range: ...
    def advance(self, first: int, end: int, start: int) -> None: ...
    def complete(self) -> None: ...
    def finish(self) -> Any: ...
    def gradients(self, position: int) -> dict[str, NDArray[Any]]: ...

class ReshapedError(Exception): ...

@final
class Call:
    def __init__(
        self,
        function: Callable[..., Any],
        rest: tuple[Any, ...],
        arguments: list[Any],
        structure: Structure,
        position: int,
        batch_first: bool,
        frames: object,
        carrying: object,
    ) -> None: ...

@final
class Take:
    def __init__(
        self,
        position: int,
        call: int,
        split: Callable[[Any], list[Any]],
        values: list[Any],
        batch_first: bool,
        is_one_array: bool,
    ) -> None: ...

@final
class Slots:
    tables: list[Any] | None
    form: Any
    def __init__(self, total: int) -> None: ...
    @property
    def total(self) -> int: ...
    @property
    def count(self) -> int: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def choose(self, slots: object) -> None: ...
    def rows_in(self, table: NDArray[Any] | None) -> NDArray[Any] | None: ...
    def store(self, tables: list[Any], leaves: list[Any], widens: list[bool]) -> int: ...

@final
class StreamRun(ProgramRun):
    def __init__(self, slots: Slots, plan: object) -> None: ...

@final
class Server:
    def __init__(self, slots: Slots, planner: object) -> None: ...
    def advance(self, x: object, axes: int, slots: object, out: object) -> Any: ...

class Uncovered(Exception): ...

@final
class TensorLayer:
    def __init__(
        self,
        mode: str,
        inputs: int,
        units: int,
        projected: int,
        has_bias: bool,
        is_bidirectional: bool,
        batch_sizes: object,
    ) -> None: ...
    def forward(
        self, x: object, h: object, c: object, weights: Sequence[Any], keep: bool, max_threads: int
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None, NDArray[Any] | None]: ...
    def backward(
        self,
        x: object,
        weights: Sequence[Any],
        records: object,
        dy: object,
        dh: object,
        dc: object,
        wrt_x: bool,
        wrt_state: bool,
        wrt_weights: bool,
        max_threads: int,
    ) -> list[NDArray[Any] | None]: ...

def cross_entropy(
    logits: NDArray[Any],
    labels: NDArray[np.int64],
    scale: float,
    losses: NDArray[np.float64],
    gradient: NDArray[Any],
) -> None: ...
def add_rows(table: NDArray[Any], ids: NDArray[np.int64], values: NDArray[Any]) -> None: ...
def sum_squares(values: NDArray[Any]) -> float: ...

class Rule:
    def __init__(
        self,
        *,
        gradient_scale: float,
        rate: float,
        decay: float,
        beta1: float,
        beta2: float = 0,
        epsilon: float = 0,
        second_scale: float = 0,
    ) -> None: ...

def update(
    gradient: NDArray[Any],
    moments: list[NDArray[Any]],
    new_moments: list[NDArray[Any]],
    weights: list[NDArray[Any]],
    rules: list[Rule | None],
) -> list[NDArray[Any] | None]: ...
