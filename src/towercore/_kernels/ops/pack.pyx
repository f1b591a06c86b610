"""Pack and unpack, for one tree or for a list of values on each device: the entry points, and the
short way for plain arrays."""

cimport numpy as cnp
from cpython.pyport cimport PY_SSIZE_T_MAX

from towercore cimport TC_MAX_DIMS
from towercore._kernels.arrays.convert cimport check_fit, read
from towercore._kernels.arrays.memory cimport LINE_BYTES, Allocator, Block, allocator_for, view_of
from towercore._kernels.ops.pack_general cimport (
    buffer_name, is_dense, move_general, read_buffers, value_name
)
from towercore._kernels.ops.plain cimport (
    cleared_twin, copy_runs, fetch_ahead, item_at, new_words, plain_data, remember_cleared, tc_run,
    tc_runs_apart
)
from towercore._kernels.ops.plans cimport Entry, PackInformation, new_plan
from towercore._kernels.arrays.trees cimport Structure, walk_tree

from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef list as_list(values, str label):
    if not isinstance(values, (list, tuple)):
        raise InvalidArgumentError(f"{label}: expected a list, got a {type(values).__name__}")
    return list(values)


cdef list as_lists(nested, str label, Py_ssize_t num_devices, Py_ssize_t length):
    """A list for each device, all of one length. A count of -1 allows any."""
    cdef list lists = as_list(nested, label)
    cdef Py_ssize_t device
    if num_devices >= 0 and len(lists) != num_devices:
        raise InvalidArgumentError(f"{label}: expected {num_devices} devices, got {len(lists)}")
    for device in range(len(lists)):
        lists[device] = as_list(lists[device], f"{label}[{device}]")
        length = len(lists[device]) if length < 0 else length
        if len(lists[device]) != length:
            raise InvalidArgumentError(
                f"{label}: expected {length} values on device {device}, got {len(lists[device])}")
    return lists


cdef int fill_plan(PackInformation plan, list devices, str label) except -1:
    """A value is packed only if it is dense on every device."""
    cdef Py_ssize_t index = 0, device = 0, num_devices = len(devices)
    cdef cnp.ndarray first, array
    cdef bint dense
    while devices and index < len(<list>devices[0]):
        first, dense = None, True
        try:
            for device in range(num_devices):
                value = (<list>devices[device])[index]
                if not is_dense(value):
                    dense = False
                elif first is None:
                    first = read(value)
                else:
                    array = read(value)
                    check_fit(array, first.descr, first.ndim, first.shape)
        except InvalidArgumentError as error:
            name = value_name(plan, label, device, index)
            raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
        if dense:
            plan.add(first.descr, first.ndim, first.shape)
        else:
            plan.add(None, -1, NULL)
        index = plan.add_like_last(devices[0]) if num_devices == 1 else index + 1
    return plan.assign_buffers()


cdef size_t buffer_lines(PackInformation plan, Py_ssize_t index) except? 0:
    cdef size_t size = plan.buffer_sizes[index]
    return (size * (<cnp.dtype>plan.buffer_dtypes[index]).itemsize + LINE_BYTES - 1) // LINE_BYTES


cdef list new_buffers(PackInformation plan):
    """Views of one marked block, by which `unpack` can tell an aggregate."""
    cdef Allocator allocator = allocator_for(None)
    cdef cnp.npy_intp size
    cdef Py_ssize_t index
    cdef size_t start = 0, total = 0
    for index in range(len(plan.buffer_sizes)):
        total += buffer_lines(plan, index)
        if total > <size_t>PY_SSIZE_T_MAX // LINE_BYTES:
            raise InvalidArgumentError("the values are too large to pack")
    cdef Block block = allocator.block(total * LINE_BYTES)
    block.holds_aggregates = plan.structure is None
    cdef list buffers = []
    for index in range(len(plan.buffer_sizes)):
        size = plan.buffer_sizes[index]
        buffers.append(view_of(block, block.data + start * LINE_BYTES,
                               <cnp.dtype>plan.buffer_dtypes[index], 1, &size, NULL, True))
        start += buffer_lines(plan, index)
    return buffers


cdef list views(PackInformation plan, list packed, str label, Py_ssize_t device):
    cdef list buffers = read_buffers(plan, packed, label, device, False)
    cdef list values = [None] * plan.num_values
    cdef Py_ssize_t index, step, at = len(buffers)
    cdef cnp.npy_intp strides[TC_MAX_DIMS]
    cdef const cnp.npy_intp *shape
    cdef Entry *entry
    cdef cnp.ndarray buffer
    cdef int d
    for index in range(plan.num_values):
        entry = plan.entries + index
        shape = plan.shapes + entry.shape_at
        if entry.buffer >= 0:
            buffer = <cnp.ndarray>buffers[entry.buffer]
            step = buffer.strides[0]
            for d in reversed(range(0 if cnp.PyArray_IS_C_CONTIGUOUS(buffer) else entry.ndim)):
                strides[d] = step
                step *= max(shape[d], 1)
            values[index] = view_of(
                buffer, buffer.data + (entry.offset * buffer.strides[0] if entry.count else 0),
                buffer.descr, entry.ndim, shape,
                NULL if cnp.PyArray_IS_C_CONTIGUOUS(buffer) else strides,
                cnp.PyArray_ISWRITEABLE(buffer))
        elif plan.structure is None:
            values[index] = packed[at]
            check_passing(plan, index, packed, label, device, at)
            at += 1
    return values


cdef int check_passing(PackInformation plan, Py_ssize_t index, list packed, str label,
                       Py_ssize_t device, Py_ssize_t at) except -1:
    cdef Entry *entry = plan.entries + index
    if entry.ndim >= 0:
        try:
            check_fit(read(packed[at]), <cnp.dtype>plan.dtypes[entry.dtype], entry.ndim,
                      plan.shapes + entry.shape_at)
        except InvalidArgumentError as error:
            name = buffer_name(plan, label, device, at)
            raise InvalidArgumentError(
                f"{name} does not fit the PackInformation: {error}") from error.__cause__
    return 0


cdef list passing_indices(PackInformation plan):
    cdef Py_ssize_t index
    return [index for index in range(plan.num_values) if plan.entries[index].buffer < 0]


cdef PackInformation as_plan(info, bint of_tree):
    if not isinstance(info, PackInformation):
        raise InvalidArgumentError(f"info: expected a PackInformation, got a {type(info).__name__}")
    if ((<PackInformation>info).structure is not None) != of_tree:
        expected = "tc.pack" if of_tree else "a packer's pack"
        raise InvalidArgumentError(f"info: expected a PackInformation that {expected} made")
    return <PackInformation>info


cdef list tree_buffers(buffers, PackInformation plan, str label):
    cdef list listed = list(buffers) if isinstance(buffers, (list, tuple)) else [buffers]
    if len(listed) != len(plan.buffer_sizes):
        raise InvalidArgumentError(
            f"{label}: expected {len(plan.buffer_sizes)} buffers, one for each dtype, "
            f"got {len(listed)}")
    return listed


cdef bint fill_runs(tc_run *runs, size_t end, PackInformation plan, list values, list buffers,
                    bint packing, bint into_out) except -1:
    """A run for each of a device's values. False unless they and the buffers are plain."""
    cdef int readable = cnp.NPY_ARRAY_C_CONTIGUOUS, written = readable | cnp.NPY_ARRAY_WRITEABLE
    cdef const Entry *entry
    cdef const cnp.npy_intp *shapes = plan.shapes
    cdef Py_ssize_t index, current = -1
    cdef size_t itemsize = 0
    cdef cnp.npy_intp size
    cdef void *dtype = NULL
    cdef char *start = NULL
    cdef char *value = NULL
    cdef char *slot = NULL
    for index in range(plan.num_values):
        entry = plan.entries + index
        if entry.buffer < 0:
            if into_out and (entry.ndim >= 0 or plan.structure is None
                             or item_at(values, index) != <void *>None):
                return False
            runs[index] = tc_run(NULL, NULL, end)
            continue
        if entry.buffer != current:
            current = entry.buffer
            dtype, size = item_at(plan.buffer_dtypes, current), plan.buffer_sizes[current]
            itemsize = (<cnp.dtype>dtype).itemsize
            start = plain_data(item_at(buffers, current), dtype, 1, &size,
                               written if packing else readable)
        fetch_ahead(values, index)
        value = plain_data(item_at(values, index), dtype, entry.ndim, shapes + entry.shape_at,
                           readable if packing else written)
        if start == NULL or value == NULL:
            return False
        slot = start + entry.offset * itemsize
        end += entry.count * itemsize
        runs[index].dst = slot if packing else value
        runs[index].src = value if packing else slot
        runs[index].end = end
    return True


cdef int move(PackInformation plan, list values, list buffers, bint packing, bint into_out,
              str value_label, str buffer_label) except -1:
    """Takes a list of values and a list of buffers for each device."""
    cdef size_t count = 0
    cdef bytes table = new_words(len(values) * plan.num_values * sizeof(tc_run))
    cdef tc_run *runs = <tc_run *><char *>table
    cdef Py_ssize_t device
    for device in range(len(values)):
        if not fill_runs(runs + count, runs[count - 1].end if count else 0, plan, values[device],
                         buffers[device], packing, into_out):
            return move_general(plan, values, buffers, packing, into_out, value_label, buffer_label)
        count += plan.num_values
    cdef bytes twin = cleared_twin(table) if into_out else table
    if twin is not None:
        copy_runs(count, <tc_run *><char *>twin)
        return 0
    if tc_runs_apart(count, runs):
        copy_runs(count, runs)
    else:
        move_general(plan, values, buffers, packing, into_out, value_label, buffer_label)
    return remember_cleared(table)


def pack_tree(tree, out):
    cdef list leaves = []
    cdef Structure structure = walk_tree(tree, leaves, True)
    cdef PackInformation plan = new_plan(len(leaves), structure, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX)
    fill_plan(plan, [leaves], "tree")
    buffers = new_buffers(plan) if out is None else tree_buffers(out, plan, "out")
    move(plan, [leaves], [buffers], True, out is not None, "tree", "out")
    return (out if isinstance(out, (list, tuple)) else buffers), plan


def unpack_tree(buffers, info, out):
    cdef PackInformation plan = as_plan(info, True)
    cdef list listed = tree_buffers(buffers, plan, "buffers")
    if out is None:
        return plan.structure.rebuild(views(plan, listed, "buffers", 0))
    leaves = plan.structure.flatten(out, "out", InvalidArgumentError, True)
    move(plan, [leaves], [listed], False, True, "out", "buffers")
    return out


def pack_grouped(grouped, Py_ssize_t max_bytes, Py_ssize_t max_groups, out):
    cdef list devices = as_lists(grouped, "grouped", -1, -1), values
    cdef PackInformation plan = new_plan(len(devices[0]) if devices else 0, None, max_bytes,
                                         max_groups)
    fill_plan(plan, devices, "grouped")
    passing = passing_indices(plan)
    if out is None:
        packed = [new_buffers(plan) + [values[i] for i in passing] for values in devices]
    else:
        packed = as_lists(out, "out", len(devices), len(plan.buffer_sizes) + len(passing))
    move(plan, devices, packed, True, out is not None, "grouped", "out")
    return (packed if out is None else out), (plan if plan.buffer_sizes else None)


def unpack_grouped(packed, info, out):
    cdef PackInformation plan
    cdef list devices
    cdef Py_ssize_t device, index, at
    if info is None:
        devices = as_lists(packed, "packed", -1, -1)
        refuse_aggregates(devices)
        if out is None:
            return devices
        plan = new_plan(len(devices[0]) if devices else 0, None, -1, 1)
        fill_plan(plan, devices, "packed")
    else:
        plan = as_plan(info, False)
        devices = as_lists(packed, "packed", -1,
                           len(plan.buffer_sizes) + len(passing_indices(plan)))
    if out is None:
        return [views(plan, devices[device], "packed", device) for device in range(len(devices))]
    for at, index in enumerate(passing_indices(plan), len(plan.buffer_sizes)):
        for device in range(len(devices)):
            check_passing(plan, index, devices[device], "packed", device, at)
    targets = as_lists(out, "out", len(devices), plan.num_values)
    move(plan, targets, devices, False, True, "out", "packed")
    return out


cdef int refuse_aggregates(list devices) except -1:
    for device, values in enumerate(devices):
        for index, value in enumerate(values):
            base = value.base if cnp.PyArray_Check(value) else None
            if isinstance(base, Block) and (<Block>base).holds_aggregates:
                raise InvalidArgumentError(
                    f"packed[{device}][{index}] is an aggregate, but info is None; "
                    "pass the PackInformation that pack returned")
    return 0
