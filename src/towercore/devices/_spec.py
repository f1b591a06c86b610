"""Device names in TensorFlow's syntax."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from towercore import _checks
from towercore._quoting import quoted
from towercore.errors import DeviceError, InvalidArgumentError

_WORD = "[a-z][a-z0-9_]*"
_NUMBER = r"[0-9]{1,18}|\*"
# One part of a name, between slashes. A type needs "device:" before it or an index after it.
_FIELD = (
    rf"job:(?P<job>{_WORD}|\*)|replica:(?P<replica>{_NUMBER})|task:(?P<task>{_NUMBER})"
    rf"|(?!(?:job|replica|task|device)$|job:)(?:device:|(?=.*:))"
    rf"(?P<device_type>{_WORD}|\*)(?::(?P<device_index>{_NUMBER}))?"
)
_FLAGS = re.IGNORECASE | re.ASCII


@dataclass(frozen=True, slots=True)
class DeviceSpec:
    """A whole or partial device name. A field of None is left open.

    Names follow TensorFlow, in any letter case. The job, replica and task are only labels, which
    `current_device` and device functions see. Every device is local.

    Parameters
    ----------
    job : str, optional
    replica, task : int, optional
    device_type : str, optional
        Kept in upper case.
    device_index : int, optional

    Examples
    --------
    >>> outer = tc.DeviceSpec.parse("/job:w/cpu:0")
    >>> str(outer.merge(tc.DeviceSpec.parse("/task:3/device:NUMA:*")))
    '/job:w/task:3/device:NUMA:0'
    """

    job: str | None = None
    replica: int | None = None
    task: int | None = None
    device_type: str | None = None
    device_index: int | None = None

    def __post_init__(self) -> None:
        for field in ("job", "device_type"):
            word = getattr(self, field)
            if not (word is None or (isinstance(word, str) and re.fullmatch(_WORD, word, _FLAGS))):
                raise InvalidArgumentError(f"{field} must be a word or None, got {quoted(word)}")
        for field in ("replica", "task", "device_index"):
            number = getattr(self, field)
            if number is not None:
                _checks.at_least(number, 0, field)
        if self.device_type:
            object.__setattr__(self, "device_type", self.device_type.upper())

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read a name such as ``/cpu:0`` or ``/job:w/replica:0/task:3/device:CPU:*``.

        Raises `DeviceError` if it is malformed.
        """
        if not isinstance(name, str):
            raise InvalidArgumentError(f"expected a device name, got {quoted(name)}")
        fields: dict[str, Any] = {}
        for part in filter(None, name.split("/")):
            if part.upper() in ("CPU", "NUMA", "SIM"):
                part += ":*"
            match = re.fullmatch(_FIELD, part, _FLAGS)
            found = {key: text for key, text in match.groupdict().items() if text} if match else {}
            if not found or found.keys() & fields.keys():
                raise DeviceError(
                    f"malformed device name {quoted(name)}, at {quoted(part)}: expected some of "
                    "/job:NAME/replica:N/task:N/device:TYPE:N, each once"
                )
            for key, text in found.items():
                fields[key] = None if text == "*" else int(text) if text.isdecimal() else text
        return cls(**fields)

    def merge(self, inner: "DeviceSpec") -> "DeviceSpec":
        """The fields of `inner`, with this one's where those are open."""
        if not isinstance(inner, DeviceSpec):
            raise InvalidArgumentError(f"expected a DeviceSpec, got {quoted(inner)}")
        fields = {key: getattr(inner, key) for key in self.__slots__}
        return DeviceSpec(**{k: getattr(self, k) if v is None else v for k, v in fields.items()})

    def to_string(self) -> str:
        """The name in its usual spelling, which `str` gives too."""
        labels = (("job", self.job), ("replica", self.replica), ("task", self.task))
        name = "".join(f"/{key}:{value}" for key, value in labels if value is not None)
        if self.device_type is None and self.device_index is None:
            return name
        index = "*" if self.device_index is None else self.device_index
        return f"{name}/device:{self.device_type or '*'}:{index}"

    def __str__(self) -> str:
        return self.to_string()


class OpSpecification(NamedTuple):
    """What a device function is asked to place.

    Attributes
    ----------
    name : str
        The path of the variable or layer.
    op_type : str
        ``"Variable"``, or the layer's ``layer_type``.
    device : str
        Where it goes if the function changes nothing, or ``""`` for no device.

    Examples
    --------
    >>> def weights_apart(op):
    ...     return "/sim:1" if op.op_type == "Variable" else op.device
    >>> weights_apart(tc.OpSpecification("model/bias", "Variable", ""))
    '/sim:1'
    """

    name: str
    op_type: str
    device: str
