"""Serve an LSTM that was trained in PyTorch, pinned to one core, with no PyTorch installed.

Save the weights with safetensors.torch.save_file(model.state_dict(), "model.safetensors").
Each line of standard input holds one time step's features, and is answered at once with the
LSTM's output. The state carries on from line to line; an empty line starts a new sequence.
"""

import argparse
import sys

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

import towercore as tc


def serve(rnn, lines):
    state = None
    for number, line in enumerate(lines, 1):
        if not line.strip():
            state = None
            print(flush=True)
            continue
        try:
            features = np.array(line.replace(",", " ").split(), np.float32)
            output, state = rnn(features.reshape(1, 1, -1), initial_state=state)
        except ValueError as error:
            sys.exit(f"error: line {number}: {error}")
        print(*output[0, 0], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", help="a safetensors file")
    parser.add_argument("--prefix", default="", help="what the LSTM's names start with, as 'lstm.'")
    parser.add_argument("--device", default="/cpu:0", help="where to run (default: %(default)s)")
    options = parser.parse_args()
    try:
        # Weights made inside the scope lie in the device's memory.
        with tc.device(options.device):
            weights = load_file(options.weights)
            rnn = tc.nn.from_torch(weights, prefix=options.prefix, dtype=np.float32)
            if not isinstance(rnn, tc.nn.RNN):
                sys.exit("error: a bidirectional model needs whole sequences, so it cannot stream")
            print(f"serving on {tc.current_device()}", file=sys.stderr)
            serve(rnn, sys.stdin)
    except (OSError, SafetensorError, tc.TowercoreError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
