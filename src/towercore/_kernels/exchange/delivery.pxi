# The state of one call of a collective: this process's leaves, what is known of the other towers'
# layouts, and the routes, which are the copies to make.
# It uses blocks, link, parcels and roster.

cdef enum:
    # The digests of the agreements that swap headers, and of those that follow. A guess has an odd
    # digest, so it never matches either.
    HEADERS = 2
    SETTLED = 4
    # A group forgets its guesses, and other ranks' descriptions, once they pass these bounds.
    MAX_GUESSES = 256
    MAX_KNOWN_BYTES = 1 << 20

cdef object NO_EXTRAS = headers.Extras()


@cython.final
cdef class Description(Plan):
    """A layout in a form that other ranks can read."""

    cdef bytes data
    cdef uint64_t digest
    cdef Layout layout  # what a rank that receives the data decodes from it
    cdef object numbers  # the position that each leaf had in the rank that sent it


cdef Description describe(Layout layout, bint needs_keys):
    """The description of one of this rank's layouts."""
    cdef Description description = <Description>layout.find("description")
    if description is None:
        description = Description.__new__(Description)
        description.data = pickling.encode_layout(layout, needs_keys)
        description.digest = <int64_t>digest_of(description.data.hex()) | 1
        layout.keep("description", description, layout.count)
    return description


cdef Description described(Roster group, bytes data):
    """Decode a description that has come from some rank."""
    cdef Description description = group.descriptions.get(data)
    if description is None:
        description = Description.__new__(Description)
        description.layout, description.numbers = pickling.decode_layout(data)
        description.digest = <int64_t>digest_of(data.hex()) | 1
        group.known_bytes += len(data) + MAX_KNOWN_BYTES // MAX_GUESSES
        if group.known_bytes > MAX_KNOWN_BYTES:
            group.descriptions, group.guesses, group.known_bytes = {}, {}, 0
        elif description.layout.structure.is_literal:
            group.descriptions[data] = description
    return description


cdef Delivery new_delivery(Roster group, list trees, weights, list outs, list placements):
    cdef Delivery delivery = Delivery.__new__(Delivery)
    delivery.group, delivery.link, delivery.packer = group, group.link, group.packer
    delivery.sources, delivery.weights = trees, weights
    delivery.placements = group.placements if placements is None else placements
    delivery.outs = [None] * len(delivery.placements) if outs is None else outs
    return delivery


cdef Delivery empty_delivery(Roster group):
    """A delivery in which each tower of this process has yet to put its tree."""
    return new_delivery(group, [None] * group.c.count, None, None, None)


cdef tree_of(brought):
    """The tree that a tower gave, whether or not it has been read into `Leaves` yet."""
    return (<Leaves>brought).tree if type(brought) is Leaves else brought


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Delivery:
    cdef Roster group
    cdef Link link
    cdef object packer, weights
    cdef list sources  # the input of each tower of this process
    cdef list layouts, headers  # those of all towers; `headers` is None until they are swapped
    cdef list orders  # for each tower, the `Order` of what it sends to other ranks; or None
    cdef list placements, outs, targets  # for each result
    cdef list extras  # for each result, its `Extras` or None; or None for all
    cdef int64_t digest  # a hash of everything that the ranks' plans must have in common
    # The reductions over this process's towers and over all. While guessing, they are the same.
    cdef Reduction local, whole
    cdef double amount, divisor  # this rank's total weight, and a mean's divisor or else 0
    cdef bint is_last  # whether this is the last step of its guarded call
    cdef list prefixes  # in a scan whose trees differ, the reduction for each result
    cdef list kept  # keeps alive the leaves that the routes point to
    cdef tc_route *routes
    cdef Py_ssize_t num_routes, room
    cdef size_t num_bytes

    def __dealloc__(self):
        PyMem_Free(self.routes)

    cdef tuple situation(self, str call):
        """The key under which a guess is kept: the call, and this rank's own layouts.

        The guess is that the other ranks' layouts are as they were the last time with this key.
        """
        out = self.outs[0]
        situation = call, (<Leaves>out).layout if type(out) is Leaves else None
        for source in self.sources:
            situation += ((<Leaves>source).layout,)
        return situation

    cdef bint guess_layouts(self, str call, bint may_be_alike) except -1:
        """Guess all towers' layouts. Returns False if there are unusual leaves, or no guess."""
        cdef Leaves source
        cdef Layout own = (<Leaves>self.sources[0]).layout
        for i in range(len(self.sources)):
            source = <Leaves>self.sources[i]
            if (source.converted is not None and source.meanings()
                    or not source.layout.structure.is_literal):
                return False
            may_be_alike &= source.layout is own
        if self.link is None:
            self.layouts = [own] * len(self.sources)
            for i in range(1, len(self.sources)):
                self.layouts[i] = (<Leaves>self.sources[i]).layout
            return True
        guess = self.group.guesses.get(self.situation(call)) if self.group.guesses else None
        if guess is not None:
            self.layouts, self.digest = guess
        elif may_be_alike:
            self.layouts, self.digest = [own] * self.group.c.size, describe(own, True).digest
        return self.layouts is not None

    cdef bint swap_headers(self, str call, list remarks, bint needs_keys) except -1:
        """Exchange every tower's layout and remarks.

        It returns True if the layouts say everything, so that nothing has to be reconciled.
        """
        cdef Roster group = self.group
        cdef Leaves source
        cdef Description description
        cdef list own = [source.layout for source in self.sources], by_rank = None
        cdef uint64_t digest = 0
        self.num_routes, self.digest, self.orders, self.extras = 0, SETTLED, None, None
        if self.link is None:
            self.headers = list(zip(own, [None] * len(own), remarks))
        else:
            mine = list(zip([describe(layout, needs_keys).data for layout in own], remarks))
            while by_rank is None:  # Other ranks may first try their guesses.
                by_rank = gather_values(self.link, mine, False, HEADERS)
            self.headers = []
            for data, sent in [header for theirs in by_rank for header in theirs]:
                description = described(group, data)
                if not self.headers:
                    digest = description.digest
                elif digest != description.digest:
                    digest = mix(mix(digest, len(self.headers)), description.digest) | 1
                self.headers.append((description.layout, description.numbers, sent))
        self.layouts = [header[0] for header in self.headers]
        self.layouts[group.c.first:group.c.first + len(own)] = own
        for layout, _, sent in self.headers:
            if sent is not None or not (<Layout>layout).structure.is_literal:
                return False
        if self.link is not None and all([(<Layout>each).structure.is_literal for each in own]):
            if len(group.guesses) >= MAX_GUESSES:
                group.guesses.clear()
            group.guesses[self.situation(call)] = self.layouts, <int64_t>digest
        return True

    cdef list objects_of(self, Py_ssize_t position):
        """The positions of a tower's leaves that travel as objects, in the order of travel."""
        cdef Layout layout = self.layouts[position]
        cdef Order order = None if self.orders is None else self.orders[position]
        cdef list found = []
        for i in range(layout.count):
            leaf = i if order is None else order.leaves[i]
            if layout.kind_at(leaf) == SPARSE:
                found.append(leaf)
        return found

    cdef list own_objects(self, Py_ssize_t position):
        cdef Leaves source = self.sources[position - self.group.c.first]
        return [source.values[leaf] for leaf in self.objects_of(position)]

    cdef list gather_objects(self):
        """Every tower's objects, or None if the ranks' guesses differ."""
        cdef list own = [self.own_objects(self.group.c.first + i) for i in range(len(self.sources))]
        if self.link is None:
            return own
        by_rank = gather_values(self.link, own, False, self.digest)
        return None if by_rank is None else [each for theirs in by_rank for each in theirs]

    cdef dict swap_objects(self, dict sent):
        """Send objects, and return those that arrive, both by (sender, receiver).

        It returns None if the ranks' guesses differ.
        """
        cdef dict by_rank = {}
        if self.link is None:
            return sent
        for key, value in sent.items():
            by_rank.setdefault(self.group.c.ranks[<int>key[1]], {})[key] = value
        own = by_rank.pop(self.link.c.rank, {})
        by_rank = swap_values(self.link, by_rank, self.digest)
        for theirs in (by_rank or {}).values():
            own.update(theirs)
        return None if by_rank is None else own

    cdef int give_objects(self, Py_ssize_t result, dict values) except -1:
        if self.extras is None:
            self.extras = [None] * len(self.outs)
        rest = (self.extras[result] or NO_EXTRAS)[1:]
        self.extras[result] = tuple.__new__(type(NO_EXTRAS), (values, *rest))
        return 0

    cdef int make_targets(self, list layouts, bint are_equal=False, list models=None) except -1:
        """Set `targets` to where each result goes: its checked `out`, or else new arrays.

        A result whose layout is None gets no target. If the results `are_equal`, towers may give
        the same `out`. Sources that overlap an `out` are replaced by copies. The list `layouts` is
        overwritten.
        """
        cdef Py_ssize_t i, first = self.group.c.first
        cdef Leaves target, source
        cdef Layout layout, model = None
        cdef size_t nbytes = 0
        label, self.targets = self.group.out_label, layouts
        for i in range(len(layouts)):
            layout = <Layout>layouts[i]
            if layout is None or self.outs[i] is None:
                target = None if layout is None else allocate(layout, self.placements[i], models)
            else:
                extras = None if self.extras is None else self.extras[i]
                if extras is not None:
                    headers.refuse_columns(extras, layout.structure)
                target, model = read(self.outs[i], label, first + i, layout, None, True), layout
                target.check_writable(label, first + i)
                if extras is not None or target.converted is not None:
                    layout = headers.check_out(target, layout, extras, label, first + i)
                target.check_fit(layout, label, first + i)
            self.targets[i] = target
        if model is None:
            return 0
        key = "equal outs" if are_equal else "outs"
        cdef Plan plan = model.find(key) or model.keep(key, Plan(), 0)
        cdef OverlapSearch search = self.search_of_outs(plan, are_equal)
        for i, source in enumerate(self.sources):
            # A source may be its own tower's `out`, since it is read before it is written.
            target = self.targets[i] if are_equal and self.outs[i] is not None else None
            if target is not None and target.layout is not source.layout:
                target = None
            search.add(source, False, label, 0, target)
            nbytes += source.layout.nbytes
        if search.finds_overlap(nbytes >= GIL_BYTES):
            self.search_of_outs(plan, are_equal).run()
            self.sources = [copy_of(source) for source in self.sources]
            if self.local is not None:
                self.local.inputs = self.sources
        return 0

    cdef OverlapSearch search_of_outs(self, Plan plan, bint are_equal):
        cdef OverlapSearch search = overlap_search(plan, 2 * self.group.c.count, are_equal)
        for i in range(len(self.targets)):
            if self.targets[i] is not None and self.outs[i] is not None:
                search.add(self.targets[i], True, self.group.out_label, self.group.c.first + i)
        return search

    cdef inline int keep(self, Leaves leaves) except -1:
        """Keep views of other leaves, and scratch, alive while the routes point to them."""
        if leaves is not None and leaves.values is None:
            if self.kept is None:
                self.kept = []
            self.kept.append(leaves)
        return 0

    cdef int add(self, Layout layout, Leaves target, Leaves source, Py_ssize_t sender,
                 Py_ssize_t receiver) except -1:
        """Add a route between two towers. The end that is in another rank has None for leaves."""
        cdef void *routes
        cdef Order order = None if self.orders is None else self.orders[sender]
        if order is not None and (target is None or source is None):
            layout = order.of_layout(layout)
            target = None if target is None else order.of_leaves(target, layout)
            source = None if source is None else order.of_leaves(source, layout)
        if self.num_routes == self.room:
            routes = PyMem_Realloc(self.routes, (2 * self.room + 8) * sizeof(tc_route))
            if routes == NULL:
                raise MemoryError()
            self.routes, self.room = <tc_route *>routes, 2 * self.room + 8
        self.keep(target)
        self.keep(source)
        cdef tc_route *route = self.routes + self.num_routes
        route.layout = &layout.tables
        route.peer = self.group.c.ranks[receiver if target is None else sender]
        route.target = NULL if target is None else target.sites
        route.source = NULL if source is None else source.sites
        self.num_routes += 1
        self.num_bytes += layout.nbytes
        return 0

    cdef bint run(self, bint to_all=False, uint64_t balance=0) except -1:
        """Run the routes, and forget them. With `to_all`, what a rank sends goes to all others.

        It returns False, with nothing written, if the ranks' digests differ or their balances do
        not sum to 0.
        """
        cdef tc_team team = tc_current_team()
        cdef Py_ssize_t count = self.num_routes
        cdef tc_status status
        self.num_routes = 0
        if self.link is None and self.num_bytes < GIL_BYTES:
            return tc_run_routes(&team, NULL, NO_BALLOT, to_all, self.routes, count) == TC_OK
        cdef tc_ballot ballot = (
            NO_BALLOT if self.link is None else self.link.begin(self.digest, self.amount))
        ballot.balance = balance
        with nogil:
            status = tc_run_routes(&team, self.group.c.link, ballot, to_all, self.routes, count)
        return self.link is None or self.link.conclude(status)

    cdef int add_arrays(self, routes, bint may_overlap) except -1:
        cdef Leaves target, source
        cdef list listed = []
        cdef dict sources = {}
        views = []
        for target_view, source_view, position in routes:
            target = None if target_view is None else read_array(target_view, "the target")
            source = sources.get(id(source_view))
            if source is None and source_view is not None:
                source = sources[id(source_view)] = read_array(source_view, "the source")
                views.append(source_view)  # Keeping it alive stops its id from being reused.
            if target is not None:
                target.check_writable("the target")
                target.check_fit((target if source is None else source).layout, "the target")
            if source is None or target is None or not tc_same_site(
                    &source.layout.tables, 0, source.sites[0], target.sites[0]):
                listed.append((target, source, position))
        targets = [route[0] for route in listed if route[0] is not None]
        copies = {}
        if may_overlap and might_overlap(targets, list(sources.values())):
            copies = {source: copy_of(source) for source in sources.values()}
        self.kept = [listed, copies]
        for target, source, position in listed:
            self.add((target if source is None else source).layout, target,
                     copies.get(source, source), position, position)
        return 0

    cdef int put_objects(self, Py_ssize_t result, values) except -1:
        cdef Leaves target = self.targets[result]
        for leaf, value in values.items():
            if self.outs[result] is None and target.layout.kind_at(leaf) == SPARSE:
                target.values[leaf] = (list(value) if is_column(value) else
                                       objects.copy_object(value, self.placements[result]))
            else:
                put_leaf(target, leaf, value, self.placements[result])
        return 0

    cdef list decode(self):
        cdef Leaves target
        cdef list results = self.targets
        self.group.finish(self.is_last)
        for i in range(len(results)):
            target = <Leaves>results[i]
            extras, out = None if self.extras is None else self.extras[i], self.outs[i]
            if extras is not None:
                self.put_objects(i, extras.objects)
            results[i] = (None if target is None else tree_of(out) if out is not None else
                          target.result(None if extras is None else extras.units))
        return results


cdef Leaves copy_of(Leaves source):
    """A copy of the dense leaves, with the same objects for the others."""
    cdef Leaves copy = allocate(source.layout)
    for leaf in range(source.layout.count):
        if source.layout.kind_at(leaf) != DENSE:
            copy.values[leaf] = source.values[leaf]
    transfer(source.layout, copy, source)
    return copy
