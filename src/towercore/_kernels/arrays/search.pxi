# Finds and replaces the instances of a class in nested containers of any size, depth or shape.
#
# Unlike flattening, it reads a list, tuple or dict in place, with no sort and no copy.
# It uses trees.


cdef extern from "Python.h":
    bint PyObject_GC_IsTracked(object)

# The roles that an item can have in a search.
cdef enum:
    SKIPPED  # It cannot hold an instance.
    WANTED
    STORED  # a list, tuple or dict, whose items are read in place
    INSTANCE  # a dataclass or a namespace, whose attributes are read
    COLLECTION  # a set or a deque, which is copied to a list
    COMPUTED  # a mapping with methods of its own
    PROXY  # It may pass for an instance of a wanted class.

cdef enum:
    MAX_REMEMBERED_TYPES = 256
    NUM_RECENT_TYPES = 32
    # An inner container is a candidate unless a look this deep and this long finds nothing in it.
    # The bounds end cycles, and leave large containers to `run`, which opens each once.
    GLANCE_DEPTH = 6
    GLANCE_ITEMS = 256
    # A mapping with methods of its own can make up values without end, so it has a tree's limits.
    MAX_COMPUTED_DEPTH = 100
    MAX_COMPUTED_ITEMS = 1 << 22

cdef tuple STORED_ITEMS = (vars(dict)["items"], OrderedDict.items)
# These hold only numbers or arrays, and reading them is slow.
cdef tuple UNREAD_MAPPINGS = (
    ("numpy.lib.npyio", "NpzFile"),
    ("scipy.sparse", "sparray"),
    ("scipy.sparse", "spmatrix"),
    ("xarray", "Dataset"),
)


# The state of one search: a cache of roles by type, and the items that a glance may still read.
cdef struct SearchState:
    PyObject *recent_types[NUM_RECENT_TYPES]
    char recent_roles[NUM_RECENT_TYPES]
    Py_ssize_t items_left


cdef inline size_t recent_index(PyObject *kind) noexcept:
    return ((<size_t>kind >> 4) ^ (<size_t>kind >> 9)) % <size_t>NUM_RECENT_TYPES


cdef inline bint is_skipped(SearchState *state, PyObject *item) noexcept:
    if type(<object>item) is str or type(<object>item) is int or type(<object>item) is float:
        return True
    cdef size_t index = recent_index(type_at(item))
    return state.recent_types[index] == type_at(item) and state.recent_roles[index] == SKIPPED


cpdef dict attributes_of(instance):
    """What an object holds in its dict and in its slots. The caller must not change the result."""
    cdef dict own = getattr(instance, "__dict__", None) or {}
    slots = type(instance).__dict__.get("__slotnames__")  # where copyreg keeps its answer
    slots = copyreg._slotnames(type(instance)) if slots is None else slots
    names = [name for name in slots if hasattr(instance, name)]
    return {**own, **{name: getattr(instance, name) for name in names}} if names else own


cdef dict read_mapping(mapping, Py_ssize_t max_items):
    """The items of a mapping, or none if there are too many or reading them fails."""
    try:
        return dict(mapping.items()) if len(mapping) <= max_items else {}
    except Exception:
        return {}


cdef inline contents_of(container, int role):
    if role == INSTANCE:
        return attributes_of(container)
    return list(container) if role == COLLECTION else container


@cython.final
cdef class Opened:
    """A container that a search has read.

    `contents` is a list, tuple or dict of its items. `candidates` has a (key, item) pair for each
    item that may be an instance, or hold one.
    """

    cdef object container, contents
    cdef list candidates
    cdef bint is_record

    cdef fill(self, items, dict made):
        for key, item in self.candidates:
            items[key] = made.get(id(item), item)
        return items


@cython.final
cdef class Findings:
    """The instances in depth-first order, and the containers that were opened, by their ids."""

    cdef object root
    cdef readonly list instances
    cdef dict opened

    def replaced(self, list columns, Py_ssize_t count):
        """`count` versions of the root, given a list of as many values for each instance.

        Containers that lead to no instance are shared. The others are copied, mappings as dicts.
        """
        cdef dict made, holders = self.holders()
        cdef list versions = []
        for version in range(count):
            made = {id(each): columns[i][version] for i, each in enumerate(self.instances)}
            copy_holders(holders, made)
            versions.append(made[id(self.root)])
        return versions

    cdef dict holders(self):
        """The opened containers that lead to an instance, by their ids."""
        cdef dict parents = {}, holders = {}
        cdef list pending = [id(each) for each in self.instances]
        for address, each in self.opened.items():
            for _, item in (<Opened>each).candidates:
                parents.setdefault(id(item), []).append(address)
        while pending:
            for address in parents.pop(pending.pop(), ()):
                holders[address] = self.opened[address]
                pending.append(address)
        return holders


cdef int copy_holders(dict holders, dict made) except -1:
    """Add a copy of each holder to `made`, which maps the id of an original to its replacement.

    Mutable containers are made first and filled last, since every cycle passes through one.
    """
    cdef Opened holder
    cdef list tuples = [], mutable = [], inner
    for address, holder in holders.items():
        if isinstance(holder.contents, tuple):
            tuples.append(address)
        elif holder.is_record:
            made[address] = blank_record(type(holder.container))
            mutable.append(address)
        else:
            made[address] = (dict if isinstance(holder.contents, dict) else list)(holder.contents)
            mutable.append(address)
    while tuples:
        address = tuples.pop()
        if address in made:
            continue
        holder = holders[address]
        inner = [id(item) for _, item in holder.candidates
                 if id(item) in holders and id(item) not in made]
        if inner:
            tuples += [address, *inner]
        else:
            make = getattr(holder.container, "_make", tuple)
            made[address] = make(holder.fill(list(holder.contents), made))
    for address in mutable:
        holder = holders[address]
        if holder.is_record:
            for name, value in holder.fill(dict(holder.contents), made).items():
                PyObject_GenericSetAttr(made[address], name, value)
        else:
            holder.fill(made[address], made)
    return 0


@cython.final
cdef class Search:
    """Looks for instances of the `wanted` classes in lists, tuples, mappings and dataclasses.

    A search that `only_lists` what it finds, and replaces nothing, also looks in sets, deques and
    namespaces. To it, an object that passes for an instance, as a weak proxy does, counts as one.
    """

    cdef tuple wanted
    cdef bint only_lists
    cdef dict roles

    def __init__(self, *wanted, bint only_lists=False):
        self.wanted, self.only_lists, self.roles = wanted, only_lists, {}

    def run(self, root):
        """Search `root`, opening each container once. Return None if it holds no instance."""
        cdef SearchState state
        cdef Opened each
        cdef Findings findings
        cdef Py_ssize_t depth, items_left = MAX_COMPUTED_ITEMS
        cdef int role
        memset(&state, 0, sizeof(state))
        if not self.matters(root, &state, 0):
            return None
        cdef list instances = [], pending = [(root, 0)]
        cdef dict opened = {}
        while pending:
            node, depth = pending.pop()
            role = self.role_of(node, &state)
            if role == WANTED or role == PROXY and isinstance(node, self.wanted):
                instances.append(node)
            elif STORED <= role <= COMPUTED and id(node) not in opened:
                contents = contents_of(node, role)
                if role == COMPUTED:
                    depth += 1
                    items_left = items_left if depth <= MAX_COMPUTED_DEPTH else 0
                    contents = read_mapping(node, items_left)
                    items_left -= len(contents)
                opened[id(node)] = each = self.open(node, contents, &state)
                each.is_record = role == INSTANCE
                for _, item in reversed(each.candidates):
                    pending.append((item, depth))
        if not instances:
            return None
        findings = Findings.__new__(Findings)
        findings.root, findings.instances, findings.opened = root, instances, opened
        return findings

    cdef Opened open(self, container, contents, SearchState *state):
        cdef Opened opened = Opened.__new__(Opened)
        opened.container, opened.candidates = container, []
        self.scan(contents, state, 0, opened.candidates)
        if not opened.candidates:
            return opened
        if isinstance(contents, OrderedDict):  # Its order is not that of its storage.
            return self.open(container, dict(contents.items()), state)
        opened.contents = contents
        return opened

    cdef inline int role_of(self, item, SearchState *state) except -1:
        cdef PyObject *kind = type_at(<PyObject *>item)
        cdef size_t index = recent_index(kind)
        if type(item) is list or type(item) is tuple or type(item) is dict:
            return STORED
        if state.recent_types[index] != kind:
            state.recent_roles[index] = <char>self.remembered_role(type(item))
            state.recent_types[index] = kind
        return state.recent_roles[index]

    cdef int remembered_role(self, kind) except -1:
        address = <size_t><PyObject *>kind  # A metaclass can make its classes unhashable.
        known = self.roles.get(address)
        if known is None:
            if len(self.roles) >= MAX_REMEMBERED_TYPES:
                self.roles.clear()
            known = self.roles[address] = (self.role_of_class(kind), kind)
        return (<tuple>known)[0]

    cdef int role_of_class(self, kind) except -1:
        if any([base is each for base in kind.__mro__ for each in self.wanted]):
            return WANTED
        cdef int container = kind_of_class(kind)
        if container in (LIST, TUPLE, NAMED):
            return STORED
        if container == MAPPING:
            for module, name in UNREAD_MAPPINGS:
                if issubclass(kind, getattr(sys.modules.get(module), name, ())):
                    return SKIPPED
            if issubclass(kind, dict) and kind.items in STORED_ITEMS:
                return STORED
            return COMPUTED
        if container == RECORD or self.only_lists and issubclass(kind, SimpleNamespace):
            return INSTANCE
        if self.only_lists and issubclass(kind, (deque, set, frozenset)):
            return COLLECTION
        overrides = [base for base in kind.__mro__ if "__class__" in vars(base)] != [object]
        return PROXY if self.only_lists and (overrides or kind in weakref.ProxyTypes) else SKIPPED

    cdef inline bint matters(self, item, SearchState *state, int depth) except -1:
        cdef int role = self.role_of(item, state)
        if not STORED <= role <= COLLECTION:
            return role != SKIPPED
        if depth == 0:
            state.items_left = GLANCE_ITEMS
        return depth == GLANCE_DEPTH or self.scan(contents_of(item, role), state, depth + 1, None)

    cdef bint scan(self, node, SearchState *state, int depth, list found) except -1:
        """Append the candidates to `found`. Without it, return whether any item may matter.

        `role_of` may run Python, during which the container can change. So its size is read at
        each step, and an item is owned before anything but its type is looked at.
        """
        cdef Py_ssize_t position = 0
        cdef PyObject *key = NULL
        cdef PyObject *item
        cdef bint is_dict = isinstance(node, dict), is_list = isinstance(node, list)
        if not (is_dict or is_list or isinstance(node, tuple)):
            return False  # A new class has taken the address of a recent one.
        # Python does not track a tuple or dict that holds only such things as numbers and strings.
        if (type(node) is tuple or type(node) is dict) and not PyObject_GC_IsTracked(node):
            return False
        if found is None:
            state.items_left -= len(<dict>node) if is_dict else Py_SIZE(node)
            if state.items_left < 0:
                return True
        cleared = None  # the last item that held no instance, so that ``[row] * n`` is read once
        with cython.critical_section(node):
            while True:
                if is_dict:
                    if not PyDict_Next(node, &position, &key, &item):
                        break
                elif position < Py_SIZE(node):
                    item = (PyList_GET_ITEM(node, position) if is_list else
                            PyTuple_GET_ITEM(node, position))
                    position += 1
                else:
                    break
                if is_skipped(state, item) or item == <PyObject *>cleared:
                    continue
                value, name = <object>item, <object>key if is_dict else None
                if not self.matters(value, state, depth):
                    cleared = value
                elif found is None:
                    return True
                else:
                    found.append((name if is_dict else position - 1, value))
        return False
