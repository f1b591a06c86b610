"""A tower's collectives and planned exchanges, for functions that numba compiles.

Use them in ``@njit(nogil=True)`` functions that a tower calls, with or without ``cache=True``. They
raise `ContextError` outside a tower, `InvalidArgumentError` for arguments that are refused, and
`TowercoreError` once the call of `for_each_tower` has failed.

Called from Python, they do the same work. But a compiled `barrier` or `all_reduce` never meets one
from Python, so all towers must call it in the same way.

The ``numba`` extra installs numba, which ``import towercore`` does not load.
"""

from collections.abc import Callable, Sequence
from typing import Any

try:
    from numba.core import cgutils, errors, types
except ModuleNotFoundError as _error:
    if _error.name != "numba":
        raise
    raise ModuleNotFoundError(
        "tc.numba needs numba: pip install 'towercore[numba]'", name="numba"
    ) from _error

from llvmlite import binding, ir
from numba import extending
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.np.numpy_support import as_dtype

from towercore._kernels.arrays import OPS, code_of
from towercore._kernels.exchange import Exchange, addresses
from towercore.distribute import InTowerContext, current_tower_context
from towercore.errors import ContextError, InvalidArgumentError, TowercoreError
from towercore.protocol.numba_type import EXCHANGE

__all__ = ["add_back", "all_reduce", "barrier", "fill", "num_towers", "tower_id"]

_OUTSIDE = "towercore.numba's functions must be called by a tower itself, during for_each_tower"


def _context() -> InTowerContext:
    if (context := current_tower_context()) is None:
        raise ContextError(_OUTSIDE)
    return context


def tower_id() -> int:
    """The id of the tower that calls this."""
    return _context().tower_id


def num_towers() -> int:
    """The number of towers, in all processes."""
    return _context().num_towers


def barrier() -> None:
    """Wait for all towers."""
    _context().barrier()


def all_reduce(x: Any, op: str = "sum") -> None:
    """Reduce an array over all towers, in place, with the bits of `ctx.all_reduce`.

    Parameters
    ----------
    x : array
        For one number, use an array of one item.
    op : {"sum", "mean", "min", "max", "prod"}
        A mean of integers is refused, since it would not keep their dtype.

    Examples
    --------
    >>> import numba
    >>> @numba.njit(nogil=True)
    ... def count():
    ...     total = np.full(1, 1 + tc.numba.tower_id())
    ...     tc.numba.all_reduce(total)
    ...     return total[0]
    >>> with tc.MirroredStrategy(3) as strategy:
    ...     strategy.for_each_tower(count).values
    (6, 6, 6)
    """
    _context().all_reduce(x, op, out=x)


def fill(exchange: Exchange, array: Any) -> None:
    """Fill halos or ghosts in place, as `Exchange.fill` does.

    Parameters
    ----------
    exchange : Exchange
        A plan that this tower has made in Python, with `ctx.plan_halos` or `ctx.plan_ghosts`.
    array : array or tuple of arrays
        A plan of several arrays takes a flat tuple of them, whatever its containers were. A dict's
        arrays come in the order of its sorted keys.
    """
    exchange.fill(exchange._tree_of(array))


def add_back(exchange: Exchange, array: Any) -> None:
    """Add ghosts to their owners' rows, as `Exchange.add_back` does. The arguments are `fill`'s."""
    exchange.add_back(exchange._tree_of(array))


# Compiled code calls the C API by name, since an address would not hold in a cached function.
for _name, _address in addresses.items():
    binding.add_symbol(f"towercore_{_name}", _address)

_INT, _POINTER = ir.IntType(32), cgutils.voidptr_t
_ARRAY = ir.LiteralStructType([_POINTER, _POINTER, _POINTER, cgutils.intp_t, _INT, _INT])
_NO_MEMORY, _NOT_IN_TOWER, _CANCELLED = 5, 6, 8  # values of tc_status in towercore.h


def _call(builder: Any, name: str, *args: Any) -> Any:
    kind = ir.FunctionType(_INT, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _on_stack(builder: Any, kind: Any, values: Sequence[Any]) -> Any:
    table = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, values, kind))
    return builder.bitcast(table, _POINTER)


def _described(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    """Emit the tc_array that describes one of numba's arrays."""
    array = context.make_array(kind)(context, builder, value)
    places = (
        array.data,
        *(cgutils.alloca_once_value(builder, x) for x in (array.shape, array.strides)),
    )
    pointers = [builder.bitcast(place, _POINTER) for place in places]
    return cgutils.make_anonymous_struct(
        builder, [*pointers, array.itemsize, _INT(kind.ndim), _INT(0)], _ARRAY
    )


def _dtype_code(kind: Any) -> Any:
    return _INT(code_of(as_dtype(kind.dtype)))


def _arrays_in(kind: Any, call: str, may_be_tuple: bool) -> list[Any]:
    kinds = list(kind) if may_be_tuple and isinstance(kind, types.BaseTuple) else [kind]
    if not all(isinstance(each, types.Array) and each.mutable for each in kinds):
        raise errors.TypingError(f"{call} works in place, on writable arrays; got {kind}")
    return kinds


def _without_arguments(name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _call(builder, f"towercore_{name}")

    return extending.intrinsic(lambda typing: (types.intc(), generate))


@extending.intrinsic
def _reduce(typing: Any, array: Any, op: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        view = _on_stack(builder, _ARRAY, [_described(context, builder, array, args[0])])
        return _call(builder, "towercore_all_reduce", args[1], _dtype_code(array), view, view)

    return types.intc(array, types.intc), generate


@extending.register_jitable
def _check(status: int, refusal: str) -> None:
    if status == _CANCELLED:
        raise TowercoreError("the call of for_each_tower has failed, and will raise the cause")
    if status == _NO_MEMORY:
        raise MemoryError
    if status == _NOT_IN_TOWER:
        raise ContextError(_OUTSIDE + ", and with plans that it has made")
    if status:
        raise InvalidArgumentError(refusal)


def _compile_count(function: Callable[[], int]) -> None:
    ask = _without_arguments(function.__name__)

    def compiled() -> Any:
        count = ask()
        if count < 0:
            raise ContextError(_OUTSIDE)
        return types.intp(count)

    extending.overload(function, strict=False)(lambda: compiled)


def _compile_method(function: Callable[[Exchange, Any], None]) -> None:
    name = function.__name__
    refusal = (
        f"{name} needs arrays of the planned shapes and dtypes, and a plan that is not filling"
    )
    refusal += (
        "" if function is fill else "; it must be one of ghosts, for different arrays of numbers"
    )

    @extending.intrinsic
    def use_plan(typing: Any, exchange: Any, tree: Any) -> Any:
        kinds = _arrays_in(tree, name, True)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            is_one = isinstance(tree, types.Array)
            values = args[1:] if is_one else cgutils.unpack_tuple(builder, args[1])
            views = [
                _described(context, builder, *each) for each in zip(kinds, values, strict=True)
            ]
            arrays = _on_stack(builder, _ARRAY, views)
            dtypes = _on_stack(builder, _INT, list(map(_dtype_code, kinds)))
            count = cgutils.intp_t(len(kinds))
            return _call(builder, f"towercore_{name}", args[0], count, arrays, dtypes)

        return types.intc(EXCHANGE, tree), generate

    @extending.overload(function, strict=False)
    def choose(exchange: Any, array: Any) -> Any:
        _arrays_in(array, name, True)
        return lambda exchange, array: _check(use_plan(exchange, array), refusal)


_compile_count(tower_id)
_compile_count(num_towers)
_compile_method(fill)
_compile_method(add_back)
_wait = _without_arguments("barrier")
extending.overload(barrier, strict=False)(lambda: lambda: _check(_wait(), ""))

_REFUSAL = (
    f"all_reduce needs one of the ops {OPS}, and arrays of one shape and dtype on all towers, for "
    "which that op has a result of the same dtype"
)


@extending.overload(all_reduce, strict=False, prefer_literal=True)
def _choose_reduction(x: Any, op: Any = "sum") -> Any:
    _arrays_in(x, "all_reduce", False)
    known = getattr(op, "literal_value", getattr(op, "value", op))
    if isinstance(known, str):
        code = OPS.index(known) if known in OPS else -1
        return lambda x, op="sum": _check(_reduce(x, code), _REFUSAL)

    def with_any_op(x: Any, op: str = "sum") -> None:
        code = -1
        for number, name in enumerate(OPS):
            code = number if op == name else code
        _check(_reduce(x, code), _REFUSAL)

    return with_any_op


# `tc.numba` may be named first in a function that numba is compiling, which has already read the
# overloads that there were.
if global_compiler_lock.is_locked():
    cpu_target.typing_context.refresh()
