# Binds the calling thread to a device, and reads and sets what all kernels share: the number of
# threads, the instruction set and the thresholds for working in parallel.


cdef extern from "system/affinity.h" nogil:
    ctypedef struct tc_cpu_mask:
        pass
    ctypedef struct tc_memory_policy:
        pass
    void tc_mask_of(tc_cpu_mask *mask, const int *cpus, int num_cpus)
    int tc_get_affinity(tc_cpu_mask *mask)
    int tc_set_affinity(const tc_cpu_mask *mask)
    int tc_current_cpu()
    void tc_policy_of(tc_memory_policy *policy, int node, bint strict)
    int tc_get_policy(tc_memory_policy *policy)
    int tc_set_policy(const tc_memory_policy *policy)

cdef extern from "drivers/team.h" nogil:
    ctypedef struct tc_thresholds:
        size_t bytes_per_thread
        size_t products_per_thread
        size_t stream_bytes
    tc_thresholds tc_tuning
    tc_team tc_own_team(int num_threads, int num_cpus, const int *cpus)
    int tc_default_threads()
    void tc_request_threads(int requested)
    void tc_set_quota(int quota)
    void tc_limit_threads(int limit)
    int tc_thread_limit()

cdef extern from "system/region.h" nogil:
    int tc_openmp_version()

cdef extern from "<fenv.h>" nogil:
    ctypedef struct fenv_t:
        pass
    int fegetenv(fenv_t *)
    int fesetenv(const fenv_t *)

cdef extern from "simd/loops.h" nogil:
    const char *active_name "tc_active->isa"
    const char *tc_available_isa(size_t index)
    bint tc_select_isa(const char *isa)

cdef extern from "system/allocator.h":
    """
    #include <numpy/arrayobject.h>
    static PyDataMem_Handler placed_handler = {
        "towercore", 1,
        {NULL, tc_placed_malloc, tc_placed_calloc, tc_placed_realloc, tc_placed_free}};
    """
    char placed_handler
    object PyDataMem_SetHandler(object handler)

cdef extern from *:
    """
    static _Thread_local int tc_pins;
    """
    int pins "tc_pins"  # The number of placements with CPUs that this thread is bound to.


# A grain is the least work that is worth a thread. Fewer grains than this take under a millisecond.
# Passing such work between cores would cost more than running its parts side by side could save.
cdef enum:
    BRIEF_GRAINS = 256

cdef object placed_allocator = PyCapsule_New(<void *>&placed_handler, "mem_handler", NULL)


@cython.final
cdef class Placement:
    """A device as the kernels see it. No CPUs, or a node of -1, leaves that part as it is.

    `num_threads`, unless 0, sets the size of the team. `cpu_error` and `memory_error` are the
    errno of the last attempt to bind, or 0.
    """

    def __cinit__(self, cpus, int node, bint strict, int num_threads):
        self.place.node = node
        self.place.strict = strict
        self.team = tc_own_team(num_threads, 0, NULL)
        if len(cpus):
            self.cpus = np.array(cpus, np.intc)
            self.place.num_cpus = self.team.num_cpus = <int>len(cpus)
            self.place.cpus = self.team.cpus = &self.cpus[0]

    @property
    def node(self):
        return self.place.node

    def bind(self, bint pin=True):
        """Bind the calling thread, until `restore` is called on the result.

        Without `pin`, its affinity mask is left as it is.
        """
        global pins
        cdef PreviousBinding binding = PreviousBinding.__new__(PreviousBinding)
        cdef tc_cpu_mask mask
        cdef tc_memory_policy policy
        cdef tc_team team = tc_current_team()
        binding.placement = self
        binding.team = team
        binding.place = tc_current_place()[0]
        if self.place.node >= 0:
            binding.allocator = PyDataMem_SetHandler(placed_allocator)
            tc_current_place()[0] = self.place
            tc_policy_of(&policy, self.place.node, self.place.strict)
            self.memory_error = tc_get_policy(&binding.policy) or tc_set_policy(&policy)
            binding.has_policy = not self.memory_error
        binding.has_mask = pin and tc_get_affinity(&binding.mask) == 0
        if self.team.num_cpus:
            if pin:
                tc_mask_of(&mask, self.team.cpus, self.team.num_cpus)
                self.cpu_error = move_to(&mask, &binding.mask)
            team = self.team
            pins += 1
        elif self.team.num_threads:
            team.num_threads = self.team.num_threads
        tc_set_current_team(team)
        return binding


cdef int move_to(const tc_cpu_mask *mask, const tc_cpu_mask *current) noexcept:
    if memcmp(mask, current, sizeof(tc_cpu_mask)) == 0:
        return 0
    with nogil:  # The thread may have to wait for its new core.
        return tc_set_affinity(mask)


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class PreviousBinding:
    """What a thread had before `Placement.bind`."""

    cdef Placement placement
    cdef object allocator
    cdef tc_team team
    cdef tc_place place
    cdef tc_cpu_mask mask
    cdef tc_memory_policy policy
    cdef bint has_mask, has_policy

    def restore(self):
        global pins
        cdef tc_cpu_mask current
        if self.placement.team.num_cpus:
            pins -= 1
        tc_set_current_team(self.team)
        tc_current_place()[0] = self.place
        if self.has_policy:
            tc_set_policy(&self.policy)
        if self.has_mask and tc_get_affinity(&current) == 0:
            move_to(&self.mask, &current)
        if self.allocator is not None:
            PyDataMem_SetHandler(self.allocator)


def brief(tuple placements, double products):
    """Whether this many multiply-adds finish sooner on one of the placements than spread over all.

    That is never so if they have different nodes.
    """
    cdef Placement placement
    for placement in placements:
        if placement.place.node != (<Placement>placements[0]).place.node:
            return False
    return products < BRIEF_GRAINS * <double>tc_tuning.products_per_thread


cdef object bind_nearest(tuple placements):
    """Bind to the placement that this thread is running on, or else to the first that has CPUs.

    A thread that is already on one is not pinned there, which saves the system calls.
    """
    cdef Placement placement, first = placements[0]
    cdef int cpu = tc_current_cpu(), i
    for placement in placements:
        for i in range(placement.team.num_cpus):
            if placement.team.cpus[i] == cpu:
                return placement.bind(False)
        if placement.team.num_cpus and not first.team.num_cpus:
            first = placement
    return first.bind(first.team.num_cpus > 0)


def visit(tuple placements, function, *args):
    """Return ``function(*args)``, called on the nearest of the placements. It is for brief work."""
    binding = bind_nearest(placements)
    try:
        return function(*args)
    finally:
        binding.restore()


@cython.final
cdef class FloatEnvironment:
    """This thread's rounding and its flushing of subnormal numbers, for another to `adopt`."""

    cdef fenv_t environment

    def __cinit__(self):
        fegetenv(&self.environment)

    def adopt(self):
        fesetenv(&self.environment)


def unpinned_mask():
    """This thread's affinity mask, as bytes to compare, or None if a placement has replaced it."""
    cdef tc_cpu_mask mask
    cdef Py_ssize_t size = sizeof(mask)
    if pins or tc_get_affinity(&mask) != 0:
        return None
    while size > 8 and (<const unsigned long *>&mask)[size // sizeof(long) - 1] == 0:
        size -= sizeof(long)
    return (<const char *>&mask)[:size]


def place_new_arrays():
    """Make NumPy allocate on this thread's node, for the rest of the current Python context."""
    if tc_current_place().node >= 0:
        PyDataMem_SetHandler(placed_allocator)


def current_node():
    """The node of this thread's new memory, or -1 if it makes no difference."""
    return tc_current_place().node


def default_threads():
    """The least of this thread's mask, the quota and OMP_NUM_THREADS."""
    return tc_default_threads()


def unscoped_threads():
    """The size that the calling thread's team would have outside any placement."""
    cdef tc_team team = tc_own_team(0, 0, NULL)
    return tc_team_size(&team)


def team_threads():
    """The size of the calling thread's team."""
    cdef tc_team team = tc_current_team()
    return tc_team_size(&team)


def request_threads(int requested):
    """Set the size of teams for the whole process. 0 restores the default."""
    tc_request_threads(requested)


def set_quota(int cores):
    """Cap the default size of teams at the cgroup's quota. 0 means that there is none."""
    tc_set_quota(cores)


def limit_threads(int limit):
    """Cap the calling thread's teams. 0 lifts the cap."""
    tc_limit_threads(limit)


def thread_limit():
    return tc_thread_limit()


def openmp_version():
    return tc_openmp_version()


def active_isa():
    return active_name.decode()


def available_isas():
    names = []
    while tc_available_isa(len(names)) != NULL:
        names.append(tc_available_isa(len(names)).decode())
    return names


def select_isa(str isa):
    """Switch instruction set. No kernel may be running, and packed weights become unusable."""
    if not tc_select_isa(isa.encode()):
        raise ValueError(f"expected one of {available_isas()} on this CPU, got {isa!r}")


def thresholds():
    return tc_tuning


def set_thresholds(size_t bytes_per_thread, size_t products_per_thread, size_t stream_bytes):
    """Tests lower these, so that small inputs reach the code for large ones."""
    tc_tuning.bytes_per_thread = bytes_per_thread or 1
    tc_tuning.products_per_thread = products_per_thread or 1
    tc_tuning.stream_bytes = stream_bytes
