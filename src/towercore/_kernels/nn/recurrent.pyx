"""The built-in cells, over whole sequences. recurrent.h describes the buffers."""

cimport cython
cimport numpy as cnp

from towercore cimport tc_status, tc_team
from towercore._kernels.arrays.convert cimport check_status
from towercore._kernels.library cimport tc_current_team
from towercore._kernels.nn.matmul cimport Panels, flat_data, sequence_of, tc_sequence

cnp.import_array()


cdef extern from "drivers/recurrent.h" nogil:
    ctypedef enum tc_cell_kind:
        TC_LSTM_CELL

    ctypedef struct tc_cell:
        tc_cell_kind kind
        size_t itemsize, inputs, units, outputs
        bint projected
        const void *kernel
        const void *recurrent
        const void *projection
        const void *bias
        const void *candidate_bias
        const void *peepholes
        double cell_clip, projection_clip

    ctypedef struct tc_cell_layout:
        size_t units, outputs, num_gates
        size_t h_in, c_in, unprojected, record_size
        size_t d_projected, delta_size

    ctypedef struct tc_unroll:
        size_t steps, batch
        const unsigned char *active
        const unsigned char *resets
        tc_sequence h_mask
        char *h
        char *c
        tc_sequence x, y, records, deltas
        size_t num_slots

    size_t tc_unit_block(size_t itemsize)
    tc_cell_layout tc_layout_of(const tc_cell *cell)
    tc_status tc_unroll_forward(const tc_team *, const tc_cell *, const tc_unroll *)
    tc_status tc_unroll_backward(const tc_team *, const tc_cell *, const tc_unroll *)


KINDS = ("tanh", "relu", "lstm", "gru_after", "gru_before")  # in the order of tc_cell_kind


def padded(size_t width, size_t itemsize):
    cdef size_t block = tc_unit_block(itemsize)
    return (width + block - 1) // block * block


@cython.final
cdef class Cell:
    """A cell's sizes and padded weights."""

    cdef tc_cell cell
    cdef tc_cell_layout at
    cdef tuple owners

    def __cinit__(self, str kind, Panels kernel not None, Panels recurrent not None,
                  Panels projection, cnp.ndarray bias not None, cnp.ndarray candidate_bias,
                  cnp.ndarray peepholes, size_t units, double cell_clip, double projection_clip):
        cdef tc_cell *cell = &self.cell
        cdef size_t size = cnp.PyArray_ITEMSIZE(bias), width = padded(units, size)
        cell.kind = <tc_cell_kind><int>KINDS.index(kind)
        cell.itemsize, cell.inputs, cell.units = size, kernel.depth, units
        cell.outputs, cell.projected = recurrent.depth, projection is not None
        cell.cell_clip, cell.projection_clip = cell_clip, projection_clip
        cell.peepholes = flat_data(peepholes, 3 * width, size)
        cell.candidate_bias = flat_data(candidate_bias, width, size)
        self.at = tc_layout_of(cell)
        cell.bias = flat_data(bias, self.at.num_gates * width, size)
        self.owners = (kernel, recurrent, projection, bias, candidate_bias, peepholes)
        if (projection is None and cell.outputs != units) or (
                (candidate_bias is None) == (kind == "gru_after")):
            raise ValueError("the weights do not fit the kind of cell")

    @property
    def layout(self):
        return self.at

    @property
    def record_size(self):
        return self.at.record_size

    cdef tc_unroll describe(self, cnp.ndarray y, cnp.ndarray h, cnp.ndarray c, cnp.ndarray records,
                            cnp.ndarray active, cnp.ndarray resets, cnp.ndarray h_mask) except *:
        cdef tc_unroll u
        cdef size_t size = self.cell.itemsize
        if y.ndim != 3 or records.ndim != 3 or records.shape[0] < min(2, y.shape[0]):
            raise ValueError("expected a sequence, and records for two steps at least")
        if c is None and self.cell.kind == TC_LSTM_CELL:
            raise ValueError("an LSTM needs c")
        u.steps, u.batch, u.num_slots = y.shape[0], y.shape[1], records.shape[0]
        u.y = sequence_of(y, u.steps, u.batch, self.cell.outputs, size)
        u.h_mask = sequence_of(h_mask, u.steps, u.batch, self.cell.outputs, size)
        u.records = sequence_of(records, u.num_slots, u.batch, self.at.record_size, size)
        u.h = <char *>flat_data(h, u.batch * self.at.outputs, size)
        u.c = <char *>flat_data(c, u.batch * self.at.units, size)
        u.active = <unsigned char *>flat_data(active, u.steps * u.batch, 1)
        u.resets = <unsigned char *>flat_data(resets, u.steps * u.batch, 1)
        u.x = u.deltas = tc_sequence(NULL, 0, 0)
        return u

    def forward(self, cnp.ndarray x not None, cnp.ndarray y not None, cnp.ndarray h not None,
                cnp.ndarray c, cnp.ndarray records not None, cnp.ndarray active, cnp.ndarray resets,
                cnp.ndarray h_mask):
        cdef tc_unroll u = self.describe(y, h, c, records, active, resets, h_mask)
        cdef tc_cell cell = self.cell
        cdef size_t size = cell.itemsize, gates = self.at.num_gates * self.at.units
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        u.x = sequence_of(x, u.steps, u.batch, cell.inputs, size)
        cell.kernel = (<Panels>self.owners[0]).checked(size, cell.inputs, gates)
        cell.recurrent = (<Panels>self.owners[1]).checked(size, cell.outputs, gates)
        if cell.projected:
            cell.projection = (<Panels>self.owners[2]).checked(size, cell.units, self.at.outputs)
        with nogil:
            status = tc_unroll_forward(&team, &cell, &u)
        check_status(status)

    def backward(self, Panels recurrent not None, Panels projection, cnp.ndarray dy not None,
                 cnp.ndarray dh not None, cnp.ndarray dc, cnp.ndarray records not None,
                 cnp.ndarray deltas not None, cnp.ndarray active, cnp.ndarray resets,
                 cnp.ndarray h_mask):
        """`recurrent` and `projection` are the transposed weights."""
        cdef tc_unroll u = self.describe(dy, dh, dc, records, active, resets, h_mask)
        cdef tc_cell cell = self.cell
        cdef size_t size = cell.itemsize
        cdef tc_team team = tc_current_team()
        cdef tc_status status
        if (projection is not None) != cell.projected:
            raise ValueError("the weights do not fit the kind of cell")
        u.deltas = sequence_of(deltas, u.steps, u.batch, self.at.delta_size, size)
        cell.recurrent = recurrent.checked(size, self.at.num_gates * self.at.units, self.at.outputs)
        if cell.projected:
            cell.projection = projection.checked(size, cell.outputs, self.at.units)
        with nogil:
            status = tc_unroll_backward(&team, &cell, &u)
        check_status(status)
