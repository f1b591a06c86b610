from towercore._kernels.ops.plans cimport PackInformation


cdef bint is_dense(value) except -1
cdef str value_name(PackInformation plan, str label, Py_ssize_t device, Py_ssize_t index)
cdef str buffer_name(PackInformation plan, str label, Py_ssize_t device, Py_ssize_t index)
cdef list read_buffers(PackInformation plan, list buffers, str label, Py_ssize_t device,
                       bint written)
cdef int move_general(PackInformation plan, list values, list buffers, bint packing, bint into_out,
                      str value_label, str buffer_label) except -1
