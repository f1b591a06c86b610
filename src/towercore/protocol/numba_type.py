"""How numba takes an `Exchange` as an argument. Only numba's own calls import this."""

from numba import extending, types


class ExchangeType(types.Opaque):
    """Compiled code holds the address of the object, which its caller keeps alive."""


EXCHANGE = ExchangeType("towercore.Exchange")
extending.register_model(ExchangeType)(extending.models.OpaqueModel)
extending.unbox(ExchangeType)(lambda kind, exchange, context: extending.NativeValue(exchange))
