"""Partition and unpartition."""

cimport cython
cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX

from towercore cimport TC_MAX_DIMS, tc_status, tc_team
from towercore._kernels.arrays.convert cimport (
    GIL_BYTES, Table, as_array, as_integer, check_fit, check_status, copy_table, find_overlap,
    new_table, read, writable
)
from towercore._kernels.library cimport tc_current_team, tc_partition, tc_unpartition
from towercore._kernels.arrays.memory cimport LINE_BYTES, Allocator, Block, allocator_for, view_of
from towercore._kernels.ops.plain cimport TC_MAX_PLAIN_OPERANDS, tc_split_plain

import numpy as np

from towercore.errors import InvalidArgumentError

cnp.import_array()

cdef enum:
    MAX_PARTS = 1 << 20
    SMALL_BYTES = 64 << 10
    SURELY_FITS_BYTES = 64 << 20  # under this, the size of memory is not worth looking up


cdef tuple as_tuple(value):
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


@cython.final
@cython.freelist(4)
cdef class Grid:
    """The axes that are cut, and into how many parts."""

    cdef int num_axes
    cdef int axes[TC_MAX_DIMS]
    cdef size_t num_splits[TC_MAX_DIMS]
    cdef Py_ssize_t num_parts

    cdef int parse(self, num_splits, axis, int ndim) except -1:
        cdef tuple counts = as_tuple(num_splits), axes = as_tuple(axis)
        cdef Py_ssize_t k, j, count, given
        if len(counts) != len(axes):
            raise InvalidArgumentError(
                f"num_splits and axis must have one length, got {num_splits} and {axis}")
        self.num_parts = 1
        for k in range(len(axes)):
            count, given = as_integer(counts[k], "num_splits"), as_integer(axes[k], "axis")
            if count < 1:
                raise InvalidArgumentError(f"num_splits must be at least 1, got {count}")
            if count > MAX_PARTS // self.num_parts:
                raise InvalidArgumentError(
                    f"num_splits may make at most {MAX_PARTS} parts, got {num_splits}")
            if not -ndim <= given < ndim:
                raise InvalidArgumentError(
                    f"axis {given} is out of range for an array of {ndim} dimensions")
            given += ndim if given < 0 else 0
            for j in range(k):
                if self.axes[j] == given:
                    raise InvalidArgumentError(f"axis {given} is repeated in {axis}")
            self.axes[k], self.num_splits[k] = <int>given, count
            self.num_parts *= count
        self.num_axes = <int>len(axes)
        return 0

    cdef Py_ssize_t part_shape(self, cnp.ndarray whole, Py_ssize_t part, bint pad,
                               cnp.npy_intp *shape) noexcept:
        """Write a part's shape. Returns its offset in bytes, which holds unless it is padded."""
        cdef Py_ssize_t k, index, count, length, offset = 0
        cdef int axis
        for axis in range(whole.ndim):
            shape[axis] = whole.shape[axis]
        for k in reversed(range(self.num_axes)):
            axis, count = self.axes[k], self.num_splits[k]
            index, length = part % count if k else part, whole.shape[axis]
            part = part // count if k else 0
            shape[axis] = length // count + (length % count > (0 if pad else index))
            offset += (index * (length // count) + min(index, length % count)) * whole.strides[axis]
        return offset

    cdef int run(self, Table whole, Table parts, bint splitting) except -1:
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        function = tc_partition if splitting else tc_unpartition
        if parts.nbytes < GIL_BYTES:
            status = function(&team, whole.items, self.num_axes, self.axes, self.num_splits,
                              parts.items)
        else:
            with nogil:
                status = function(&team, whole.items, self.num_axes, self.axes, self.num_splits,
                                  parts.items)
        return check_status(status)


cdef cnp.ndarray output(value, cnp.ndarray like, const cnp.npy_intp *shape, index):
    cdef cnp.ndarray array
    try:
        array = writable(value)
        check_fit(array, like.descr, like.ndim, shape)
    except InvalidArgumentError as error:
        name = "out" if index is None else f"out[{index}]"
        raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
    return array


cdef list output_list(out, Py_ssize_t count):
    if not isinstance(out, (list, tuple)):
        raise InvalidArgumentError(f"out: expected a list of arrays, got a {type(out).__name__}")
    cdef list arrays = list(out)
    if len(arrays) != count:
        raise InvalidArgumentError(f"out: expected {count} arrays, got {len(arrays)}")
    return arrays


cdef int refuse_overlap(Table parts, Table whole) except -1:
    found = find_overlap(parts, whole, NULL, 0, 0)
    if found is not None:
        other = f"out[{found[1]}]" if found[1] < parts.count else "the input"
        raise InvalidArgumentError(f"out[{found[0]}] overlaps {other}")
    return 0


cdef int check_room(cnp.ndarray like, const cnp.npy_intp *shape, Py_ssize_t count,
                    memory_bytes) except -1:
    """Padding and replicating multiply the input. Each part's allocation would succeed, and the
    process would be killed while filling them."""
    cdef double nbytes = <double>count * cnp.PyArray_ITEMSIZE(like)
    cdef int d
    for d in range(like.ndim):
        nbytes *= shape[d]
    if nbytes > <double>SURELY_FITS_BYTES and memory_bytes is not None and nbytes > memory_bytes():
        raise InvalidArgumentError(
            f"num_splits: {count} parts would take {nbytes:.0f} bytes, "
            f"and there are {memory_bytes()} bytes of memory")
    return 0


cdef list split_small(cnp.ndarray array, Py_ssize_t count, Py_ssize_t axis):
    """The short way to equal parts of a small contiguous array, or None.

    The parts lie in one block, since an allocation for each would cost more than the copy.
    """
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    cdef char *starts[TC_MAX_PLAIN_OPERANDS]
    cdef int d, ndim = array.ndim
    cdef size_t rows = 1, width = cnp.PyArray_ITEMSIZE(array), step
    cdef Py_ssize_t p
    axis += ndim if axis < 0 else 0
    if not (0 <= axis < ndim and 1 <= count <= TC_MAX_PLAIN_OPERANDS
            and cnp.PyArray_IS_C_CONTIGUOUS(array) and array.shape[axis] % count == 0):
        return None
    for d in range(ndim):
        shape[d] = array.shape[d] // count if d == axis else array.shape[d]
        if d < axis:
            rows *= shape[d]
        else:
            width *= shape[d]
    if not 0 < rows * width * count <= SMALL_BYTES:
        return None
    cdef cnp.dtype dtype = array.descr
    cdef char *data = array.data
    step = (rows * width + LINE_BYTES - 1) // LINE_BYTES * LINE_BYTES
    cdef Block block = allocator_for(None).block(count * step)
    for p in range(count):
        starts[p] = block.data + p * step
    tc_split_plain(data, rows, count, width, starts)
    return [view_of(block, starts[p], dtype, ndim, shape, NULL, True) for p in range(count)]


def partition(x, num_splits, axis, uneven, copy, list placements, out, memory_bytes=None):
    """`memory_bytes` is a function that gives the most that padded parts may take."""
    cdef cnp.ndarray array = as_array(x, "x"), part
    cdef list parts = None
    if not isinstance(uneven, str) or uneven not in ("error", "balanced", "pad"):
        raise InvalidArgumentError(f"uneven must be 'error', 'balanced' or 'pad', got {uneven!r}")
    if copy is not True and not isinstance(copy, (bool, np.bool_)):
        raise InvalidArgumentError(f"copy must be True or False, got {copy!r}")
    if copy and out is None and placements is None and type(num_splits) is type(axis) is int:
        parts = split_small(array, as_integer(num_splits, "num_splits"), as_integer(axis, "axis"))
    if parts is not None:
        return parts
    cdef Grid grid = Grid.__new__(Grid)
    cdef cnp.npy_intp shape[TC_MAX_DIMS]
    cdef Py_ssize_t k, p, offset
    parts = []
    grid.parse(num_splits, axis, array.ndim)
    cdef bint pad = uneven == "pad"
    for k in range(grid.num_axes):
        if array.shape[grid.axes[k]] % grid.num_splits[k] == 0:
            continue
        if uneven == "error":
            raise InvalidArgumentError(
                f"axis {grid.axes[k]} has length {array.shape[grid.axes[k]]}, which is not "
                f"divisible by num_splits={grid.num_splits[k]}; pass uneven='balanced' or 'pad'")
        if pad and not copy:
            raise InvalidArgumentError("padded parts cannot be views; pass copy=True")
    if placements is not None and len(placements) != grid.num_parts:
        raise InvalidArgumentError(
            f"devices: expected {grid.num_parts}, one for each part, got {len(placements)}")
    if (not copy) + (placements is not None) + (out is not None) > 1:
        raise InvalidArgumentError(
            "copy=False, devices= and out= each say where the parts are; pass only one")
    if not copy:
        for p in range(grid.num_parts):
            offset = grid.part_shape(array, p, False, shape)
            parts.append(view_of(array, array.data + offset, array.descr, array.ndim, shape,
                                 array.strides, cnp.PyArray_ISWRITEABLE(array)))
        return parts

    cdef Table whole = new_table(1), table = new_table(grid.num_parts)
    cdef Allocator allocator = allocator_for(None)
    cdef list targets = None if out is None else output_list(out, grid.num_parts)
    if pad and out is None:
        grid.part_shape(array, 0, True, shape)
        check_room(array, shape, grid.num_parts, memory_bytes)
    whole.add(array)
    for p in range(grid.num_parts):
        grid.part_shape(array, p, pad, shape)
        if targets is not None:
            part = output(targets[p], array, shape, p)
        else:
            if placements is not None:
                allocator = allocator_for(placements[p])
            part = allocator.new(array.descr, array.ndim, shape, NULL)
            parts.append(part)
        table.add(part)
    if targets is not None:
        refuse_overlap(table, whole)
    grid.run(whole, table, True)
    return parts if out is None else out


def replicate(cnp.ndarray array not None, Py_ssize_t count, out, memory_bytes=None):
    """`count` copies."""
    if not 1 <= count <= MAX_PARTS:
        raise InvalidArgumentError(f"num_splits must be from 1 to {MAX_PARTS}, got {count}")
    if out is None:
        check_room(array, array.shape, count, memory_bytes)
    cdef Table sources = new_table(count), targets = new_table(count)
    cdef Allocator allocator = allocator_for(None)
    cdef Py_ssize_t p
    cdef list parts = [] if out is None else output_list(out, count)
    for p in range(count):
        if out is None:
            parts.append(allocator.new(array.descr, array.ndim, array.shape, NULL))
        targets.add(output(parts[p], array, array.shape, p))
        sources.add(read(array))
    if out is not None:
        refuse_overlap(targets, sources)
    copy_table(targets, sources, 0, 0)
    return parts


cdef int joined_shape(Grid grid, list parts, cnp.npy_intp *shape, label) except -1:
    """Check that the parts form a grid, and write the shape of the whole."""
    cdef cnp.ndarray first = parts[0], leader
    cdef Py_ssize_t k, p, step
    cdef cnp.npy_intp expected[TC_MAX_DIMS]
    cdef int axis
    for axis in range(first.ndim):
        shape[axis] = expected[axis] = first.shape[axis]
    for p in range(1, grid.num_parts):
        step = 1
        for k in reversed(range(grid.num_axes)):
            axis = grid.axes[k]
            leader = parts[p // step % <Py_ssize_t>grid.num_splits[k] * step]
            if leader.ndim == first.ndim:
                expected[axis] = leader.shape[axis]
            if p % step == 0 and p // step < <Py_ssize_t>grid.num_splits[k]:
                if expected[axis] > PY_SSIZE_T_MAX - shape[axis]:
                    raise InvalidArgumentError("the parts are too large for one array")
                shape[axis] += expected[axis]
            step *= grid.num_splits[k]
        try:
            check_fit(parts[p], first.descr, first.ndim, expected)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{label.format(p)}: {error}") from None
    return 0


cdef int trim(Grid grid, cnp.npy_intp *joined, int ndim, shape) except -1:
    wanted = [as_integer(length, "shape") for length in as_tuple(shape)]
    whole = tuple([joined[d] for d in range(ndim)])
    cut = [grid.axes[k] for k in range(grid.num_axes)]
    if len(wanted) != ndim or not all([
        0 <= wanted[d] <= whole[d] if d in cut else wanted[d] == whole[d] for d in range(ndim)
    ]):
        raise InvalidArgumentError(
            f"shape: expected {whole}, or less along the axes {cut}, got {tuple(wanted)}")
    for d in range(ndim):
        joined[d] = wanted[d]
    return 0


def unpartition(list parts not None, axis, num_splits, shape, out, placement=None,
                label="parts[{}]"):
    """`parts` is a list that this call may change."""
    cdef Grid grid = Grid.__new__(Grid)
    cdef cnp.npy_intp joined[TC_MAX_DIMS]
    cdef Py_ssize_t p
    cdef Table whole = new_table(1), table = new_table(len(parts))
    if not parts:
        raise InvalidArgumentError("parts: expected at least one array, got none")
    for p in range(len(parts)):
        try:
            parts[p] = read(parts[p])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{label.format(p)}: {error}") from error.__cause__
        table.add(parts[p])
    cdef cnp.ndarray first = parts[0], result
    if num_splits is None and len(as_tuple(axis)) != 1:
        raise InvalidArgumentError(f"a grid over the axes {axis} needs num_splits")
    grid.parse(len(parts) if num_splits is None else num_splits, axis, first.ndim)
    if grid.num_parts != len(parts):
        raise InvalidArgumentError(
            f"parts: expected {grid.num_parts} for num_splits={num_splits}, got {len(parts)}")
    joined_shape(grid, parts, joined, label)
    if shape is not None:
        trim(grid, joined, first.ndim, shape)
    if out is None:
        result = allocator_for(placement).new(first.descr, first.ndim, joined, NULL)
    else:
        result = output(out, first, joined, None)
    whole.add(result)
    found = None if out is None else find_overlap(whole, table, NULL, 0, 0)
    if found is not None:
        raise InvalidArgumentError(f"out overlaps {label.format(found[1] - 1)}")
    grid.run(whole, table, False)
    return result if out is None else out
