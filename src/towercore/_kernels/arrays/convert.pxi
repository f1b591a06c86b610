# Converts a single argument to a NumPy array, and a status of the C library to an exception.
# It uses dlpack and others.

cdef enum:
    MAX_LISTED_ITEMS = 0x7FFFFFFF
    LARGE_LIST_ITEMS = 1024


cdef cnp.ndarray to_ndarray(value):
    """Any array as a NumPy array. The caller adds its name to the error."""
    cdef Tensor tensor
    cdef cnp.ndarray array
    cdef cnp.dtype dtype
    if cnp.PyArray_CheckExact(value):
        array = <cnp.ndarray>value
    elif cnp.PyArray_IsAnyScalar(value) and not isinstance(value, (str, bytes)):
        array = cnp.PyArray_FROM_O(value)
        if isinstance(value, int) and not cnp.PyArray_ISNUMBER(array):
            raise InvalidArgumentError(f"{quoted(value)} does not fit in 64 bits")
    else:
        dtype = describe_tensor(value, &tensor)
        if dtype is None or not tensor.is_writable or not cnp.PyDataType_ISNUMBER(dtype):
            return to_array(value)
        array = value.numpy()  # Unlike a bare view, this stops PyTorch from moving the memory.
    if not cnp.PyArray_ISNUMBER(array):
        check_fixed_size(array.descr)
    return array


cdef double count_items(items, int depth, dict counts, list others) except -1:
    """Count the items of nested lists, and append to `others` all but scalars and NumPy arrays.

    `counts` has the count of each large list so far, so that one that recurs is not walked again.
    """
    cdef double count = 0
    if depth == TC_MAX_DIMS:
        raise InvalidArgumentError(f"the lists are nested more than {TC_MAX_DIMS} deep")
    if counts and id(items) in counts:
        return counts[id(items)]
    for item in items:
        if isinstance(item, (list, tuple)):
            count += count_items(item, depth + 1, counts, others)
        elif not (type(item) is float or type(item) is int or cnp.PyArray_CheckExact(item)
                  or cnp.PyArray_IsAnyScalar(item)):
            others.append(item)
        count += 1
    if count > MAX_LISTED_ITEMS:
        raise InvalidArgumentError(f"the lists hold more than {MAX_LISTED_ITEMS} items")
    if count > LARGE_LIST_ITEMS:
        counts[id(items)] = count
    return count


cdef cnp.ndarray array_of_lists(items):
    cdef list others = []
    count_items(items, 0, {}, others)
    return np.asarray(with_arrays(items, others) if others else items)


cpdef cnp.ndarray as_array(value, str name):
    """A single array argument, for which nested lists of numbers will also do."""
    try:
        if isinstance(value, (list, tuple, range)):
            value = np.asarray(value) if type(value) is range else array_of_lists(value)
        return to_ndarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{name}: {error}") from error.__cause__


cdef int check_status(tc_status status) except -1:
    if status == TC_NO_MEMORY:
        raise MemoryError()
    if status != TC_OK:
        raise InvalidArgumentError(tc_status_message(status).decode())
    return 0
