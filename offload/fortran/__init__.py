"""The Fortran front end: descriptors, and the allocations and assignments of CUDA Fortran."""

from .assignment import assign
from .descriptor import Descriptor, device_descriptor

__all__ = ["Descriptor", "assign", "device_descriptor"]
