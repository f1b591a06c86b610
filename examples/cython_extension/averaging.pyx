"""An extension that calls towercore's reduction without the GIL."""

cimport towercore as tc
from towercore cimport views

cdef const tc.tc_api *api = tc.import_towercore()


cdef int check(tc.tc_status status) except -1:
    if status != tc.TC_OK:
        raise ValueError(api.status_message(status).decode())
    return 0


def average_rows(const double[:, :] rows, double[:] out):
    """out = the mean of the rows, on the cores of the current device."""
    cdef tc.tc_team team = api.current_team()
    cdef tc.tc_status status
    with nogil:
        status = views.reduce[double](api, &team, tc.TC_MEAN, rows, out, None)
    check(status)


def average(const double[::1] a, const double[::1] b, double[::1] out):
    """out = (a + b) / 2, for arrays that lie apart. `out` may be `a` or `b`."""
    if not 0 < a.shape[0] == b.shape[0] == out.shape[0]:
        raise ValueError("expected three arrays of one length")
    cdef ptrdiff_t length = a.shape[0]
    cdef tc.tc_array[3] arrays = [
        tc.tc_array(<void *>&a[0], &length, NULL, sizeof(double), 1, 0),
        tc.tc_array(<void *>&b[0], &length, NULL, sizeof(double), 1, 0),
        tc.tc_array(<void *>&out[0], &length, NULL, sizeof(double), 1, 0),
    ]
    cdef tc.tc_dtype dtype = tc.TC_FLOAT64
    cdef tc.tc_reduction mean = tc.tc_reduction(
        op=tc.TC_MEAN, num_leaves=1, num_inputs=2, num_outputs=1, inputs=&arrays[0],
        outputs=&arrays[2], input_dtypes=&dtype, output_dtypes=NULL, weights=NULL, divisor=0)
    cdef tc.tc_team team
    cdef tc.tc_status status
    with nogil:
        team = api.current_team()
        status = api.reduce(&team, &mean)
    check(status)
