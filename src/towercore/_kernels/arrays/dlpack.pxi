# Reads tensors through DLPack, including dtypes such as bfloat16 that NumPy's own reader lacks.
# It uses memory.


cdef extern from *:
    """
    #define get_attribute(getter, value) \\
        Py_TYPE(getter)->tp_descr_get(getter, value, (PyObject *)Py_TYPE(value))
    static inline int has_other_threads(void) {
        PyThreadState *state = PyThreadState_Get();
        return state->prev || state->next;
    }
    """
    object get_attribute(getter, value)
    bint has_other_threads()

cdef extern from "arrays/dlpack.h":
    ctypedef struct tc_dl_tensor:
        char *data
        int32_t device_type, ndim
        uint8_t type_code, type_bits
        uint16_t type_lanes
        const int64_t *shape
        const int64_t *strides
        uint64_t byte_offset

    ctypedef struct tc_dl_versioned:
        uint32_t major
        uint64_t flags
        tc_dl_tensor tensor

    ctypedef struct tc_dl_table:
        uint32_t major
        const tc_dl_table *older
        int (*describe)(void *, tc_dl_tensor *) noexcept

cdef enum:
    DL_CPU = 1  # a device type
    DL_INTEGER = 0  # three of the type codes
    DL_FLOAT = 2
    DL_COMPLEX = 5
    DL_READ_ONLY = 1  # a flag
    NUM_TYPE_CODES = 15
    NUM_ITEMSIZES = 17  # from 0 to 16 bytes
    MAX_REMEMBERED_READERS = 256


cdef struct Tensor:
    char *data
    int ndim
    bint is_contiguous
    bint is_writable  # false if that is not known
    cnp.npy_intp shape[TC_MAX_DIMS]
    cnp.npy_intp strides[TC_MAX_DIMS]


# By DLPack's type code and number of bits.
DTYPE_NAMES = {
    **{(0, bits): f"int{bits}" for bits in (8, 16, 32, 64)},
    **{(1, bits): f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{(2, bits): f"float{bits}" for bits in (16, 32, 64)},
    (4, 16): "bfloat16",
    **{(DL_COMPLEX, bits): f"complex{bits}" for bits in (64, 128)},
    (6, 8): "bool",
    **{(code, 8): f"float8_{name}" for code, name in enumerate(
        "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu".split(), 7)},
}

cdef dict readers = {}


cdef class TensorReader:
    """How to read the instances of one class. `table` is NULL if it has no DLPack C table."""

    cdef object kind
    cdef const tc_dl_table *table
    cdef bint is_torch
    # These are PyTorch's descriptors. Looking one up takes as long as calling it, so they are kept.
    cdef object requires_grad, is_neg

    def __cinit__(self, kind):
        self.kind = kind
        capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
        if not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
            return
        self.table = <tc_dl_table *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        while self.table != NULL and (self.table.major != 1 or self.table.describe == NULL):
            self.table = self.table.older
        torch = sys.modules.get("torch")
        self.is_torch = issubclass(kind, getattr(torch, "Tensor", ()))
        if self.is_torch:
            self.requires_grad, self.is_neg = torch.Tensor.requires_grad, torch.Tensor.is_neg
            if kind not in (torch.Tensor, torch.nn.Parameter):
                self.table = NULL  # A subclass may stand for other values than its memory has.


cdef TensorReader latest_reader = TensorReader(type(None))
# The dtypes that have been used, by type code and itemsize.
cdef list tensor_dtypes = [None] * (NUM_TYPE_CODES * NUM_ITEMSIZES)


cdef inline TensorReader reader_of(kind):
    global latest_reader
    cdef TensorReader reader
    with cython.critical_section(readers):
        reader = latest_reader
    if reader.kind is kind:
        return reader
    reader = readers.get(kind)
    if reader is None:
        if len(readers) >= MAX_REMEMBERED_READERS:
            readers.clear()
        reader = readers[kind] = TensorReader(kind)
    with cython.critical_section(readers):
        latest_reader = reader
    return reader


cdef cnp.dtype dtype_of_tensor(const tc_dl_tensor *found):
    cdef int code = found.type_code, bits = found.type_bits
    cdef bint is_usual = (found.type_lanes == 1 and code < NUM_TYPE_CODES and bits <= 128
                          and not bits % 8)
    with cython.critical_section(tensor_dtypes):
        dtype = tensor_dtypes[code * NUM_ITEMSIZES + bits // 8] if is_usual else None
    if dtype is not None:
        return <cnp.dtype>dtype
    name = DTYPE_NAMES.get((code, bits)) if is_usual else None
    if name is None:
        raise InvalidArgumentError(f"NumPy has no dtype for DLPack's type {code} of {bits} bits")
    try:
        dtype = getattr(np if hasattr(np, name) else importlib.import_module("ml_dtypes"), name)
    except (AttributeError, ImportError):
        raise InvalidArgumentError(f"{name} needs the ml_dtypes package") from None
    dtype = np.dtype(dtype)
    with cython.critical_section(tensor_dtypes):
        tensor_dtypes[code * NUM_ITEMSIZES + bits // 8] = dtype
    return dtype


cdef cnp.dtype fill_tensor(const tc_dl_tensor *found, Tensor *tensor):
    """Fill in `tensor`, and return its dtype; or None if it has no memory to read."""
    cdef int d
    cdef cnp.npy_intp size = found.type_bits // 8, dense = size
    if found.ndim > TC_MAX_DIMS:
        return None
    tensor.data, tensor.ndim = found.data + found.byte_offset, found.ndim
    tensor.is_contiguous = True
    for d in reversed(range(found.ndim)):
        tensor.shape[d] = found.shape[d]
        tensor.strides[d] = dense if found.strides == NULL else found.strides[d] * size
        tensor.is_contiguous &= tensor.strides[d] == dense or found.shape[d] == 1
        dense *= found.shape[d]
    return None if dense and found.data == NULL else dtype_of_tensor(found)


cdef cnp.dtype describe_tensor(value, Tensor *tensor, list storages=None):
    """Describe a tensor through its class's C table, and return its dtype.

    None means that `value` has no table, or is not simply its memory. The table does not show that
    PyTorch wants a gradient, or has yet to negate or conjugate the values.

    Another thread could free a PyTorch tensor's memory by assigning to its `data`. So if there is
    another thread, the storage is added to `storages`.
    """
    cdef tc_dl_tensor found
    cdef TensorReader reader = reader_of(type(value))
    if reader.table == NULL or reader.is_torch and (get_attribute(reader.requires_grad, value)
                                                    or reader.is_neg(value)):
        return None
    if reader.is_torch and storages is not None and has_other_threads():
        try:
            storages.append(value.untyped_storage())
        except (NotImplementedError, RuntimeError):
            return None
    if reader.table.describe(<void *>value, &found):
        PyErr_Clear()
        return None
    if found.device_type != DL_CPU:
        return None
    tensor.is_writable = reader.is_torch
    dtype = fill_tensor(&found, tensor)
    return None if reader.is_torch and found.type_code == DL_COMPLEX and value.is_conj() else dtype


cdef cnp.ndarray view_of_tensor(value):
    """A read-only view of a PyTorch tensor, even one that wants a gradient; or None.

    Unlike `Tensor.numpy`, it leaves the storage resizable.
    """
    cdef tc_dl_tensor found
    cdef Tensor tensor
    cdef TensorReader reader = reader_of(type(value))
    if reader.table == NULL or not reader.is_torch or reader.is_neg(value):
        return None
    try:
        storage = value.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return None
    if reader.table.describe(<void *>value, &found):
        PyErr_Clear()
        return None
    if found.device_type != DL_CPU or found.type_code not in (DL_INTEGER, DL_FLOAT):
        return None
    dtype = fill_tensor(&found, &tensor)
    if dtype is None or tensor.data == NULL:
        return None
    return view_of(storage, tensor.data, dtype, tensor.ndim, tensor.shape, tensor.strides, False)


def from_dlpack(value):
    """A view of anything with `__dlpack__` whose memory is the host's."""
    cdef const tc_dl_versioned *versioned = NULL
    cdef Tensor tensor
    try:
        capsule = value.__dlpack__(max_version=(1, 1))
    except TypeError:  # The producer is older than DLPack 1.
        capsule = value.__dlpack__()
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <tc_dl_versioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise InvalidArgumentError(f"expected version 1 of DLPack, got {versioned.major}")
        dtype = fill_tensor(&versioned.tensor, &tensor)
    else:
        dtype = fill_tensor(<tc_dl_tensor *>PyCapsule_GetPointer(capsule, "dltensor"), &tensor)
    if dtype is None:
        raise InvalidArgumentError(f"the {type(value).__name__} has no memory that can be read")
    # The capsule is not marked as consumed, so it frees the tensor along with the last view.
    return view_of(capsule, tensor.data, dtype, tensor.ndim, tensor.shape, tensor.strides,
                   versioned != NULL and not versioned.flags & DL_READ_ONLY)
