"""The general way of a pack or an unpack: any layout, values that pass through, and overlap."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from towercore cimport tc_array, tc_status, tc_team
from towercore._kernels.arrays.convert cimport (
    GIL_BYTES, Table, check_fit, check_status, copy_table, find_overlap, new_table, read, same_view,
    writable
)
from towercore._kernels.library cimport tc_current_team, tc_pack, tc_unpack
from towercore._kernels.ops.plans cimport Entry

from towercore._kernels.arrays.sparse import IndexedSlices
from towercore.errors import InvalidArgumentError

cnp.import_array()


cdef bint is_dense(value) except -1:
    return cnp.PyArray_CheckExact(value) or not (value is None or isinstance(value, IndexedSlices))


cdef str value_name(PackInformation plan, str label, Py_ssize_t device, Py_ssize_t index):
    if plan.structure is not None:
        return plan.structure.name(label, index)
    return f"{label}[{device}][{index}] (device {device}, value {index})"


cdef str buffer_name(PackInformation plan, str label, Py_ssize_t device, Py_ssize_t index):
    return f"{label}[{index}]" if plan.structure is not None else f"{label}[{device}][{index}]"


@cython.final
cdef class Transfer:
    """One pack or unpack. Each side is a list for each device: of values, or of buffers and then
    the values that pass through. The tables list packed arrays first, and then passing ones."""

    cdef PackInformation plan
    cdef list values, buffers, passing, rebinds
    cdef Table value_table, buffer_table
    cdef size_t *buffer_of
    cdef char *harmless
    cdef Py_ssize_t num_packed, num_buffers
    cdef bint packing
    cdef str value_label, buffer_label

    def __cinit__(self, PackInformation plan, list values, list buffers, bint packing,
                  str value_label, str buffer_label):
        cdef Py_ssize_t most = len(values) * (plan.num_values + len(plan.buffer_sizes))
        self.plan, self.values, self.buffers, self.packing = plan, values, buffers, packing
        self.value_label, self.buffer_label = value_label, buffer_label
        self.value_table = new_table(len(values) * plan.num_values)
        self.buffer_table = new_table(len(values) * len(buffers[0]) if buffers else 0)
        self.passing, self.rebinds = [], []
        self.buffer_of = <size_t *>PyMem_Malloc(most * (sizeof(size_t) + 2))
        if self.buffer_of == NULL:
            raise MemoryError()
        self.harmless = <char *>(self.buffer_of + most)

    def __dealloc__(self):
        PyMem_Free(self.buffer_of)

    cdef int add_packed(self, Py_ssize_t device) except -1:
        cdef PackInformation plan = self.plan
        cdef list values = self.values[device]
        cdef Py_ssize_t index = 0, first = self.buffer_table.count
        cdef Entry *entry
        cdef cnp.ndarray array
        for array in read_buffers(plan, self.buffers[device], self.buffer_label, device,
                                  self.packing):
            self.buffer_table.add(array)
        try:
            for index in range(plan.num_values):
                entry = plan.entries + index
                if entry.buffer < 0:
                    if plan.structure is not None and values[index] is not None:
                        raise InvalidArgumentError("expected None, got an array")
                    continue
                array = read(values[index]) if self.packing else writable(values[index])
                check_fit(array, <cnp.dtype>plan.dtypes[entry.dtype], entry.ndim,
                          plan.shapes + entry.shape_at)
                self.buffer_of[self.value_table.count] = first + entry.buffer
                self.value_table.add(array)
        except InvalidArgumentError as error:
            name = value_name(plan, self.value_label, device, index)
            raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
        self.num_packed, self.num_buffers = self.value_table.count, self.buffer_table.count
        return 0

    cdef int add_passing(self, Py_ssize_t device) except -1:
        """What passes through is copied only if `out` has another array in its place."""
        cdef Py_ssize_t index, at = len(self.plan.buffer_sizes)
        cdef cnp.ndarray source_array, target_array
        for index in range(self.plan.num_values if self.plan.structure is None else 0):
            if self.plan.entries[index].buffer >= 0:
                continue
            value, packed = self.values[device][index], self.buffers[device][at]
            source, target = (value, packed) if self.packing else (packed, value)
            try:
                if is_dense(source):
                    source_array = read(source)
                    target_array = source_array if source is target else writable(target)
                    check_fit(target_array, source_array.descr, source_array.ndim,
                              source_array.shape)
                    self.value_table.add(source_array if self.packing else target_array)
                    self.buffer_table.add(target_array if self.packing else source_array)
                    self.passing.append((device, index, at))
                elif source is not target:
                    if source is None or not isinstance(target, IndexedSlices):
                        expected = "None" if source is None else "IndexedSlices"
                        raise InvalidArgumentError(
                            f"expected {expected}, got a {type(target).__name__}")
                    self.rebinds.append((target, source))
            except InvalidArgumentError as error:
                name = f"out[{device}][{at if self.packing else index}]"
                raise InvalidArgumentError(f"{name}: {error}") from error.__cause__
            at += 1
        return 0

    cdef str name_at(self, Py_ssize_t position):
        """For a position as `find_overlap` counts them."""
        cdef Table written = self.buffer_table if self.packing else self.value_table
        cdef bint is_value = (position < written.count) != self.packing
        cdef Py_ssize_t i
        position -= written.count if position >= written.count else 0
        if is_value:
            places = [(device, i) for device in range(len(self.values))
                      for i in range(self.plan.num_values) if self.plan.entries[i].buffer >= 0]
            device, index = (places + [entry[:2] for entry in self.passing])[position]
            return value_name(self.plan, self.value_label, device, index)
        places = [(device, i) for device in range(len(self.values))
                  for i in range(len(self.plan.buffer_sizes))]
        device, index = (places + [entry[::2] for entry in self.passing])[position]
        return buffer_name(self.plan, self.buffer_label, device, index)

    cdef int check_overlap(self) except -1:
        """A value that already is its place in a buffer is not copied, and so does no harm."""
        cdef Table values = self.value_table, buffers = self.buffer_table
        cdef char *value_marks = self.harmless + (buffers.count if self.packing else 0)
        cdef char *buffer_marks = self.harmless + (0 if self.packing else values.count)
        cdef Py_ssize_t i, index, at = 0
        cdef const tc_array *value
        cdef const tc_array *buffer
        for i in range(buffers.count):
            buffer_marks[i] = False
        for _ in range(len(self.values)):
            for index in range(self.plan.num_values):
                if self.plan.entries[index].buffer >= 0:
                    value, buffer = values.items + at, buffers.items + self.buffer_of[at]
                    value_marks[at] = (
                        value.data == <char *>buffer.data
                        + self.plan.entries[index].offset * buffer.itemsize
                        and value.strides == NULL and buffer.strides == NULL
                        and value.swap_bytes == buffer.swap_bytes)
                    at += 1
        for i in range(len(self.passing)):
            value_marks[at + i] = False
            if same_view(values.items + at + i, buffers.items + self.num_buffers + i):
                (buffer_marks + self.num_buffers if self.packing else value_marks + at)[i] = True
        if self.packing:
            found = find_overlap(buffers, values, self.harmless, 0, 0)
        else:
            found = find_overlap(values, buffers, self.harmless, 0, 0)
        if found is not None:
            raise InvalidArgumentError(
                f"{self.name_at(found[0])} overlaps {self.name_at(found[1])}")
        return 0

    cdef int run(self, bint into_out) except -1:
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        cdef Py_ssize_t device
        cdef Table values = self.value_table, buffers = self.buffer_table
        for device in range(len(self.values)):
            self.add_packed(device)
        if into_out:
            for device in range(len(self.values)):
                self.add_passing(device)
            self.check_overlap()
        function = tc_pack if self.packing else tc_unpack
        if values.nbytes < GIL_BYTES:
            status = function(&team, self.num_packed, values.items, self.buffer_of,
                              self.num_buffers, buffers.items)
        else:
            with nogil:
                status = function(&team, self.num_packed, values.items, self.buffer_of,
                                  self.num_buffers, buffers.items)
        check_status(status)
        if self.packing:
            copy_table(buffers, values, self.num_buffers, self.num_packed)
        else:
            copy_table(values, buffers, self.num_packed, self.num_buffers)
        for target, source in self.rebinds:
            vars(target).update(vars(source))
        return 0


cdef list read_buffers(PackInformation plan, list buffers, str label, Py_ssize_t device,
                       bint written):
    cdef list arrays = []
    cdef cnp.ndarray array
    cdef cnp.npy_intp size
    cdef Py_ssize_t index
    for index in range(len(plan.buffer_sizes)):
        size = plan.buffer_sizes[index]
        try:
            array = writable(buffers[index]) if written else read(buffers[index])
            check_fit(array, <cnp.dtype>plan.buffer_dtypes[index], 1, &size)
        except InvalidArgumentError as error:
            name = buffer_name(plan, label, device, index)
            raise InvalidArgumentError(
                f"{name} does not fit the PackInformation: {error}") from error.__cause__
        arrays.append(array)
    return arrays


cdef int move_general(PackInformation plan, list values, list buffers, bint packing, bint into_out,
                      str value_label, str buffer_label) except -1:
    return Transfer(plan, values, buffers, packing, value_label, buffer_label).run(into_out)
