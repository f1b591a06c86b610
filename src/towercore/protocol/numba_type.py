"""Tells numba how to take an `Exchange` as an argument. It is imported only once numba is."""

from numba import extending, types


class ExchangeType(types.Opaque):
    """Compiled code holds the address of the object, which its caller keeps alive."""


EXCHANGE = ExchangeType("towercore.Exchange")
extending.register_model(ExchangeType)(extending.models.OpaqueModel)
extending.unbox(ExchangeType)(lambda kind, exchange, context: extending.NativeValue(exchange))
