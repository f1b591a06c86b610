# The plan of a reduction: whether the inputs fit each other, and the dtypes of the result.
# It uses dtypes and layout.

OPS = ("sum", "mean", "min", "max", "prod")  # in the order of tc_op


@cython.final
cdef class ReducePlan(Plan):
    pass


cdef tuple dtypes_of_reduction(int op, cnp.dtype dtype):
    """The dtypes of the inputs, of a partial result, and of the final result."""
    cdef int code = code_of(dtype)
    if code < 0:
        raise InvalidArgumentError(f"expected numbers or bools, got dtype {dtype}")
    if code == TC_BOOL and op == TC_SUM:
        raise InvalidArgumentError(
            "a sum of bools is ambiguous; convert them to integers, or use 'max' for any")
    if code >= TC_COMPLEX64 and (op == TC_MIN or op == TC_MAX):
        raise InvalidArgumentError(f"complex numbers have no {OPS[op]}")
    dtype = native(dtype)
    result = np.dtype(np.float64) if code <= TC_UINT64 and op == TC_MEAN else dtype
    return dtype, np.dtype(np.float32) if code in (TC_FLOAT16, TC_BFLOAT16) else result, result


cdef Py_ssize_t choose_model(list layouts, tuple counted, Py_ssize_t leaf) except -2:
    """The input that sets a leaf's shape and dtype, or -1 if the leaf is None in all.

    It is the first that has the leaf, and if possible one whose weight is not 0.
    """
    cdef Py_ssize_t i, model = -1
    for i in range(len(layouts)):
        if (<Layout>layouts[i]).kind_at(leaf) != ABSENT:
            if counted is None or counted[i]:
                return i
            model = i if model < 0 else model
    return model


cdef str input_misfit(Layout own, Layout model, Py_ssize_t leaf, bint counts):
    """How an input's leaf differs from the model's, or None. Its dtype matters if it `counts`."""
    cdef bint same_dtype = not counts or same_values(own.dtype_at(leaf), model.dtype_at(leaf))
    if own.same_shape(leaf, model, leaf) and same_dtype:
        return None
    if SPARSE in (own.kind_at(leaf), model.kind_at(leaf)):
        return (f"expected shape {model.shape(leaf)} and dtype {model.dtype_at(leaf)}, "
                f"got {own.shape(leaf)} and {own.dtype_at(leaf)}")
    if not own.same_shape(leaf, model, leaf):
        return f"expected shape {model.shape(leaf)}, got {own.shape(leaf)}"
    return f"expected dtype {model.dtype_at(leaf)}, got {own.dtype_at(leaf)}"


cdef ReducePlan new_reduce_plan(int op, list layouts, tuple counted, name, mismatch):
    cdef ReducePlan plan = ReducePlan.__new__(ReducePlan)
    cdef Draft common = new_draft(), partial = new_draft(), result = new_draft()
    cdef Layout own, model, first = layouts[0]
    cdef Py_ssize_t i, leaf, chosen
    cdef bint has_dense, has_sparse
    cdef tuple dtypes = None
    plan.sparse, plan.first_integer, known = [], -1, None
    for leaf in range(first.count):
        chosen = choose_model(layouts, counted, leaf)
        if chosen < 0:
            common.add_absent()
            partial.add_absent()
            result.add_absent()
            continue
        model, has_dense, has_sparse = layouts[chosen], False, False
        if model.dtype_at(leaf) is not known:
            known = model.dtype_at(leaf)
            try:
                dtypes = dtypes_of_reduction(op, known)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{name(chosen, leaf)}: {error}") from None
        for i in range(len(layouts)):
            own = layouts[i]
            has_dense |= own.kind_at(leaf) == DENSE
            has_sparse |= own.kind_at(leaf) == SPARSE
            if own.kind_at(leaf) == ABSENT and op > TC_MEAN:
                raise mismatch(f"{name(i, leaf)}: None counts as zeros only in a sum or a mean, "
                               f"not in {OPS[op]!r}")
            if own is not model and own.kind_at(leaf) != ABSENT:
                problem = input_misfit(own, model, leaf, counted is None or counted[i])
                if problem is not None:
                    raise mismatch(f"{name(i, leaf)}: {problem}")
        common.add_like(SPARSE if has_sparse else DENSE, dtypes[0], model, leaf)
        partial.add_like(DENSE if has_dense else SPARSE, dtypes[1], model, leaf)
        result.add_like(DENSE if has_dense else SPARSE, dtypes[2], model, leaf)
        if has_sparse:
            plan.sparse.append(leaf)
        if plan.first_integer < 0 and model.codes[leaf] <= TC_UINT64:
            plan.first_integer = leaf
    plan.common = common.finish(first.structure, first)
    plan.result = result.finish(first.structure, plan.common)
    plan.partial = partial.finish(first.structure, plan.result)
    return plan


cdef ReducePlan reduce_plan(int op, list layouts, tuple counted, name, mismatch):
    """The plan for inputs of one structure.

    `counted` says which have a weight other than 0, or is None if all do. ``name(input, leaf)`` is
    for messages, and `mismatch` is what inputs that do not fit each other raise.
    """
    cdef Layout first = layouts[0]
    key = op
    for layout in layouts:
        if layout is not first:
            key = (op, counted, *layouts)
            break
    else:
        layouts, counted = [first], None
    cdef ReducePlan plan = <ReducePlan>first.find(key)
    if plan is None:
        plan = new_reduce_plan(op, layouts, counted, name, mismatch)
        first.keep(key, plan, first.count * len(set(layouts)) + len(layouts))
    return plan
