# Packs and unpacks one tree, or for a packer a list of values on each device.
# It uses copy, layout, leaves, memory, overlap, pack_plan and results.


# These are labels, as leaves.pxi explains them, and the end of one.
cdef str MISFIT = " does not fit the PackInformation"
cdef str GROUPED = "grouped[{n}][{0}] (device {n}, value {0})"
cdef str OUT_VALUE = "out[{n}][{0}] (device {n}, value {0})"
cdef str OUT = "out[{n}][{0}]", PACKED = "packed[{n}][{0}]"


cdef Leaves read_packed(PackInformation plan, list packed, str label, Py_ssize_t device):
    """Read packed values, and check the dense ones against the plan. The length must be right."""
    cdef Leaves leaves = read_list(packed, label, device, plan.packed)
    if leaves.layout is not plan.packed:
        leaves.check_fit(plan.packed, label + MISFIT, device, True)
    return leaves


cdef list views_in(PackInformation plan, Leaves packed):
    """The unpacked values: views of the buffers, and the values that passed through."""
    cdef Layout layout = plan.layout
    cdef list values = [None] * layout.count
    cdef Py_ssize_t leaf, step, current = -1
    cdef cnp.npy_intp strides[TC_MAX_DIMS]
    cdef cnp.ndarray buffer = None
    cdef int d
    for leaf in range(layout.count):
        if plan.buffer_of[leaf] >= plan.num_buffers:
            values[leaf] = packed.values[plan.buffer_of[leaf]]
        elif plan.buffer_of[leaf] >= 0:
            if plan.buffer_of[leaf] != current:
                current = plan.buffer_of[leaf]
                buffer = packed.array(current).view()  # No other thread can reshape a new view.
                if buffer.ndim != 1 or buffer.shape[0] != plan.packed.shape_at(current)[0] or (
                        buffer.descr.itemsize != layout.tables.itemsizes[leaf]):
                    raise InvalidArgumentError("a buffer changed while it was being read")
            step = buffer.strides[0]
            for d in reversed(range(layout.ndim_at(leaf))):
                strides[d] = step
                step *= max(layout.shape_at(leaf)[d], 1)
            values[leaf] = view_of(
                buffer, buffer.data + plan.offsets[leaf] * buffer.strides[0], buffer.descr,
                layout.ndim_at(leaf), layout.shape_at(leaf),
                NULL if cnp.PyArray_IS_C_CONTIGUOUS(buffer) else strides,
                cnp.PyArray_ISWRITEABLE(buffer))
    return values


cdef list tree_buffers(buffers, PackInformation plan, str label):
    cdef list listed = list(buffers) if isinstance(buffers, (list, tuple)) else [buffers]
    if len(listed) != plan.num_buffers:
        raise InvalidArgumentError(
            f"{label}: expected {plan.num_buffers} buffers, one for each dtype, got {len(listed)}")
    return listed


cdef PackInformation as_plan(info, bint of_tree):
    if not isinstance(info, PackInformation):
        raise InvalidArgumentError(f"info: expected a PackInformation, got a {type(info).__name__}")
    if (<PackInformation>info).of_tree != of_tree:
        expected = "tc.pack" if of_tree else "a packer's pack"
        raise InvalidArgumentError(f"info: expected a PackInformation that {expected} made")
    return <PackInformation>info


def pack_tree(tree, out):
    cdef Leaves buffers, values = read(tree, "tree{at}", 0, None, None, False, True)
    cdef PackInformation plan = tree_plan(values.layout)
    if out is None:
        buffers = allocate_together(plan.packed, plan.num_buffers)
        transfer(plan.layout, plan.spots_in(buffers), values)
        return buffers.values, plan
    buffers = read_packed(plan, tree_buffers(out, plan, "out"), "out[{0}]", 0)
    buffers.check_writable("out[{0}]")
    cdef Leaves spots = plan.spots_in(buffers)
    cdef OverlapSearch search = overlap_search(plan, 2)
    search.add(buffers, True, "out[{0}]", 0)
    search.add(values, False, "tree{at}", 0, spots)
    search.run()
    transfer(plan.layout, spots, values)
    return (out if isinstance(out, (list, tuple)) else buffers.values), plan


def unpack_tree(buffers, info, out):
    cdef PackInformation plan = as_plan(info, True)
    cdef list listed = tree_buffers(buffers, plan, "buffers")
    cdef Leaves packed = read_packed(plan, listed, "buffers[{0}]", 0)
    if out is None:
        return plan.layout.structure.rebuild(views_in(plan, packed))
    cdef Leaves spots = plan.spots_in(packed)
    cdef Leaves values = read(out, "out{at}", 0, plan.layout, None, True)
    values.check_writable("out{at}")
    values.check_fit(plan.layout, "out{at}")
    cdef OverlapSearch search = overlap_search(plan, 2)
    search.add(values, True, "out{at}", 0, spots)
    search.add(packed, False, "buffers[{0}]", 0)
    search.run()
    transfer(plan.layout, values, spots)
    return out


cdef list new_aggregates(PackInformation plan):
    """New aggregates. They are views of one marked block, so that `unpack` can recognise them."""
    return allocate_together(plan.packed, plan.num_buffers, True).values[:plan.num_buffers]


cdef list as_list(values, str label):
    if not isinstance(values, (list, tuple)):
        raise InvalidArgumentError(f"{label}: expected a list, got a {type(values).__name__}")
    return list(values)


cdef list as_lists(nested, str label, Py_ssize_t num_devices, Py_ssize_t length):
    """A list for each device, all of one length. A count of -1 allows any."""
    cdef list lists = as_list(nested, label)
    cdef Py_ssize_t device
    if num_devices >= 0 and len(lists) != num_devices:
        raise InvalidArgumentError(f"{label}: expected {num_devices} devices, got {len(lists)}")
    for device in range(len(lists)):
        lists[device] = as_list(lists[device], f"{label}[{device}]")
        length = len(lists[device]) if length < 0 else length
        if len(lists[device]) != length:
            raise InvalidArgumentError(
                f"{label}: expected {length} values on device {device}, got {len(lists[device])}")
    return lists


cdef Layout shared_layout(list devices, str label):
    """The first device's layout, with None for each value that is not dense on all of them."""
    cdef Leaves leaves
    cdef Layout first = (<Leaves>devices[0]).layout
    cdef Draft draft = new_draft()
    cdef Py_ssize_t leaf
    cdef bint is_dense
    if all([leaves.layout is first for leaves in devices]):
        return first
    for leaf in range(first.count):
        is_dense = True
        for leaves in devices:
            is_dense &= leaves.layout.kind_at(leaf) == DENSE
        if is_dense:
            draft.add_same(first, leaf)
        else:
            draft.add_absent()
    cdef Layout shared = draft.finish(first.structure, first)
    for device, leaves in enumerate(devices):
        leaves.check_fit(shared, label, device, True)
    return shared


cdef int pass_through(PackInformation plan, Leaves values, Leaves packed, bint packing,
                      Py_ssize_t device, list copies) except -1:
    """Check that `out` has a fitting leaf for each value that passes through.

    One that is that leaf already is left alone. The others are appended to `copies`, each as a
    target, a source, and whether they are sparse.
    """
    cdef Leaves source = values if packing else packed, target = packed if packing else values
    cdef Py_ssize_t i, read_at, written_at
    for i in range(plan.passing.shape[0]):
        read_at, written_at = plan.passing[i], plan.num_buffers + i
        if not packing:
            read_at, written_at = written_at, read_at
        problem = target.misfit(written_at, source.layout, read_at)
        if problem is not None:
            raise InvalidArgumentError(f"{target.name(OUT, device, written_at)}: {problem}")
        if source.layout.kind_at(read_at) == ABSENT or (
                source.values[read_at] is target.values[written_at]):
            target.doubts[written_at] = UNTOUCHED
        elif source.layout.kind_at(read_at) == SPARSE:
            copies.append((target.values[written_at], source.values[read_at], True))
        elif tc_same_site(&source.layout.tables, read_at, source.sites[read_at],
                          target.sites[written_at]):
            target.doubts[written_at] = UNTOUCHED
        else:
            copies.append((target.array(written_at), source.array(read_at), False))
    return 0


cdef int move_grouped(PackInformation plan, list devices, list packed, bint packing) except -1:
    """Copy each device's values to its packed list, or back. The written side is a user's `out`."""
    cdef Leaves values, buffers
    cdef OverlapSearch search = overlap_search(plan, 2 * len(devices))
    cdef Py_ssize_t device
    cdef list copies = [], spots = []
    for device in range(len(devices)):
        values, buffers = devices[device], packed[device]
        pass_through(plan, values, buffers, packing, device, copies)
        (buffers if packing else values).check_writable(OUT if packing else OUT_VALUE, device)
        spots.append(plan.spots_in(buffers))
        search.add(buffers, packing, OUT if packing else PACKED, device)
        search.add(values, not packing, GROUPED if packing else OUT_VALUE, device, spots[device])
    search.run()
    for device in range(len(devices)):
        values, buffers = devices[device], spots[device]
        transfer(plan.moved, buffers if packing else values, values if packing else buffers)
    for target, source, is_sparse in copies:
        if is_sparse:
            vars(target).update(vars(source))
        else:
            copy_into(target, source)
    return 0


cdef list read_devices(list lists, str label, Layout like):
    cdef list devices = []
    for device in range(len(lists)):
        devices.append(read_list(lists[device], label, device, like))
        like = (<Leaves>devices[0]).layout
    return devices


def pack_grouped(grouped, Py_ssize_t max_bytes, Py_ssize_t max_groups, out):
    cdef list devices = read_devices(as_lists(grouped, "grouped", -1, -1), GROUPED, None), packed
    cdef Leaves values
    cdef Py_ssize_t i
    if not devices:
        as_lists([] if out is None else out, "out", 0, -1)
        return ([] if out is None else out), None
    cdef PackInformation plan = packer_plan(shared_layout(devices, GROUPED), max_bytes, max_groups)
    if out is None:
        out = []
        for values in devices:
            packed = new_aggregates(plan)
            packed += [values.values[plan.passing[i]] for i in range(plan.passing.shape[0])]
            transfer(plan.moved, plan.spots_in(read_list(packed, PACKED, 0, plan.packed)), values)
            out.append(packed)
    else:
        packed = as_lists(out, "out", len(devices), plan.packed.count)
        move_grouped(plan, devices, [read_packed(plan, packed[i], OUT, i)
                                     for i in range(len(packed))], True)
    return out, (plan if plan.num_buffers else None)


def unpack_grouped(packed, info, out):
    cdef PackInformation plan = None if info is None else as_plan(info, False)
    cdef list devices = as_lists(packed, "packed", -1, -1 if info is None else plan.packed.count)
    cdef Leaves leaves
    cdef Py_ssize_t i
    if info is not None:
        devices = [read_packed(plan, devices[i], PACKED, i) for i in range(len(devices))]
    else:
        refuse_aggregates(devices)
        if out is None:
            return devices
        devices = read_devices(devices, PACKED, None)
        plan = packer_plan(shared_layout(devices, PACKED), -1, 1) if devices else None
    if out is None:
        return [views_in(plan, leaves) for leaves in devices]
    targets = as_lists(out, "out", len(devices), plan.layout.count if devices else -1)
    if devices:
        targets = read_devices(targets, OUT_VALUE, plan.layout)
        for i, leaves in enumerate(targets):
            if leaves.layout is not plan.layout:
                leaves.check_fit(plan.moved, OUT_VALUE, i, True)
        move_grouped(plan, targets, devices, False)
    return out


cdef int refuse_aggregates(list devices) except -1:
    for device, values in enumerate(devices):
        for index, value in enumerate(values):
            base = value.base if cnp.PyArray_Check(value) else None
            if isinstance(base, Block) and (<Block>base).holds_aggregates:
                raise InvalidArgumentError(
                    f"packed[{device}][{index}] is an aggregate, but info is None; "
                    "pass the PackInformation that pack returned")
    return 0
