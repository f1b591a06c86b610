"""A solver whose towers meet three times in each sweep, and never take the GIL."""

cimport towercore as tc
from libc.math cimport fabs, fmax
from towercore cimport views

import numpy as np

cdef const tc.tc_api *api = tc.import_towercore()


cdef double sweep(double[:] cells) noexcept nogil:
    """Set each inner cell to the mean of its neighbours, and return the largest change."""
    cdef double before = cells[0], new, change = 0
    cdef Py_ssize_t i
    for i in range(1, cells.shape[0] - 1):
        new, before = (before + cells[i + 1]) / 2, cells[i]
        cells[i], change = new, fmax(change, fabs(new - before))
    return change


def relax(double[:] cells not None, double tolerance):
    """Bring this tower's piece of a rod to its steady temperature, and return the sweeps it took.

    The first and last cells are copies of the neighbours' cells, or else the rod's fixed ends.
    """
    if cells.shape[0] < 3:
        raise ValueError("a piece needs a cell between its two ends")
    cdef double[:] left = cells[:1], first = cells[1:2], last = cells[-2:-1], right = cells[-1:]
    cdef double[:] change = np.full(1, np.inf)
    cdef tc.tc_status status = tc.TC_OK
    cdef long sweeps = 0
    with nogil:
        while status == tc.TC_OK and change[0] > tolerance:
            status = views.shift(api, last, left, 1, False)
            status = status or views.shift(api, first, right, -1, False)
            change[0] = sweep(cells)
            status = status or views.all_reduce(api, tc.TC_MAX, change, change)
            sweeps += 1
    if status != tc.TC_OK:
        raise RuntimeError(api.status_message(status).decode())
    return sweeps
