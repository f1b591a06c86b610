# What the kernels need to know of a dtype.


cdef extern from *:
    int log2_of "__builtin_ctzl"(unsigned long)
    bint is_native "PyArray_ISNBO"(char byteorder)


cdef bint interchangeable(cnp.dtype a, cnp.dtype b) except -1:
    """Whether a user could not tell the two dtypes apart, even by their metadata or class."""
    return a is b or (a.type_num == b.type_num and a == b
                      and a.metadata is None and b.metadata is None
                      and a.isalignedstruct == b.isalignedstruct and a.typeobj == b.typeobj)


cdef bint same_values(cnp.dtype a, cnp.dtype b) except -1:
    """Whether two dtypes differ at most in byte order. Structured dtypes must be equal."""
    if a is b or a == b:
        return True
    return a.kind != b"V" and b.kind != b"V" and a == b.newbyteorder()


cpdef cnp.dtype native(cnp.dtype dtype):
    return dtype if is_native(dtype.byteorder) else dtype.newbyteorder("=")


cdef int swap_bytes(cnp.dtype dtype) noexcept:
    """The size of the units whose bytes must be reversed to read `dtype`, or 0 if it is native."""
    if is_native(dtype.byteorder):
        return 0
    if dtype.kind == b"c":
        return <int>dtype.itemsize // 2
    return 4 if dtype.kind == b"U" else <int>dtype.itemsize


cpdef int code_of(cnp.dtype dtype) except -2:
    """The `tc_dtype` of a dtype, or -1 if the kernels have no arithmetic for it."""
    cdef Py_ssize_t size = dtype.itemsize
    if cnp.PyDataType_ISFLOAT(dtype):
        return (TC_FLOAT32 if size == 4 else TC_FLOAT64 if size == 8 else
                TC_FLOAT16 if size == 2 else TC_LONGDOUBLE)
    if cnp.PyDataType_ISINTEGER(dtype):
        return (TC_INT8 if dtype.kind == b"i" else TC_UINT8) + log2_of(size)
    if cnp.PyDataType_ISCOMPLEX(dtype):
        return TC_COMPLEX64 if size == 8 else TC_COMPLEX128 if size == 16 else TC_CLONGDOUBLE
    if dtype.kind == b"b":
        return TC_BOOL
    return TC_BFLOAT16 if (<object>dtype.typeobj).__name__ == "bfloat16" else -1
