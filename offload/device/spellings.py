"""Other libraries' names for devices."""

import re
import sys
from typing import Any


def _current_gpu() -> int | None:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(cupy.cuda.get_device_id()) if cupy else None


def read_spelling(device: Any) -> tuple[bool, int | None]:
    """Whether it is a GPU; and if so, CUDA's ordinal, or None if neither it nor any library says which."""
    library = type(device).__module__.partition(".")[0]
    if library == "cupy" and hasattr(device, "id"):
        return True, device.id
    if not (isinstance(device, str) or (library, type(device).__name__) == ("torch", "device")):
        raise TypeError(f"{device!r} is not a device; pass its number, or a name such as 'cuda:0'")
    if not (match := re.fullmatch("(cpu|cuda)(?::([0-9]+))?", str(device))):
        raise ValueError(f"there is no device {str(device)!r}; use 'cpu', 'cuda', 'cuda:n' or a number")
    if match[1] == "cpu":
        return False, None
    return True, int(match[2]) if match[2] else _current_gpu()
