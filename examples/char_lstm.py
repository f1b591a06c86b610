"""Train a two-layer character LSTM on a text file, on all your cores.

Under `mpiexec -n 2 python char_lstm.py` the ranks train as one job.
"""

import argparse
import io
import os
import sys
import time
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import webencodings
from numpy.typing import NDArray
from tqdm import tqdm

import towercore as tc
from towercore import nn

WINDOW = 64  # characters in a training sequence
MIN_CHARACTERS = 20 * (WINDOW + 1)  # so that the twentieth held out has a whole window
SAVE_EVERY = 100  # steps

Tokens = NDArray[np.intp]


def read_text(path: Path | None, encoding: str = "utf-8") -> str:
    """The file's text, with one form of each character and line end, or else Python's manual."""
    if path is None:
        return "\n".join(topics.values())
    remedy = "name its encoding with --encoding, such as windows-1252 or utf-16le"
    try:
        text, _ = webencodings.decode(path.read_bytes(), encoding, errors="strict")
    except LookupError:
        raise ValueError(f"--encoding: {encoding!r} is not a known encoding") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} at byte {error.start}; {remedy}"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not text, since it has null characters; {remedy}")
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    if len(text) < MIN_CHARACTERS:
        raise ValueError(f"{path} is too short: {len(text)} characters, need {MIN_CHARACTERS}")
    return text


def make_model(num_characters: int, units: int) -> nn.Layer:
    # A wrapper that names no device runs its cell on the device of whichever tower calls it.
    cells = [nn.DeviceWrapper(None, nn.LSTMCell(f"lstm{i}", units)) for i in range(2)]
    embedding = nn.Embedding("embedding", num_characters, 64)
    rnn = nn.RNN("rnn", nn.StackedCell("stack", cells))
    model = nn.Sequential("char_lstm", [embedding, rnn, nn.Linear("logits", num_characters)])
    return model.build(np.zeros((1, 1), int))


def windows(tokens: Tokens, starts: NDArray[np.integer]) -> Tokens:
    """A (time, batch) array: the inputs, and one more character for the last label."""
    return tokens[starts + np.arange(WINDOW + 1)[:, None]]


def mean_over_towers(loss: float, count: float) -> float:
    ctx = tc.current_tower_context()
    assert ctx is not None
    return float(ctx.all_reduce(loss, "mean", weight=count))


def train_step(model: nn.Layer, optimizer: nn.Adam, shard: Tokens) -> float:
    (logits, _), pullback = model.vjp(shard[:-1])
    loss, d_logits, count = nn.softmax_cross_entropy(logits, shard[1:])
    optimizer.apply(pullback(d_logits)[1], weight=count)  # packs, all-reduces, unpacks, updates
    return mean_over_towers(loss, count)


def evaluate(model: nn.Layer, shard: Tokens) -> float:
    logits, _ = model(shard[:-1], nn.Mode.EVALUATION)
    loss, _, count = nn.softmax_cross_entropy(logits, shard[1:])
    return mean_over_towers(loss, count)


def sample(
    model: nn.Layer,
    alphabet: str,
    token: np.intp,
    rng: np.random.Generator,
    length: int = 300,
    temperature: float = 0.7,
) -> str:
    """Text that follows `token`. Gumbel noise makes each argmax a draw from the softmax."""
    state, characters = None, []
    for _ in range(length):
        logits, state = model([[token]], initial_state=state)
        token = np.argmax(logits[0, 0] / temperature + rng.gumbel(size=len(alphabet)))
        characters.append(alphabet[token])
    return "".join(characters)


def train(strategy: tc.DistributionStrategy, text: str, args: argparse.Namespace) -> None:
    codes, tokens = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    alphabet = "".join(map(chr, codes))
    training, rest = np.split(tokens, [len(tokens) - len(tokens) // 20])
    starts = np.linspace(0, len(rest) - WINDOW - 1, min(len(rest) // WINDOW, 512), dtype=int)
    held_out = strategy.distribute(windows(rest, starts), axis=1)
    leader = 0 in held_out.tower_ids  # under MPI, one rank speaks for all
    say = print if leader else lambda *_: None
    elsewhere = ["other ranks' cores"] * (strategy.num_towers > len(strategy.devices))
    say(f"{strategy.num_towers} tower(s) on", ", ".join([*map(str, strategy.devices), *elsewhere]))
    say(*next(row for row in tc.device_report().splitlines() if "instruction set" in row).split())
    say(f"{len(text):,} characters, {len(alphabet)} distinct")

    def on_towers(function: Callable[..., float], *arguments: Any) -> float:
        return float(strategy.for_each_tower(function, *arguments).values[0])

    model = make_model(len(alphabet), args.units)
    optimizer = nn.Adam(model, clip_norm=1.0)
    if args.checkpoint and args.checkpoint.exists():
        if tc.checkpoint.load(args.checkpoint, model, optimizer) != {"alphabet": alphabet}:
            raise ValueError(f"{args.checkpoint} was trained on a text with other characters")
        say(f"resumed at step {strategy.step}")
    elif args.checkpoint:  # fail now, rather than after training, if it cannot be written
        tc.checkpoint.save(args.checkpoint, model, optimizer, extra={"alphabet": alphabet})

    steps = range(strategy.step, args.steps)
    start = time.perf_counter()
    with tqdm(steps, unit="step", disable=not (leader and steps)) as bar:
        for step in bar:
            # A batch depends only on the seed and the step, so a resumed run sees the same ones.
            rng = np.random.default_rng([strategy.seed, step])
            batch = windows(training, rng.integers(len(training) - WINDOW, size=args.batch))
            optimizer.learning_rate = 6e-3 / (1 + step / 400)
            loss = on_towers(train_step, model, optimizer, strategy.distribute(batch, axis=1))
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if args.checkpoint and (strategy.step % SAVE_EVERY == 0 or step == steps[-1]):
                tc.checkpoint.save(args.checkpoint, model, optimizer, extra={"alphabet": alphabet})
    if steps:
        speed = len(steps) * args.batch * WINDOW / (time.perf_counter() - start)
        say(f"speed: {speed:,.0f} characters per second")
    small = nn.quantize(model, "int8")
    loss, int8_loss = (on_towers(evaluate, each, held_out) for each in (model, small))
    say(f"held-out loss: {loss:.6f} nats per character, and {int8_loss:.6f} in int8")
    say("sample:", sample(model, alphabet, tokens[0], np.random.default_rng(strategy.seed)))


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file (default: Python's documentation)")
    add("--towers", type=at_least(1), help="towers in each process (default: one per core)")
    add("--steps", type=at_least(0), default=500, help="stop at this step (default: %(default)s)")
    add("--batch", type=at_least(1), default=32, help="sequences a step (default: %(default)s)")
    add("--units", type=at_least(1), default=256, help="size of a layer (default: %(default)s)")
    add("--seed", type=at_least(0), default=0, help="for weights, batches and the sample")
    add("--encoding", default="utf-8", help="that of the text, unless it starts with a BOM")
    add("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    args = parser.parse_args(argv)

    under_mpi = {"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"} & os.environ.keys()
    make_strategy = tc.mpi.MPIStrategy if under_mpi else tc.MirroredStrategy
    packer = tc.AggregateSmallTensorsPacker()
    try:
        with make_strategy(devices=args.towers, packer=packer, seed=args.seed) as strategy:
            train(strategy, read_text(args.text, args.encoding), args)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The sample may not fit the terminal's encoding.
    main()
