# Turns other libraries' arrays into NumPy's, without a copy where they allow that.
# It uses dlpack.

_DLPACK_HOST_MEMORY = (1, 3, 11)  # CPU, and the pinned host memory of CUDA and ROCm


def to_array(value):
    """Convert one value, or say in an `InvalidArgumentError` why not."""
    try:
        array = _convert(bare_values(value))
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(
            f"cannot read a {type(value).__name__} as an array: {error}"
        ) from error
    check_fixed_size(array.dtype)
    return array


def check_fixed_size(dtype):
    if dtype.hasobject or dtype.kind == "T":
        raise InvalidArgumentError(f"expected a fixed-size dtype, got {dtype}, which holds objects")


def check_is_view(value, address):
    """Refuse to write to a value whose array, at `address`, is only a copy of it.

    If the value is a PyTorch tensor, its version is raised, since the caller will write to it.
    """
    is_scalar = isinstance(value, np.generic | int | float | complex)
    if not is_scalar:
        again = to_array(value)
        if not again.flags.writeable:
            raise InvalidArgumentError("expected a writable array, got a read-only one")
    if is_scalar or (again.size and again.ctypes.data != address):
        raise InvalidArgumentError(f"expected a writable array, got a {type(value).__name__}")
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise_versions([value])


def raise_versions(tensors):
    """Tell PyTorch of a write, so that a backward pass that needs the old values raises."""
    sys.modules["torch"]._C._increment_version(tensors)


def _without_loss(array, source):
    """Refuse a mask or a unit that appears only on conversion, as a netCDF variable's mask does."""
    if type(array) is np.ndarray:
        return array
    if family_of(source) is None and meaning_of(array) is not None:
        raise InvalidArgumentError(
            f"a {type(source).__name__} converts to a quantity, whose unit would be lost; "
            "pass that quantity"
        )
    return np.asarray(bare_values(array))


def with_arrays(items, others):
    """Nested lists, with each of `others` in them converted if it is another library's array.

    NumPy would stack those by position, and drop their masks and units.
    """
    arrays = {id(each): each for each in others if family_of(each) or hasattr(each, "__array__")}
    meanings = list(map(meaning_of, arrays.values()))
    if any(meaning and meaning.unit for meaning in meanings):
        raise InvalidArgumentError(
            "a list of quantities would lose their units; join them with np.stack first"
        )
    compare(meanings, lambda number: f"array {number} in the list")

    def converted(item):
        if isinstance(item, list | tuple):
            return list(map(converted, item))
        return to_array(item) if id(item) in arrays else item

    return list(map(converted, items))


def _convert(value):
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        return np.asarray(value)
    if getattr(value, "requires_grad", False):
        raise InvalidArgumentError("the tensor requires a gradient; pass tensor.detach()")
    if hasattr(value, "__dlpack_device__") and (
        value.__dlpack_device__()[0] not in _DLPACK_HOST_MEMORY
    ):
        raise InvalidArgumentError("expected an array on the CPU, got one on another device")
    if hasattr(value, "resolve_neg"):  # PyTorch negates and conjugates lazily.
        value = value.resolve_neg().resolve_conj()
    if any(hasattr(value, name) for name in ("__array__", "__array_interface__")):
        try:
            return _without_loss(np.asanyarray(value), value)
        except TypeError:  # PyTorch gives bfloat16 and float8 only through DLPack.
            if not hasattr(value, "__dlpack__"):
                raise
    if hasattr(value, "__dlpack__"):
        return from_dlpack(value)
    try:
        buffer = memoryview(value)
    except TypeError:
        got = "None" if value is None else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"expected an array, got {got}") from None
    return np.asarray(buffer)
