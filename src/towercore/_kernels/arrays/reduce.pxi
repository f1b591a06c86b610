# Reduces several trees: reads and checks the inputs and outputs, and calls the C driver.
# It uses convert, copy, layout, leaves, memory, overlap, reduce_plan, results and sparse.

cdef dict OP_CODES = {name: code for code, name in enumerate(OPS)}
cdef object WRONG_ARGUMENT = InvalidArgumentError  # A C variable spares each call a lookup.
cdef tuple HERE = (None,)  # the placement of one result, on the calling thread's node


cdef tc_op op_code(op) except *:
    code = OP_CODES.get(op) if type(op) is str else None
    return <tc_op><int>(OP_CODES[_checks.one_of(op, OPS, "op")] if code is None else code)


cdef int run_reduction(const tc_tree_reduction *r) except -1:
    cdef tc_team team = tc_current_team()
    cdef tc_status status
    if not r.layout.count or <size_t>r.layout.ends[r.layout.count - 1] < GIL_BYTES // r.num_inputs:
        status = tc_reduce_trees(&team, r)
    else:
        with nogil:
            status = tc_reduce_trees(&team, r)
    return check_status(status)


cdef int reduce_leaves(tc_op op, const double *weights, double divisor, Layout layout, list inputs,
                       list outputs) except -1:
    """Reduce the leaves that are dense in `layout`, which is that of the inputs."""
    cdef Py_ssize_t i, n = len(inputs), m = len(outputs)
    cdef Layout result = (<Leaves>outputs[0]).layout
    cdef const tc_site **sites = <const tc_site **>PyMem_Malloc((n + m) * sizeof(void *))
    if sites == NULL:
        raise MemoryError()
    for i in range(n + m):
        sites[i] = (<Leaves>(inputs[i] if i < n else outputs[i - n])).sites
    cdef tc_tree_reduction r = tc_tree_reduction(op, weights, divisor, &layout.tables,
                                                 layout.codes, result.codes, n, m, sites)
    try:
        return run_reduction(&r)
    finally:
        PyMem_Free(sites)


@cython.final
@cython.no_gc
cdef class Reduction:
    """One reduction: `run` it, or else `read_inputs` and `write` the result.

    Messages name input i by `noun` and the number `first + i`, as in "tower 3". Inputs that do not
    fit each other raise `mismatch`. A partial reduction, which other ranks go on with, does not
    divide a mean.
    """

    def __init__(self, op, weights, Py_ssize_t num_inputs):
        self.noun, self.label, self.mismatch = "input", "input {n}{at}", WRONG_ARGUMENT
        self.set_up(op, weights, num_inputs)

    cdef int set_up(self, op, weights, Py_ssize_t num_inputs) except -1:
        self.op, self.num_inputs = op_code(op), num_inputs
        if not 1 <= num_inputs <= TC_MAX_INPUTS:
            raise InvalidArgumentError(f"expected 1 to {TC_MAX_INPUTS} inputs, got {num_inputs}")
        self.has_whole_weights = True
        return 0 if weights is None else self.read_weights(weights)

    cdef int read_weights(self, weights) except -1:
        cdef double total = 0, weight
        cdef Py_ssize_t i
        if self.op > TC_MEAN:
            raise InvalidArgumentError(f"only a sum or a mean takes weights, not {OPS[self.op]!r}")
        # These can be iterated too, but would give keys, bytes, or numbers in no order.
        cdef bint misleads = (not isinstance(weights, (list, tuple))
                              and isinstance(weights, (Mapping, Set, bytes, bytearray)))
        try:
            listed = None if misleads else list(weights)
        except TypeError:
            listed = None
        if listed is None or len(listed) != self.num_inputs:
            raise InvalidArgumentError(f"weights: expected {self.num_inputs} numbers, "
                                       f"one for each {self.noun}, got {quoted(weights)}")
        self.weights = [_checks.number(value, f"the weight of {self.noun} {self.first + i}")
                        for i, value in enumerate(listed)]
        self.factors = cnp.PyArray_EMPTY(1, <cnp.npy_intp *>&self.num_inputs, cnp.NPY_DOUBLE, 0)
        if 0 in self.weights:
            self.counted = tuple(map(bool, self.weights))
        for i in range(self.num_inputs):
            self.factors[i] = weight = self.weights[i]
            total += weight
            self.has_whole_weights &= weight == floor(weight) and fabs(weight) <= 2.0 ** 53
        if self.op == TC_MEAN and not self.is_partial and (total == 0 or not isfinite(total)):
            raise InvalidArgumentError(f"the weights of a mean must not be all 0 or sum to "
                                       f"{total:g}, got {quoted(listed)}")
        return 0

    def name(self, Py_ssize_t i, Py_ssize_t leaf):
        return (<Leaves>self.inputs[0]).name(self.label, self.first + i, leaf)

    cdef str out_label(self, list outs):
        return "out{at}" if len(outs) == 1 else "the out of " + self.label

    cdef int read_inputs(self, list trees) except -1:
        """Read the inputs and find their plan. An input may be a tree or its `Leaves`."""
        cdef Py_ssize_t i
        if len(trees) != self.num_inputs:
            raise AssertionError("the reduction was made for another number of inputs")
        cdef Leaves leaves = read(trees[0], self.label, self.first)
        cdef Layout first = leaves.layout
        cdef bint are_alike = True
        self.trees, self.inputs = trees, [leaves] * self.num_inputs
        for i in range(1, self.num_inputs):
            leaves = read(trees[i], self.label, self.first + i, first, self.mismatch)
            are_alike &= leaves.layout is first
            self.inputs[i] = leaves
        if self.has_converted(None) and self.has_awkward_numbers(are_alike):
            self.settle_numbers()
            are_alike = False
        self.plan = <ReducePlan>first.find(<int>self.op) if are_alike else None
        if self.plan is None:
            self.plan = reduce_plan(self.op, [leaves.layout for leaves in self.inputs],
                                    self.counted, self.name, self.mismatch)
        return self.check_weights()

    cdef bint has_awkward_numbers(self, bint are_alike) except -1:
        """Whether Python numbers among the inputs might not reduce as their arrays would."""
        cdef Leaves leaves
        cdef Py_ssize_t i
        for i, leaves in enumerate(self.inputs):
            for leaf in leaves.converted or ():
                value = leaves.values[leaf]
                if not are_alike and is_number(value):
                    return True
                if isinstance(value, int) and self.is_awkward(value, i):
                    return True
        return False

    cdef bint is_awkward(self, integer, Py_ssize_t i) except -1:
        if self.op == TC_PROD:
            return abs(integer) > 1
        if self.op == TC_SUM and (type(integer) is bool or not self.has_whole_weights):
            return True
        return abs(integer) * (1 if self.weights is None else abs(self.weights[i])) >= SMALL_INTEGER

    def column_of(self, Py_ssize_t leaf):
        """One leaf of each input as it was given, in the form that `settled` takes."""
        cdef Leaves leaves
        return [leaves.values[leaf] if is_number(leaves.values[leaf]) else
                None if leaves.layout.kind_at(leaf) == ABSENT else leaves.layout.dtype_at(leaf)
                for leaves in self.given or self.inputs]

    def with_numbers(self):
        """The positions of the leaves that were given as a Python number in some input."""
        cdef Leaves leaves
        return sorted({leaf for leaves in self.given or self.inputs
                       for leaf in leaves.converted or () if is_number(leaves.values[leaf])})

    cdef int settle_numbers(self) except -1:
        """Replace the Python numbers in the inputs with NumPy's, and read the inputs again."""
        columns = {}
        for leaf in self.with_numbers():
            column = self.column_of(leaf)
            try:
                columns[leaf] = settled(OPS[self.op], column, self.weights)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{self.name(0, leaf)}: {error}") from None
        self.given = self.inputs
        self.inputs = [read(tree, self.label, self.first + i, (<Leaves>self.given[0]).layout)
                       for i, tree in enumerate(self.replace_numbers(columns))]
        return 0

    def replace_numbers(self, dict columns not None):
        """The trees that were given, with what `settled` has made of some of their leaves."""
        cdef Leaves leaves
        trees = []
        for i, leaves in enumerate(self.given or self.inputs):
            values = list(leaves.values)
            for leaf, column in columns.items():
                if is_number(values[leaf]):
                    values[leaf] = column[i]
                elif isinstance(values[leaf], np.generic) or type(values[leaf]) is np.ndarray:
                    if not values[leaf].ndim and values[leaf].dtype != column[i]:
                        values[leaf] = values[leaf].astype(column[i])[()]
            trees.append(leaves.layout.structure.rebuild(values))
        return trees

    cdef int check_weights(self) except -1:
        cdef ReducePlan plan = self.plan
        if self.op == TC_SUM and not self.has_whole_weights and plan.first_integer >= 0:
            raise InvalidArgumentError(
                f"{self.name(0, plan.first_integer)}: a sum keeps its dtype, "
                f"{plan.result.dtype_at(plan.first_integer)}, "
                "so its weights must be whole numbers up to 2**53")
        return 0

    cdef list read_outs(self, list outs):
        """Read the outputs. One that is also its input is not read again."""
        cdef Py_ssize_t i
        if outs is self.trees:
            return self.inputs
        label = self.out_label(outs)
        return [self.inputs[i] if i < self.num_inputs and outs[i] is self.trees[i] else
                read(outs[i], label, self.first + i, self.plan.result, None, True)
                for i in range(len(outs))]

    cdef bint has_converted(self, list outputs) noexcept:
        cdef Py_ssize_t i
        for i in range(self.num_inputs):
            if (<Leaves>self.inputs[i]).converted is not None:
                return True
        for i in range(0 if outputs is None else len(outputs)):
            if (<Leaves>outputs[i]).converted is not None:
                return True
        return False

    cdef dict meanings(self, list outputs):
        """The labels and units to compare, as ``{leaf: {name: meaning}}``.

        It has the leaves with a meaning in any input or output. For each, it lists the inputs that
        bring values, and the outputs that have a meaning.
        """
        cdef Leaves leaves
        cdef dict found = {}
        if not self.has_converted(outputs):
            return found
        known = [leaves.meanings() for leaves in self.inputs]
        of_outs = [leaves.meanings() for leaves in outputs or ()]
        if not any(known) and not any(of_outs):
            return found
        for leaf in sorted(set().union(*known, *of_outs)):
            found[leaf] = {
                self.name(i, leaf): known[i].get(leaf) for i in range(self.num_inputs)
                if (self.counted is None or self.counted[i])
                and (<Leaves>self.inputs[i]).layout.kind_at(leaf) != ABSENT}
        for i, leaves in enumerate(outputs or ()):
            for leaf, meaning in of_outs[i].items():
                name = leaves.name(self.out_label(outputs), self.first + i, leaf)
                found[leaf][name] = meaning.as_out()
        return found

    cdef int write(self, list outputs) except -1:
        """Reduce the leaves that are dense in all inputs into outputs that have been checked."""
        return reduce_leaves(self.op, NULL if self.weights is None else &self.factors[0],
                             self.is_partial, self.plan.common, self.inputs, outputs)

    cdef int check_outputs(self, list outputs) except -1:
        """Check the outputs. One may be an input of its own leaf, as inputs are read first."""
        cdef OverlapSearch search = overlap_search(self.plan, self.num_inputs + len(outputs), True)
        cdef Leaves leaves
        cdef Py_ssize_t i
        label = self.out_label(outputs)
        for i, leaves in enumerate(outputs):
            leaves.check_writable(label, self.first + i)
            leaves.check_fit(self.plan.result, label, self.first + i)
            search.add(leaves, True, label, self.first + i)
        for i, leaves in enumerate(self.inputs):
            search.add(leaves, False, self.label, self.first + i, outputs[min(i, len(outputs) - 1)])
        return search.run()

    cdef reduce_sparse(self, Py_ssize_t leaf, unit):
        """The result for a leaf that is sparse in some input."""
        cdef Leaves leaves
        values = []
        for i, leaves in enumerate(self.inputs):
            kind = leaves.layout.kind_at(leaf)
            values.append(leaves.array(leaf) if kind == DENSE else leaves.values[leaf])
            try:
                if kind == SPARSE:
                    values[i]._check()
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{self.name(i, leaf)}: {error}") from None
        values, rows = densify(values, self.plan.common.dtype_at(leaf), self.counted)
        inputs = [read_list([value], "a stand-in") for value in values]
        cdef Leaves model = inputs[[value is None for value in values].index(False)]
        total = empty(model.layout.shape(0), self.plan.result.dtype_at(leaf))
        reduce_leaves(self.op, NULL if self.weights is None else &self.factors[0], 0, model.layout,
                      inputs, [read_list([total], "the total")])
        shape = self.plan.result.shape(leaf)
        return total if rows is None else IndexedSlices._of(rows, total, shape, unit or None)

    cpdef list run(self, list trees, placements, list outs=None):
        """Returns a tree for each of `placements`: `outs`, or else new ones there."""
        cdef list outputs = None, totals = None
        cdef dict units = None
        cdef Leaves leaves
        cdef Py_ssize_t i
        self.read_inputs(trees)
        if outs is not None:
            outputs = self.read_outs(outs)
            self.check_outputs(outputs)
        if self.has_converted(outputs):
            units = compare_meanings(OPS[self.op], self.meanings(outputs))
        if self.plan.sparse:
            totals = [self.reduce_sparse(leaf, units and units.get(leaf))
                      for leaf in self.plan.sparse]
        if outs is None:
            outputs = [allocate(self.plan.result, each, self.inputs) for each in placements]
        self.write(outputs)
        for i, leaf in enumerate(self.plan.sparse):
            for leaves, placement in zip(outputs, placements):
                put_leaf(leaves, leaf, totals[i], placement)
        if outs is not None:
            return outs
        return [leaves.result(units) for leaves in outputs]


cdef dict compare_meanings(op, dict meanings):
    """Refuse labels or units that disagree, given what `Reduction.meanings` returns.

    Returns the unit of each leaf of the result that has one.
    """
    units = {leaf: compare(list(named.values()), list(named).__getitem__, product=op == "prod")
             for leaf, named in meanings.items()}
    return {leaf: unit for leaf, unit in units.items() if unit is not None}


cdef list list_of_trees(trees, str name):
    if type(trees) is not list and not isinstance(trees, (tuple, Sequence)):
        raise InvalidArgumentError(
            f"{name}: expected a list with one tree for each input, got a {type(trees).__name__}")
    return list(trees)


def reduce_trees(trees, op, weights, out):
    cdef list inputs = list_of_trees(trees, "trees")
    return Reduction(op, weights, len(inputs)).run(inputs, HERE, None if out is None else [out])[0]


def all_reduce_trees(trees, op, weights, out):
    cdef list inputs = list_of_trees(trees, "trees")
    cdef Reduction reduction = Reduction(op, weights, len(inputs))
    cdef list outs = None if out is None else inputs if out is trees else list_of_trees(out, "out")
    if outs is not None and len(outs) != len(inputs):
        raise InvalidArgumentError(
            f"out: expected {len(inputs)} trees, one for each input, got {len(outs)}")
    outs = reduction.run(inputs, HERE * len(inputs), outs)
    return out if isinstance(out, list) else outs
