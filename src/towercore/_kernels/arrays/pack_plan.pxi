# The plan of a pack, which says where each value goes. A value that a packer does not aggregate is
# said to pass through.
# It uses layout, leaves and trees.

cdef enum:
    MAX_SHOWN = 8  # of the buffers, or of one buffer's values, in a repr

# The columns of the table of groups. A group is some values of one dtype that may share a buffer.
cdef enum:
    FIRST_MEMBER, NUM_MEMBERS, NUM_VALUES, BUFFER

cdef Layout EMPTY_LAYOUT = layout_of(list_structure(0), [])


@cython.final
cdef class PackInformation(Plan):
    """What `unpack` needs to undo a `pack`: immutable, comparable and picklable.

    It holds shapes and dtypes and no data, so it serves every later pack of the same shapes. Its
    ``repr`` shows which value goes where.
    """

    def __init__(self, *args, **kwargs):
        raise InvalidArgumentError("a PackInformation comes from pack, and cannot be made by hand")

    def __cinit__(self, *args, **kwargs):
        self.layout = self.packed = self.moved = EMPTY_LAYOUT

    cdef int assign_buffers(self) except -1:
        """Give each value a buffer and an offset. A packer's group of one value gets no buffer."""
        cdef Layout layout = self.layout
        cdef Py_ssize_t leaf, group, count, num_groups = 0, num_passing = 0
        cdef ptrdiff_t[:, ::1] table = np.empty((3, layout.count + 1), np.intp)
        cdef ptrdiff_t[:, ::1] groups = np.empty((layout.count + len(layout.dtypes), 4), np.intp)
        cdef ptrdiff_t[:] open_groups = groups[layout.count:, 0]  # for each dtype
        cdef int d
        self.buffer_of, self.offsets = table[0], table[1]
        open_groups[:] = -1
        for leaf in range(layout.count):
            self.buffer_of[leaf], self.offsets[leaf] = -1, 0
            if layout.kind_at(leaf) != DENSE or (
                    layout.tables.ends[leaf] - <ptrdiff_t>tc_start_of(&layout.tables, leaf)
                    > self.max_bytes):
                continue
            group = open_groups[layout.dtype_number(leaf)]
            if group < 0 or groups[group, NUM_MEMBERS] == self.max_groups:
                group = open_groups[layout.dtype_number(leaf)] = num_groups
                groups[group, FIRST_MEMBER] = leaf
                groups[group, NUM_MEMBERS] = groups[group, NUM_VALUES] = 0
                num_groups += 1
            count = 1
            for d in range(layout.ndim_at(leaf)):
                count *= layout.shape_at(leaf)[d]
            if count > PY_SSIZE_T_MAX - groups[group, NUM_VALUES]:
                raise InvalidArgumentError("the values are too large for one buffer")
            self.buffer_of[leaf], self.offsets[leaf] = group, groups[group, NUM_VALUES]
            groups[group, NUM_MEMBERS] += 1
            groups[group, NUM_VALUES] += count
        for group in range(num_groups):
            groups[group, BUFFER] = -1
            if self.of_tree or groups[group, NUM_MEMBERS] > 1:
                groups[group, BUFFER] = self.num_buffers
                self.num_buffers += 1
        for leaf in range(layout.count):
            if self.buffer_of[leaf] >= 0:
                self.buffer_of[leaf] = groups[self.buffer_of[leaf], BUFFER]
            if self.buffer_of[leaf] < 0 and not self.of_tree:
                self.buffer_of[leaf], table[2, num_passing] = self.num_buffers + num_passing, leaf
                num_passing += 1
        self.passing = table[2, :num_passing]
        return self.describe_packed(groups[:num_groups])

    cdef int describe_packed(self, const ptrdiff_t[:, ::1] groups) except -1:
        """Work out the layouts `packed` and `moved`."""
        cdef Layout layout = self.layout
        cdef Draft packed = new_draft(), moved = new_draft()
        cdef Py_ssize_t i, leaf
        for i in range(groups.shape[0]):
            if groups[i, BUFFER] >= 0:
                dtype = layout.dtype_at(groups[i, FIRST_MEMBER])
                packed.add(DENSE, <void *>dtype, 1, <const cnp.npy_intp *>&groups[i, NUM_VALUES])
        for i in range(self.passing.shape[0]):
            packed.add_same(layout, self.passing[i])
        self.packed, self.moved = packed.finish(list_structure(packed.count)), layout
        if self.passing.shape[0]:
            for leaf in range(layout.count):
                if self.buffer_of[leaf] < self.num_buffers:
                    moved.add_same(layout, leaf)
                else:
                    moved.add_absent()
            self.moved = moved.finish(layout.structure)
        return 0

    cdef Leaves spots_in(self, Leaves packed):
        """Each value's place among buffers that fit the plan."""
        cdef Leaves spots = places_in(packed, self.layout)
        cdef tc_site *buffers = <tc_site *>spots.take_words(2 * self.packed.count + 1)
        cdef const unsigned char[::1] flat
        cdef Py_ssize_t i, origin
        for i in range(self.packed.count):
            buffers[i] = packed.sites[i]
            if i < self.num_buffers:
                flat = packed.flat(i, &origin)
                buffers[i].data = <char *>&flat[origin]
        if self.layout.count:
            tc_find_spots(&self.layout.tables, &self.buffer_of[0], &self.offsets[0], buffers,
                          spots.sites)
        return spots

    cdef tuple state(self):
        """Everything that determines the plan, except for a tree's structure."""
        numbers = {}
        values = tuple([
            None if form is None or form.is_sparse else
            (numbers.setdefault(form.dtype, len(numbers)), form.shape)
            for form in self.layout.forms()
        ])
        return (self.max_bytes, self.max_groups, tuple(numbers), values)

    def __eq__(self, other):
        if not isinstance(other, PackInformation):
            return NotImplemented
        cdef PackInformation that = other
        return self is that or (
            self.of_tree == that.of_tree and self.state() == that.state()
            and self.layout.structure.outline() == that.layout.structure.outline())

    def __hash__(self):
        return hash(self.state())

    def __reduce__(self):
        state = self.state()
        return _restore, (state, self.layout.structure if self.of_tree else None, checksum(state))

    def __repr__(self):
        cdef Layout layout = self.layout
        cdef Py_ssize_t i
        members = [[] for _ in range(self.num_buffers + 1)]
        for i in range(layout.count):
            if self.buffer_of[i] >= 0:
                members[min(self.buffer_of[i], self.num_buffers)].append(i)
        passing, parts = members.pop(), []
        for i in range(min(self.num_buffers, MAX_SHOWN)):
            values = [f"{layout.structure.path(at) if self.of_tree else at} {layout.shape(at)}"
                      for at in members[i][:MAX_SHOWN]]
            parts.append(f"{self.packed.dtype_at(i)}[{self.packed.shape(i)[0]}] <- "
                         + join_shown(values, len(members[i]), ", "))
        plan = join_shown(parts, self.num_buffers, "; ")
        if passing:
            shown = [str(at) for at in passing[:MAX_SHOWN]]
            plan += f"; passed through: {join_shown(shown, len(passing), ', ')}"
        return f"PackInformation({layout.count} values: {plan})"


cdef str join_shown(list shown, Py_ssize_t total, str separator):
    return separator.join(shown + [f"... {total - len(shown)} more"] * (total > len(shown)))


cdef PackInformation new_pack_plan(key, Layout layout, Py_ssize_t max_bytes, Py_ssize_t max_groups):
    cdef PackInformation plan = PackInformation.__new__(PackInformation)
    plan.layout, plan.of_tree = layout, key == "pack"
    plan.max_bytes, plan.max_groups = max_bytes, max_groups
    plan.assign_buffers()
    return <PackInformation>layout.keep(key, plan, layout.count)


cdef PackInformation tree_plan(Layout layout):
    plan = layout.find("pack")
    if plan is None:
        return new_pack_plan("pack", layout, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX)
    return <PackInformation>plan


def plan_of(tree):
    """What `pack` would return for a tree, without packing it."""
    return tree_plan(read(tree, "tree{at}", 0, None, None, False, True).layout)


cpdef PackInformation packer_plan(Layout layout, Py_ssize_t max_bytes, Py_ssize_t max_groups):
    key = ("packer", max_bytes, max_groups)
    plan = layout.find(key)
    if plan is None:
        return new_pack_plan(key, layout, max_bytes, max_groups)
    return <PackInformation>plan


@cython.boundscheck(True)
cdef checksum(tuple state):
    dtypes = [dtype.str for dtype in state[2]]
    return zlib.crc32(repr((state[0], state[1], dtypes, state[3])).encode())


@cython.boundscheck(True)
def _restore(state, Structure structure, expected_checksum):
    """Unpickle. Offsets are worked out afresh, so no pickle can point outside a buffer."""
    try:
        if checksum(state) != expected_checksum:
            raise ValueError("its checksum is wrong")
        max_bytes, max_groups, dtypes, values = state
        forms = [value and Form(value[1], dtypes[value[0]], False) for value in values]
        if structure is not None:
            return tree_plan(layout_of(structure, forms))
        return packer_plan(layout_of(list_structure(len(forms)), forms), max_bytes, max_groups)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the pickled PackInformation is damaged: {error}") from None
