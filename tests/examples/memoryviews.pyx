"""Calls each memoryview form of the C API, without the GIL."""

from libc.stdint cimport int16_t, uint8_t

cimport towercore as tc
from towercore cimport views

cdef const tc.tc_api *api = tc.import_towercore()

ctypedef fused number:
    int16_t
    uint8_t
    float
    double complex


def pack(const float[:, :] rows, float[:] buffer, const Py_ssize_t[::1] lengths):
    cdef tc.tc_status status
    with nogil:
        status = views.pack(api, NULL, rows, buffer, lengths)
    return status


def unpack(float[:, :] rows, const float[:] buffer, const Py_ssize_t[::1] lengths):
    return views.unpack(api, NULL, rows, buffer, lengths)


def partition(const int16_t[:, :] whole, int axis, int16_t[:, :, ::1] parts):
    return views.partition[int16_t](api, NULL, whole, axis, parts)


def unpartition(int16_t[:, :] whole, int axis, const int16_t[:, :, :] parts):
    return views.unpartition(api, NULL, whole, axis, parts)


def reduce(tc.tc_op op, number[:, :] rows, number[:] out, const double[::1] weights):
    cdef tc.tc_team team = api.current_team()
    return views.reduce(api, &team, op, rows, out, weights)


def wrap_last_axis(double[:] vector, double[:, :] matrix, double[:, :, :] volume):
    cdef tc.tc_halo halo = tc.tc_halo(0, api.num_towers(), 1, tc.TC_WRAP, NULL)
    cdef tc.tc_status status
    with nogil:
        status = views.exchange_halo_1d(api, vector, 1, &halo)
        halo.axis = 1
        status = status or views.exchange_halo(api, matrix, 1, &halo)
        halo.axis = 2
        status = status or views.exchange_halo_3d(api, volume, 1, &halo)
    return status


def fill_and_add_back(tuple plans, double[:] vector, double[:, :] matrix, double[:, :, :] volume):
    cdef tc.tc_status status
    first, second, third = plans
    with nogil:
        status = views.fill_1d(api, first, vector) or views.add_back_1d(api, first, vector)
        status = status or views.fill(api, second, matrix) or views.add_back(api, second, matrix)
        status = status or views.fill_3d(api, third, volume)
        status = status or views.add_back_3d(api, third, volume)
    return status
