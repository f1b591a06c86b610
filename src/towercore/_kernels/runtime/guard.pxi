# Clean-ups that a signal cannot cut short.
#
# Python runs a signal's handler on entering any Python function, and after any call that one makes.
# So no `finally` block or `__exit__` that is written in Python is sure to finish. The functions
# here are compiled, and no handler runs between their own steps.

cdef enum:
    MAX_ATTEMPTS = 4


cdef insist(function, tuple arguments):
    """Call a clean-up until it finishes, and then raise the first exception that it raised."""
    first = None
    for _ in range(MAX_ATTEMPTS):
        try:
            last_step = function(*arguments)
            if last_step is not None:
                last_step()
            break
        except BaseException as error:
            first = error if first is None else first
    if first is not None:
        raise first


def insistent(function):
    """Decorate a clean-up that does no harm if it is repeated.

    If it raises, it is called again, up to four times in all, and then its first exception is
    raised. It can return a last step that must not be repeated, as a compiled function of no
    arguments.
    """
    def wrapper(*arguments):
        insist(function, arguments)

    return wraps(function)(wrapper)


def ensure(body, clean_up):
    """Return ``body()``, and whatever happens call `clean_up` as an `insistent` function."""
    try:
        return body()
    finally:
        insist(clean_up, ())


@cython.final
cdef class Changes:
    """A context manager, or a decorator, that calls ``begin(changes)`` and returns its result.

    Each change that `begin` makes through it is undone at the end, or at once if `begin` raises.
    """

    cdef object begin
    cdef list undoing  # Each item is a function to call, and whether it may be repeated.

    def __cinit__(self, begin):
        self.begin, self.undoing = begin, []

    def __enter__(self):
        try:
            return self.begin(self)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *exception):
        if not self.undoing:
            return
        undo, is_repeatable = self.undoing.pop()
        try:
            insist(undo, ()) if is_repeatable else undo()
        finally:
            self.__exit__()

    def __call__(self, function):
        def wrapper(*args, **kwargs):
            with Changes(self.begin):
                return function(*args, **kwargs)

        return wraps(function)(wrapper)

    def defer(self, clean_up):
        """Call an `insistent` clean-up at the end. It must also cope with a change half made."""
        self.undoing.append((clean_up, True))

    def make(self, change, undo):
        """Call `change` now and `undo` at the end. Both must be compiled, as a lock's are."""
        change()
        self.undoing.append((undo, False))

    def assign(self, target, name, value):
        """Set an attribute until the end."""
        self.make(partial(setattr, target, name, value),
                  partial(setattr, target, name, getattr(target, name)))

    def set(self, variable, value):
        """Set a context variable until the end."""
        self.undoing.append((partial(variable.reset, variable.set(value)), False))

    def bind(self, placement):
        """Bind the thread until the end."""
        self.undoing.append((placement.bind().restore, False))


def open_frame(list frames not None, list frame not None, placement):
    """Push a device scope's frame, and bind the thread to `placement` unless that is None.

    devices/_scope.py describes the frame.
    """
    frames.append(frame)
    if placement is not None:
        frame[3] = placement.bind()


def close_frame(list frames not None):
    """The inverse of `open_frame`."""
    binding = frames.pop()[3]
    if binding is not None:
        binding.restore()
