# What a layer keeps from call to call, which is its packed weights and its programs.
# It uses no other included file.

cdef extern from "Python.h":
    object PyObject_GenericGetDict(object, void *)
    PyObject *PyDict_GetItemWithError(object, PyObject *)
    PyObject *find_in_class "_PyType_Lookup"(PyTypeObject *, PyObject *)

cdef enum:
    MAX_ENTRIES = 1024  # which is enough for a tower on every core


cdef inline value_of(target, name):
    """An attribute. A method gives its function, since each lookup makes a new bound method."""
    value = getattr(target, name)
    return value.__func__ if PyMethod_Check(value) and value.__self__ is target else value


@cython.final
cdef class Stamp:
    """What a cached object was made from: the instruction set, and some attributes' values.

    The object is valid for as long as the stamp holds, and a void stamp never does. It has no
    reference to `owner`, so the owner can keep it without making a cycle, and a shallow copy of the
    owner can share it.
    """

    cdef const void *loops
    cdef void *owner
    cdef list entries
    cdef public bint is_void

    def __cinit__(self, owner):
        self.loops, self.owner, self.entries = tc_active, <void *>owner, []

    def add(self, target, tuple names not None):
        """Record the present values of these attributes of `target`."""
        cdef tuple values = tuple([value_of(target, name) for name in names])
        for value in values:
            self.is_void |= isinstance(value, (list, cnp.ndarray))  # It could change unseen.
        self.entries.append((None if <void *>target == self.owner else target, names, values))

    cpdef bint holds(self, owner) except -1:
        """Whether each attribute is still the same object, or an equal number or string."""
        cdef tuple names, values
        cdef Py_ssize_t i
        for target, names, values in self.entries:
            target = owner if target is None else target
            attributes = PyObject_GenericGetDict(target, NULL)
            for i in range(len(names)):
                # A lookup in the object's dict or in its class is quicker than getattr.
                found = PyDict_GetItemWithError(attributes, PyTuple_GET_ITEM(names, i))
                if found == NULL:
                    found = find_in_class((<PyObject *>target).ob_type, PyTuple_GET_ITEM(names, i))
                if found == PyTuple_GET_ITEM(values, i):
                    continue
                then, now = values[i], value_of(target, names[i])
                if now is not then and not (isinstance(now, (int, float, str)) and now == then):
                    return False
        return self.loops == tc_active and not self.is_void


@cython.final
cdef class Cache:
    """Pairs of a stamp and what was made under it. Deep copies and pickles of it are None."""

    cdef dict entries

    def __reduce__(self):
        return type(None), ()


def cached(layer, key):
    """What `remember` was given for this key, if its stamp still holds, and otherwise None."""
    cdef Cache cache = layer._compiled_cache
    cdef tuple entry = None if cache is None else cache.entries.get(key)
    return entry[1] if entry is not None and (<Stamp>entry[0]).holds(layer) else None


def remember(layer, key, Stamp stamp not None, value):
    """Keep `value` in the layer's cache, unless its stamp is void.

    If the oldest entry is stale then the layer has changed, and all entries are dropped.
    """
    cdef Cache cache = layer._compiled_cache
    entries = [] if cache is None else list(cache.entries.values())
    if not entries or len(entries) > MAX_ENTRIES or not entries[0][0].holds(layer):
        cache = Cache()
        cache.entries = {}
        layer._compiled_cache = cache
    if not stamp.is_void:
        cache.entries[key] = stamp, value


@cython.final
cdef class Packing:
    """Some variables, packed into the form that the kernels read.

    They are packed anew after an assignment, so the programs that use them last through training.
    `pack` takes the dict of variables. `encode` takes their values, and returns their part of a
    saved stream.
    """

    cdef readonly dict variables
    cdef object pack, write
    cdef tuple latest  # the variables' states, and what was made of them

    def __cinit__(self, dict variables not None, pack, encode):
        self.variables, self.pack, self.write = variables, pack, encode

    cpdef get(self):
        """The packed form of the present values. Concurrent callers may each pack a copy."""
        cdef tuple latest = self.latest
        cdef Py_ssize_t i = 0
        if latest is not None:
            for variable in self.variables.values():
                if variable._state is not (<list>latest[0])[i]:
                    break
                i += 1
            else:
                return latest[1]
        # The old copy is freed first. The states are read before the values, so a concurrent
        # assignment only causes one more packing.
        self.latest = latest = None
        states = [variable._state for variable in self.variables.values()]
        self.latest = latest = states, self.pack(self.variables)
        return latest[1]

    def encode(self):
        return self.write({name: variable.value for name, variable in self.variables.items()})
