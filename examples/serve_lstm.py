"""Serve an LSTM that was trained in PyTorch, pinned to one core, with no PyTorch installed.

Save the weights with safetensors.torch.save_file(model.state_dict(), "model.safetensors").
Each line of standard input holds one time step's features, and is answered at once with the
LSTM's output. The state carries on from line to line; an empty line starts a new sequence.
Spaces, tabs, commas or semicolons separate the features, and between semicolons a comma is the
decimal mark. A first line of column names is skipped.
"""

import argparse
import csv
import sys
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

import towercore as tc

FLOAT32_MAX = float(np.finfo(np.float32).max)


def split(line: str) -> list[str]:
    """Return the fields of a line, with points as their decimal marks."""
    if "\0" in line:
        raise ValueError("the input is not UTF-8 text; save it as UTF-8")
    separator = next((mark for mark in ";,\t" if mark in line), None)
    if separator is None:
        return line.split()
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    fields = [field.strip() for field in row]
    if "" in fields:
        raise ValueError(f"field {fields.index('') + 1} is empty")
    if separator == ";" and "." not in line:
        return [field.replace(",", ".") for field in fields]
    return fields


def is_number(field: str) -> bool:
    try:
        float(field)
    except ValueError:
        return False
    return True


def is_header(fields: list[str]) -> bool:
    # pandas numbers the columns that have no names. Two such numbers are likelier to be data.
    if len(fields) > 2 and fields == [str(column) for column in range(len(fields))]:
        raise ValueError(
            "0, 1, 2, ... is ambiguous: remove the line if it numbers the columns, "
            "or write 0.0 if it holds features"
        )
    if set(fields) == {"NA"}:  # R writes a row of missing values so.
        return False
    return not any(map(is_number, fields)) and any(f.lstrip('"')[:1].isalpha() for f in fields)


def features(fields: list[str]) -> NDArray[np.float32]:
    """Return one time step, of shape (1, features)."""
    for column, field in enumerate(fields, 1):
        if not is_number(field):
            if all(map(is_number, field.replace(",", " ").split())):
                raise ValueError(
                    f"field {column}, {field!r}, is ambiguous: use one kind of separator and one "
                    "decimal mark, and semicolons between numbers with decimal commas"
                )
            raise ValueError(f"field {column}, {field!r}, is not a number")
        if not abs(float(field)) <= FLOAT32_MAX:  # It would spoil the rest of the sequence.
            raise ValueError(f"field {column}, {field!r}, is not a finite float32")
    return np.array([fields], np.float32)


def serve(stream: tc.nn.Stream, lines: Iterable[str]) -> None:
    first = True
    for number, line in enumerate(lines, 1):
        if not line.strip() and "\t" not in line:  # Tabs alone separate empty fields.
            stream.reset()
            print(flush=True)
            continue
        try:
            fields = split(line)
            if first and is_header(fields):
                print(f"line {number}: skipped as a header", file=sys.stderr)
            else:
                print(*stream.step(features(fields))[0], flush=True)
        except (csv.Error, ValueError) as error:
            sys.exit(f"error: line {number}: {error}")
        first = False


def read_weights(path: str) -> dict[str, NDArray[np.generic]]:
    try:
        return load_file(path)
    except (AttributeError, TypeError) as error:  # NumPy has no bfloat16 and no float8.
        sys.exit(f"error: {path}: {error}; save model.float().state_dict()")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="a safetensors file")
    parser.add_argument("--prefix", default="", help="what the LSTM's names start with, as 'lstm.'")
    parser.add_argument("--device", default="/cpu:0", help="where to run (default: %(default)s)")
    parser.add_argument("--int8", action="store_true", help="quantize the weights to 8 bits")
    options = parser.parse_args()
    try:
        # Weights made inside the scope lie in the device's memory.
        with tc.device(options.device):
            weights = read_weights(options.weights)
            model = tc.nn.from_torch(weights, prefix=options.prefix, dtype=np.float32)
            stream = tc.nn.Stream(tc.nn.quantize(model, "int8") if options.int8 else model)
            print(f"serving on {tc.current_device()}", file=sys.stderr)
            # Numbers are ASCII, so only a header can hold the bytes of another encoding.
            with open(0, encoding="utf-8-sig", errors="replace", closefd=False) as lines:
                serve(stream, lines)
    except (OSError, SafetensorError, tc.TowercoreError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
