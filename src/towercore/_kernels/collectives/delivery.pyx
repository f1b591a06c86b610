"""What the collectives that move leaves have in common.

Each reads its sources, learns the other towers' layouts, makes or checks its targets, lists its
routes, and runs those. Ranks agree before the second step and before the last.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t

from towercore cimport TC_OK, tc_status, tc_team
from towercore._kernels.arrays.convert cimport GIL_BYTES
from towercore._kernels.arrays.layout cimport SPARSE, Plan
from towercore._kernels.arrays.leaves cimport read, read_array
from towercore._kernels.arrays.overlap cimport OverlapSearch, overlap_search
from towercore._kernels.arrays.results cimport allocate, allocate_scratch
from towercore._kernels.collectives.drivers cimport tc_record, tc_run_routes
from towercore._kernels.collectives.link cimport Link
from towercore._kernels.collectives.roster cimport column
from towercore._kernels.library cimport tc_current_team
from towercore._kernels.ops.copy cimport copy_leaves, transfer

import numpy as np

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.arrays.meaning import Meaning, compare
from towercore.errors import InvalidArgumentError

cdef enum:
    MAX_KNOWN = 256
    MAX_KNOWN_BYTES = 1 << 20


@cython.final
cdef class Description(Plan):
    """A layout in a form that other ranks can read."""

    cdef bytes data
    cdef uint64_t digest


cdef Description description_of(Link link, Layout layout):
    cdef Description description = <Description>layout.find("description")
    if description is None:
        description = Description.__new__(Description)
        description.data = link._encode_layout(layout)
        description.digest = <int64_t>digest_of(description.data.hex()) | 1
        layout.keep("description", description, layout.count)
    return description


cdef list others_layouts(Link link, str call, list descriptions):
    """Each other rank's layouts, after an agreement on their digests and sizes.

    All ranks remember the same agreements, so all or none of them ask for the descriptions.
    """
    cdef Py_ssize_t rank, nbytes = 0
    cdef list layouts, others
    with link.preparing(call):
        key = tuple([(link.c.records[rank].digest, link.c.records[rank].amount)
                     for rank in range(link.c.size)])
        layouts = link.layouts.get(key)
        if layouts is not None:
            return layouts
        others = [(rank, bytearray(int(key[rank][1])))
                  for rank in range(link.c.size) if rank != link.c.rank]
        data = b"".join([(<Description>each).data for each in descriptions])
    link.move(call, [(0, data)], others, True)
    with link.preparing(call):
        layouts = [link._decode_layouts(bytes(buffer)) for _, buffer in others]
        nbytes = sum([int(size) for _, size in key]) + MAX_KNOWN_BYTES // MAX_KNOWN
        if link.known_bytes + nbytes > MAX_KNOWN_BYTES:
            link.forget_layouts()
        if nbytes <= MAX_KNOWN_BYTES:
            link.layouts[key], link.known_bytes = layouts, link.known_bytes + nbytes
    return layouts


cdef tree_of(brought):
    """A tower brings a tree, or the leaves that it has read from one."""
    return (<Leaves>brought).tree if type(brought) is Leaves else brought


cdef Delivery new_delivery(Roster group, str call, list payloads):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.group, delivery.call, delivery.kept = group, call, []
    delivery.trees, delivery.outs = column(payloads, 0), column(payloads, 2)
    return delivery


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Delivery:
    def __dealloc__(self):
        PyMem_Free(self.routes)

    cdef bint has_meant_outs(self) except -1:
        """Whether some `out` has labels or units. One that cannot be read is refused later."""
        cdef Leaves leaves
        for out in self.outs:
            if out is not None and type(out) is not np.ndarray:
                try:
                    leaves = read(out, "out{at}")
                except InvalidArgumentError:
                    continue
                if leaves.converted is not None and leaves.meanings():
                    return True
        return False

    cdef bint read_sources(self, bint are_joined) except -1:
        """Whether this process's trees are regular: of dense leaves and None, under keys that can
        be compared as text, and with no labels or units. Bytes that `are_joined` are items."""
        cdef Leaves leaves
        cdef Py_ssize_t leaf
        self.sources = []
        for tree in self.trees:
            try:
                leaves = read(tree, "tree{at}")
            except InvalidArgumentError:
                return False
            for leaf in range(leaves.layout.count):
                if leaves.layout.kind_at(leaf) == SPARSE:
                    return False
            if leaves.converted is not None and (
                    leaves.meanings() or are_joined and bytes in map(type, leaves.values)):
                return False
            if not leaves.layout.structure.is_literal:
                return False
            self.sources.append(leaves)
        return not self.has_meant_outs()

    cdef bint learn_layouts(self, bint is_regular) except -1:
        """Whether all ranks' trees are regular. Descriptions travel only if some differ,
        and only the first time."""
        cdef Link link = self.group.link
        cdef list own = [(<Leaves>leaves).layout for leaves in self.sources] if is_regular else []
        self.layouts = own
        if link is None:
            return is_regular
        cdef Description description
        cdef uint64_t digest = 0  # which is odd if the towers here are alike
        cdef Py_ssize_t rank, nbytes = 0 if is_regular else -1
        cdef list parts = []
        with link.preparing(self.call):
            for layout in own:
                description = description_of(link, layout)
                if parts and digest != description.digest:
                    digest = (digest ^ digest >> 29) * 0x9E3779B97F4A7C15UL + description.digest
                    digest = (digest + len(parts)) << 1
                else:
                    digest = description.digest
                nbytes += len(description.data)
                parts.append(description)
        if link.agree(self.call, <int64_t>digest, nbytes) and digest & 1:
            self.layouts = own[:1] * self.group.c.size
            self.layouts[self.group.c.first:self.group.c.first + len(own)] = own
            return True
        for rank in range(link.c.size):
            if link.c.records[rank].amount < 0:
                return False
        parts = others_layouts(link, self.call, parts)
        with link.preparing(self.call):
            parts = [*parts[:link.c.rank], own, *parts[link.c.rank:]]
            self.layouts = [layout for part in parts for layout in part]
        return True

    cdef int make_targets(self, list layouts, bint are_equal=False) except -1:
        """Check each tower's `out`, or allocate in its place. A tower whose layout is None gets
        nothing. If the results `are_equal`, towers may give the same `out`.

        Sources that might overlap an `out` are replaced by copies.
        """
        cdef Roster group = self.group
        cdef Py_ssize_t i, first = group.c.first
        cdef Leaves target, source
        cdef Layout layout, model = None
        cdef list written = []
        label = "out{at}" if group.noun == "rank" else "the out of " + group.label
        self.targets = []
        for i, layout in enumerate(layouts):
            if layout is None or self.outs[i] is None:
                target = None if layout is None else allocate(layout, group.placements[i])
            else:
                target = read(self.outs[i], label, first + i, layout, None, True)
                target.check_writable(label, first + i)
                target.check_fit(layout, label, first + i)
                model = layout
                written.append(i)
            self.targets.append(target)
        if model is None:
            return 0
        key = "equal outs" if are_equal else "outs"
        cdef Plan plan = model.find(key) or model.keep(key, Plan(), 0)
        cdef OverlapSearch everything = overlap_search(plan, 2 * len(layouts), are_equal)
        cdef OverlapSearch outs = overlap_search(plan, len(layouts), are_equal)
        for i in written:
            everything.add(self.targets[i], True, label, first + i)
            outs.add(self.targets[i], True, label, first + i)
        for i, source in enumerate(self.sources):
            # A source that is its own tower's result, as a root's may be, is never changed.
            target = self.targets[i] if are_equal and self.outs[i] is not None else None
            if target is not None and target.layout is not source.layout:
                target = None
            everything.add(source, False, label, 0, target)
        if everything.run(False):
            outs.run()
            for i, source in enumerate(self.sources):
                self.sources[i] = target = allocate_scratch(source.layout)
                transfer(source.layout, target, source)
        return 0

    cdef int add(self, Layout layout, Leaves target, Leaves source, Py_ssize_t position) except -1:
        """A route. If the target or the source is None, it is that of the tower at `position`."""
        cdef void *routes
        if self.num_routes == self.room:
            routes = PyMem_Realloc(self.routes, (2 * self.room + 8) * sizeof(tc_route))
            if routes == NULL:
                raise MemoryError()
            self.routes, self.room = <tc_route *>routes, 2 * self.room + 8
        self.kept.append((layout, target, source))
        cdef tc_route *route = self.routes + self.num_routes
        route.layout, route.peer = &layout.tables, self.group.c.ranks[position]
        route.target = NULL if target is None else target.sites
        route.source = NULL if source is None else source.sites
        self.num_routes += 1
        return 0

    cdef bint run(self, bint to_all=False, uint64_t balance=0) except -1:
        """Run the routes, and forget them. With `to_all`, what a rank sends goes to all others.

        False, with nothing written, unless the ranks' balances sum to 0.
        """
        cdef Link link = self.group.link
        cdef tc_record record = tc_record(0, 0, 0, 0, 0, 0)
        cdef tc_team team = tc_current_team()
        cdef Py_ssize_t count = self.num_routes
        cdef size_t nbytes = 0
        cdef tc_status status
        self.num_routes = 0
        for route in self.kept:
            nbytes += (<Layout>(<tuple>route)[0]).nbytes
        if link is None and nbytes < GIL_BYTES:
            return tc_run_routes(&team, NULL, record, to_all, self.routes, count) == TC_OK
        if link is not None:
            record = link.begin(self.call, 0, 0)
            record.balance = balance
        with nogil:
            status = tc_run_routes(&team, self.group.c.link, record, to_all, self.routes, count)
        return link is None or link.conclude(status)

    cdef list results(self):
        cdef Leaves target
        return [None if target is None else tree_of(out) if out is not None else
                target.layout.structure.rebuild(target.values)
                for target, out in zip(self.targets, self.outs)]

    cdef list hand_over(self, str method, tuple options):
        """Leave an irregular collective to this method of the group."""
        with self.group.transfer():
            trees, outs = list(map(tree_of, self.trees)), list(map(tree_of, self.outs))
            return getattr(self.group, method)(self.call, trees, outs, *options)


cdef int compare_units(Leaves result, Leaves out) except -1:
    units = result.units()
    for leaf, meaning in out.meanings().items():
        names = result.name("the result{at}", 0, leaf), out.name("out{at}", 0, leaf)
        compare([Meaning(unit=units.get(leaf)), Meaning(unit=meaning.unit)], names.__getitem__)
    return 0


def deliver(Roster group not None, str call not None, make, list outs not None, bint are_equal):
    """The end of an irregular collective. `make` gives new trees, which go into any `outs`."""
    cdef Delivery delivery = Delivery.__new__(Delivery)
    cdef Leaves source, target
    delivery.group, delivery.outs, delivery.sources = group, outs, []
    with group.preparing(call):
        trees = make()
        sources = [None if tree is None or out is None else read(tree, "the result{at}")
                   for tree, out in zip(trees, outs)]
        delivery.make_targets([None if source is None else source.layout for source in sources],
                              are_equal)
        for source, target in zip(sources, delivery.targets):
            if source is not None:
                compare_units(source, target)
    if group.link is not None:
        group.link.agree(call)
    for i, source in enumerate(sources):
        if source is not None:
            target = delivery.targets[i]
            copy_leaves(target, source, group.placements[i])
            trees[i] = outs[i]
    return trees


def move_views(Roster group not None, str call not None, routes, bint to_all=False,
               uint64_t balance=0):
    """Copy between arrays that the caller has checked, and on whose sizes the ranks have agreed,
    either before or through their balances. It is false if those do not sum to 0.

    `routes` gives (target, source, position). An array that is None belongs to the tower at that
    position, in another rank, which lists the routes between the two in the same order.
    """
    cdef Delivery delivery = new_delivery(group, call, [])
    cdef Leaves target, source
    with group.preparing(call):
        for target_view, source_view, position in routes:
            target = None if target_view is None else read_array(target_view, "the target")
            source = None if source_view is None else read_array(source_view, "the source")
            if target is not None:
                target.check_writable("the target")
                target.check_fit((target if source is None else source).layout, "the target")
            delivery.add((target if source is None else source).layout, target, source, position)
    return delivery.run(to_all, balance)
