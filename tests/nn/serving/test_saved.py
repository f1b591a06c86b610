"""Stored files open in every later release, and damaged ones are refused or do no harm.

TOWERCORE_TEST_MUTATIONS sets how many damaged copies of each stored file are tried.
"""

import json
import os
import pickle
import random
import struct

import numpy as np
import pytest
from support import c_api
from support.c_api import DAMAGED_FILE, NEWER_FILE, OK, TOO_LARGE, CStream
from support.saved_streams import (
    ROWS,
    STORED,
    Parsed,
    at,
    end_to_end,
    frames,
    repaired,
    stored_cell,
)

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore.nn.program import _file

MUTATIONS = int(os.environ.get("TOWERCORE_TEST_MUTATIONS", "200"))

names = pytest.mark.parametrize("name", ROWS)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "damaged.stream"


def parsed(name):
    return Parsed((STORED / f"{name}.stream").read_bytes())


def assert_as_stored(rows, name, first_step=0):
    with np.load(STORED / "outputs.npz") as outputs:
        expected = outputs[name][first_step:]
    np.testing.assert_allclose(rows, expected, atol=1e-12 if name == "cells" else 1e-5, strict=True)


@names
def test_a_stored_file_gives_its_outputs(name, isa):
    xs = frames(name, 4, 2)
    assert_as_stored(end_to_end(nn.Stream.load(STORED / f"{name}.stream", 2).run(xs), 2), name)
    with CStream(STORED / f"{name}.stream", 2) as stream:
        assert_as_stored([stream.step(x) for x in end_to_end(xs, 2)], name)


def test_a_stored_file_keeps_the_form_of_its_state():
    lstm, *others = nn.Stream.load(STORED / "cells.stream").state
    assert [a.shape for a in (lstm.h, lstm.c, *others)] == [(1, 2), (1, 3), *[(1, 2)] * 3]
    state = nn.Stream.load(STORED / "graph.stream").state
    assert {name: a.shape for name, a in state.items()} == {"h": (1, 1, 2), "past": (1, 2, 2)}


def test_stored_pickles_that_hold_the_format(isa):
    outputs = nn.Stream(stored_cell(), 2).run(frames("graph", 4, 2))
    assert_as_stored(end_to_end(outputs, 2), "graph")
    stream = pickle.loads((STORED / "loaded_stream.pickle").read_bytes())
    assert_as_stored(end_to_end(stream.run(frames("cells", 4, 2)[1:]), 2), "cells", 1)


def test_the_stored_files_hold_all_that_the_format_has():
    choices = {
        "list": [3, 4, 6, 7, 8, 11, 12],
        "graph": [7, 12, 13, 14, 15],
        "function": range(19),
        **dict.fromkeys(["cell", "cell format", "product format", "activation"], range(4)),
        **dict.fromkeys(["batched", "reversed"], range(2)),
    }
    expected = {(what, number) for what, numbers in choices.items() for number in numbers}
    expected |= {("fold", 0, 0), ("fold", 0, 1), ("fold", 1, 0)}
    expected |= {"projection", "bias", "recurrent_bias", "peepholes", "scales", "constants"}
    assert expected - set().union(*[parsed(name).seen for name in ROWS]) == set()


def assert_refused(contents, path, message, status=DAMAGED_FILE):
    path.write_bytes(contents)
    with pytest.raises(tc.InvalidArgumentError, match=f"Stream.load: cannot use .*{message}"):
        nn.Stream.load(path)
    with CStream(path, 1) as stream:
        assert stream.status == status


def test_a_damaged_header_or_length(path):
    contents = parsed("cells").contents
    for other in (b"", contents[:23], b"PK" + contents[2:]):
        assert_refused(other, path, "is no saved stream: it does not start with TCSTREAM")
    for other in (contents[:24], contents[:-1], contents + bytes(8)):
        assert_refused(other, path, "damaged.*another length")
    assert_refused(repaired(contents + bytes(8)), path, "goes on after its end")
    assert_refused(repaired(contents[:-8]), path, "ends too soon")
    assert_refused(contents[:8] + bytes(4) + contents[12:], path, "version is 0")
    for offset in (12, 24, 1000, len(contents) - 1):
        flipped = bytearray(contents)
        flipped[offset] ^= 1
        assert_refused(flipped, path, "damaged.*checksum is wrong")


def test_a_newer_file_is_known_by_its_version_alone(path):
    contents = b"TCSTREAM" + struct.pack("<I", kernels.FILE_VERSION + 1) + b"anything at all"
    assert_refused(contents, path, "saved by a later version", NEWER_FILE)


def test_a_file_past_the_limit_is_not_read(path):
    path.touch()
    os.truncate(path, 2**31 + 1)
    with pytest.raises(tc.InvalidArgumentError, match="at most 2 GiB"):
        nn.Stream.load(path)
    assert CStream(path, 1).status == TOO_LARGE


@pytest.mark.parametrize(
    ("name", "number", "value", "message"),
    [
        ("cells", "kind", 10, "out of place"),
        ("cells", "position", 1, "out of range"),
        ("cells", "size", 2, "another size"),
        ("cells", "num_ids", 6, "wrong size"),
        ("cells", "output", 0, "out of range"),
        ("cells", "cell", 2, "wrong size"),
        ("graph", "state", 10**6, "outside the arena"),
        ("graph", "after", 2**63, "out of range"),
        ("graph", "stride", 5, "product does not fit"),
        ("graph", "steps", 4, "cell does not fit"),
        ("graph", "function", 19, "out of range"),
    ],
)
def test_a_wrong_number(name, number, value, message, path):
    assert_refused(parsed(name).with_number(number, value), path, message)


@pytest.mark.parametrize(("table", "message"), [("stretches", "a copy"), ("taps", "a sum")])
def test_a_table_that_points_outside(table, message, path):
    file = parsed("graph")
    start = next(start for start, _, name in file.arrays if name == table)
    contents = file.with_bytes(start + 4, struct.pack("<i", 10**6))
    assert_refused(contents, path, f"{message} reads outside")


def in_list(size, position, itemsize=4):
    return _file.IN_LIST, size, itemsize, position


def in_arena(size):
    return _file.IN_ARENA, size, 4, 0


def file_of(*operations, source=(1, 4)):
    return _file.whole_file(source, operations, [1], b"")


def graph_file(operations, num_states=0):
    """A small file whose graph has the largest arena, and states as large as that."""
    head = _file.operation(kernels.GRAPH, in_list(1, 0), in_list(1, 0), in_list(1, 1))
    ports = _file.numbers(2**24, 0, 0, num_states, *[2**24, 0, 0] * num_states, 0, 0)
    return file_of(head + ports + _file.numbers(len(operations)) + b"".join(operations))


def test_a_small_file_cannot_ask_for_much_memory(path):
    def repeated(size, position):
        head = _file.operation(
            kernels.GATHER, in_list(1, 0), in_list(1, 0), in_list(size, position)
        )
        return head + _file.numbers(1) + _file.array(np.int32([0, 0, 0, size]))

    assert_refused(file_of(repeated(2**24 + 1, 1)), path, r"2\^24 items", TOO_LARGE)
    many = [repeated(2**24, position) for position in range(1, 5)]
    assert_refused(file_of(*many), path, r"2\^26 items", TOO_LARGE)
    assert_refused(graph_file([], num_states=4), path, r"2\^26 items", TOO_LARGE)
    batch, weights = 2**20, dict.fromkeys(["kernel", "recurrent_kernel"], np.ones((1, 1), "f"))
    head = _file.operation(kernels.INNER_SEQUENCE, *map(in_arena, [batch, batch, 2 * batch]))
    cell = _file.encode_cell((kernels.KINDS[0], 1, False), weights)
    assert_refused(graph_file([head + _file.numbers(1, batch, 0) + cell]), path, "batch", TOO_LARGE)


def test_a_small_file_cannot_ask_for_much_work(path):
    head = _file.operation(kernels.FOLD, *[in_arena(2**24)] * 3)
    fold = head + _file.numbers(0, 0, 1, 64, 2**24) + _file.array(np.zeros(64, np.int32))
    head = _file.operation(kernels.MAP, *[in_arena(2**24)] * 3)
    for operations in ([fold], [head + _file.numbers(0)] * 33):
        assert_refused(graph_file(operations), path, r"2\^33 multiply-adds", TOO_LARGE)


def test_a_graph_reads_only_what_it_has_written(path):
    written, unwritten, whole = in_arena(1), (_file.IN_ARENA, 1, 4, 1), in_arena(3)
    target, one = (_file.IN_ARENA, 1, 4, 2), np.ones((1, 1), "f")
    gather = _file.numbers(1) + _file.array(np.int32([0, 1, 0, 1]))
    product = _file.numbers(1, 0) + _file.encode_product(None, {"kernel": one})

    def fold(has_weights, tap):
        return _file.numbers(0, has_weights, 1, 1, 1) + _file.array(np.int32([tap]))

    for operation in [
        _file.operation(kernels.MAP, written, unwritten, target) + _file.numbers(0),
        _file.operation(kernels.MAP, written, written, written) + _file.numbers(0),
        _file.operation(kernels.GATHER, whole, whole, target) + gather,
        _file.operation(kernels.PRODUCT, unwritten, unwritten, target) + product,
        _file.operation(kernels.FOLD, whole, whole, target) + fold(0, 1),
        _file.operation(kernels.FOLD, whole, unwritten, target) + fold(1, 0),
    ]:
        assert_refused(graph_file([operation]), path, "has not written")
    file = parsed("graph")
    for port in ("from", "to", "after"):
        larger = Parsed(file.with_number("arena", 2000))
        assert_refused(larger.with_number(port, 1900), path, "has not written")


def test_ids_are_not_also_read_as_floats(path):
    ids = in_list(1, 0, 8)
    table = _file.encode_table({"table": np.ones((2, 1))})
    look_up = _file.operation(kernels.LOOK_UP, ids, ids, in_list(1, 1, 8)) + table
    add = _file.operation(kernels.ADD, in_list(1, 1, 8), ids, in_list(1, 2, 8))
    assert_refused(file_of(look_up, add, source=(1, 8)), path, "ids are read as floats")


def test_int16_weights_whose_sums_would_overflow(path):
    kernel = np.zeros((3, 70), np.int16)
    kernel[:, 69] = 30000
    record = _file.encode_product(None, {"kernel": kernel, "kernel_scale": np.ones(70, "f")})
    head = _file.operation(kernels.PRODUCT, in_list(3, 0), in_list(3, 0), in_list(70, 1))
    contents = file_of(head + _file.numbers(1, 3) + record, source=(3, 4))
    assert_refused(contents, path, "too large for sums in 32 bits")


def nested(kind, tree, levels):
    return nested(kind, [kind, [tree]], levels - 1) if levels else tree


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("input", lambda _: ["array", [2], 8]),
        ("input", lambda tree: ["list", [tree]]),
        ("outputs", lambda tree: ["list", tree[1][1:]]),
        ("outputs", lambda tree: nested("list", tree, 100)),
        ("state", lambda _: None),
        ("state", lambda tree: nested("tuple", tree, 100)),
        ("state", lambda tree: ["tuple", [*tree[1][:-1], ["array", [4], 4]]]),
    ],
)
def test_a_description_that_does_not_fit_is_refused_where_it_is_read(key, change, path):
    file = parsed("cells")
    description = {**file.description, key: change(file.description[key])}
    contents = file.with_description(json.dumps(description).encode())
    assert_refused(contents, path, "description does not fit", OK)


EDGES = [0, 1, 2, 3, 4, 8, 2**16 + 1, 2**24, 2**24 + 1, 2**31 - 1, 2**31, 2**32, 2**63, 2**64 - 1]
NODES = [None, 0, 1, -1, 4, 8, 4.0, 2**70, True, "", [], {}, [1] * 32, [1] * 70, [[]], ["list", []]]
NODES += ["array", "narrowed", "fields", "dict", "list", "tuple", "LSTMState", ["dict", {}]]


def number_at(data, offset):
    return struct.unpack_from("<Q", data, offset)[0]


def near(value, rng):
    choices = [value + rng.randint(-3, 3), value * 2, value // 2, rng.randrange(70)]
    return rng.choice([*choices, rng.choice(EDGES)]) % 2**64


def change_a_number(data, file, rng):
    """Each name is as likely as another, so the rare details are not lost among the operands."""
    name = rng.choice(sorted({name for _, name in file.numbers}))
    offset = rng.choice([offset for offset, found in file.numbers if found == name])
    struct.pack_into("<Q", data, offset, near(number_at(data, offset), rng))


def change_equal_numbers(data, file, rng):
    """Sizes that must agree change together, and so get past the first checks."""
    first = rng.randrange(len(file.numbers))
    old = number_at(data, file.numbers[first][0])
    new = near(old, rng)
    for offset, _ in file.numbers[first : first + rng.choice([5, 13, 30, 10**4])]:
        if number_at(data, offset) == old:
            struct.pack_into("<Q", data, offset, new)


def change_an_array(data, file, rng):
    start, length, _ = rng.choice(file.arrays)
    if rng.random() < 0.3:
        pattern = rng.choice([b"\xff", b"\x7f", b"\x80", b"\0", rng.randbytes(4)])
        data[start : start + length] = (pattern * length)[:length]
    else:
        offset = start + rng.randrange(length) // 4 * 4
        value = near(struct.unpack_from("<i", data, offset)[0], rng) * rng.choice([1, 1, -1])
        struct.pack_into("<I", data, offset, value % 2**32)


def changed_tree(node, rng):
    if not (node and isinstance(node, list | dict)) or rng.random() < 0.15:
        return rng.choice([*NODES, [node], ["tuple", [node]], ["list", [node]]])
    copy = node.copy()
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key, chance = rng.choice(keys), rng.random()
    if chance < 0.1:
        del copy[key]
    elif chance < 0.2:
        copy[key] = node[rng.choice(keys)]
    elif chance < 0.3 and isinstance(node, list):
        copy.insert(key, 1)
    else:
        copy[key] = changed_tree(node[key], rng)
    return copy


def mutated(file, rng):
    data, chance = bytearray(file.contents), rng.random()
    if chance < 0.2:
        return file.with_description(json.dumps(changed_tree(file.description, rng)).encode())
    if chance < 0.3:  # Some words are cut off, dropped or repeated.
        start, end = (rng.randrange(24, len(data), 8) for _ in range(2))
        return repaired(data[:start] + data[end:] * rng.randrange(2))
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        rng.choice([change_a_number, change_equal_numbers, change_an_array])(data, file, rng)
    return repaired(data)


def input_for(contents, rows, dtype):
    """What the description asks for."""
    kind, shapes, *_ = json.loads(kernels.Saved(contents).description)["input"]
    fill = 0 if np.dtype(dtype).kind == "i" else 0.75
    if kind == "fields":
        return {name: np.full((2, rows, *s), fill, dtype) for name, s in shapes.items()}
    return np.full((2, rows, *shapes), fill, dtype)


def try_to_serve(path, rows):
    """Whether the file was accepted. Then every call must succeed, and C and Python agree."""
    with CStream(path, 4) as compiled:
        assert compiled.status in (OK, DAMAGED_FILE, TOO_LARGE)
        dtype = c_api.DTYPES[compiled.info.input_dtype]
        if compiled.status == OK:
            x = np.full((rows, compiled.info.input_size), 0.75)
            expected = compiled.step(x, range(rows, 0, -1))
            compiled.reset([1])
    try:
        stream = nn.Stream.load(path, 4)
    except tc.InvalidArgumentError as error:
        assert compiled.status != OK or "description" in str(error)  # noqa: PT017
        return False
    assert compiled.status == OK
    xs = input_for(path.read_bytes(), rows, np.int8 if dtype is np.int64 else dtype)
    stream.state = stream.state
    y = stream.step(at(xs, 0), range(rows))
    np.testing.assert_array_equal(end_to_end(y), expected, strict=True)
    stream.set_state([3], stream.get_state([0]))
    stream.reset([0])
    stream.run(xs, range(rows, 0, -1))
    return True


@names
@pytest.mark.timeout(120 + MUTATIONS // 20)
def test_damaged_files_whose_checksum_is_right(name, path):
    """After a failure or a crash, the file at fault is still in the test's folder."""
    file, accepted = parsed(name), 0
    for seed in range(MUTATIONS):
        rng = random.Random(seed)
        path.write_bytes(mutated(file, rng))
        accepted += try_to_serve(path, rng.randint(1, 3))
    assert MUTATIONS / 10 < accepted < MUTATIONS * 0.9
