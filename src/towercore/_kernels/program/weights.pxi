# A built-in cell's weights, packed for each of the two passes.
# It uses products.

KINDS = ("basic", "lstm", "gru_after", "gru_before")  # in the order of tc_cell_kind


cdef tc_cell_parameters parameters_of(const tc_cell *cell, dict arrays) except *:
    cdef size_t gates = cell.at.num_gates * cell.units, size = cell.itemsize
    cdef tc_format format = cell.format
    return tc_cell_parameters(
        <char *>flat_data(arrays["kernel"], cell.inputs * gates, size, format),
        <char *>flat_data(arrays["recurrent_kernel"], cell.outputs * gates, size, format),
        <char *>flat_data(arrays.get("bias"), gates, size),
        <char *>flat_data(arrays.get("recurrent_bias"), gates, size),
        <char *>flat_data(arrays.get("peepholes"), 3 * cell.units, size),
        <char *>flat_data(arrays.get("projection"), cell.units * cell.outputs, size, format),
        scales_of(arrays.get("kernel_scale"), gates, format),
        scales_of(arrays.get("recurrent_kernel_scale"), gates, format),
        scales_of(arrays.get("projection_scale"), cell.outputs,
                  format if cell.projected else TC_PLAIN_WEIGHTS))


@cython.final
cdef class Packed:
    """A cell that is packed for one pass, and the memory that it points to."""

    cdef tc_cell cell
    cdef cnp.ndarray memory


@cython.final
cdef class Weights:
    """One version of a cell's parameters. The backward pass packs them when it first needs them.

    A matrix of integers has its columns' scales under its name and ``_scale``.
    """

    cdef tc_cell cell
    cdef const void *loops
    cdef dict values, packed
    cdef readonly cnp.dtype dtype

    def __cinit__(self, dict values not None, str kind, size_t units, bint uses_relu,
                  double forget_bias=0, cell_clip=None, projection_clip=None):
        cdef tc_cell *cell = &self.cell
        self.values = {name: cnp.PyArray_GETCONTIGUOUS(value) for name, value in values.items()}
        cell.format, cell.uses_relu = format_of(self.values["kernel"]), uses_relu
        self.packed, self.dtype = {}, FLOAT32 if cell.format else values["kernel"].dtype
        cell.kind = <tc_cell_kind><int>KINDS.index(kind)
        cell.itemsize, cell.units = self.dtype.itemsize, units
        cell.inputs, cell.outputs = len(values["kernel"]), len(values["recurrent_kernel"])
        cell.projected, cell.has_peepholes = "projection" in values, "peepholes" in values
        cell.forget_bias, cell.cell_clip = forget_bias, cell_clip or INFINITY
        cell.projection_clip = projection_clip or INFINITY
        if (cell.outputs != units and not cell.projected) or (
                (cell.projected or cell.has_peepholes) and cell.kind != TC_LSTM_CELL):
            raise ValueError("the weights do not fit the kind of cell")
        self.loops = tc_active
        tc_lay_out_cell(cell)
        self.packed_for(False, None)

    cdef const tc_cell *packed_for(self, bint backward, placement) except NULL:
        """The cell as packed for a pass. Concurrent callers may each pack, but use one copy."""
        if self.loops != tc_active or (backward and self.cell.format):
            raise ValueError("the weights were laid out for another instruction set or pass")
        cdef Packed packed = self.packed.get(backward)
        if packed is not None:
            return &packed.cell
        cdef tc_cell_parameters values = parameters_of(&self.cell, self.values)
        cdef tc_team team = tc_current_team()
        packed = Packed.__new__(Packed)
        packed.cell = self.cell
        packed.memory = new_array(self.dtype, 1, tc_packed_size(&self.cell, backward), 1, 1, True,
                                  placement)
        with nogil:
            tc_pack_cell(&team, &packed.cell, &values, backward, packed.memory.data)
        packed = self.packed.setdefault(backward, packed)
        return &packed.cell

    cdef dict new_gradients(self, tc_cell_parameters *sums, placement):
        """Room for the gradients. The kernels sum those of both biases, even if one is absent."""
        cdef Py_ssize_t gates = self.cell.at.num_gates * self.cell.units
        cdef cnp.ndarray value
        cdef dict grads = {}
        for name, value in self.values.items():
            if value.ndim == 2:
                grads[name] = new_array(self.dtype, 2, value.shape[0], value.shape[1], 1, False,
                                        placement)
        for name in "bias", "recurrent_bias":
            grads[name] = new_array(self.dtype, 1, gates, 1, 1, False, placement)
        sums[0] = parameters_of(&self.cell, grads)
        return grads
