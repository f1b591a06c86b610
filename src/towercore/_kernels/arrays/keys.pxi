# Lists a mapping's values in the order of its sorted keys, and remembers recent orders.


cdef extern from *:
    """
    static inline int same_text(PyObject *a, PyObject *b) {
        Py_ssize_t length = PyUnicode_GET_LENGTH(a);
        return length == PyUnicode_GET_LENGTH(b) && PyUnicode_KIND(a) == PyUnicode_KIND(b) &&
               !memcmp(PyUnicode_DATA(a), PyUnicode_DATA(b), (size_t)length * PyUnicode_KIND(a));
    }
    """
    # Compares two strings that have been hashed, without the several calls that `==` would take.
    bint same_text(PyObject *a, PyObject *b)

cdef enum:
    MAX_REMEMBERED_ORDERS = 256


def literal_key(key):
    """The built-in value that equals `key`, such as "w" for ``np.str_("w")``, or else `key`."""
    if isinstance(key, str):
        return str.__str__(key)  # `str` would give an enum's name
    if isinstance(key, Integral):
        return int(key)
    if isinstance(key, (float, np.float32, np.float16)):
        return int(key) if float(key).is_integer() else float(key)
    return tuple(map(literal_key, key)) if isinstance(key, tuple) else key


cdef bint is_literal(key) except -1:
    """Whether a key is exactly a string, an integer, or a tuple of those."""
    if type(key) is tuple:
        for part in <tuple>key:
            if type(part) is not str and type(part) is not int:
                return False
    return type(key) is str or type(key) is int or type(key) is tuple


cdef inline bint same_key(PyObject *key, PyObject *expected) except -1:
    """Whether two keys are one object, or equal literals.

    This runs no Python code, so the dict that is being read cannot change meanwhile.
    """
    if key == expected:
        return True
    if type(<object>key) is str and type(<object>expected) is str:
        return same_text(key, expected)
    return (is_literal(<object>key) and is_literal(<object>expected)
            and <object>key == <object>expected)


cdef tuple sort_key(key):
    """Orders keys of any types. Those with no order of their own go by their repr."""
    if isinstance(key, str):
        return (1, key)
    if isinstance(key, Real):
        return (0, key)
    if isinstance(key, tuple):
        return (2, [sort_key(part) for part in key])
    return (3, repr(key))


@cython.final
cdef class KeyOrder:
    """A mapping's keys, with each one's rank in sorted order and the inverse of that."""

    def __cinit__(self, tuple keys):
        cdef Py_ssize_t rank, position, count = len(keys)
        cdef bint all_text = all([type(key) is str for key in keys])
        sortable = keys if all_text else [sort_key(key) for key in keys]
        self.keys = keys
        self.is_literal = all_text or all([is_literal(key) for key in keys])
        self.code = <uint64_t>hash(keys) if self.is_literal else 0
        self.rank, self.by_rank = np.empty((2, count), np.intp)
        for rank, position in enumerate(sorted(range(count), key=sortable.__getitem__)):
            self.rank[position] = rank
            self.by_rank[rank] = position


# A loop flattens mappings with the same keys again and again, and sorting would cost more than
# packing. So the latest orders are kept, a few for each size and first key.
cdef dict recent_orders = {}


cdef bint append_values(dict node, KeyOrder order, list nodes) except -1:
    """Append the values in sorted order, or return False if the keys are not those of `order`."""
    cdef Py_ssize_t i, position = 0, count = len(order.keys)
    cdef tuple keys = order.keys
    cdef PyObject *key
    cdef PyObject *value
    cdef PyObject **ordered = <PyObject **>PyMem_Malloc(count * sizeof(PyObject *))
    if ordered == NULL:
        raise MemoryError()
    try:
        with cython.critical_section(node):
            if len(node) != count:
                return False
            for i in range(count):
                if not (PyDict_Next(node, &position, &key, &value)
                        and same_key(key, PyTuple_GET_ITEM(keys, i))):
                    return False
                ordered[order.rank[i]] = value
            for i in range(count):
                nodes.append(<object>ordered[i])
    finally:
        PyMem_Free(ordered)
    return True


cdef KeyOrder append_sorted(dict node, list nodes):
    """Append the values in the order of their keys, and return that order."""
    cdef KeyOrder order
    entry = None
    for key in node:
        entry = (len(node), key)
        break
    cdef tuple known = recent_orders.get(entry, ())
    for order in known:
        if append_values(node, order, nodes):
            return order
    node = node.copy()  # No other thread can change the copy.
    order = KeyOrder(tuple(node))
    append_values(node, order, nodes)
    if order.is_literal:
        if len(recent_orders) >= MAX_REMEMBERED_ORDERS:
            recent_orders.clear()
        recent_orders[entry] = (order, *known[:3])
    return order


cdef bint same_keys(KeyOrder a, KeyOrder b) except -1:
    """Whether two orders, which must be of one size, have the same keys in the same positions."""
    cdef Py_ssize_t i
    for i in range(0 if a is b else len(a.keys)):
        if not same_key(PyTuple_GET_ITEM(a.keys, i), PyTuple_GET_ITEM(b.keys, i)):
            return False
    return True
