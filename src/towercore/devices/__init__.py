"""Device names, the topology of the machine, and the binding of threads and memory."""

from towercore.devices._device import Device, list_devices, simulated_devices
from towercore.devices._memory import empty, memory_node, release_memory, to_device
from towercore.devices._report import device_report
from towercore.devices._scope import current_device, device
from towercore.devices._spec import DeviceSpec, OpSpecification
from towercore.devices._threads import get_num_threads, set_num_threads

__all__ = [
    "Device",
    "DeviceSpec",
    "OpSpecification",
    "current_device",
    "device",
    "device_report",
    "empty",
    "get_num_threads",
    "list_devices",
    "memory_node",
    "release_memory",
    "set_num_threads",
    "simulated_devices",
    "to_device",
]
