# Flattens and rebuilds trees: nested tuples, lists, mappings, named tuples and dataclasses.
#
# A mapping's leaves are listed in the order of its sorted keys, so that equal trees flatten alike
# however they were built. A rebuilt mapping has its original order.
# It uses keys and sparse.


cdef extern from *:
    PyObject *type_at "(PyObject *)Py_TYPE"(PyObject *)

# The kinds of node. NAMED is a named tuple, SLICES an IndexedSlices that is taken as its two
# arrays, and RECORD a dataclass. Digests have these numbers in them.
cdef enum:
    LEAF, LIST, TUPLE, NAMED, MAPPING, SLICES, RECORD

cdef tuple KIND_NAMES = (None, "list", "tuple", "named", "mapping", None, "record")

cdef enum:
    MAX_DEPTH = 100
    MAX_NODES = 1 << 22
    MAX_REMEMBERED_KINDS = 256
    LARGE_NODES = 256

cdef tuple ARRAY_PROTOCOLS = ("__array__", "__array_interface__", "__dlpack__")


class _Mismatch(Exception):
    """A tree lacks the expected structure. Each level that this passes adds its key to `path`."""

    def __init__(self, expected, got):
        self.expected, self.got, self.path = expected, got, ""

    def error(self, kind, label):
        where = f"{label} at {shortened(self.path)}" if self.path else label
        return kind(f"{where}: expected {self.expected}, got {self.got}")


# The kind of each class, which is slow to find out.
cdef dict known_kinds = {}


cdef dict as_dict(mapping):
    return mapping if type(mapping) is dict else dict(mapping.items())


cdef int kind_of_class(kind) except -1:
    """The one definition of a container. A dataclass whose instances are arrays is a leaf."""
    if issubclass(kind, list):
        return LIST
    if issubclass(kind, tuple):
        return NAMED if hasattr(kind, "_fields") else TUPLE
    # `issubclass(kind, Mapping)` hashes the class, which its metaclass may forbid.
    if issubclass(kind, dict) or type(kind).__hash__ is not None and issubclass(kind, Mapping):
        return MAPPING
    is_array = any([hasattr(kind, name) for name in ARRAY_PROTOCOLS])
    return RECORD if hasattr(kind, "__dataclass_fields__") and not is_array else LEAF


cdef int remember_kind(kind) except -1:
    if len(known_kinds) >= MAX_REMEMBERED_KINDS:
        known_kinds.clear()
    known = known_kinds[kind] = kind_of_class(kind)
    return known


cdef bint is_array_like(node) except -1:
    return PyObject_CheckBuffer(node) or any([hasattr(node, name) for name in ARRAY_PROTOCOLS])


cdef inline int kind_of(node) except -1:
    if cnp.PyArray_CheckExact(node) or node is None or isinstance(node, (int, float)):
        return LEAF
    if type(node) is list or type(node) is tuple or type(node) is dict:
        return LIST if type(node) is list else TUPLE if type(node) is tuple else MAPPING
    known = known_kinds.get(type(node))
    cdef int kind = remember_kind(type(node)) if known is None else known
    return LEAF if kind == RECORD and is_array_like(node) else kind


def container_kind(node):
    """One of "list", "tuple", "named", "mapping" or "record", or None for a leaf."""
    return KIND_NAMES[kind_of(node)]


cdef tuple fields_of(node, int kind):
    if kind == NAMED:
        return tuple(node._fields)
    return field_names(node)


cdef int append_children(node, int kind, list nodes) except -1:
    """Append the children of any container but a mapping."""
    if kind == SLICES:
        nodes.extend((node.indices, node.values))
    elif kind != RECORD:
        nodes.extend(node)
    else:
        for name in fields_of(node, kind):
            if not hasattr(node, name):
                raise InvalidArgumentError(
                    f"the field {quoted(name)} of a {type(node).__name__} has no value")
            nodes.append(getattr(node, name))
    return 0


cdef bint only_leaves_from(list nodes, Py_ssize_t first, bint open_sparse) except -1:
    """Whether all of `nodes[first:]` are leaves. A run of one type is tested once."""
    cdef void *known = <void *>cnp.ndarray
    cdef PyObject *node
    cdef Py_ssize_t i
    for i in range(first, len(nodes)):
        node = PyList_GET_ITEM(nodes, i)
        if type_at(node) != known:
            if (kind_of(<object>node) != LEAF
                    or open_sparse and isinstance(<object>node, IndexedSlices)):
                return False
            known = type_at(node)
    return True


cdef list cut_from(list nodes, Py_ssize_t first):
    cdef list rest = nodes[first:]
    del nodes[first:]
    return rest


cdef str describe_node(node):
    cdef int kind = kind_of(node)
    if kind == LEAF:
        return "None" if node is None else f"a leaf ({type(node).__name__})"
    return f"a {type(node).__name__} of {len(fields_of(node, kind) if kind == RECORD else node)}"


@cython.final
@cython.freelist(8)
cdef class Structure:
    """A tree without its leaves. `children` is None if they are all leaves."""

    cpdef list flatten(self, tree, label, error=InvalidArgumentError, bint lenient=False):
        """The leaves of a tree of this structure. If `lenient`, any sequence matches any other."""
        cdef list leaves = []
        problem = self.append_leaves(tree, leaves, lenient)
        if problem is not None:
            raise problem.error(error, label)
        return leaves

    cdef append_leaves(self, tree, list leaves, bint lenient):
        """Append the tree's leaves. Return a `_Mismatch` if it lacks this structure, or None."""
        try:
            self.collect(tree, leaves, lenient, False)
        except _Mismatch as found:
            return found.with_traceback(None)

    def spread(self, prefix, label):
        """A value for each leaf, from a tree in which one value may stand for a whole subtree."""
        cdef list values = []
        try:
            self.collect(prefix, values, True, True)
        except _Mismatch as found:
            raise found.error(InvalidArgumentError, label) from None
        return values

    cdef int append_matching(self, tree, list nodes, bint lenient) except -1:
        """Append the children of a container that is like this one."""
        cdef int kind = kind_of(tree)
        cdef Py_ssize_t i, first = len(nodes)
        cdef dict mapping
        if self.kind == SLICES and isinstance(tree, IndexedSlices):
            kind = SLICES
            if tree.dense_shape != self.detail[1]:
                raise _Mismatch(f"dense_shape {self.detail[1]}", tree.dense_shape)
        if kind != self.kind and not (lenient and LIST <= min(kind, self.kind)
                                      and max(kind, self.kind) <= NAMED):
            raise _Mismatch(str(self), describe_node(tree))
        if (kind == self.kind and (kind == NAMED or kind == RECORD)
                and type(tree) is not self.detail
                and fields_of(tree, kind) != fields_of(self.detail, kind)):
            raise _Mismatch(f"the fields {fields_of(self.detail, kind)}", fields_of(tree, kind))
        if kind != MAPPING:
            append_children(tree, kind, nodes)
            if len(nodes) - first != self.size:
                raise _Mismatch(str(self), describe_node(tree))
            return 0
        mapping, keys = as_dict(tree), self.order.keys
        if append_values(mapping, self.order, nodes):
            return 0
        for key in keys:
            if key not in mapping:
                raise _Mismatch(f"the key {quoted(key)}", "a mapping without it")
        if len(mapping) != self.size:
            known = set(keys)
            extra = [key for key in mapping if key not in known]
            raise _Mismatch(f"no key {quoted(extra[0])}", "a mapping with it")
        for i in range(self.size):
            nodes.append(mapping[keys[self.order.by_rank[i]]])
        return 0

    cdef int collect(self, tree, list leaves, bint lenient, bint spreads) except -1:
        cdef Py_ssize_t i, first = len(leaves)
        if spreads and kind_of(tree) == LEAF:
            leaves.extend([tree] * self.num_leaves)
            return 0
        if self.kind == LEAF:
            if kind_of(tree) != LEAF:
                raise _Mismatch(str(self), describe_node(tree))
            leaves.append(tree)
            return 0
        self.append_matching(tree, leaves, lenient)
        if self.children is None and only_leaves_from(leaves, first, False):
            return 0
        cdef list nodes = cut_from(leaves, first)
        for i in range(self.size):
            try:
                (LONE_LEAF if self.children is None else <Structure>self.children[i]).collect(
                    nodes[i], leaves, lenient, spreads)
            except _Mismatch as found:
                found.path = self.key_at(i) + found.path
                raise
        return 0

    cpdef rebuild(self, list leaves):
        """The tree with these leaves. The result may be `leaves` itself, so do not reuse that."""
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
        if self.kind == SLICES:
            return self.detail[0]._of(nodes[0], nodes[1], self.detail[1])
        if self.kind == RECORD:
            return new_record(self.detail, nodes)
        mapping = {self.order.keys[i]: nodes[self.order.rank[i]] for i in range(self.size)}
        return mapping if self.detail is None else self.detail[0](*self.detail[1:], mapping)

    cdef key_at(self, Py_ssize_t position):
        if self.kind == NAMED or self.kind == RECORD:
            return f".{fields_of(self.detail, self.kind)[position]}"
        if self.kind == SLICES:
            return (".indices", ".values")[position]
        if self.kind == MAPPING:
            return f"[{literal_key(self.order.keys[self.order.by_rank[position]])!r}]"
        return f"[{position}]"

    cdef tuple locate(self, Py_ssize_t index):
        """The position of the child that has a leaf, and the leaf's number in that child."""
        cdef Structure child
        if self.children is None:
            return index, 0
        with cython.critical_section(self):
            if self.starts is None:
                sizes = [child.num_leaves for child in self.children]
                self.starts = list(accumulate(sizes, initial=0))
            starts = self.starts
        position = bisect_right(starts, index) - 1
        return position, index - starts[position]

    cpdef str path(self, Py_ssize_t index):
        """The subscripts that reach a leaf, such as "['w'][0]"."""
        if not 0 <= index < self.num_leaves:
            raise IndexError(index)
        if self.kind == LEAF:
            return ""
        position, index = self.locate(index)
        cdef Structure child = LONE_LEAF if self.children is None else self.children[position]
        return self.key_at(position) + child.path(index)

    def keys(self, Py_ssize_t index):
        """The keys, positions and names of fields that reach a leaf."""
        cdef Structure node = self
        cdef list keys = []
        if not 0 <= index < self.num_leaves:
            raise IndexError(index)
        while node.kind != LEAF:
            position, index = node.locate(index)
            keys.append(node.order.keys[node.order.by_rank[position]] if node.kind == MAPPING else
                        fields_of(node.detail, RECORD)[position] if node.kind == RECORD else
                        position)
            node = LONE_LEAF if node.children is None else node.children[position]
        return tuple(keys)

    cpdef str name(self, label, Py_ssize_t index):
        """A leaf of the tree called `label`, for a message."""
        path = self.path(index)
        return f"{label} at {shortened(path)}" if path else str(label)

    cdef bint same(self, Structure other) except -1:
        """Whether both take the same trees, and rebuild them with the same classes and orders."""
        cdef Py_ssize_t i
        if self is other:
            return True
        if (self.code != other.code or self.kind != other.kind or self.size != other.size
                or (self.children is None) != (other.children is None)
                or self.detail is not other.detail and self.detail != other.detail):
            return False
        if not same_keys(self.order, other.order):
            return False
        for i in range(0 if self.children is None else self.size):
            if not (<Structure>self.children[i]).same(<Structure>other.children[i]):
                return False
        return True

    def outline(self):
        """Nested tuples that are equal for trees that match, in any process."""
        cdef Py_ssize_t i
        names = None
        if self.kind in (NAMED, MAPPING, RECORD):
            names = tuple([self.key_at(i) for i in range(self.size)])
        if self.children is None:
            return (self.kind, self.size, names, None)
        return (self.kind, self.size, names, tuple([child.outline() for child in self.children]))

    def __str__(self):
        if self.kind == LEAF or self.kind == SLICES:
            return "a leaf" if self.kind == LEAF else "IndexedSlices"
        name = {LIST: "list", TUPLE: "tuple", MAPPING: "mapping"}.get(self.kind)
        return f"a {name or self.detail.__name__} of {self.size}"

    def __reduce__(self):
        # It is stored as a tree of Nones, so a damaged pickle cannot give inconsistent fields.
        return _structure_of, (self.rebuild([None] * self.num_leaves),)


cdef Structure new_structure(int kind, Py_ssize_t size):
    """A container of `size` leaves. The caller sets `children` if some are containers."""
    cdef Structure structure = Structure.__new__(Structure)
    structure.kind, structure.is_literal = kind, True
    structure.size = structure.num_leaves = structure.num_nodes = size
    structure.code = mix(kind, size)
    return structure


cdef Structure LONE_LEAF = new_structure(LEAF, 0)
LONE_LEAF.num_leaves = 1
cdef tuple short_lists = tuple([new_structure(LIST, size) for size in range(64)])


cdef Structure leaf_structure():
    return LONE_LEAF


cdef Structure list_structure(Py_ssize_t size):
    return short_lists[size] if size < len(short_lists) else new_structure(LIST, size)


cdef struct Walk:
    PyObject *ancestors[MAX_DEPTH]
    Py_ssize_t num_nodes
    bint open_sparse


cdef Structure walk(node, list leaves, Walk *state, is_leaf, dict large, int depth):
    """Append the leaves under `node`, and return its structure.

    `large` has the large subtrees so far, so that one that recurs is not walked again.
    """
    cdef int d, kind = kind_of(node)
    if kind == LEAF and state.open_sparse and isinstance(node, IndexedSlices):
        kind = SLICES
    if kind == LEAF or is_leaf is not None and is_leaf(node):
        leaves.append(node)
        return LONE_LEAF
    for d in range(depth):
        if state.ancestors[d] == <PyObject *>node:
            raise InvalidArgumentError(
                f"the tree contains itself: {describe_node(node)} is its own part")
    if depth == MAX_DEPTH:
        raise InvalidArgumentError(f"the tree is nested more than {MAX_DEPTH} deep")
    state.ancestors[depth] = <PyObject *>node
    if kind < SLICES and state.num_nodes + len(node) > MAX_NODES:
        raise InvalidArgumentError(f"the tree has more than {MAX_NODES} nodes")

    cdef Py_ssize_t first = len(leaves), first_node = state.num_nodes
    cdef KeyOrder order = None
    cdef Structure child, structure
    if large and (id(node), depth) in large:
        _, structure, start = large[id(node), depth]
        state.num_nodes += structure.num_nodes
        if state.num_nodes > MAX_NODES:
            raise InvalidArgumentError(f"the tree has more than {MAX_NODES} nodes")
        leaves.extend(leaves[start:start + structure.num_leaves])
        return structure
    if kind == MAPPING:
        order = append_sorted(as_dict(node), leaves)
    else:
        append_children(node, kind, leaves)
    state.num_nodes += len(leaves) - first
    cdef bint is_flat = only_leaves_from(leaves, first, state.open_sparse)
    if is_flat and kind == LIST:
        return list_structure(len(leaves) - first)
    structure = new_structure(kind, len(leaves) - first)
    if kind == NAMED or kind == RECORD:
        structure.detail = type(node)
        if state.num_nodes > MAX_NODES:
            raise InvalidArgumentError(f"the tree has more than {MAX_NODES} nodes")
    elif kind == SLICES:
        structure.detail = (type(node), node.dense_shape)
    elif kind == MAPPING:
        structure.order, structure.is_literal = order, order.is_literal
        structure.code = mix(structure.code, order.code)
        if type(node) is not dict and isinstance(node, defaultdict):
            structure.detail = (defaultdict, node.default_factory)
            structure.is_literal &= isinstance(node.default_factory, type)
        elif type(node) is not dict and isinstance(node, OrderedDict):
            structure.detail = (OrderedDict,)
    if is_flat:
        return structure
    cdef list children = cut_from(leaves, first)
    cdef Py_ssize_t i
    large = {} if large is None else large
    for i in range(len(children)):
        children[i] = child = walk(children[i], leaves, state, is_leaf, large, depth + 1)
        if child is not LONE_LEAF:
            structure.children = children
            structure.code = mix(structure.code, child.code + i)
            structure.is_literal &= child.is_literal
    structure.num_leaves, structure.num_nodes = len(leaves) - first, state.num_nodes - first_node
    if structure.num_nodes > LARGE_NODES:
        large[id(node), depth] = (node, structure, first)
    return structure


cdef Structure walk_tree(tree, list leaves, bint open_sparse, is_leaf=None):
    """Append the leaves. With `open_sparse`, an IndexedSlices gives its two arrays."""
    cdef Walk state
    state.num_nodes = 0
    state.open_sparse = open_sparse
    return walk(tree, leaves, &state, is_leaf, None, 0)


def _structure_of(tree):
    """Unpickles a `Structure`. Stored pickles name this function."""
    return walk_tree(tree, [], True)


def flatten(tree, bint open_sparse=False, is_leaf=None):
    """The leaves of a tree, and its structure. `is_leaf(container)` can keep one whole."""
    cdef list leaves = []
    structure = walk_tree(tree, leaves, open_sparse, is_leaf)
    return leaves, structure


def map_leaves(function, tree, is_leaf=None):
    """The tree with `function` applied to each leaf but None."""
    cdef list leaves = []
    structure = walk_tree(tree, leaves, False, is_leaf)
    return structure.rebuild([None if value is None else function(value) for value in leaves])


def children_of(container):
    """A dict of the children by key, position or name of field, in the container's own order."""
    kind = container_kind(container)
    if kind == "record":
        return {name: getattr(container, name) for name in field_names(container)}
    return dict(container.items() if kind == "mapping" else enumerate(container))


def with_children(container, children):
    """A container of the same kind, with these children instead. A mapping becomes a dict."""
    kind = container_kind(container)
    if kind == "mapping":
        return dict(zip(container, children, strict=True))
    if kind == "record":
        return new_record(type(container), list(children))
    if kind == "named":
        return container._make(children)
    return list(children) if kind == "list" else tuple(children)
