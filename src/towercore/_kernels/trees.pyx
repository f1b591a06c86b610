"""Trees: nested tuples, lists, mappings and named tuples.

A mapping's leaves are listed in the order of its sorted keys, so that equal trees flatten alike
however they were built. A rebuilt mapping has its original order.
"""

cimport cython
cimport numpy as cnp
from cpython.dict cimport PyDict_Keys, PyDict_Next, PyDict_Values
from cpython.list cimport PyList_GET_ITEM, PyList_New, PyList_SET_ITEM
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_GET_ITEM

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from numbers import Real

from towercore.errors import InvalidArgumentError

cnp.import_array()

cdef extern from *:
    """
    static inline int same_text(PyObject *a, PyObject *b) {
        Py_ssize_t length = PyUnicode_GET_LENGTH(a);
        return length == PyUnicode_GET_LENGTH(b) && PyUnicode_KIND(a) == PyUnicode_KIND(b) &&
               !memcmp(PyUnicode_DATA(a), PyUnicode_DATA(b), (size_t)length * PyUnicode_KIND(a));
    }
    """
    # For two strings that have been hashed. `==` would take several calls to get to the same.
    bint same_text(PyObject *a, PyObject *b)

cdef enum:
    LEAF, LIST, TUPLE, NAMED, MAPPING, SPARSE

cdef enum:
    MAX_DEPTH = 100
    MAX_NODES = 1 << 22


cdef class SparseLeaf:
    """The base of `IndexedSlices`, which has `indices`, `values`, `dense_shape` and `_of`."""


class _Mismatch(Exception):
    """Carries what was expected and what came, and collects the path on its way out."""

    def __init__(self, expected, got):
        self.expected, self.got, self.path = expected, got, ""


@cython.final
cdef class KeyOrder:
    """The sorted order of a mapping's keys, and its inverse."""

    def __cinit__(self, tuple keys):
        cdef Py_ssize_t rank, position, count = len(keys)
        plain = keys
        if any([type(key) is not str for key in keys]):
            plain = [sort_key(key) for key in keys]
        self.keys = keys
        self.rank = <Py_ssize_t *>PyMem_Malloc(2 * count * sizeof(Py_ssize_t))
        if self.rank == NULL:
            raise MemoryError()
        self.by_rank = self.rank + count
        for rank, position in enumerate(sorted(range(count), key=plain.__getitem__)):
            self.rank[position] = rank
            self.by_rank[rank] = position

    def __dealloc__(self):
        PyMem_Free(self.rank)


cdef tuple sort_key(key):
    """Orders keys of any types. Those with no order of their own go by their repr."""
    if isinstance(key, str):
        return (1, key)
    if isinstance(key, Real):
        return (0, key)
    if isinstance(key, tuple):
        return (2, [sort_key(part) for part in key])
    return (3, repr(key))


# A loop flattens mappings with the same keys again and again, and sorting would cost more than
# packing. Only keys that are all strings or integers are kept.
cdef dict recent_orders = {}


cdef bint same_keys(tuple a, tuple b) except -1:
    cdef Py_ssize_t i
    for i in range(0 if a is b else min(len(a), len(b))):
        if PyTuple_GET_ITEM(a, i) != PyTuple_GET_ITEM(b, i):
            return a == b
    return len(a) == len(b)


cdef KeyOrder order_of(tuple keys):
    cdef KeyOrder order
    if not keys:
        return KeyOrder(keys)
    slot = (len(keys), keys[0])
    order = recent_orders.get(slot)
    if order is None or not same_keys(order.keys, keys):
        order = KeyOrder(keys)
        if all([type(key) is str or type(key) is int for key in keys]):
            if len(recent_orders) >= 64:
                recent_orders.clear()
            recent_orders[slot] = order
    return order


cdef inline int kind_of(node) except -1:
    if cnp.PyArray_CheckExact(node) or node is None:
        return LEAF
    if isinstance(node, list):
        return LIST
    if isinstance(node, tuple):
        return NAMED if type(node) is not tuple and hasattr(node, "_fields") else TUPLE
    if isinstance(node, dict):
        return MAPPING
    if isinstance(node, (int, float)):
        return LEAF
    return MAPPING if isinstance(node, Mapping) else LEAF


cdef list children_of(node, int kind):
    """A list that this call owns, so that other threads cannot change it."""
    if kind == SPARSE:
        return [node.indices, node.values]
    if kind == MAPPING:
        return PyDict_Values(node) if type(node) is dict else list(node.values())
    return list(node)


cdef tuple keys_of(mapping):
    return tuple(PyDict_Keys(mapping) if type(mapping) is dict else mapping)


cdef inline bint all_arrays(list nodes) noexcept:
    cdef Py_ssize_t i
    for i in range(len(nodes)):
        if not cnp.PyArray_CheckExact(<object>PyList_GET_ITEM(nodes, i)):
            return False
    return True


cdef list sort_values(list values, KeyOrder order):
    if len(values) != len(order.keys):
        raise InvalidArgumentError("a mapping changed size while it was being read")
    cdef Py_ssize_t rank, count = len(values)
    cdef const Py_ssize_t *by_rank = order.by_rank
    cdef list ordered = PyList_New(count)
    cdef PyObject *value
    for rank in range(count):
        value = PyList_GET_ITEM(values, by_rank[rank])
        Py_INCREF(<object>value)
        PyList_SET_ITEM(ordered, rank, <object>value)
    return ordered


cdef inline bint is_key(PyObject *key, PyObject *expected) except -1:
    """Comparing strings or integers runs no Python code, so the dict cannot change meanwhile."""
    if key == expected:
        return True
    if type(<object>key) is str and type(<object>expected) is str:
        return same_text(key, expected)
    return (type(<object>key) is int and type(<object>expected) is int
            and <object>key == <object>expected)


cdef bint take_values(dict node, KeyOrder order, list leaves) except -1:
    cdef Py_ssize_t i, position = 0, count = len(order.keys)
    cdef const Py_ssize_t *rank = order.rank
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
                        and is_key(key, PyTuple_GET_ITEM(keys, i))):
                    return False
                ordered[rank[i]] = value
            for i in range(count):
                if not cnp.PyArray_CheckExact(<object>ordered[i]):
                    return False
                leaves.append(<object>ordered[i])
    finally:
        PyMem_Free(ordered)
    return True


cdef bint take_arrays(node, KeyOrder order, list leaves) except -1:
    """The common case in one pass: append a list's arrays, or those of a dict that has the keys of
    `order`. False, with nothing appended, for anything else."""
    cdef Py_ssize_t i, first = len(leaves)
    cdef bint taken = True
    if (type(node) is list or type(node) is tuple) and order is None:
        leaves.extend(node)
        for i in range(first, len(leaves)):
            taken &= cnp.PyArray_CheckExact(<object>PyList_GET_ITEM(leaves, i))
    elif type(node) is dict and order is not None:
        taken = take_values(<dict>node, order, leaves)
    else:
        return False
    if not taken:
        del leaves[first:]
    return taken


cdef KeyOrder likely_order(node):
    """The order of the last dict that had this size and this first key."""
    if type(node) is dict:
        for key in node:
            return recent_orders.get((len(node), key))
    return None


cdef str describe(node):
    cdef int kind = kind_of(node)
    if kind == LEAF:
        return "None" if node is None else f"a leaf ({type(node).__name__})"
    return f"a {type(node).__name__} of {len(node)}"


@cython.final
@cython.freelist(8)
cdef class Structure:
    """A tree without its leaves. `children` is None if they are all leaves."""

    cpdef list flatten(self, tree, label, error=InvalidArgumentError, bint lenient=False):
        """The leaves of a tree of this structure. If `lenient`, any sequence matches any other."""
        cdef list leaves = []
        try:
            self.collect(tree, leaves, lenient)
            if len(leaves) != self.num_leaves:
                raise _Mismatch(f"{self.num_leaves} leaves", "a tree that changed as it was read")
        except _Mismatch as found:
            where = f"{label} at {found.path}" if found.path else label
            raise error(f"{where}: expected {found.expected}, got {found.got}") from None
        return leaves

    cdef list match(self, tree, bint lenient):
        """Like `flatten`, but None for a mismatch, so that a label is made only for an error."""
        cdef list leaves = []
        try:
            self.collect(tree, leaves, lenient)
        except _Mismatch:
            return None
        return leaves if len(leaves) == self.num_leaves else None

    cdef int collect(self, tree, list leaves, bint lenient) except -1:
        cdef int kind = kind_of(tree)
        cdef list nodes
        cdef Py_ssize_t i
        if self.kind == SPARSE and isinstance(tree, SparseLeaf):
            kind = SPARSE
        if kind != self.kind and not (lenient and LIST <= min(kind, self.kind)
                                      and max(kind, self.kind) <= NAMED):
            raise _Mismatch(str(self), describe(tree))
        if kind == LEAF:
            leaves.append(tree)
            return 0
        if kind == NAMED == self.kind and tree._fields != self.detail._fields:
            raise _Mismatch(f"the fields {self.detail._fields}", tree._fields)
        if kind == SPARSE and tree.dense_shape != self.detail[1]:
            raise _Mismatch(f"dense_shape {self.detail[1]}", tree.dense_shape)
        if (self.children is None and kind != SPARSE and len(tree) == self.size
                and take_arrays(tree, self.order, leaves)):
            return 0
        if kind != MAPPING:
            nodes = children_of(tree, kind)
        elif same_keys(keys_of(tree), self.keys):
            nodes = sort_values(children_of(tree, kind), self.order)
        else:
            missing = [key for key in self.keys if key not in tree]
            if missing:
                raise _Mismatch(f"the key {missing[0]!r}", "a mapping without it")
            if len(tree) != self.size:
                known = set(self.keys)
                extra = [key for key in tree if key not in known]
                raise _Mismatch(f"no key {extra[0]!r}", "a mapping with it")
            nodes = sort_values([tree[key] for key in self.keys], self.order)
        if len(nodes) != self.size:
            raise _Mismatch(str(self), describe(tree))
        if self.children is None and all_arrays(nodes):
            leaves.extend(nodes)
            return 0
        for i in range(self.size):
            try:
                (leaf if self.children is None else <Structure>self.children[i]).collect(
                    nodes[i], leaves, lenient)
            except _Mismatch as found:
                found.path = self.key_at(i) + found.path
                raise
        return 0

    cpdef rebuild(self, list leaves):
        """The tree with these leaves. It may be the very list, which the caller gives up."""
        if len(leaves) != self.num_leaves:
            raise InvalidArgumentError(f"expected {self.num_leaves} leaves, got {len(leaves)}")
        if self.kind == LIST and self.children is None:
            return leaves
        return self.build(leaves, 0)

    cdef build(self, list leaves, Py_ssize_t start):
        cdef list nodes
        cdef Structure child
        cdef Py_ssize_t i
        if self.kind == LEAF:
            return leaves[start]
        if self.children is None:
            nodes = leaves[start:start + self.size]
        else:
            nodes = []
            for child in self.children:
                nodes.append(child.build(leaves, start))
                start += child.num_leaves
        if self.kind == LIST:
            return nodes
        if self.kind == TUPLE:
            return tuple(nodes)
        if self.kind == NAMED:
            return self.detail._make(nodes)
        if self.kind == SPARSE:
            return self.detail[0]._of(nodes[0], nodes[1], self.detail[1])
        mapping = {self.keys[i]: nodes[self.order.rank[i]] for i in range(self.size)}
        return mapping if self.detail is None else self.detail[0](*self.detail[1:], mapping)

    cdef key_at(self, Py_ssize_t position):
        if self.kind == NAMED:
            return f".{self.detail._fields[position]}"
        if self.kind == SPARSE:
            return (".indices", ".values")[position]
        if self.kind == MAPPING:
            return f"[{self.keys[self.order.by_rank[position]]!r}]"
        return f"[{position}]"

    cpdef str path(self, Py_ssize_t index):
        """The subscripts that reach a leaf, such as "['w'][0]"."""
        cdef Structure child
        cdef Py_ssize_t position
        if not 0 <= index < self.num_leaves:
            raise IndexError(index)
        if self.children is None:
            return "" if self.kind == LEAF else self.key_at(index)
        for position, child in enumerate(self.children):
            if index < child.num_leaves:
                return self.key_at(position) + child.path(index)
            index -= child.num_leaves

    def name(self, label, Py_ssize_t index):
        """A leaf of the tree called `label`, for a message."""
        path = self.path(index)
        return f"{label} at {path}" if path else label

    cpdef bint matches(self, Structure other) except -1:
        """True only if `flatten` takes the other's trees, and lists their leaves alike."""
        cdef Structure child
        if self is other:
            return True
        if (self.kind != other.kind or self.size != other.size
                or (self.children is None) != (other.children is None)
                or self.kind == MAPPING and not same_keys(self.keys, other.keys)
                or self.kind != MAPPING and self.detail != other.detail):
            return False
        if self.children is not None:
            for child, theirs in zip(self.children, other.children):
                if not child.matches(theirs):
                    return False
        return True

    def outline(self):
        """Nested tuples that are equal for trees that match, in any process."""
        cdef Py_ssize_t i
        names = None
        if self.kind == NAMED or self.kind == MAPPING:
            names = tuple([self.key_at(i) for i in range(self.size)])
        if self.children is None:
            return (self.kind, self.size, names, None)
        return (self.kind, self.size, names, tuple([child.outline() for child in self.children]))

    def __str__(self):
        if self.kind == LEAF or self.kind == SPARSE:
            return "a leaf" if self.kind == LEAF else "IndexedSlices"
        name = {LIST: "list", TUPLE: "tuple", MAPPING: "mapping"}.get(self.kind)
        return f"a {name or self.detail.__name__} of {self.size}"

    def __reduce__(self):
        # As a tree of Nones, so that loading one is a walk, which trusts nothing.
        return _structure_of, (self.rebuild([None] * self.num_leaves),)


cdef Structure leaf = Structure.__new__(Structure)
leaf.num_leaves = 1


cdef struct Walk:
    PyObject *ancestors[MAX_DEPTH]
    Py_ssize_t num_nodes
    bint open_sparse


cdef Structure walk(node, list leaves, Walk *state, int depth):
    cdef int d, kind = kind_of(node)
    if kind == LEAF and state.open_sparse and isinstance(node, SparseLeaf):
        kind = SPARSE
    if kind == LEAF:
        leaves.append(node)
        return leaf
    for d in range(depth):
        if state.ancestors[d] == <PyObject *>node:
            raise InvalidArgumentError(
                f"the tree contains itself: {describe(node)} is its own part")
    if depth == MAX_DEPTH:
        raise InvalidArgumentError(f"the tree is nested more than {MAX_DEPTH} deep")
    state.ancestors[depth] = <PyObject *>node

    cdef Structure structure = Structure.__new__(Structure)
    cdef Py_ssize_t first = len(leaves)
    cdef KeyOrder order = likely_order(node)
    cdef list nodes = None if take_arrays(node, order, leaves) else children_of(node, kind)
    structure.kind = kind
    structure.size = len(leaves) - first if nodes is None else len(nodes)
    state.num_nodes += structure.size
    if state.num_nodes > MAX_NODES:
        raise InvalidArgumentError(f"the tree has more than {MAX_NODES} nodes")
    if nodes is None:
        structure.num_leaves, structure.order = structure.size, order
        structure.keys = None if order is None else order.keys
        return structure
    if kind == NAMED:
        structure.detail = type(node)
    elif kind == SPARSE:
        structure.detail = (type(node), node.dense_shape)
    elif kind == MAPPING:
        structure.keys = keys_of(node)
        structure.order = order_of(structure.keys)
        nodes = sort_values(nodes, structure.order)
        if isinstance(node, defaultdict):
            structure.detail = (defaultdict, node.default_factory)
        elif isinstance(node, OrderedDict):
            structure.detail = (OrderedDict,)
    if all_arrays(nodes):
        leaves.extend(nodes)
    else:
        children = [walk(child, leaves, state, depth + 1) for child in nodes]
        if any([child is not leaf for child in children]):
            structure.children = children
    structure.num_leaves = len(leaves) - first
    return structure


cdef Structure walk_tree(tree, list leaves, bint open_sparse):
    """Append the leaves. With `open_sparse`, an IndexedSlices gives its two arrays."""
    cdef Walk state
    state.num_nodes = 0
    state.open_sparse = open_sparse
    return walk(tree, leaves, &state, 0)


def _structure_of(tree):
    return walk_tree(tree, [], True)


def flatten(tree, bint open_sparse=False):
    """The leaves of a tree, and its structure."""
    cdef list leaves = []
    structure = walk_tree(tree, leaves, open_sparse)
    return leaves, structure


def map_leaves(function, tree):
    """The tree with `function` applied to each leaf but None."""
    cdef list leaves = []
    structure = walk_tree(tree, leaves, False)
    return structure.rebuild([None if value is None else function(value) for value in leaves])
